"""The scales on which a target's noise can be even: from plain to logarithmic."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.maths.either import clip, library

# So small a power is a logarithm, with no case of its own.
LOGARITHM = 1e-6


@dataclass(frozen=True, eq=False)
class Warp:
    """g(y) = sign(u)((1 + |u|)^p − 1)/p, with u = (y − origin)/knee and p the `power`.

    Below `low` and above `high` it goes on as a straight line. Each field is a number, or an
    array with one for each output. The methods take float64 arrays or tensors alike.
    """

    origin: Any
    knee: Any
    power: Any = 1.0
    low: Any = -np.inf
    high: Any = np.inf

    @property
    def plain(self) -> bool:
        """Whether g is known to be a straight line, which is much quicker."""
        return isinstance(self.power, float) and self.power == 1

    def __call__(self, y: Any) -> Any:
        if self.plain:
            return (y - self.origin) / self.knee
        xp, inside = library(y), clip(y, self.low, self.high)
        u = (inside - self.origin) / self.knee
        curved = xp.sign(u) * xp.expm1(self.power * xp.log1p(xp.abs(u))) / self.power
        return curved + (y - inside) * self.slope(y)

    def slope(self, y: Any) -> Any:
        """Returns g′(y)."""
        if self.plain:
            return library(y).sign(y) * 0 + 1 / self.knee
        u = (clip(y, self.low, self.high) - self.origin) / self.knee
        return (1 + library(y).abs(u)) ** (self.power - 1) / self.knee

    def inverse(self, z: Any) -> Any:
        """Returns the y at which g is `z`."""
        if self.plain:
            return self.origin + self.knee * z
        xp = library(z)
        # Finite stand-ins for infinite ends, at which g itself is not defined.
        inside = clip(z, *(self(clip(end, -1e290, 1e290)) for end in (self.low, self.high)))
        size = xp.expm1(xp.log1p(self.power * xp.abs(inside)) / self.power)
        y = self.origin + self.knee * xp.sign(inside) * size
        return y + (z - inside) / self.slope(y)

    @classmethod
    def joined(cls, warps: list[Warp]) -> Warp | None:
        """Returns one warp for a table whose columns have these, unless all are plain."""
        table: Array = np.array([[w.origin, w.knee, w.power, w.low, w.high] for w in warps])
        return None if all(warp.plain for warp in warps) else cls(*table.T)
