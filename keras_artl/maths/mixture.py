"""The law of a standardised residual: noise, or a mistake."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from keras_artl.arrays import Array
from keras_artl.maths import either
from keras_artl.maths.either import interpolate, library, where

TAILS = (3.0, 4.0, 7.0, 15.0, 100.0)
FARTHEST = 1e4
LIKELY_STRAYS = 0.01
# A mistake nearer than this many noise sd is no different from noise, so the model has none there.
_NEAREST = 3.0
_NEAREST_LUMP, _NARROWEST_LUMP, _SMALLEST_LUMP = 4.5, 0.12, 4
_SIZES = np.geomspace(0.1, FARTHEST, 400)
_PLACES = np.arange(len(_SIZES), dtype=np.float64)
# Rows whose log σ differ by less than this share one table of probabilities.
_GRADE = 0.15


class Odds(NamedTuple):
    """The probability of a mistake at each of `_SIZES`. It never falls with the size.

    Attributes:
        below: For scores below zero, shaped (grades of σ, sizes); like `above`.
        grades: Each row's grade.
    """

    below: Any
    above: Any
    grades: Any

    def probability(self, scores: Any) -> Any:
        """Returns that of each row's score."""
        places = self.grades * len(_SIZES) + interpolate(abs(scores), _SIZES, _PLACES)
        sides = (interpolate(places, None, either.flat(side)) for side in (self.below, self.above))
        return where(scores < 0, *sides)

    def cutoffs(self) -> Array:
        """Returns the scores at which the probability passes a half, shaped (rows, 2)."""
        sizes = [[np.interp(0.5, own, _SIZES) for own in side] for side in (self.below, self.above)]
        return np.asarray((np.transpose(sizes) * [-1, 1])[self.grades.astype(int)])


