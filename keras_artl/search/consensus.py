"""Finds flagged rows that are structure which the fit has not reached yet."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import bdtrc

from keras_artl.arrays import Array

_NEIGHBOURS = 10
_MOST_FEATURES = 12
_FARTHEST, _AGREEMENT = 30.0, 0.6
# In noise sd. Two readings of one value differ by √2 of them, and nine times in ten by 2.3
# at most. Where good neighbours often differ by more, a likeness may be chance.
_SAME, _DENSE = 2.5, 3.5
_CHAIN_NEIGHBOURS, _PROBES = 4, 200


def agreeing(x: Array, y: Array, residuals: Array, flagged: Array, spread: float) -> Array:
    """Returns the flagged rows that crowd together beyond chance, and have similar targets.

    Wrong readings fall at random among the good ones, while a narrow peak that the fit has missed
    leaves a patch in which nearly every row is flagged on one side.
    """
    x = x.reshape(len(x), -1)
    found = np.zeros(len(y), bool)
    if x.shape[1] > _MOST_FEATURES or len(y) <= 3 * _NEIGHBOURS or not flagged.any():
        return found
    _, value, repeats = np.unique(y, return_inverse=True, return_counts=True)
    sentinel = repeats[value] > max(_NEIGHBOURS / 2, 0.01 * len(y))
    plausible = flagged & ~sentinel & (np.abs(residuals) < _FARTHEST * spread)
    tree = KDTree(x)
    for side in (plausible & (residuals < 0), plausible & (residuals > 0)):
        rows = np.flatnonzero(side)
        near = tree.query(x[rows], _NEIGHBOURS + 1, eps=0.2)[1]
        chance = bdtrc(side[near[:, 1:]].sum(1) - 1, _NEIGHBOURS, side.mean())
        gaps = np.median(np.abs(y[near[:, 1:5]] - y[rows, None]), axis=1) / (_AGREEMENT * spread)
        patch = near[(gaps < 1) & side[near[:, :7]].all(1) & (chance * len(rows) < 0.05)]
        # A mistake may fall inside the patch, but it does not resemble its neighbours.
        found[rows] = np.isin(rows, patch) & (gaps < 2)
    return found


def continuing(x: Array, y: Array, expected: Array, flagged: Array, sd: Array) -> Array:
    """Returns the far flagged rows that a chain of like neighbours links to the good ones.

    A held-out row beside a jump may be predicted on its other side. Once that row is flagged, the
    fitted jump moves on, and takes the next. Neighbours can vouch only where rows are dense.
    """
    good, far = ~flagged, np.flatnonzero(flagged & (np.abs(y - expected) > 2 * _SAME * sd))
    if x.shape[1] > _MOST_FEATURES or good.sum() <= 3 * _NEIGHBOURS or len(far) == 0:
        return np.zeros_like(flagged)
    rows = np.r_[far, np.flatnonzero(good)[:: 1 + good.sum() // _PROBES]]
    near = KDTree(x).query(x[rows], _CHAIN_NEIGHBOURS + 1, eps=0.2)[1]
    gaps = np.abs(y[near] - y[rows, None]) / (sd[rows, None] + 1e-100)
    usual = gaps[good[rows, None] & good[near] & (near != rows[:, None])]
    if len(usual) and np.quantile(usual, 0.9) < _DENSE:
        while (joined := (good[near] & (gaps < _SAME)).any(1) & ~good[rows]).any():
            good[rows[joined]] = True
    return np.asarray(good & flagged)
