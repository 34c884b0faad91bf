"""How much each column matters, by a model that adds up one shrunken effect for each column."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from keras_artl.arrays import Array
from keras_artl.maths import robust

_BINS, _SWEEPS = 12, 20
_MOST_ROWS, _MOST_VALUES, _FEWEST_ROWS = 5000, 1_000_000, 300
# In robust sd: a residual counts up to here, so that wrong targets sway the effects little.
_LARGEST = 4.0


class Variances(NamedTuple):
    """Of each column's effect, over the rows and over its levels. Shaped (columns, outputs)."""

    by_row: Array
    by_level: Array
    residuals: Array


def spaced(rows: int, width: int) -> Array:
    """Returns as many evenly spaced rows as a quick additive fit can afford."""
    most = np.clip(_MOST_VALUES // width, _FEWEST_ROWS, _MOST_ROWS)
    return np.linspace(0, rows - 1, min(rows, most)).astype(int)


def binned(x: Array) -> Array:
    """Numbers each column's values by their quantile. A value that many rows hold has a bin."""
    codes = np.empty(x.shape, np.int64)
    edges = np.quantile(x, np.arange(1, _BINS) / _BINS, axis=0, method="lower")
    for column, own in enumerate(map(np.unique, edges.T)):
        piles = own[(edges[:, column] == own[:, None]).sum(axis=1) > 1]
        codes[:, column] = np.searchsorted(own, x[:, column]) + np.searchsorted(
            piles, x[:, column], "right"
        )
    return codes


def variances(codes: Array, y: Array, counted: Array) -> Variances:
    """Fits the effects.

    Each effect is random, with a variance that is estimated as it goes. So a column gains nothing
    from having many levels. All the columns move at once, which shares credit among the correlated.

    Args:
        codes: Whole numbers from 0, shaped (rows, columns).
        y: The targets, shaped (rows, outputs).
        counted: Which of them count.
    """
    rows, columns = codes.shape
    sizes = codes.max(axis=0) + 1
    firsts, owner = np.cumsum(sizes) - sizes, np.repeat(np.arange(columns), sizes)
    cells = (np.ones(codes.size), (codes + firsts).ravel(), np.arange(rows + 1) * columns)
    design = csr_array(cells, (rows, sizes.sum()))
    counts, total = design.T @ (1.0 * counted), np.maximum(counted.sum(axis=0), 1)
    pairs = zip(y.T, counted.T, strict=True)
    centre, spread = np.array([robust.centre_and_scale(z[own]) for z, own in pairs]).T
    y = np.where(counted, (y - centre) / spread, 0)
    effects, prior = np.zeros(counts.shape), np.full((columns, y.shape[1]), 1 / columns)
    fitted, noise = np.zeros(y.shape), np.ones(y.shape[1])
    for _ in range(_SWEEPS):
        reach = _LARGEST * np.sqrt(noise)
        residuals = np.clip(y - fitted, -reach, reach) * counted
        fitted += (middle := residuals.sum(axis=0) / total)
        residuals -= middle * counted
        deviations = np.abs(residuals).sum(axis=0) / total
        noise = np.pi / 2 * deviations**2 + 1e-6
        ridge = noise / prior[owner]
        slope = design.T @ residuals - ridge * effects
        step = slope / (counts + ridge)
        change = design @ step
        curvature = np.sum(counted * change**2, axis=0) + np.sum(ridge * step**2, axis=0)
        length = np.sum(slope * step, axis=0) / (curvature + 1e-300)
        effects, fitted = effects + length * step, fitted + length * change
        # The effects that each column would take if it alone could move.
        alone = effects + (1 - length) * step
        squares, freedom = (
            np.add.reduceat(a, firsts) for a in (alone**2, counts / (counts + ridge))
        )
        prior = (squares + noise / total) / (freedom + 1)
    effects -= (np.add.reduceat(counts * effects, firsts) / total)[owner]
    squares = (effects**2 + noise / (counts + ridge)) * spread**2
    by_row, by_level = (
        np.add.reduceat(w * squares, firsts) / np.maximum(np.add.reduceat(w, firsts), 1)
        for w in (counts, 1.0 * (counts > 0))
    )
    return Variances(by_row, by_level, residuals * spread)
