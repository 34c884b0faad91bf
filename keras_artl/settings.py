"""The arguments of `ARTLModel` and of its `fit`, checked once."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import keras
import numpy as np

from keras_artl.limits import MAX_ORDER, check_count, check_number


@dataclass(frozen=True)
class Settings:
    """What the user fixed. `None` stands for "auto"."""

    strength: float | None = None
    keep: float | None = None
    order: int | None = None
    power: float | None = None
    max_keep: float = 1.0
    samples: int = 16
    domain: list[Any] | None = None
    bounds: list[Any] | None = None
    standardize: bool | str | None = None
    trainable_xi: bool = False
    save_report: bool = False
    seed: int | None = None

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> Settings:
        """Picks the settings out of a call's arguments, or says which is wrong."""
        given = {field.name: arguments[field.name] for field in fields(cls)}
        fixed = {k: v for k, v in given.items() if not (isinstance(v, str) and v == "auto")}
        for name, low, high in (("strength", 0, np.inf), ("keep", 0.5, 1), ("power", 1, np.inf)):
            if name in fixed:
                fixed[name] = check_number(name, fixed[name], low, high)
        fixed["max_keep"] = check_number("max_keep", given["max_keep"], fixed.get("keep", 0.5), 1)
        for name, high in (("order", MAX_ORDER), ("samples", 100_000)):
            if name in fixed:
                fixed[name] = check_count(name, fixed[name], 1, high)
        named = isinstance(scaling := given["standardize"], str) and scaling in ("auto", "targets")
        for name in ("trainable_xi", "save_report", *["standardize"] * (not named)):
            if not isinstance(given[name], bool | np.bool_):
                more = "'auto', 'targets', " * (name == "standardize")
                raise ValueError(
                    f"`{name}` must be {more}True or False. Received: {given[name]!r}."
                )
            fixed[name] = bool(given[name])
        if given["seed"] is not None:
            fixed["seed"] = check_count("seed", given["seed"], 0, 2**63 - 1)
        if given["domain"] is not None:
            fixed["domain"] = _corners(given["domain"])
        if "bounds" in fixed:
            fixed["bounds"] = _bounds(given["bounds"])
        return cls(**fixed)

    @property
    def searches(self) -> bool:
        """Whether `fit` cross-validates anything."""
        return self.strength is None or self.keep is None

    @property
    def premises(self) -> dict[str, Any]:
        """Those that shape a fit's scaling, so that it cannot be continued under others."""
        return {"standardize": self.standardize, "bounds": self.bounds}

    def accepts(self, premises: dict[str, Any]) -> bool:
        """Says whether a fit under these `premises` can go on. "auto" accepts any scaling."""
        return self.bounds == premises["bounds"] and self.standardize in (
            None,
            premises["standardize"],
        )

    def bounds_of(self, output: int) -> tuple[float, float] | None:
        """Returns the floor and the ceiling that the user stated for an output, if any."""
        if self.bounds is None:
            return None
        low, high = (end[output] if isinstance(end, list) else end for end in self.bounds)
        return -np.inf if low is None else low, np.inf if high is None else high

    def check_outputs(self, outputs: int) -> None:
        """Refuses `bounds` for another number of outputs."""
        if any(isinstance(end, list) and len(end) != outputs for end in self.bounds or []):
            raise ValueError(f"`bounds` must suit {outputs} output(s). Received: {self.bounds}.")

    def drawn_seed(self) -> int:
        """Returns the seed. Without one, `keras.utils.set_random_seed` decides, through NumPy."""
        return np.random.randint(2**31) if self.seed is None else self.seed  # noqa: NPY002

    def config(self) -> dict[str, Any]:
        """Returns the arguments as the user would write them."""
        automatic = ("strength", "keep", "order", "power", "bounds", "standardize")
        return {k: "auto" if v is None and k in automatic else v for k, v in vars(self).items()}


@dataclass
class FitOptions:
    """The arguments of `fit` that are not data. Each means what it means in Keras."""

    batch_size: int | None = None
    epochs: int | None = None
    verbose: Any = "auto"
    callbacks: Any = None
    shuffle: bool = True
    initial_epoch: int = 0
    validation_batch_size: int | None = None
    validation_freq: Any = 1

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> FitOptions:
        """Picks the options out of a call's arguments, or says which is wrong."""
        refuse(class_weight=arguments["class_weight"])
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        self.callbacks = keras.tree.flatten(self.callbacks) if self.callbacks else []
        if any(isinstance(c, type) or not hasattr(c, "set_model") for c in self.callbacks):
            raise TypeError(
                "`callbacks` must be Keras callbacks, such as `EarlyStopping()` with its brackets. "
                f"Received: {self.callbacks}."
            )
        for name, least in (("batch_size", 1), ("validation_batch_size", 1), ("epochs", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name), least))
        self.initial_epoch = check_count("initial_epoch", self.initial_epoch, 0)
        if not isinstance(self.validation_freq, list):
            check_count("validation_freq", self.validation_freq, 1)

    def validates(self, epoch: int) -> bool:
        """Says whether validation follows this epoch, counted from zero."""
        if isinstance(self.validation_freq, list):
            return epoch + 1 in self.validation_freq
        return bool((epoch + 1) % self.validation_freq == 0)


def refuse(**arguments: object) -> None:
    """Refuses those of Keras's arguments that would otherwise be ignored."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"`ARTLModel` does not take `{name}`: it predicts numbers, and finds "
                f"their shapes from the data. Received: {name}={value!r}."
            )


def _bounds(bounds: Any) -> list[Any]:
    try:
        low, high = (np.array(end, np.float64) for end in bounds)
        valid = max(low.ndim, high.ndim) < 2 and not np.any(
            (low >= high) | (low == np.inf) | (high == -np.inf)
        )
    except TypeError, ValueError:
        valid = False
    if not valid or isinstance(bounds, str):
        raise ValueError(
            "`bounds` must be 'auto' or (lower, upper), with lower < upper. Each is a number, "
            f"None, or a list of those with one for each output. Received: {bounds!r}."
        )
    return [np.ma.masked_invalid(end).tolist() for end in (low, high)]


def _corners(domain: Any) -> list[Any]:
    try:
        lower, upper = (np.asarray(corner, np.float64) for corner in domain)
        valid = bool(np.all(np.isfinite(upper - lower) & (lower <= upper)))
    except TypeError, ValueError:
        valid = False
    if not valid:
        raise ValueError(
            f"`domain` must be (lower, upper), finite, with lower <= upper. Received: {domain!r}."
        )
    return [lower.tolist(), upper.tolist()]