@dataclass(frozen=True, eq=False)
class Mixture:
    """Noise is Student's t with a scale for each side. Mistakes are strays, lumps and swaps.

    A residual `u` is in units of σ. Its `score` is in units of its own side's scale. What judges a
    row takes float64 arrays or tensors.

    Attributes:
        tail: The degrees of freedom.
        skew: The logarithm of the upper side's scale, and minus that of the lower's.
        strays: The share of mistakes that are spread evenly over the orders of magnitude.
        lumps: Below and above: a share of further mistakes, and the mean and the sd of the
            logarithm of their scores. They hold mistakes that are many and close.
        unit: The σ at which the lumps have those scores. Their sizes do not follow the noise.
        dropouts: The share of rows that are mistakes lying right at the floor, and at the ceiling.
        swaps: The share of targets that are replaced by any value within a `span`. Some of these
            land among the noise, so the share must be known from elsewhere.
    """

    tail: float
    skew: float
    strays: float
    lumps: Array
    unit: float = 1.0
    dropouts: tuple[float, float] = (0.0, 0.0)
    swaps: float = 0.0
    span: float = 1.0

    def at(self, sd: float) -> Mixture:
        """Returns the same law, with its lumps in scores of another σ."""
        return replace(self, lumps=self.lumps + [0, np.log(self.unit / sd), 0], unit=sd)  # noqa: RUF005

    def side(self, u: Any) -> Any:
        """Returns the scale on each residual's side."""
        return where(u < 0, np.exp(-self.skew), np.exp(self.skew))

    def density(self, u: Array) -> Array:
        """Returns the density of the noise."""
        height = special.poch(self.tail / 2, 0.5) / np.sqrt(np.pi * self.tail) / np.cosh(self.skew)
        stretch = np.square(u / self.side(u)) / self.tail
        return np.asarray(height * np.exp(-(self.tail + 1) / 2 * np.log1p(stretch)))

    def cdf(self, u: Any) -> Any:
        """Returns the share of the noise below `u`."""
        side, (sizes, logs) = self.side(u), _survival(self.tail)
        outer = library(u).exp(interpolate(abs(u) / side, sizes, logs)) * side / np.cosh(self.skew)
        return where(u < 0, outer, 1 - outer)

    def quantile(self, shares: Array) -> Array:
        """Undoes `cdf`."""
        signs, (sizes, logs) = np.sign(shares - self.cdf(np.zeros(1))), _survival(self.tail)
        side = self.side(signs)
        outer = np.where(signs < 0, shares, 1 - shares) * np.cosh(self.skew) / side
        return np.asarray(signs * side * np.interp(-np.log(outer + 1e-300), -logs, sizes))

    def mistakes(self, scores: Array, sd: Any, open_ended: Array | bool = False) -> list[Any]:
        """Returns the strays', each lump's and the swaps' density of scores, times their shares.

        An `open_ended` cell can hold a whole lump, as when a sensor drops to zero at any level.
        """
        xp, sizes = library(sd), np.clip(np.abs(scores), 1e-3, FARTHEST)
        logs, far = xp.log(sizes * sd / self.unit), _far_enough(sizes)
        kinds = [self.strays / (2 * np.log(FARTHEST / _NEAREST)) / sizes * far]
        for (share, place, width), own in zip(self.lumps, (scores < 0, scores > 0), strict=True):
            bell = xp.exp(-xp.square((logs - place) / width) / 2) / (width * np.sqrt(2 * np.pi))
            kinds.append(share * where(open_ended, 1, bell) * (1.0 * own) / sizes * far)
        swaps = self.swaps * sd * self.side(scores) / self.span
        return [*kinds, where(sizes * sd < self.span, swaps, 0)]

    def dropped(self, u: Any) -> Any:
        """Returns the probability of a mistake for a reading at a bound that is `u` away."""
        xp, below = library(u), self.cdf(u)
        wrong = where(u < 0, *self.dropouts) * _far_enough(xp.maximum(abs(u) / self.side(u), 1e-3))
        return wrong / (wrong + self.clean * xp.minimum(below, 1 - below) + 1e-300)

    @property
    def clean(self) -> float:
        """The share of rows that are not mistakes."""
        return float(1 - self.strays - self.lumps[:, 0].sum() - self.swaps)

    def refitted(self, scores: Array, sd: Array, posteriors: Array) -> Mixture:
        """Returns the mistakes that best explain each row's `posteriors`, ordered as `mistakes`."""
        logs, lumps = (
            np.log(np.clip(np.abs(scores), 1e-3, FARTHEST) * sd / self.unit),
            self.lumps.copy(),
        )
        for lump, own in zip(lumps, posteriors[1:3], strict=True):
            lump[0] = own.sum() / (len(own) + 1) * (own.sum() > _SMALLEST_LUMP)
            if lump[0]:
                local = np.average(np.log(sd / self.unit), weights=own)
                lump[1] = max(np.average(logs, weights=own), np.log(_NEAREST_LUMP) + local)
                spread = np.sqrt(np.average((logs - lump[1]) ** 2, weights=own))
                # A wide lump that reached into the noise would pass for its tail.
                widest = (lump[1] - local - np.log(_NEAREST)) / 1.3
                lump[2] = np.clip(spread, _NARROWEST_LUMP, widest)
        # Data with mistakes of one kind is likely to hold a few of other kinds.
        fewest = min(LIKELY_STRAYS, lumps[:, 0].sum() / 4)
        strays = max((posteriors[0].sum() + 0.1) / (len(logs) + 1), fewest)
        return replace(self, strays=float(strays), lumps=lumps)

    def odds(self, sd: Any) -> Odds:
        """Tabulates the probability of a mistake for rows with these σ."""
        xp, graded = library(sd), float(bool(self.lumps[:, 0].any() or self.swaps))
        grades, own = either.distinct(xp.round(xp.log(sd / self.unit) / _GRADE) * graded)

        def curves(scores: Array) -> Any:
            wrong = sum(self.mistakes(scores, self.unit * xp.exp(_GRADE * grades)[:, None]))
            noise = self.clean * self.density(scores * self.side(scores)) * self.side(scores)
            return either.running_maximum(wrong / (wrong + noise + 1e-300))

        return Odds(curves(-_SIZES), curves(_SIZES), own)


def _far_enough(sizes: Any) -> Any:
    return 1 / (1 + (_NEAREST / sizes) ** 8)


@functools.cache
def _survival(tail: float) -> tuple[Array, Array]:
    """Tabulates the logarithm of the t distribution's upper tail, which is slow to compute."""
    sizes = np.sinh(np.linspace(0, np.arcsinh(FARTHEST), 2000))
    return sizes, np.log(special.stdtr(tail, -sizes) + 1e-300)
