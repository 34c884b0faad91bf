"""A quick first look at each output: its scale, its bounds and its likeliest mistakes.

It fits ridge regression on random features, whose leave-one-out predictions have a closed form.
So it can afford the many fits that comparing scales and starts takes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.support import Support
from keras_artl.diagnostics import estimation
from keras_artl.diagnostics.judge import Judge, Readings
from keras_artl.maths import robust
from keras_artl.maths.warp import Warp

_ROWS, _LINEAR, _WAVES = 1200, 60, 100
_RIDGES = 10.0 ** np.arange(-4, 3.1, 0.5)
# What a rough fit cannot follow is not yet a mistake, up to this share of the spread.
ROUGH = 0.25
# A curved scale costs the search some rounds, so it must gain this much a row.
_CURVED_GAIN = 0.05
# The share of rows in the core. Its inner half ends at 0.35 to 0.65 noise sd, by the share wrong.
_CORE, _TAKEN_BACK = 0.53, 8


class Sighting(NamedTuple):
    """What the scout saw of one output.

    Attributes:
        warp: The scale on which the noise is even.
        judge: Of its own residuals.
        expected: At each row.
        flagged: The likely mistakes.
        one_sided: Whether a fit that starts among all the targets misses the clean ones.
    """

    warp: Warp
    judge: Judge
    expected: Array
    flagged: Array
    one_sided: bool


def scout(rows: Readings, bounds: tuple[float, float] | None, curved: bool, seed: int) -> Sighting:
    """Looks at the rows that have a target. It compares scales only if they may be `curved`."""
    random = np.random.default_rng(seed)
    some = np.sort(random.permutation(len(rows.y))[:_ROWS])
    support = Support.find(rows.y, bounds, clean=False)
    sample, ridge = rows.take(some), _Ridge(rows.x[some], rows.y[some], random)

    def fitted(warp: Warp, quantile: float) -> _Look:
        z, central = warp(sample.y), quantile == 0.5
        level, coefficients = ridge.quantile(z, quantile)
        if not central:
            level, coefficients = ridge.concentrated(z, level)
        seen = sample._replace(expected=warp.inverse(np.clip(level, z.min(), z.max())))
        likelihood = estimation.estimate(seen, support, [warp], ROUGH, even=True, quick=central)[1]
        tolls = _toll(warp, len(z)) + (not central) * np.log(len(z))
        return _Look(likelihood - tolls, warp, seen, coefficients, not central)

    warps = estimation.scales(sample.y, support, roots=False)[: None if curved else 1]
    best = max((fitted(warp, 0.5) for warp in warps), key=lambda look: look.likelihood)
    # Absolute loss leans towards mistakes that lie on one side, so start from each side too.
    sided = [fitted(warp, q) for warp in dict.fromkeys([warps[0], best.warp]) for q in (0.25, 0.75)]
    _, warp, seen, coefficients, one_sided = max(best, *sided, key=lambda look: look.likelihood)
    level = ridge.predict(rows.x, coefficients)
    expected = warp.inverse(np.clip(level, *warp(np.array([rows.y.min(), rows.y.max()]))))
    expected[some] = seen.expected
    judge = estimation.judge_of(seen, bounds, ROUGH)
    flagged = judge.verdict(rows._replace(expected=expected)).probability > 0.5
    return Sighting(_straightened(warp, rows.y, flagged), judge, expected, flagged, one_sided)


def rivals(warp: Warp, judge: Judge, clean: Array) -> list[Warp]:
    """Returns the scales for networks to compare, if their `judge` too finds the noise uneven.

    The scale that evens out the noise heeds the small values most. One that bends only near the
    mean often predicts the large ones better.
    """
    plain = Warp(*robust.middle_and_scale(clean))
    if warp.plain or (judge.warp.plain and not judge.trend):
        return [plain]
    knee = float(f"{np.abs(clean - warp.origin).mean() / 2:.2g}")
    return [plain, *[replace(warp, knee=knee)] * int(knee > 1.5 * warp.knee), warp]


def _toll(warp: Warp, rows: int) -> float:
    """Returns the log-likelihood that a scale must gain over the plain one."""
    return float((not warp.plain) * (_CURVED_GAIN * rows + np.log(rows)))


def _straightened(warp: Warp, y: Array, flagged: Array) -> Warp:
    """Runs the scale straight beyond the clean targets, where a logarithm would run wild."""
    if warp.plain:
        return warp
    clean = y[~flagged | flagged.all()]
    low = max(warp.low, robust.rounded_out(clean.min(), warp.knee, up=False))
    return replace(warp, low=low, high=robust.rounded_out(clean.max(), warp.knee, up=True))


class _Look(NamedTuple):
    likelihood: float
    warp: Warp
    seen: Readings
    coefficients: Array
    one_sided: bool


class _Ridge:
    """Ridge regression on the features that matter most, and on random waves of them."""

    def __init__(self, x: Array, y: Array, random: np.random.Generator) -> None:
        ranks, self._centre = np.argsort(np.argsort(y)) - len(y) / 2, x.mean(0)
        related = np.abs(ranks @ (x - self._centre)) / (x.std(0) + 1e-9)
        self._columns = np.argsort(-related)[:_LINEAR]
        shape = (len(self._columns), _WAVES)
        # Each wave follows a few features, since most functions are nearly a sum of such parts.
        few = random.random(shape).argsort(0) < random.integers(1, 4, _WAVES)
        self._waves = random.normal(size=shape) * few * random.choice([0.5, 1, 2.5], _WAVES)
        self._phases = random.uniform(0, 2 * np.pi, _WAVES)
        self._scale = np.maximum(x.std(0), 0.5 * (np.ptp(x, axis=0) > 0) + 1e-9)
        self._features = self._expand(x)

    def predict(self, x: Array, coefficients: Array) -> Array:
        return np.asarray(self._expand(x) @ coefficients)

    def quantile(self, z: Array, quantile: float) -> tuple[Array, Array]:
        """Fits a quantile by reweighting, with the loss's corner shrinking to the noise."""
        centre, spread = robust.centre_and_scale(z)
        level = np.full(len(z), np.quantile(z, quantile) if quantile != 0.5 else centre)
        for _ in range(6):
            residuals = np.clip(z - level, -8 * spread, 8 * spread)
            corner = max(
                np.quantile(np.abs(residuals), 0.25), 1e-3 * spread, 0.05 * np.abs(residuals).mean()
            )
            sides = np.where(residuals > 0, quantile, 1 - quantile)
            level, coefficients = self._fit(
                level + residuals, sides / np.maximum(np.abs(residuals), corner)
            )
        return level, coefficients

    def concentrated(self, z: Array, level: Array) -> tuple[Array, Array]:
        """Takes steps of least trimmed squares, and then takes back the rows that agree."""
        for reach in (1, 1, 1, _TAKEN_BACK, _TAKEN_BACK):
            sizes = np.abs(z - level)
            edge = np.quantile(sizes, _CORE if reach == 1 else _CORE / 2) * reach
            level, coefficients = self._fit(
                np.where(sizes <= edge, z, level), 1.0 * (sizes <= edge)
            )
        return level, coefficients

    def _expand(self, x: Array) -> Array:
        x = np.clip((x - self._centre) / self._scale, -6, 6)[:, self._columns]
        waves = np.cos(x @ self._waves + self._phases) / np.sqrt(_WAVES)
        # A large constant leaves the intercept as good as unpenalised.
        return np.column_stack([np.full(len(x), 30.0), x / np.sqrt(x.shape[1]), waves])

    def _fit(self, z: Array, weights: Array) -> tuple[Array, Array]:
        """Returns leave-one-out predictions and the coefficients, at the best ridge."""
        weights, features = weights / weights.mean(), self._features
        values, vectors = np.linalg.eigh((features.T * weights) @ features)
        turned, shrink = features @ vectors, 1 / (np.maximum(values, 0)[:, None] + _RIDGES)
        solutions = (turned.T @ (weights * z))[:, None] * shrink
        leverage = weights[:, None] * (turned**2 @ shrink)
        residuals = (z[:, None] - turned @ solutions) / np.maximum(1 - leverage, 1e-6)
        best = int(np.argmin(weights @ residuals**2))
        return z - residuals[:, best], vectors @ solutions[:, best]
