"""Chooses h, λ and the length of a fit while the network trains, where a search is too dear.

A network learns structure before it memorises. So at ever longer intervals the noise model is
fitted to rows that it has not seen, and training trims whatever that model would flag.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.data.support import Support
from keras_artl.diagnostics import estimation, panel
from keras_artl.diagnostics.judge import Judge, Readings
from keras_artl.maths import robust
from keras_artl.maths.mixture import LIKELY_STRAYS
from keras_artl.settings import Settings
from keras_artl.training.epochs import divergence
from keras_artl.training.guide import Guide

_LEVELS = 128
# Each review comes this many times later than the last, and this many steps at least.
_SPACING, _SOONEST = 1.3, 60
# A fit stalls once it has run this many times as long as its last gain took, and then cools.
_PATIENCE, _LEAST_STEPS, _COOLING = 1.9, 1500, 0.3
_LEAST_COOLING = 300
# In log-likelihood a row, which is about the share by which the noise has shrunk or grown.
_GAIN, _COLLAPSE = 0.02, 0.2
# In the targets' sd: the most that one miss counts, and the rise in the mean that is a setback.
_WORST_MISS, _SETBACK = 2.0, 0.1
# In noise sd. A nearly absolute loss resists the mistakes that are not trimmed yet, but leads to a
# median. So the last steps are squared.
_BOUND, _LAST_BOUND = 0.5, 1e6
# Nothing is trimmed for this many steps. After that, trimming takes over as memorising would.
_UNTRIMMED = 80
# In sd of the predictions: what a fit misses by less is no mistake yet. It fades in the same way.
_ROUGH = 3.0
# λ over the noise's variance, for one feature. C is a mean over the features, so more need more.
_STRENGTH = 0.15
# λC over that variance is at most this, or a fit that is too stiff would make itself stiffer.
_MOST_PENALTY = 0.02


class Watched(Protocol):
    """What a watch needs of a fit."""

    def expect(self, rows: Rows) -> Array:
        """Predicts with the present weights."""

    def witnesses(self) -> tuple[Rows, Rows]:
        """Returns some rows that the network trains on, and the best rows to judge it by."""

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that brings the present weights back."""

    def slow_down(self) -> None:
        """Lowers the learning rate."""

    def cool(self, steps: float) -> int:
        """Anneals the rate over about so many steps, and returns how many."""


