"""The arguments of `ARTLModel`, checked."""

from dataclasses import dataclass
from typing import Any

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
    standardize: bool = True
    trainable_xi: bool = False
    seed: int | None = None

    @classmethod
    def checked(cls, **given: Any) -> "Settings":
        """Returns the settings, or says which argument is wrong."""
        fixed = {k: v for k, v in given.items() if not (isinstance(v, str) and v == "auto")}
        for name, low, high in (("strength", 0, np.inf), ("keep", 0.5, 1), ("power", 1, np.inf)):
            if name in fixed:
                fixed[name] = check_number(name, fixed[name], low, high)
        fixed["max_keep"] = check_number("max_keep", given["max_keep"], fixed.get("keep", 0.5), 1)
        for name, high in (("order", MAX_ORDER), ("samples", 100_000)):
            if name in fixed:
                fixed[name] = check_count(name, fixed[name], 1, high)
        for name in ("standardize", "trainable_xi"):
            if not isinstance(given[name], bool | np.bool_):
                raise ValueError(f"`{name}` must be True or False. Received: {given[name]!r}.")
            fixed[name] = bool(given[name])
        if given["seed"] is not None:
            fixed["seed"] = check_count("seed", given["seed"], 0, 2**63 - 1)
        if given["domain"] is not None:
            fixed["domain"] = _corners(given["domain"])
        return cls(**fixed)

    @property
    def searches(self) -> bool:
        """Whether `fit` cross-validates anything."""
        return self.strength is None or self.keep is None

    def config(self) -> dict[str, Any]:
        """Returns the arguments as the user would write them."""
        automatic = ("strength", "keep", "order", "power")
        return {k: "auto" if v is None and k in automatic else v for k, v in vars(self).items()}


def _corners(domain: Any) -> list[Any]:
    try:
        lower, upper = (np.asarray(corner, np.float64) for corner in domain)
        valid = bool(np.all(np.isfinite(upper - lower) & (lower <= upper)))
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            f"`domain` must be (lower, upper), finite, with lower <= upper. Received: {domain!r}."
        )
    return [lower.tolist(), upper.tolist()]
