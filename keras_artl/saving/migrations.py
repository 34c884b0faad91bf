"""Turns the contents of earlier formats into those of the present one."""

import dataclasses
import posixpath
import zlib
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.identity import Identity

# Format 1 numbered the built-in network's variables, in this order.
_LAST = "output output_bias linear"
_VARIABLES = {
    "smooth": f"smooth smooth_bias hidden0 hidden0_bias hidden1 hidden1_bias {_LAST} fixed_decay",
    "steps": f"smooth smooth_bias step_sharpness step_bias hidden0 hidden0_bias {_LAST} "
    "fixed_axes fixed_places fixed_decay",
    "waves": f"smooth smooth_bias waves wave_bias hidden0 hidden0_bias {_LAST} fixed_decay",
}


def from_format_1(manifest: Any, store: Any) -> dict[str, Any]:
    """Returns contents with their arrays in place. Records keep the names that format 1 had."""
    old = _plain(manifest, store)
    if (fit := old["record"]) is None:
        return {"fit": None}
    # Rows were hashed from a start that depended on how their fields printed.
    printed = [", ".join(f"{k}={v!r}" for k, v in f.items()) for f in fit["encoder"]["fields"]]
    salt = zlib.crc32(f"[{', '.join(f'Field({text})' for text in printed)}]".encode())
    identity = Identity(fit["fingerprint"], False, salt, None)
    if fit["row_hashes"] is not None:
        identity = Identity.of_hashes(fit["row_hashes"], None, True, salt)
    fit |= {"identity": dataclasses.asdict(identity), "evidence": None}
    if fit["set_aside"] is not None:
        fit["set_aside"] = identity.places(fit["set_aside"])
    calibration, report = fit["calibration"], fit["report"]
    within = [np.arange(1, len(scores) + 1) for scores in calibration["scores"]]
    calibration |= {"bounds": calibration["scores"], "within": within}
    if fit["cross_validated"]:
        clean = 1 - report["flags"].sum(axis=0) / np.isfinite(report["scores"]).sum(axis=0)
        fit["evidence"] = {"calibration": calibration, "clean": clean, "fitted": None}
    # Keras wrote the rest beside this entry, and has no public way to reach another one.
    root = store._h5_entry_path
    network: dict[str, Array] = {}
    for n, block in enumerate(fit["selection"]["blocks"]):
        path = posixpath.join(root, f"layers/ensemble/blocks/perceptrons{f'_{n}' if n else ''}")
        names = _VARIABLES.get(block["family"], "").split()
        network |= {f"{n}.{k}": v for k, v in zip(names, _numbered(store, path), strict=True)}
    state = _numbered(store, posixpath.join(root, "optimizer"))
    rate = float(state[1]) if len(state) > 1 and state[1].ndim == 0 else None
    rates = dict.fromkeys(("given", "left"), "auto" if old["default_optimizer"] else rate)
    rest = {"network": network, "xi": old["xi"], "optimizer": state, "rates": rates}
    return {"fit": fit, "trainable_first": True, **rest}


def _plain(value: Any, store: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item, store) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return np.array(store[value["array"]]).view(value["dtype"])
    if "objects" in value:
        return np.fromiter(value["objects"], object)
    return {k: _plain(v, store) for k, v in value["dict" if "dict" in value else "fields"].items()}


def _numbered(store: Any, path: str) -> list[Array]:
    entry = store.get(path)
    return [np.array(entry[str(number)]) for number in range(len(entry.keys()))]
