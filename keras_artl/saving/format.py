"""Format 2: a fit as a JSON manifest and plain named arrays. It names no class."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.doubt import Doubt
from keras_artl.data.features import Encoder
from keras_artl.data.fields import Field
from keras_artl.data.identity import Identity
from keras_artl.data.inputs import Inputs
from keras_artl.data.reach import Reach
from keras_artl.data.support import Support
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.calibration import Calibration, Evidence
from keras_artl.diagnostics.judge import Judge
from keras_artl.diagnostics.labels import RowLabels
from keras_artl.diagnostics.noise import Noise
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.families.learner import Plan
from keras_artl.maths.mixture import Mixture
from keras_artl.maths.warp import Warp
from keras_artl.result import FitResult
from keras_artl.saving import migrations
from keras_artl.search.choose import Choice
from keras_artl.selection import Block, Candidate, Selection
from keras_artl.training.optimizers import Rates

VERSION = 2
# The key under which a record is stored, its class, and the stored names of its leading fields.
# Classes and fields may be renamed freely. To change a stored name, or what the built-in network
# computes, raise `VERSION` and add a migration.
_RECORDS: dict[str, tuple[type, str]] = {
    "fit": (
        FitResult,
        "encoder targets output_names selection premises seed identity set_aside initial plan "
        "evidence report usual calibration calibrated",
    ),
    "encoder": (
        Encoder,
        "fields centre scale floor ceiling fill reach continuous marked bent bends codes",
    ),
    "inputs": (Inputs, "fields channels scaled"),
    "plan": (Plan, "scaled rate once tuned saw_all ahead"),
    "reach": (Reach, "lower upper gaps groups company room"),
    "fields": (Field, "name kind shape levels shares cycles rows form"),
    "targets": (TargetScale, "centre scale warp bounds emphasis doubt"),
    "doubt": (Doubt, "beyond missing levels"),
    "warp": (Warp, "origin knee power low high"),
    "support": (Support, "step offset floor ceiling stated piled"),
    "mixture": (Mixture, "tail skew strays lumps unit dropouts swaps span"),
    "selection": (Selection, "blocks keeps candidates rows folds targets"),
    "blocks": (Block, "family order power strengths width"),
    "candidates": (Candidate, "family order power strength decay error share refined"),
    "identity": (Identity, "digest shuffled salt ranks"),
    "evidence": (Evidence, "calibration clean fitted"),
    "calibration": (Calibration, "judges bounds within"),
    "judges": (Judge, "support warp noise mixture least"),
    "noise": (Noise, "covariates knots slopes level shifts"),
    "report": (
        OutlierReport,
        "observed expected deviations probabilities codes lower upper unfamiliar output_names "
        "out_of_sample labels",
    ),
    "labels": (RowLabels, "levels names zones dtypes"),
    "rates": (Rates, "given left"),
    "choice": (Choice, "selection weights targets seed set_aside evidence report ahead"),
}


def without_rows(result: FitResult) -> FitResult:
    """Returns the fit with no target, residual, index label or hash of a training row."""
    evidence, calibration = result.evidence, result.calibration
    return dataclasses.replace(
        result,
        report=None,
        identity=dataclasses.replace(result.identity, ranks=None),
        # Only a fit that came from format 1 is not binned already.
        calibration=calibration and calibration.binned(),
        evidence=evidence
        and dataclasses.replace(evidence, calibration=evidence.calibration.binned()),
    )


def pack(contents: dict[str, Any]) -> dict[str, Array]:
    """Returns the manifest, and each array under its path in `contents`."""
    arrays: dict[str, Array] = {}

    def describe(value: Any, key: str, path: str) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object:
            return {"$objects": describe(value.tolist(), "", path)}
        if isinstance(value, np.ndarray):
            arrays[path[1:]] = value.view(np.int64) if value.dtype.kind in "Mm" else value
            return {"$array": path[1:], "dtype": value.dtype.str}
        if isinstance(value, Inputs) and key != "inputs":
            return {"$inputs": describe(value, "inputs", path)}
        if key in _RECORDS and isinstance(value, _RECORDS[key][0]):
            own = (getattr(value, field.name) for field in dataclasses.fields(value))  # type: ignore[arg-type]
            value = dict(zip(_RECORDS[key][1].split(), own, strict=False))
        if isinstance(value, dict):
            return {name: describe(item, name, f"{path}.{name}") for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [describe(item, key, f"{path}.{n}") for n, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    manifest = json.dumps({"version": VERSION, "contents": describe(contents, "", "")}, default=str)
    return {"manifest": np.frombuffer(manifest.encode(), np.uint8), **arrays}


def unpack(store: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what `pack` was given, from this format or an earlier one."""
    if "manifest" not in store.keys():  # noqa: SIM118, as Keras's stores are not true mappings.
        raise ValueError("This file was not saved by an `ARTLModel`.")
    manifest = json.loads(np.asarray(store["manifest"]).tobytes())
    if manifest["version"] > VERSION:
        raise ValueError(
            f"This model was saved in format {manifest['version']}, but this keras_artl reads "
            f"formats up to {VERSION}. Upgrade keras_artl."
        )

    def restore(value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [restore(item, key) for item in value]
        if not isinstance(value, dict):
            return value
        if "$array" in value:
            return np.array(store[value["$array"]]).view(value["dtype"])
        if "$objects" in value:
            return np.fromiter(value["$objects"], object)
        if "$inputs" in value:
            return restore(value["$inputs"], "inputs")
        if key not in _RECORDS:
            return {name: restore(item, name) for name, item in value.items()}
        kind, names = _RECORDS[key]
        return kind(*(restore(value[name], name) for name in names.split()))

    contents = manifest["contents"]
    if manifest["version"] == 1:
        contents = migrations.from_format_1(contents, store)
    return dict(restore(contents, ""))
