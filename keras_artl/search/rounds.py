"""Finds the wrong rows and the best candidates, in rounds of cross-validation.

Trimming confirms itself: a fit that is too stiff trims steep, genuine structure, which then never
pulls it back. So the search never trims by size. Every row keeps a bounded pull unless no good
candidate can explain it out of fold, and every row is judged anew after each round.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics import estimation
from keras_artl.diagnostics.judge import Judge
from keras_artl.diagnostics.panel import readings
from keras_artl.maths import robust
from keras_artl.maths.warp import Warp
from keras_artl.search import consensus
from keras_artl.search.contenders import Contender, train_all
from keras_artl.search.scoring import Scorer, nearly_squared
from keras_artl.search.scout import ROUGH, Sighting, rivals
from keras_artl.search.trials import Stint, Task
from keras_artl.selection import Candidate
from keras_artl.settings import Settings
from keras_artl.training.progress import JUDGING, TRACING, Progress

_PILOTS = 3
_PILOT_BOUND = 0.1
# A few mistakes among few rows pass for a heavy tail until a fit has been made without them.
_PILOT_STRAYS = 0.03
# Under absolute loss, rows of this weight win only where they are nearly alone: at a narrow peak
# that the scout missed, but not among good rows.
_SUSPECT_WEIGHT = 0.15
# Rows that the pilots miss by fewer noise sd get that weight once more, under the full loss.
_NEAR = 15
_GOOD, _BEHIND = 1.1, 2.5
# A fine round that cuts the error by this share is worth repeating.
_STILL_GAINING = 0.15
# To train on a wrong row costs more than to leave out a good one, so this probability is enough.
SUSPECT = 0.2
# A curved scale magnifies an overshoot, so the plain one wins a near tie.
_FOR_PLAIN, _ROUGHLY = 0.97, 3.0
_DOUBT = 2.0
_LEAST_SHARE = 0.15
_MOST_FLAGGED = 0.5
# An output with less of its variance in noise gains no more emphasis, or it would starve the rest.
_EXACT = 3e-3


class _Round(NamedTuple):
    """`later` is about how many steps each of its members has still to take after it."""

    name: str
    steps: int
    rate: float
    later: int


_PILOT = _Round("finding wrong rows", 300, 1.0, 1600)
_SCALES = _Round("comparing scales", 300, 1.0, 1500)
_COARSE = _Round("comparing networks", 450, 1.0, 450)
_FINE = _Round("refining the best", 900, 0.5, 0)


def effort_for(rows: int) -> float:
    """Returns how many times the usual steps so many rows call for."""
    return float(np.clip((rows / 800) ** 0.4, 0.7, 2.5))


@dataclass(frozen=True, eq=False)
class Findings:
    """What a search found on its sample.

    Attributes:
        rows: The sample, in the units in which the members predict.
        task: The same without its flagged rows.
        bounds: On each row's pull: they leave the noise alone, but not an undetected outlier.
        effort: How many times the usual steps this many rows call for.
        picks: A contender and its rung for each member of the final model.
        candidates: Everything that was compared.
        judges: Of the out-of-fold residuals.
        expected: The out-of-fold prediction of the picked members, in y's units.
        leeway: The lowest and the highest of the good candidates' predictions.
    """

    rows: Rows
    task: Task
    bounds: Array
    effort: float
    picks: list[tuple[Contender, int]]
    candidates: list[Candidate]
    judges: list[Judge]
    expected: Array
    leeway: Array


class Search:
    """The state of a search on a sample of rows. `Findings` names most of it."""

    def __init__(
        self,
        contenders: list[Contender],
        task: Task,
        rows: Rows,
        runs: Array,
        sightings: list[Sighting],
        settings: Settings,
        progress: Progress,
    ) -> None:
        self._progress, self._untraced = progress, list(contenders)
        self.contenders, self.task, self.rows, self.runs = contenders, task, rows, runs
        self.settings, self.targets, self.counted = settings, rows.targets, rows.source.counted
        self.flagged, self.expected = np.zeros_like(self.counted), self.targets.decode(0 * task.y)
        for output, (seen, own) in enumerate(zip(sightings, self.counted.T, strict=True)):
            self.flagged[own, output], self.expected[own, output] = seen.flagged, seen.expected
        credible = self.flagged.sum(0) <= self.counted.sum(0) * _MOST_FLAGGED
        self.flagged &= credible & (settings.keep != 1)
        self._held = (runs >= 0) & self.counted & (settings.keep != 1)
        self.sd, self.leeway = np.zeros(task.y.shape), np.zeros((*task.y.shape, 2))
        self.judges = [seen.judge for seen in sightings]
        self.candidates: list[Candidate] = []
        self.picks: list[tuple[Contender, int]] = []
        self.effort = effort_for(len(task.y))
        self._random = np.random.default_rng(int(task.sampler.seed))
        self._warps, self._curved = [s.warp for s in sightings], rows.targets.warp is not None
        self._y = np.where(self.counted, rows.source.y, self.expected)
        self._measure()
        self._predictions = np.zeros((0, *task.y.shape))

    def run(self) -> Findings:
        """Runs every round."""
        suspects, field = self.flagged & ~self._held, self.contenders
        self.flagged |= self._held
        self.contenders = [c for c in self._admitted(field) if c.recipe.pilot]
        for pilot in range(_PILOTS):
            self._rescale(by_noise=pilot > 0)
            self._restart(None)
            trust = self._leaning() * (self.clean + _SUSPECT_WEIGHT * suspects * (pilot == 0))
            self._train(_PILOT, _PILOT_BOUND * self._spread, trust)
            changed = self._judge(pilot=True, spare=pilot > 0, rescale=pilot == 0)
            if changed < 0.01:
                break
        running = {*self._admitted(field)} - {*self._hopeless()} | {self._leader}
        if self._curved:
            self._compare_scales()
        self._rescale()
        self.contenders = [contender for contender in field if contender in running]
        self._restart(float(self._noise() @ self.targets.emphasis) / len(self.judges))
        near = self.flagged & ~self._held & (np.abs(self._y - self.expected) < _NEAR * self.sd)
        self._train(_COARSE, self._bounds(), self.clean + _SUSPECT_WEIGHT * near)
        self._judge(pilot=False, rescale=True)
        self._record()
        self._narrow()
        for _ in range(2):
            before = self._predictions
            self._train(_FINE, self._bounds())
            gained = 1 - self._errors().min() / (self._scorer().errors(before).min() + 1e-30)
            if self._judge(pilot=False) < 0.015 and gained < _STILL_GAINING:
                break
        self._record(final=True)
        training = (replace(self.rows, targets=self.targets), self._task(), self._bounds())
        verdict = (self.judges, self.expected, self.leeway)
        return Findings(*training, self.effort, self.picks, self.candidates, *verdict)

    @property
    def clean(self) -> Array:
        """Which targets count and are not flagged."""
        return np.asarray(self.counted & ~self.flagged)

    @property
    def _leader(self) -> Contender:
        return max(self.contenders, key=[contender for contender, _ in self.picks].count)

    def _task(self, trust: Array | None = None) -> Task:
        """Returns the task in the members' units. By default it trusts the unflagged rows alone."""
        trust = self.clean if trust is None else trust
        rows = replace(self.rows, targets=self.targets)
        return Task.of(rows, trust, self.task.folds, self.task.sampler, self._curved)

    def _leaning(self) -> Array:
        """Weighs down the side on which most mistakes lie.

        Where nearly half are wrong, absolute loss would settle anywhere between the two kinds.
        """
        sides = np.sign(self._y - self.expected)
        lean = (sides * self.flagged).sum(axis=0) / self.counted.sum(axis=0)
        return np.asarray(np.maximum(1 - 4 * np.maximum(sides * lean, 0) ** 2, _SUSPECT_WEIGHT))

    def _bounds(self) -> Array:
        return np.asarray(np.maximum(4 * self.sd * self._slopes(), 0.3))

    @property
    def _spread(self) -> Array:
        """The median absolute deviation of the targets, in the members' units."""
        return self._deviations / self.targets.scale

    def _measure(self) -> None:
        columns = zip(self.targets.encode(self._y).T, self.counted.T, strict=True)
        spreads = [robust.centre_and_scale(z[own])[1] for z, own in columns]
        self._deviations = self.targets.scale * spreads

    def _compare_scales(self) -> None:
        """Races the leading family on the scales in question, and keeps each output's best."""
        self.contenders = [self._leader]
        outputs = zip(self._warps, self.judges, self._y.T, self.clean.T, strict=True)
        options = [rivals(warp, judge, y[clean]) for warp, judge, y, clean in outputs]
        most, errors = max(map(len, options)), []
        for n in range(most * (most > 1)):
            self._use([own[min(n, len(own) - 1)] for own in options])
            self._rescale()
            self._restart(None)
            self._train(_SCALES, self._bounds())
            sizes = np.abs(self.targets.bounded(self.targets.decode(self._predictions)) - self._y)
            losses = nearly_squared(sizes, 3 * self.sd) * self.task.sample_weight * self.clean
            errors.append(
                [a.sum(axis=1).min(axis=0) for a in (losses, losses / (self.sd**2 + 1e-300))]
            )
        # Users want the large values right, but flags need the small ones to be roughly right too.
        absolute, relative = np.swapaxes(errors or [[np.ones(len(options))] * 2], 0, 1)
        absolute[0] *= _FOR_PLAIN
        best = np.where(relative <= _ROUGHLY * relative.min(axis=0), absolute, np.inf).argmin(
            axis=0
        )
        self._use([own[min(n, len(own) - 1)] for n, own in zip(best, options, strict=True)])

    def _use(self, warps: list[Warp]) -> None:
        targets = TargetScale.of(self.rows.source, True, Warp.joined(warps))
        self.targets = targets.within([judge.support for judge in self.judges], self.settings)
        self.rows, self._warps = replace(self.rows, targets=self.targets), warps
        self._measure()

    def _slopes(self) -> Array:
        return self.targets.slope(self.targets.bounded(self.expected))

    def _noise(self) -> Array:
        """Returns the mean variance of each output's noise, in the members' units."""
        variances = np.square(self.sd * self._slopes()).sum(axis=0) / self.counted.sum(axis=0)
        return np.asarray(np.clip(variances, _EXACT, 1))

    def _rescale(self, by_noise: bool = True) -> None:
        """Suits the members' units and the doubt to the rows that are not flagged."""
        emphasis = np.ones(len(self.judges))
        if self.settings.standardize and self.contenders[0].learner.generates and by_noise:
            pairs = zip(self.targets.encode(self._y).T, self.clean.T, self._spread, strict=True)
            # The standard deviation suits squared loss, unless wrong rows are still among these.
            scales = np.array([min(z[mask].std(), 30 * mad) or mad for z, mask, mad in pairs])
            self.targets = replace(self.targets, scale=self.targets.scale * scales)
            emphasis = 1 / self._noise()
        targets = replace(self.targets, emphasis=emphasis / emphasis.mean())
        self.targets = replace(self.rows, targets=targets).doubting(self.clean).targets

    def _restart(self, noise: float | None) -> None:
        task = self._task()
        for contender in self.contenders:
            contender.restart(task, self._random, noise)

    def _train(self, own: _Round, bound: Array, trust: Array | None = None) -> None:
        stint = Stint(round(own.steps * self.effort), own.rate, bound)
        fresh = [c for c in self.contenders if c in self._untraced]
        self._untraced = [c for c in self._untraced if c not in fresh]
        each = self.effort * sum(contender.cost for contender in self.contenders)
        judging = JUDGING * len(self.judges)
        cost = TRACING * len(fresh) + own.steps * each + judging
        self._progress.stage(own.name, cost, own.later * (each + judging / _FINE.steps))
        trained = train_all(self.contenders, self._task(trust), stint, self._progress.advance)
        predictions = np.concatenate(trained)
        finite = np.isfinite(predictions).all(axis=(1, 2), keepdims=True)
        if not finite.any():
            raise FloatingPointError("Training diverged for every candidate of the search.")
        self._predictions = np.where(finite, predictions, 1e18)

    def _scorer(self, pilot: bool = False) -> Scorer:
        """Returns the loss on the unflagged rows: absolute, or else nearly squared."""
        weights = self.task.sample_weight * self.targets.emphasis * self.clean
        reach = 2 * (self._spread if pilot else self._bounds())
        return Scorer(self.targets, self._y, self._slopes(), weights, reach, pilot)

    def _errors(self, pilot: bool = False) -> Array:
        return self._scorer(pilot).errors(self._predictions)

    def _blend(self, pilot: bool) -> list[int]:
        if not self.contenders[0].learner.generates:
            return [int(self._errors(pilot).argmin())]
        # On few rows, one of many flexible candidates beats the simplest by luck alone.
        decades = [-c.rungs + (c.design.name != "smooth") for c in self.contenders]
        doubts = _DOUBT * np.concatenate(decades) / self.clean.sum()
        return self._scorer(pilot).blend(self._predictions, doubts, self._random)

    def _judge(self, pilot: bool, spare: bool = True, rescale: bool = False) -> float:
        """Flags rows anew, and returns the share whose flag changed.

        To `spare` is to judge a row by the good candidate that comes nearest to it. The first round
        does not, because its candidates have seen every outlier, and some have chased them.
        """
        picks = self._blend(pilot)
        rungs = [(c, rung) for c in self.contenders for rung in range(len(c.rungs))]
        self.picks = [rungs[pick] for pick in picks]
        errors, mean = self._errors(pilot=True), self._predictions[picks].mean(0)
        good = np.array([mean, *self._predictions[(errors <= _GOOD * errors.min()) & spare]])
        self.expected = self.targets.decode(mean)
        self.leeway = np.stack([self.targets.decode(end) for end in (good.min(0), good.max(0))], -1)
        earlier, before = self.judges, self.flagged
        self.judges, self.flagged = [], np.zeros_like(before)
        most = _MOST_FLAGGED if self.settings.keep is None else 1 - self.settings.keep
        z = self.targets.encode(self._y)
        for output, (every, rows) in enumerate(
            readings(replace(self.rows, targets=self.targets), self.expected)
        ):
            own, least = every.take(rows), ROUGH if pilot else estimation.LEAST_MISTAKE
            support = estimation.support_of(
                own.y, before[rows, output], self.settings.bounds_of(output)
            )
            warps = estimation.scales(own.y[~before[rows, output]], support)
            # Comparing the scales is most of a judge's work, and the best one seldom changes.
            warps = warps if rescale else [earlier[output].warp]
            loose = rows & ~self._held[:, output]
            trusted = ~before[loose, output]
            judge, _ = estimation.estimate(
                every.take(loose), support, warps, least, trusted=trusted, loyal=pilot
            )
            verdict = judge.wary(_PILOT_STRAYS * pilot).verdict(own, self.leeway[rows, output])
            flagged = verdict.probability > SUSPECT
            if pilot:
                y, residuals = z[rows, output], (z - mean)[rows, output]
                flagged &= ~consensus.agreeing(own.x, y, residuals, flagged, self._spread[output])
            sd = judge.sd(own)
            linked = consensus.continuing(own.x, own.y, own.expected, flagged, sd)
            self.leeway[np.flatnonzero(rows)[linked], output] = own.y[linked, None]
            flagged &= ~linked
            flagged |= judge.stuck(self.runs[rows, output], verdict.misses)
            ranked = np.argsort(np.where(flagged, -np.abs(verdict.scores), 1))
            flagged[ranked[int(most * len(flagged) + 1e-6) :]] = False
            self.flagged[rows, output], self.sd[rows, output] = flagged, sd
            self.judges.append(judge)
        self.targets = self.targets.within([judge.support for judge in self.judges], self.settings)
        return float(np.mean(before != self.flagged))

    def _admitted(self, field: list[Contender]) -> list[Contender]:
        """Returns the contenders that can win, given how much the best fit so far leaves."""
        outputs = zip(self._y.T, self.targets.bounded(self.expected).T, self.clean.T, strict=True)
        left = min(np.var((y - fit)[own]) / (np.var(y[own]) + 1e-300) for y, fit, own in outputs)
        return [contender for contender in field if left < contender.recipe.noisiest]

    def _by_contender(self, errors: Array) -> list[tuple[Contender, Array]]:
        ends = np.cumsum([len(contender.rungs) for contender in self.contenders])
        return list(zip(self.contenders, np.split(errors, ends[:-1]), strict=True))

    def _hopeless(self) -> list[Contender]:
        """Returns the contenders whose pilots are too far behind to catch up."""
        errors = self._errors(pilot=True)
        return [c for c, own in self._by_contender(errors) if own.min() > _BEHIND * errors.min()]

    def _narrow(self) -> None:
        """Drops the hopeless contenders, and moves the others' ladders to their best rungs."""
        errors = self._errors()
        left = []
        for contender, own in self._by_contender(errors):
            picked = sum(owner is contender for owner, _ in self.picks)
            if picked >= _LEAST_SHARE * len(self.picks) or own.min() == errors.min():
                contender.zoom(own)
                left.append(contender)
        self.contenders = left

    def _record(self, final: bool = False) -> None:
        errors = iter(self._errors() * np.mean((self.targets.scale / self.rows.targets.scale) ** 2))
        for c in self.contenders:
            for rung in range(len(c.rungs)):
                share = final * self.picks.count((c, rung)) / len(self.picks)
                self.candidates.append(c.candidate(rung, float(next(errors)), share, final))
