"""Tells the outliers of one output from its noise."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.diagnostics.noise import Noise
from keras_artl.maths import mixture, robust

# In units of y's spread: below this a residual is the optimizer's error, not the data's.
_LEAST_NOISE, _LEAST_OUTLIER = 1e-4, 0.02
_GROSS = 0.7
_DIRTY_SHARE, _DIRTY_CUTOFF, _CLEAN_CUTOFF = 0.03, 3.7, 6.0
_NOISIEST_GROUP, _SMALLEST_GROUP, _MOST_GROUPS = 0.4, 10, 200
_SHORTEST_RUN = 4
_STUCK_SCORE = 1.5


@dataclass(frozen=True, eq=False)
class Judge:
    """The noise of one output, and how far below or above expectation an outlier lies.

    Attributes:
        noise: The local noise sd.
        low: The cutoff below the expected value, in noise sd; negative.
        high: The cutoff above it.
        low_reach: How much skewed noise stretches any fixed cutoff below; like `high_reach`.
        least: The smallest residual that can be an outlier, in standardised units.
        gross: A residual this large, in the same units, is an outlier beyond `gross_cutoff`,
            however heavy the tails of the noise seem: such tails may be outliers of many sizes.
        gross_cutoff: In noise sd; lower where gross residuals are common.
    """

    noise: Noise
    low: float
    high: float
    low_reach: float
    high_reach: float
    least: float
    gross: float
    gross_cutoff: float

    @classmethod
    def fit(cls, x: Array, y: Array, expected: Array) -> "Judge":
        """Learns from rows that may be dirty, best with predictions that did not see them."""
        residuals = y - expected
        rough = _first_scale(residuals)
        spread = max(float(np.std(expected)), rough, 1e-2)
        least, gross = _LEAST_NOISE * spread, _GROSS * spread
        local = np.minimum(_group_scales(x, expected, residuals), _NOISIEST_GROUP * spread)
        clean = np.abs(residuals) <= 4 * np.maximum(local, max(rough, least))
        for _ in range(4):
            noise = Noise.fit(x[clean], expected[clean], residuals[clean], least)
            sd = noise(tf.constant(x), tf.constant(expected)).numpy()
            cutoffs = mixture.cutoffs(residuals / sd)
            judge = cls(noise, *cutoffs, _LEAST_OUTLIER * spread, gross, _DIRTY_CUTOFF)
            if judge._is_gross(residuals, sd).mean() <= _DIRTY_SHARE:
                judge = replace(judge, gross_cutoff=_CLEAN_CUTOFF)
            before, clean = clean, ~judge.flags(residuals, sd)
            # A fit that has broken down can leave too few clean rows to learn from.
            if np.mean(before != clean) < 0.002 or clean.mean() < 0.25:
                break
        return judge

    def sd(self, x: Array | tf.Tensor, expected: Array) -> Array:
        """Returns the noise sd at each row."""
        return np.asarray(self.noise(tf.convert_to_tensor(x), tf.constant(expected)))

    def flags(self, residuals: Array, sd: Array, cap: float = np.inf) -> Array:
        """Says which residuals lie beyond the cutoffs, or beyond `cap` sd."""
        sizes = np.abs(residuals)
        beyond = (residuals < self.low * sd) | (residuals > self.high * sd)
        beyond |= sizes > cap * self._reach(residuals) * sd
        return self._is_gross(residuals, sd) | (beyond & (sizes > self.least))

    def _is_gross(self, residuals: Array, sd: Array) -> Array:
        edge = self.gross_cutoff * self._reach(residuals) * sd
        return np.abs(residuals) > np.maximum(self.gross, edge)

    def _reach(self, residuals: Array) -> Array:
        return np.where(residuals < 0, self.low_reach, self.high_reach)

    def stuck(self, runs: Array, residuals: Array, sd: Array) -> Array:
        """Flags the whole of each of `stuck_runs` that the expected values do not follow."""
        scores = np.minimum(np.abs(residuals) / np.maximum(sd, self.least), 5)
        stuck = np.bincount(runs + 1, scores**2) > _STUCK_SCORE**2 * np.bincount(runs + 1)
        return np.asarray(stuck[runs + 1] & (runs >= 0))


def stuck_runs(y: Array) -> Array:
    """Numbers each suspicious run of equal targets, and gives -1 to other rows. Shaped like `y`.

    A run is suspicious when it is too long for chance, given how common its value is elsewhere.
    Runs are expected, and so ignored, in a sorted target and in one that mostly moves in steps.
    """
    return np.stack([_runs(column) for column in y.T], axis=1)


def _runs(y: Array) -> Array:
    changes = np.diff(y)
    run = np.concatenate([[0], np.cumsum(changes != 0)])
    length = np.bincount(run)[run]
    if length.max() < _SHORTEST_RUN or not ((changes > 0).any() and (changes < 0).any()):
        return np.full(len(y), -1)
    _, value, counts = np.unique(y, return_inverse=True, return_counts=True)
    elsewhere = (counts[value] - length) / len(y)
    suspicious = (length >= _SHORTEST_RUN) & (len(y) * elsewhere ** (length - 1) < 0.01)
    # A reading held at the very edge of the range is saturation, which is to be learned.
    suspicious &= (y > np.nanmin(y)) & (y < np.nanmax(y))
    return np.where(suspicious & (suspicious.mean() < 0.45), run, -1)


def _group_scales(x: Array, expected: Array, residuals: Array) -> Array:
    """Returns the largest scale among each row's groups: fifths of `expected`, and 0/1 features.

    Where most rows are exact, or a few lack a feature, the noisy ones would otherwise all be left
    out of the first fit of the noise, and so be flagged.
    """
    ones = x.reshape(len(x), -1) == 1
    binary = (ones | (x.reshape(ones.shape) == 0)).all(axis=0)
    groups = [np.flatnonzero(column) for column in ones.T[binary][:_MOST_GROUPS]]
    scales = np.zeros(len(x))
    for rows in (*groups, *np.array_split(np.argsort(expected), 5)):
        if len(rows) >= _SMALLEST_GROUP:
            scales[rows] = np.maximum(scales[rows], _first_scale(residuals[rows]))
    return scales


def _first_scale(residuals: Array) -> float:
    """Returns a scale that holds with almost half the rows wrong, by trimming twice."""
    sizes = np.abs(residuals)
    rough = robust.MAD_TO_SD * np.quantile(sizes, 0.5, method="lower")
    return float(robust.MAD_TO_SD * np.median(sizes[sizes <= 3 * rough]))
