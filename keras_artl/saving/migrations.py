"""Turns the contents of earlier formats into those of the present one."""

import dataclasses
import posixpath
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import usual
from keras_artl.data.identity import Identity
from keras_artl.families.learner import Plan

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
    _add_limits(report, calibration["judges"])
    if labels := report["labels"]:
        labels["dtypes"] = [None] * len(labels["levels"])
    scalings = zip(fit["targets"]["centre"], fit["targets"]["scale"], strict=True)
    calibration["judges"] = [
        _judge(j, *s) for j, s in zip(calibration["judges"], scalings, strict=True)
    ]
    scaled = bool(fit["targets"]["centre"].any() or (fit["targets"]["scale"] != 1).any())
    fit["premises"] = {"standardize": scaled, "bounds": None}
    fit["plan"] = dataclasses.asdict(Plan([scaled] * 2))
    fit["targets"] |= {"warp": None, "bounds": None, "emphasis": 1.0, "doubt": None}
    _add_reach(fit["encoder"])
    fit["usual"] = list(_usual(fit["encoder"]))
    fit["selection"]["targets"] = []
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


def _judge(old: dict[str, Any], centre: float, scale: float) -> dict[str, Any]:
    """Symmetric noise on the plain scale, with the same σ, so that intervals stay as they were."""
    noise = old["noise"]
    # The level had the same number, but was not always there. The features came one place earlier.
    covariates = np.r_[0, noise["covariates"] + (noise["covariates"] > 0)]
    knots = np.vstack([np.zeros(6), noise["knots"]])
    slopes = np.r_[np.zeros(5), noise["slopes"]].reshape(-1, 5)
    return {
        "support": {
            "step": 0,
            "offset": 0,
            "floor": -np.inf,
            "ceiling": np.inf,
            "stated": [False] * 2,
            "piled": [False] * 2,
        },
        "warp": {"origin": centre, "knee": scale, "power": 1.0, "low": -np.inf, "high": np.inf},
        "noise": noise
        | {"covariates": covariates, "knots": knots, "slopes": slopes, "shifts": np.zeros(7)},
        "mixture": {
            "unit": 1.0,
            "swaps": 0.0,
            "span": 1.0,
            "dropouts": [0.0, 0.0],
            "tail": 15.0,
            "skew": 0.0,
            "strays": 0.01,
            "lumps": np.array([[0, 2.0, 1]] * 2),
        },
        "least": old["least"],
    }


def _add_reach(encoder: dict[str, Any]) -> None:
    """Format 1 read far values as missing, and let other inputs run on almost without a limit."""
    lower, upper = encoder["lower"], encoder["upper"]
    none, room = np.zeros((2, len(lower))), np.full(len(lower), 1e6)
    reach = {"lower": lower, "upper": upper, "gaps": none, "groups": none, "company": none}
    encoder |= {"reach": reach | {"room": room}, "codes": False}
    for field in encoder["fields"]:
        field |= {"rows": 1, "form": None}


def _usual(encoder: dict[str, Any]) -> Iterator[Array]:
    """Format 1 kept no quantiles, so numbers are taken to be even on each side of their centre."""
    shares, first = usual.SHARES[:, None], 0
    lower, upper = (encoder["centre"] + encoder["scale"] * encoder[k] for k in ("lower", "upper"))
    centre = np.clip(encoder["centre"], lower, upper)
    numbers = centre + (2 * shares - 1) * np.where(shares < 0.5, centre - lower, upper - centre)
    for field in encoder["fields"]:
        if field["kind"] == "category":
            places = np.searchsorted(np.cumsum(field["shares"]), usual.SHARES)
            yield np.array([*field["levels"], ""], object)[places]
        else:
            width = (field["shape"] or [1])[-1]
            yield numbers[:, first : first + width].ravel()
            first += width + 2 * len(field["cycles"])


def _add_limits(report: dict[str, Any], judges: list[dict[str, Any]]) -> None:
    """Format 1 had only flags and cutoffs, so its probabilities are 0 and 1."""
    residuals, flags = report["observed"] - report["expected"], report["flags"]
    with np.errstate(invalid="ignore"):
        sd = np.abs(residuals) / report["scores"]
    report |= {
        "probabilities": flags.astype(np.float32),
        "deviations": np.copysign(report["scores"], residuals),
        "unfamiliar": np.zeros(len(flags), bool),
        "codes": flags * np.where(residuals > 0, 1, 2),
    }
    for name, side in (("lower", "low"), ("upper", "high")):
        report[name] = report["expected"] + sd * [judge[side] for judge in judges]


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
