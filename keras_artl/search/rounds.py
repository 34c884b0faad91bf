"""Finds the wrong rows and the best candidates, in rounds of cross-validation.

Trimming confirms itself: a fit that is too stiff trims steep, genuine structure, which then never
pulls it back. So the search never trims by size. Every row keeps a bounded pull unless no good
candidate can explain it out of fold, and every row is judged anew after each round.
"""

from collections.abc import Callable

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.judge import Judge
from keras_artl.search import consensus
from keras_artl.search.contenders import Contender, train_all
from keras_artl.search.trials import Course, Task
from keras_artl.selection import Candidate

ROUNDS = 6
_PILOTS = 3
_PILOT_STEPS, _COARSE_STEPS, _FINE_STEPS = 300, 600, 700
_PILOT_BOUND = 0.1
_PILOT_FLOOR, _PILOT_CUTOFF = 0.5, 3.5
_GOOD = 1.1
_RESAMPLES, _PICKS = 5, 4
_DOUBT = 2.0
_LEAST_SHARE = 0.15
_MOST_FLAGGED = 0.5


class Search:
    """The state of a search. Targets and predictions are in the units of `task.y`."""

    def __init__(
        self,
        contenders: list[Contender],
        task: Task,
        runs: Array,
        keep: float | None,
        rescale: bool,
        effort: float,
    ) -> None:
        self.contenders, self.task, self.runs = contenders, task, runs
        self.counted = task.sample_weight > 0
        self.flagged = (runs >= 0) & self.counted & (keep != 1)
        self.units = TargetScale.identity(task.y.shape[1])
        self.expected = np.zeros(task.y.shape)
        self.sd = np.zeros(task.y.shape)
        self.judges: list[Judge] = []
        self.candidates: list[Candidate] = []
        self.picks: list[tuple[Contender, int]] = []
        self._most_flagged = _MOST_FLAGGED if keep is None else 1 - keep
        self._rescale, self.effort = rescale, effort
        self._random = np.random.default_rng(int(task.sampler.seed))
        self._spread = TargetScale.robust(task.y, self.counted)
        self._predictions = np.zeros((0, *task.y.shape))

    def run(self, report: Callable[[int], None]) -> None:
        """Runs every round, and tells `report` how many of `ROUNDS` are done."""
        for pilot in range(_PILOTS):
            self._restart(first=pilot == 0)
            self._train(_PILOT_STEPS, 1.0, _PILOT_BOUND * self._spread.scale)
            changed = self._judge(pilot=True, spare=pilot > 0)
            report(pilot + 1)
            if changed < 0.01:
                break
        self._restart(first=False)
        self._train(_COARSE_STEPS, 1.0, self.bounds())
        self._judge(pilot=False)
        self._record()
        report(_PILOTS + 1)
        self._narrow()
        for number in (_PILOTS + 2, _PILOTS + 3):
            self._train(_FINE_STEPS, 0.5, self.bounds())
            changed = self._judge(pilot=False)
            report(number)
            if changed < 0.015:
                break
        self._record(final=True)
        report(ROUNDS)

    @property
    def clean(self) -> Array:
        """Which targets count and are not flagged."""
        return np.asarray(self.counted & ~self.flagged)

    def current_task(self) -> Task:
        """Returns the task without its flagged rows, in the members' units."""
        y = np.where(self.clean, self.units.encode(self.task.y), 0)
        return self.task._replace(y=y, sample_weight=self.task.sample_weight * self.clean)

    def _restart(self, first: bool) -> None:
        if self._rescale and not first:
            pairs = zip(self.task.y.T, self.clean.T, self._spread.scale, strict=True)
            # The standard deviation suits squared loss, unless wrong rows are still among these.
            scales = [min(y[mask].std(), 30 * mad) or mad for y, mask, mad in pairs]
            self.units = TargetScale(self._spread.centre, np.array(scales))
        for contender in self.contenders:
            contender.restart(self.current_task(), self._random)

    def bounds(self) -> Array:
        """Returns bounds on the pull that leave the noise alone, but not an undetected outlier."""
        return np.asarray(np.maximum(4 * self.sd, 0.3 * self.units.scale))

    def _train(self, steps: int, rate: float, bound: Array) -> None:
        course = Course(round(steps * self.effort), rate, bound / self.units.scale)
        outputs = train_all(self.contenders, self.current_task(), course)
        predictions = np.concatenate(outputs) * self.units.scale + self.units.centre
        finite = np.isfinite(predictions).all(axis=(1, 2), keepdims=True)
        if not finite.any():
            raise FloatingPointError("Training diverged for every candidate of the search.")
        self._predictions = np.where(finite, predictions, 1e18)

    def _errors(self, predictions: Array, pilot: bool = False, times: Array | float = 1) -> Array:
        """Returns each candidate's loss on the unflagged rows: absolute, or else nearly squared."""
        sizes = np.abs(predictions - self.task.y) / self.units.scale
        if pilot:
            losses = np.minimum(sizes, 2 * self._spread.scale / self.units.scale)
        else:
            within = np.minimum(sizes, 2 * self.bounds() / self.units.scale)
            losses = within * (2 * sizes - within)
        weights = self.task.sample_weight * self.clean * times
        return np.asarray(np.einsum("cnk,nk->c", losses, weights) / weights.sum())

    def _blend(self, pilot: bool) -> list[int]:
        """Picks candidates one at a time, with repeats, so that their mean has the least error.

        Doing so under several reweightings of the rows keeps a lucky candidate from taking all.
        """
        if not self.contenders[0].learner.generates:
            return [int(self._errors(self._predictions, pilot).argmin())]
        every, doubts = [], self._doubts()
        for times in self._random.gamma(2, size=(_RESAMPLES, len(self.task.y), 1)):
            picks: list[int] = []
            for count in range(1, _PICKS + 1):
                means = (self._predictions[picks].sum(0) + self._predictions) / count
                doubt = 1 + (doubts[picks].sum() + doubts) / count
                picks.append(int((self._errors(means, pilot, times) * doubt).argmin()))
            every += picks
        return sorted(every)[1::2]

    def _doubts(self) -> Array:
        """Returns the share by which each candidate's error is raised for being flexible.

        On few rows, one of many flexible candidates beats the simplest by luck alone.
        """
        decades = [-c.rungs + (c.design.name != "smooth") for c in self.contenders]
        return _DOUBT * np.concatenate(decades) / self.clean.sum()

    def _judge(self, pilot: bool, spare: bool = True) -> float:
        """Flags rows anew, and returns the share whose flag changed.

        To `spare` is to judge a row by the good candidate that comes nearest to it. The first round
        does not, because its candidates have seen every outlier, and some have chased them.
        """
        picks = self._blend(pilot)
        rungs = [(c, rung) for c in self.contenders for rung in range(len(c.rungs))]
        self.picks = [rungs[pick] for pick in picks]
        self.expected = self._predictions[picks].mean(0)
        errors = self._errors(self._predictions, pilot=True)
        good = self._predictions[errors <= _GOOD * errors.min()] if spare else self.expected[None]
        nearest = np.clip(
            self.task.y,
            np.minimum(good.min(0), self.expected),
            np.maximum(good.max(0), self.expected),
        )
        before, self.flagged, self.judges = self.flagged, np.zeros_like(self.flagged), []
        for output, rows in enumerate(self.counted.T):
            x, runs = self.task.x[rows], self.runs[rows, output]
            y, expected, best = (a[rows, output] for a in (self.task.y, self.expected, nearest))
            judge = Judge.fit(x, y, expected)
            sd = judge.sd(x, expected)
            flagged = judge.flags(y - best, sd, _PILOT_CUTOFF if pilot else np.inf)
            if pilot:
                centre, scale = self._spread.centre[output], self._spread.scale[output]
                # The floor rises with the level, because steep growth is hard to extrapolate.
                floor = _PILOT_FLOOR * np.hypot(scale, (expected - centre) / 2)
                flagged &= np.abs(y - best) > floor
                flagged &= ~consensus.agreeing(x, y, y - expected, flagged, scale)
            flagged |= judge.stuck(runs, y - expected, sd)
            ranked = np.argsort(np.where(flagged, -np.abs(y - expected) / sd, 1))
            flagged[ranked[int(self._most_flagged * len(y) + 1e-6) :]] = False
            self.flagged[rows, output], self.sd[rows, output] = flagged, sd
            self.judges.append(judge)
        return float(np.mean(before != self.flagged))

    def _narrow(self) -> None:
        """Drops the hopeless contenders, and moves the others' ladders to their best rungs."""
        errors = self._errors(self._predictions)
        picked = [contender for contender, _ in self.picks]
        left = []
        by_contender = np.split(errors, len(self.contenders))
        for contender, own in zip(self.contenders, by_contender, strict=True):
            if picked.count(contender) >= _LEAST_SHARE * len(picked) or own.min() == errors.min():
                contender.zoom(int(own.argmin()))
                left.append(contender)
        self.contenders = left

    def _record(self, final: bool = False) -> None:
        errors = iter(self._errors(self._predictions) * np.mean(self.units.scale**2))
        for c in self.contenders:
            for rung in range(len(c.rungs)):
                share = final * self.picks.count((c, rung)) / len(self.picks)
                self.candidates.append(c.candidate(rung, float(next(errors)), share, final))
