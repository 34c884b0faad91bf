"""The saved form of a fit."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.fields import Field
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.calibration import Calibration
from keras_artl.diagnostics.judge import Judge
from keras_artl.diagnostics.noise import Noise
from keras_artl.diagnostics.report import OutlierReport, RowLabels
from keras_artl.fitted import Record
from keras_artl.selection.result import Block, Candidate, Selection

# Raise this, and migrate older manifests in `unpack`, whenever one of these classes changes its
# fields or the built-in network changes its form.
FORMAT_VERSION = 1
_CLASSES = {
    kind.__name__: kind
    for kind in (
        Record,
        Encoder,
        Field,
        TargetScale,
        Selection,
        Block,
        Candidate,
        OutlierReport,
        RowLabels,
        Calibration,
        Judge,
        Noise,
    )
}


def pack(contents: dict[str, Any]) -> dict[str, Array]:
    """Returns records as a JSON manifest and the numeric arrays that it names. No pickle."""
    arrays: dict[str, Array] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"objects": [describe(item) for item in value.tolist()]}
        if isinstance(value, np.ndarray):
            name = f"array{len(arrays)}"
            arrays[name] = value.view(np.int64) if value.dtype.kind in "Mm" else value
            return {"array": name, "dtype": value.dtype.str}
        if type(value).__name__ in _CLASSES:
            fields = {f.name: describe(getattr(value, f.name)) for f in dataclasses.fields(value)}
            return {"class": type(value).__name__, "fields": fields}
        if isinstance(value, dict):
            return {"dict": {key: describe(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    manifest = json.dumps({"version": FORMAT_VERSION, "contents": describe(contents)}, default=str)
    return {"manifest": np.frombuffer(manifest.encode(), np.uint8), **arrays}


def unpack(store: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what `pack` was given."""
    if "manifest" not in store.keys():  # noqa: SIM118, as Keras's stores are not true mappings.
        raise ValueError("This file was not saved by an `ARTLModel`.")
    manifest = json.loads(np.asarray(store["manifest"]).tobytes())
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {manifest['version']}, but this keras_artl reads "
            f"formats up to {FORMAT_VERSION}. Upgrade keras_artl."
        )

    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return [restore(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "array" in value:
            return np.array(store[value["array"]]).view(value["dtype"])
        if "objects" in value:
            return np.fromiter(value["objects"], object)
        if "dict" in value:
            return {key: restore(item) for key, item in value["dict"].items()}
        return _CLASSES[value["class"]](**{k: restore(v) for k, v in value["fields"].items()})

    contents: dict[str, Any] = restore(manifest["contents"])
    return contents
