"""One model of an output's noise and mistakes, and the verdicts that follow from it."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.support import Support
from keras_artl.diagnostics.noise import LEVEL, Noise
from keras_artl.maths.either import clip, library, where
from keras_artl.maths.mixture import FARTHEST, Mixture, Odds
from keras_artl.maths.warp import Warp

_SHORTEST_RUN = 4
_STUCK_SCORE = 1.5
# How far from the centre normal noise reaches but for 2% of it.
_REACH = 2.33
_CLEAR_TREND = 1.3
# A cell narrower than this many σ is as good as a point. A wider one is sampled at these shares.
NARROW, _WITHIN = 0.25, (np.arange(6) + 0.5) / 6


class Readings(NamedTuple):
    """One output's rows: a table of features, targets in y's units, and log `sample_weight`.

    `doubt` is the sd that the model's ignorance adds to the noise, in y's units too. `trends` are
    the features that run with time, and rows of one of the `blocks` may share their noise.
    """

    x: Array
    y: Array
    expected: Array
    weight: Array | None = None
    doubt: Array | float = 0.0
    trends: tuple[int, ...] = ()
    blocks: Array | None = None

    def take(self, rows: Array) -> Readings:
        """Returns some of the rows."""
        parts: list[Any] = [part[rows] if isinstance(part, np.ndarray) else part for part in self]
        return Readings(*parts)

    @property
    def redundancy(self) -> float:
        """How many rows say as much as one independent row would: the design effect."""
        if self.blocks is None:
            return 1.0
        ranks = np.argsort(np.argsort(self.y - self.expected)) - (len(self.y) - 1) / 2
        sums = np.bincount(self.blocks, ranks)
        return max(1.0, float(sums @ sums / (ranks @ ranks + 1e-9)))


class Verdict(NamedTuple):
    """What a judge says of each row.

    Attributes:
        scores: How far the target lies from the centre of the noise, in local noise sd; signed.
        probability: That the target is wrong.
        lower: The value below which the target would be flagged; like `upper`.
        misses: The size of the score, where the noise is taken as no less than the least mistake.
    """

    scores: Array
    probability: Array
    lower: Array
    upper: Array
    misses: Array


class Cells(NamedTuple):
    """Readings on the warped scale. Each stands for all the exact values from `low` to `high`."""

    support: Support
    warp: Warp
    y: Array
    z: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, y: Array, support: Support, warp: Warp) -> Cells:
        """A rounded reading spans half a step each way, and one at a bound all that is beyond."""
        z, half = warp(y), support.step / 2
        low = where(y == support.floor, -np.inf, warp(y - half) if half else z)
        high = where(y == support.ceiling, np.inf, warp(y + half) if half else z)
        return cls(support, warp, y, z, low, high)

    def offsets(self, centre: Any) -> Any:
        """Returns how far the nearest value of each cell lies from the `centre`.

        No reading lies further than a pile does along the tangent. A logarithm would put a zero
        far from any amount, and zeros that are simply common would then look like mistakes.
        """
        offsets, support = clip(centre, self.low, self.high) - centre, self.support
        if any(support.piled) and not self.warp.plain:
            xp, middle = library(centre), self.warp.inverse(centre)
            ends = np.where(support.piled, [support.floor, support.ceiling], [-np.inf, np.inf])
            low, high = ((end - middle) * self.warp.slope(middle) for end in ends.tolist())
            capped = clip(offsets, xp.minimum(low, 0), xp.maximum(high, 0))
            offsets = where(support.beyond(self.y), offsets, capped)
        return offsets

    def exact(self, mixture: Mixture, centre: Array, sd: Array) -> Array:
        """Returns, for each reading, several equally likely values of ε behind it."""
        exact = np.repeat(((self.z - centre) / sd)[:, None], len(_WITHIN), 1)
        wide = self.high - self.low > NARROW * sd
        low, high = (((end - centre) / sd)[wide, None] for end in (self.low, self.high))
        shares = mixture.cdf(low) + _WITHIN * (mixture.cdf(high) - mixture.cdf(low))
        exact[wide] = np.clip(mixture.quantile(shares), low, high)
        return np.clip(exact, -FARTHEST, FARTHEST)


@dataclass(frozen=True, eq=False)
class Judge:
    """A clean target is g⁻¹(centre + σε), rounded to its step and clipped to its bounds.

    Attributes:
        support: The step and the bounds.
        warp: g.
        noise: The centre and σ.
        mixture: The law of ε, and of the mistakes.
        least: The smallest mistake, on the warped scale.
    """

    support: Support
    warp: Warp
    noise: Noise
    mixture: Mixture
    least: float

    def wary(self, strays: float) -> Judge:
        """Returns a judge that expects at least this share of stray mistakes."""
        return replace(self, mixture=replace(self.mixture, strays=max(self.mixture.strays, strays)))

    def verdict(self, rows: Readings, leeway: Array | None = None) -> Verdict:
        """Judges each row. The expected value may lie anywhere within the `leeway`."""
        support, warp, mixture = self.support, self.warp, self.mixture
        cells, (centre, sd) = Cells.of(rows.y, support, warp), self._noise(rows)
        ends = np.column_stack([centre, centre])
        if leeway is not None:
            ends += warp(leeway) - warp(rows.expected)[:, None]
        nearest = np.clip(cells.z, *ends.T)
        odds = mixture.odds(sd)
        probability, cutoffs = self._probability(cells, nearest, sd, odds), odds.cutoffs()
        reach = np.maximum(np.abs(cutoffs * mixture.side(cutoffs)) * sd[:, None], self.least)
        lower, upper = (self._limit(side, ends[:, side], sd, reach[:, side]) for side in (0, 1))
        scores = self._scores(cells.offsets(centre), sd)
        return Verdict(
            scores, probability, lower, upper, np.abs(scores) * np.minimum(sd / self.least, 1)
        )

    def check(self, rows: Readings) -> tuple[Any, Any]:
        """Returns the scores and the probabilities of a `verdict`. It takes tensors too."""
        centre, sd = self._noise(rows)
        cells = Cells.of(rows.y, self.support, self.warp)
        probability = self._probability(cells, centre, sd, self.mixture.odds(sd))
        return self._scores(cells.offsets(centre), sd), probability

    def exact_scores(self, rows: Readings) -> Array:
        """Returns the size of one likely ε for each row, in units of its side's scale."""
        exact = Cells.of(rows.y, self.support, self.warp).exact(self.mixture, *self._noise(rows))
        one = exact[np.arange(len(exact)), np.arange(len(exact)) % len(_WITHIN)]
        return np.asarray(np.abs(one) / self.mixture.side(one))

    def interval(self, x: Any, expected: Any, doubt: Any, score: Any) -> list[Any]:
        """Returns the clean readings at ±`score`. It takes float64 arrays or tensors."""
        (centre, sd), skew = self._noise(Readings(x, x, expected, None, doubt)), self.mixture.skew
        ends = self._reading(centre + sd * score * np.array([[-math.exp(-skew)], [math.exp(skew)]]))
        return [ends[0], ends[1]]

    def sd(self, rows: Readings) -> Array:
        """Returns, in y's units, the sd of normal noise that reaches as far as this does."""
        support, (centre, sd) = self.support, self._noise(rows)
        ends = self.warp.inverse(centre + sd * self.mixture.quantile(np.array([[0.01], [0.99]])))
        ends, mean = (clip(v, support.floor, support.ceiling) for v in (ends, rows.expected))
        return np.asarray(np.abs(ends - mean).max(axis=0) + support.step / 2) / _REACH

    @staticmethod
    def stuck(runs: Array, misses: Array) -> Array:
        """Flags the whole of each of `stuck_runs` that the expected values do not follow."""
        squares = np.minimum(np.nan_to_num(misses), 5) ** 2
        stuck = np.bincount(runs + 1, squares) > _STUCK_SCORE**2 * np.bincount(runs + 1)
        return np.asarray(stuck[runs + 1] & (runs >= 0))

    @property
    def trend(self) -> str:
        """Whether the noise clearly "grows" or "shrinks" with the level; else ""."""
        noise, levels = self.noise, self.noise.knots[LEVEL, [1, -2]]
        alone = replace(
            noise, covariates=noise.covariates[:1], knots=noise.knots[:1], slopes=noise.slopes[:1]
        )
        centre, sd = alone(None, levels)
        draws = self.mixture.quantile(np.linspace(0.01, 0.99, 99))
        low, high = self._reading(centre + sd * draws[:, None]).std(axis=0)
        return "grows" * bool(high > _CLEAR_TREND * low) + "shrinks" * bool(
            low > _CLEAR_TREND * high
        )

    def describe(self) -> str:
        """Returns words such as "whole numbers from 0, noise grows with the level"."""
        even = "noise differs from row to row" if len(self.noise.covariates) > 1 else "even noise"
        noise = f"noise {self.trend} with the level" if self.trend else even
        return f"{self.support.describe()}, {noise}"

    def _scores(self, offsets: Any, sd: Any) -> Any:
        return offsets / (sd * self.mixture.side(offsets))

    @property
    def _bounds(self) -> Array:
        """The floor and the ceiling on the warped scale."""
        ends = np.array([self.support.floor, self.support.ceiling])
        return np.where(np.isinf(ends), ends, self.warp(np.where(np.isinf(ends), 0, ends)))

    def _probability(self, cells: Cells, centre: Any, sd: Any, odds: Odds) -> Any:
        support, y, offsets = self.support, cells.y, cells.offsets(centre)
        probability = odds.probability(self._scores(offsets, sd))
        if any(self.mixture.dropouts):
            ends = ((offsets < 0) & (y <= support.floor)) | ((offsets > 0) & (y >= support.ceiling))
            dropped = where(ends, self.mixture.dropped(offsets / sd), 0)
            probability = library(sd).maximum(probability, dropped)
        # A centre past a bound predicts that bound, so a reading next to it is no mistake either.
        shown = offsets + centre - clip(centre, *self._bounds.tolist())
        probability = where(
            (abs(offsets) <= self.least) | (abs(shown) <= self.least), 0, probability
        )
        return where(support.beyond(y, stated=True), 1, probability)

    def _reading(self, z: Any) -> Any:
        """Returns what is recorded when the exact value is `z` on the warped scale."""
        support, y = self.support, self.warp.inverse(z)
        if support.step:
            y = support.offset + support.step * library(y).round(
                (y - support.offset) / support.step
            )
        return clip(y, support.floor, support.ceiling)

    def _noise(self, rows: Readings) -> tuple[Array, Array]:
        centre, sd = self.noise(rows.x, self.warp(rows.expected), rows.weight)
        return centre, (sd**2 + (rows.doubt * self.warp.slope(rows.expected)) ** 2) ** 0.5

    def _limit(self, side: int, centre: Array, sd: Array, reach: Array) -> Array:
        """Returns the value past which a target is flagged: below for `side` 0, and above for 1."""
        support, sign = self.support, 2 * side - 1
        limit = sign * self.warp.inverse(centre + sign * reach) + support.step / 2
        if np.isfinite(bound := (support.floor, support.ceiling)[side]):
            at_bound = Cells.of(np.full(len(centre), bound), support, self.warp).offsets(centre)
            limit = np.where(np.abs(at_bound) <= reach, np.maximum(limit, sign * bound), limit)
            dropped = (self.mixture.dropped(at_bound / sd) > 0.5) & (sign * at_bound > self.least)
            limit = np.where(dropped, np.minimum(limit, np.nextafter(sign * bound, -np.inf)), limit)
            limit = np.minimum(limit, sign * bound) if support.stated[side] else limit
        if np.isfinite(other := self._bounds[1 - side]):
            beside = sign * self.warp.inverse(other + sign * self.least) + support.step / 2
            limit = np.where(sign * (centre - other) < 0, np.maximum(limit, beside), limit)
        return np.asarray(sign * limit)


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
    # A reading held at an edge of the range is saturation, so each row is judged by itself.
    edges = np.nanquantile(y, [0.005, 0.995], method="nearest")
    suspicious &= (y > edges[0]) & (y < edges[1])
    return np.where(suspicious & (suspicious.mean() < 0.45), run, -1)
