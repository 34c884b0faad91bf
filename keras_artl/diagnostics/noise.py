"""How large the noise is at each input."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array

_LEVELS = (0.0, 0.2, 0.5, 0.8, 0.95, 1.0)
_MOST_COVARIATES = 4
_SCREENED = 30
_ROWS = 5000
_RIDGE = 1.0
# The mean of |z| for a standard normal z, and where the fit below clips its multiples.
_MEAN_SIZE, _CLIP = 0.7978845608, 4.0


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise sd of one output: the exponential of a sum of piecewise-linear functions.

    The candidates for these are the expected value, as covariate 0, and the features. A covariate
    enters only when the residuals clearly call for it, so even noise gets one constant.
    """

    covariates: Array
    knots: Array
    slopes: Array
    level: float

    @classmethod
    def fit(cls, x: Array, expected: Array, residuals: Array, least: float) -> "Noise":
        """Fits the sizes of clean `residuals`, taking none as smaller than `least`."""
        rows = np.linspace(0, len(x) - 1, min(len(x), _ROWS)).astype(int)
        table = np.column_stack([expected[rows], x[rows].reshape(len(rows), -1)])
        sizes = np.maximum(np.abs(residuals[rows]), least)
        candidates = _screen(table, sizes)
        knots = np.quantile(table[:, candidates], _LEVELS, axis=0).T
        ramps = _ramps(tf.constant(table[:, candidates]), knots).numpy()
        centred = (ramps - ramps.mean(0)).transpose(1, 0, 2)
        inverses = np.linalg.inv(
            centred.swapaxes(1, 2) @ centred + _RIDGE * np.eye(len(knots.T) - 1)
        )
        chosen: list[int] = []
        while True:
            design = ramps[:, chosen].reshape(len(rows), -1)
            level, slopes, excess = _log_linear(design, sizes)
            gradients = excess @ centred
            # A score test: each statistic is chi-squared, with five degrees, under even noise.
            scores = np.einsum("ci,cij,cj->c", gradients, inverses, gradients)
            scores /= max(excess.var(), 0.3)
            scores[chosen] = 0
            if len(chosen) == _MOST_COVARIATES or scores.max() < 15 + 2 * np.log(len(table.T)):
                level -= np.log(_MEAN_SIZE)
                return cls(candidates[chosen], knots[chosen], slopes, float(level))
            chosen.append(int(scores.argmax()))

    def __call__(self, x: tf.Tensor, expected: tf.Tensor) -> tf.Tensor:
        """Returns the sd at each row, in float64."""
        flat = tf.reshape(x, [-1, x.shape[1:].num_elements()])
        logs = tf.zeros_like(expected, tf.float64) + self.level
        if len(self.covariates):
            picked = [flat[:, c - 1] if c else expected for c in self.covariates.tolist()]
            ramps = _ramps(tf.stack([tf.cast(v, tf.float64) for v in picked], 1), self.knots)
            logs += tf.reduce_sum(ramps * self.slopes.reshape(len(picked), -1), [1, 2])
        return tf.exp(logs)


def _ramps(values: tf.Tensor, knots: Array) -> tf.Tensor:
    """Returns, for each gap between knots, a ramp from 0 to 1 across it."""
    widths = np.diff(knots)
    slopes = np.divide(1, widths, out=np.zeros_like(widths), where=widths > 0)
    return tf.clip_by_value(
        (tf.cast(values, tf.float64)[:, :, None] - knots[:, :-1]) * slopes, 0, 1
    )


def _screen(table: Array, sizes: Array) -> Array:
    """Returns the expected value and the features that are most related to the sizes."""
    centred, logs = table - table.mean(0), np.log(sizes)
    related = np.abs((logs - logs.mean()) @ centred) / (centred.std(0) + 1e-300)
    related[0] = np.inf
    return np.sort(np.argsort(-related)[:_SCREENED])


def _log_linear(design: Array, sizes: Array) -> tuple[float, Array, Array]:
    """Fits log E|r| by Fisher scoring. Returns the level, the slopes and each row's excess."""
    means = design.mean(0)
    centred = design - means
    inverse = np.linalg.inv(centred.T @ centred + _RIDGE * np.eye(len(means)))
    level, slopes = float(np.log(np.quantile(sizes, 0.6))), np.zeros(len(means))
    for _ in range(25):
        excess = np.minimum(sizes * np.exp(-level - centred @ slopes), _CLIP) - 1
        level += float(excess.mean())
        slopes = slopes + inverse @ (centred.T @ excess - _RIDGE * slopes)
    return level - float(means @ slopes), slopes, excess
