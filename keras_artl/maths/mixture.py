"""Finds where noise ends and outliers begin, from the distribution of the scores."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from keras_artl.arrays import Array

LOWEST_CUTOFF, HIGHEST_CUTOFF = 2.5, 20.0
_FARTHEST = 1e4
_HALF_EDGES = np.concatenate([np.linspace(0, 3, 16)[:-1], np.geomspace(3, _FARTHEST, 110)])
_EDGES = np.concatenate([-_HALF_EDGES[:0:-1], _HALF_EDGES])
_CENTRES = (_EDGES[1:] + _EDGES[:-1]) / 2
_TAILS = (3.0, 5.0, 10.0, 40.0)
_NEAREST_LUMP, _NARROWEST_LUMP = 4.5, 0.3
_SMALLEST_LUMP = 4
_CLEAR_SKEW, _MOST_SKEW = 2.2, 8.0
# Keeping a wrong row costs more than losing a good one, so the bar is below even odds.
_DOUBT = 0.7


class Cutoffs(NamedTuple):
    """The scores, below zero and above, past which a row is likely to be wrong.

    Where the noise is clearly skewed, `low_reach` or `high_reach` says how many times further than
    normal noise its long side reaches. Otherwise both are 1.
    """

    low: float
    high: float
    low_reach: float
    high_reach: float


def cutoffs(scores: Array) -> Cutoffs:
    """Returns where noise ends on each side.

    The scores are fitted, by expectation maximisation, as a mixture of three parts:

    - noise: Student's t with a scale for each side, so that heavy and skewed tails stay noise;
    - strays: spread evenly over the orders of magnitude;
    - on each side a lump of outliers, kept only if they pay for their parameters. They find
      outliers that are many and close, which a heavy tail would otherwise absorb.
    """
    counts = np.histogram(np.clip(scores, -_FARTHEST, _FARTHEST), _EDGES)[0]
    grid = np.array([(tail, lump) for tail in _TAILS for lump in (0, 4.5, 12, 60)])
    tails, lump_starts = grid[:, :1], grid[:, 1:]
    sides = np.stack([_CENTRES < 0, _CENTRES > 0])[:, None]
    log_sizes = np.log(np.abs(_CENTRES))
    strays = 1 / np.hypot(_CENTRES, 5) / (2 * np.arcsinh(_FARTHEST / 5))
    height = np.exp(gammaln((tails + 1) / 2) - gammaln(tails / 2)) / np.sqrt(np.pi * tails)

    place = np.full_like(tails, np.median(scores))
    scales = np.full((2, *tails.shape), 0.8)
    stray_share = np.full_like(tails, 0.03)
    lump_shares = np.stack([(lump_starts > 0) * 0.05] * 2)
    lump_place = np.stack([np.log(np.maximum(lump_starts, 1))] * 2)
    lump_width = np.full_like(lump_place, 0.5)
    for _ in range(40):
        offsets = _CENTRES - place
        halves = np.stack([offsets < 0, offsets >= 0])
        scale = np.where(halves[0], scales[0], scales[1])
        stretch = 1 + (offsets / scale) ** 2 / tails
        noise_share = 1 - stray_share - lump_shares.sum(0)
        noise = noise_share * height / scales.mean(0) * stretch ** (-(tails + 1) / 2)
        bell = np.exp(-(((log_sizes - lump_place) / lump_width) ** 2) / 2 - log_sizes)
        lumps = lump_shares * sides * bell / (lump_width * np.sqrt(2 * np.pi))
        density = noise + stray_share * strays + lumps.sum(0)

        noisy, lumped = counts * noise / density, counts * lumps / density
        stray_share = (_total(counts * stray_share * strays / density) + 0.5) / (len(scores) + 1)
        lump_shares = _total(lumped) * (_total(lumped) > _SMALLEST_LUMP) / (len(scores) + 1)
        firm = noisy * (tails + 1) / tails / stretch
        place = _mean(_CENTRES, firm / scale**2).clip(-1.5, 1.5)
        roots = np.cbrt(_total(firm * halves * offsets**2) + 1e-9)
        roots = np.maximum(roots, roots.max(0) / _MOST_SKEW)
        scales = (roots * np.sqrt(roots.sum(0) / (_total(noisy) + 1e-9))).clip(0.1, 4)
        nearest = np.log(_NEAREST_LUMP * np.maximum(scales, scales.mean(0)))
        lump_place = np.maximum(_mean(log_sizes, lumped), nearest)
        spread = _mean((log_sizes - lump_place) ** 2, lumped)
        lump_width = np.sqrt(spread).clip(_NARROWEST_LUMP, 1.5)

    penalty = (lump_starts[:, 0] > 0) * 1.5 * np.log(len(scores) + 1)
    best = np.argmax(np.log(density) @ counts - penalty)
    sizes = np.abs(_CENTRES)
    outlying = (noise[best] < _DOUBT * density[best]) & (
        np.abs(offsets[best]) >= LOWEST_CUTOFF * scale[best]
    )
    low, high = (sizes[outlying & side[0]].min(initial=HIGHEST_CUTOFF) for side in sides)
    own = scales[:, best, 0]
    reaches = np.where(own > _CLEAR_SKEW * own.min(), np.maximum(own, 1), 1)
    return Cutoffs(-float(low), float(high), *reaches.tolist())


def _total(values: Array) -> Array:
    return np.asarray(values.sum(-1, keepdims=True))


def _mean(values: Array, weights: Array) -> Array:
    return np.asarray(_total(values * weights) / (_total(weights) + 1e-12))