class Watch:
    """Guides a fit. `step` counts its steps.

    Attributes:
        strengths: The present λ of each member.
        keeps: The share of each output's training targets that is not trimmed.
        share: A guess of how much of the fit is done.
    """

    def __init__(
        self,
        fit: Watched,
        settings: Settings,
        strengths: tf.Tensor,
        flexible: bool,
        length: float,
        trained: bool,
    ) -> None:
        """It chooses what `settings` leave open, and the `length` in steps if that is infinite.

        A `flexible` network can fit its right targets closely. A `trained` one is trimmed at once.
        """
        self._fit, self._settings, self._flexible = fit, settings, flexible
        self.strengths, self.share = strengths, 0.0
        self._age = _LEAST_STEPS * trained
        self.keeps: list[float] = []
        self._open_ended, self._end = math.isinf(length), length
        self._last_steps = length / (1 + _COOLING)
        self._due, self._weighed, self._score, self._variation = 0.0, 0.0, 0.0, 0.0
        # The least error and the last clear gain in the score, with their steps.
        self._best, self._best_step, self._mark, self._gained = math.inf, 0, -math.inf, 0
        self._error, self._owed = 0.0, 0.0
        self._restore: Callable[[], None] = lambda: None
        self._guide: Guide | None = None

    def guide(self, step: int, variation: float) -> Guide:
        """Returns what the next steps must follow, given the latest value of the penalty's C."""
        self._variation = variation
        # A review that the end of the epoch will soon bring can wait for that.
        if self._guide is None or step >= self._due + _SOONEST * self._open_ended:
            self._guide = self._review(step)
        return self._guide

    def goes_on(self, step: int) -> bool:
        """Says whether to train further. Only between epochs do a stream's scores compare."""
        if not self._open_ended or step == 0:
            return True
        if step >= min(self._weighed, self._end):
            self._guide = self._review(step)
            self._weighed = self._due
            # Patience bridges a noisy score, so the gain is asked of every review since the last.
            self._owed += _GAIN
            if self._score > self._mark + self._owed:
                self._mark, self._gained, self._owed = self._score, step, 0.0
            if self._error < self._best:
                self._best, self._best_step = self._error, step
                self._restore = self._fit.checkpoint()
            elif self._is_set_back(step):
                self._restore()
                self._fit.slow_down()
                self._guide = self._review(step)
        stall = max(_LEAST_STEPS, _PATIENCE * self._gained)
        if math.isinf(self._end) and step > stall:
            self._restore()
            cooling = max(_COOLING * self._best_step, _LEAST_COOLING)
            self._end, self._last_steps = step + self._fit.cool(cooling), step
            self._guide = self._review(step)
        self.share = min(step / min(self._end, stall * (1 + _COOLING)), 1)
        return step < self._end

    def _is_set_back(self, step: int) -> bool:
        """The last steps move from a median to a mean, which alone raises the absolute error."""
        worse = step < self._last_steps or self._score < self._mark - _COLLAPSE
        return worse and self._error > self._best + _SETBACK and step > _LEAST_STEPS / 2

    def _review(self, step: int) -> Guide:
        (seen, unseen), settings = self._fit.witnesses(), self._settings
        targets, fitted = seen.targets, self._fit.expect(seen)
        expected = fitted if unseen is seen else self._fit.expect(unseen)
        if not np.isfinite(fitted).all():
            raise divergence("the network's outputs are not finite")
        last, rough = step >= self._last_steps, _UNTRIMMED / max(_UNTRIMMED, step + self._age)
        later = max(step * _SPACING, step + _SOONEST)
        self._due = later if last else min(later, self._last_steps)
        least = estimation.LEAST_MISTAKE if last else _ROUGH * rough
        self.keeps = [settings.keep or 1.0] * fitted.shape[1]
        if settings.keep is None or self._open_ended:
            pairs = zip(_readings(seen, fitted), _readings(unseen, expected), strict=True)
            judges, keeps, scores = zip(
                *(self._judge(n, *pair) for n, pair in enumerate(pairs)), strict=True
            )
            self.keeps, self._score = list(keeps), float(np.mean(scores))

        # The likelihood also rewards a sharp fit to a few rows, so it cannot pick the weights.
        misses, counted = np.abs(unseen.y - targets.encode(expected)), unseen.source.counted
        outputs = list(zip(misses.T, unseen.y.T, counted.T, self.keeps, strict=True))
        relative = (m[own] / robust.centre_and_scale(y[own])[1] for m, y, own, _ in outputs)
        self._error = float(np.mean([np.minimum(m, _WORST_MISS).mean() for m in relative]))
        # The noise, by the middle of the kept rows.
        sds = robust.MAD_TO_SD * np.array([np.quantile(m[own], k / 2) for m, _, own, k in outputs])
        if settings.strength is None:
            usual = _STRENGTH * math.sqrt(math.prod(seen.encoder.shape))
            strength = np.mean(sds**2) * min(usual, _MOST_PENALTY / (self._variation + 1e-30))
            self.strengths = tf.fill(self.strengths.shape, np.float32(strength))
        bound = np.tile(sds * (_LAST_BOUND if last else _BOUND) + 1e-6, len(self.strengths))
        guide = Guide(
            self.strengths, _tensor(bound), _tensor(rough * (not last)), _tensor(_ends(seen))
        )
        if settings.keep is not None:
            return guide
        reached = targets.encode(np.concatenate([fitted, expected]))
        first, spacing = reached.min(axis=0), np.ptp(reached, axis=0) / (_LEVELS - 1) + 1e-6
        levels = first + spacing * np.arange(_LEVELS)[:, None]
        flagged = [_limits(*pair) for pair in zip(judges, targets.decode(levels).T, strict=True)]
        (lower, upper), slack = targets.encode(np.stack(flagged, -1)), least * reached.std(axis=0)
        limits = np.array([np.minimum(lower, levels - slack), np.maximum(upper, levels + slack)]).T
        return guide._replace(levels=(_tensor(first), _tensor(spacing)), limits=(_tensor(limits),))

    def _judge(self, output: int, trained: Readings, held: Readings) -> tuple[Judge, float, float]:
        """Returns an output's judge, the share that it keeps, and its log-likelihood a row."""
        settings = self._settings
        support = Support.find(np.r_[trained.y, held.y], settings.bounds_of(output), clean=False)
        swaps = estimation.swapped_share(trained) if self._flexible else 0.0
        warps = estimation.scales(held.y, support)
        judge, likelihood = estimation.estimate(held, support, warps, swaps=swaps)
        judge = judge.wary(LIKELY_STRAYS)
        kept = np.clip(np.mean(judge.verdict(trained).probability <= 0.5), 0.5, settings.max_keep)
        return judge, settings.keep or float(kept), likelihood / len(held.y)


def _readings(rows: Rows, expected: Array) -> list[Readings]:
    """Leaves all but the level out, since a training step judges by that alone."""
    return [
        Readings(own.x[counted, :0], own.y[counted], own.expected[counted])
        for own, counted in panel.readings(rows, expected)
    ]


def _ends(rows: Rows) -> Array:
    """Returns the range of each output's targets but for sentinels, with room to spare."""
    outputs = zip(rows.y.T, rows.source.counted.T, strict=True)
    low, high = np.array([robust.main_values(y[own])[[0, -1]] for y, own in outputs]).T
    return np.array([2 * low - high, 2 * high - low])


def _limits(judge: Judge, levels: Array) -> Array:
    verdict = judge.verdict(Readings(np.zeros((len(levels), 0)), levels, levels))
    return np.array([verdict.lower, verdict.upper])


def _tensor(values: Array | float) -> tf.Tensor:
    return tf.constant(values, tf.float32)
