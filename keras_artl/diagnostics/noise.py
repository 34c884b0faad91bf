"""Where the noise is centred, and how large it is, at each input."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.maths.either import clip, library

LEVEL, WEIGHT, FEATURES = 0, 1, 2


@dataclass(frozen=True, eq=False)
class Noise:
    """The centre and the σ of one output's noise, on its warped scale.

    log σ is a sum of piecewise-linear functions of a few covariates. The centre differs from the
    warped expected value where the noise is skewed or cut off, because that value is a mean.

    Attributes:
        covariates: `LEVEL` is the warped expected value, `WEIGHT` the logarithm of the
            `sample_weight`, and the features count from `FEATURES`. The first is always the level.
        knots: Each covariate's, shaped (covariates, ramps + 1).
        slopes: How far log σ rises across each ramp.
        level: log σ below all the ramps.
        shifts: The centre's offset: a constant, a multiple of σ, and a rise across each ramp of
            the level.
    """

    covariates: Array
    knots: Array
    slopes: Array
    level: float
    shifts: Array

    def __call__(self, x: Any, level: Any, weight: Any = None) -> tuple[Any, Any]:
        """Returns the centre and σ. It takes float64 arrays or tensors, with `x` as a table."""
        rises = []
        for c, knots in zip(self.covariates.tolist(), self.knots, strict=True):
            values = (level, weight)[c] if c < FEATURES else x[:, c - FEATURES]
            # A row without a weight gets the median one.
            rises.append(ramps(0 * level + knots[2] if values is None else values, knots))
        logs: Any = sum(
            rise @ slope[:, None] for rise, slope in zip(rises, self.slopes, strict=True)
        )
        sd = library(level).exp(self.level + logs[:, 0])
        shift = self.shifts[0] + self.shifts[1] * sd + (rises[0] @ self.shifts[2:, None])[:, 0]
        return level + shift, sd


def ramps(values: Any, knots: Array) -> Any:
    """Returns, for each gap between knots, a ramp from 0 to 1 across it."""
    widths = np.diff(knots)
    slopes = np.divide(1, widths, out=np.zeros_like(widths), where=widths > 0)
    return clip((values[..., None] - knots[..., :-1]) * slopes, 0.0, 1.0)
