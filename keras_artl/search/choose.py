"""Settles what the settings leave open, and where the final fit starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_artl.arrays import Array, in_chunks
from keras_artl.data.rows import Rows
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.calibration import Calibration, Evidence
from keras_artl.diagnostics.judge import stuck_runs
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.families.learner import Learner
from keras_artl.limits import MIN_SEARCH_ROWS
from keras_artl.maths.variation import Sampler
from keras_artl.search.contenders import Contender
from keras_artl.search.folds import assign_folds
from keras_artl.search.rounds import ROUNDS, Search
from keras_artl.search.trials import Course, Task
from keras_artl.selection import Block, Selection
from keras_artl.settings import Settings

_WIDE, _WIDE_STEPS = 64, 3000
_ROWS_A_WEIGHT = 10
_SIZE_MARGIN = 1.5


class Problem(NamedTuple):
    """Checked and scaled rows, what is to learn them, and how."""

    rows: Rows
    learner: Learner
    settings: Settings
    seed: int

    @property
    def sampler(self) -> Sampler:
        """Of the penalty's points."""
        return Sampler.over(self.rows.encoder.domain(self.settings.domain), self.seed)


@dataclass(frozen=True, eq=False)
class Choice:
    """Where the final fit starts.

    Attributes:
        selection: The settings.
        weights: The starting weights of each block; empty to keep the network's own.
        targets: The scale in which those weights predict.
        seed: Of the final fit.
        set_aside: Flagged targets that trimming by size would miss, or `None`.
        evidence: From out-of-fold residuals. `None` without a search, or where the rows so
            outnumber the weights that the final fit's own residuals are as honest.
        report: The verdict on the training rows that goes with `evidence`.
    """

    selection: Selection
    weights: list[list[Array]]
    targets: TargetScale
    seed: int
    set_aside: Array | None = None
    evidence: Evidence | None = None
    report: OutlierReport | None = None


def choose(problem: Problem, progress: Callable[[float], None]) -> Choice:
    """Settles λ, h, k and q, by cross-validation if λ or h is open."""
    rows, learner, settings, seed = problem
    if settings.strength is None or settings.keep is None:
        return conclude(problem, *explore(problem, 5 if learner.quick else 3, progress))
    name, order, weights = learner.plain(settings, rows, np.random.default_rng(seed))
    block = Block(name, settings.order or order, settings.power or 2.0, [settings.strength])
    selection = Selection([block], [settings.keep] * rows.source.y.shape[1])
    return Choice(selection, [weights], rows.targets, seed)


def explore(
    problem: Problem, folds: int, progress: Callable[[float], None]
) -> tuple[Search, Array]:
    """Runs a search, and returns it with the numbers of the rows that it used."""
    rows, learner, settings, seed = problem
    source, random = rows.source, np.random.default_rng(seed)
    advice = " Give numbers for `strength` and `keep` to fit without a search."
    source.require(MIN_SEARCH_ROWS, "Cross-validation", advice)
    numbers = rows.sample(random)
    sample = rows.take(numbers)
    x, y = sample.x, sample.y
    runs = stuck_runs(np.where(source.counted, source.y, np.nan))[numbers]
    twins = np.column_stack([x.reshape(len(x), -1), y])
    split = assign_folds(twins, runs, sample.source.groups, folds, random)
    task = Task(x, y, sample.source.relative_weights(), split, problem.sampler)
    field = [Contender.of(learner, recipe, settings, task) for recipe in learner.recipes(settings)]
    effort = float(np.clip((len(x) / 800) ** 0.4, 0.7, 2.5)) * (1 if learner.quick else 0.4)
    found = Search(
        field, task, runs, settings.keep, settings.standardize and learner.generates, effort
    )
    found.run(lambda done: progress(done / ROUNDS))
    return found, numbers


def conclude(problem: Problem, found: Search, numbers: Array) -> Choice:
    """Takes the members that a search picked, and judges every training row."""
    settings, source = problem.settings, problem.rows.source
    rows = replace(problem.rows, targets=problem.rows.targets.then(found.units))
    share, picked = len(numbers) / len(source.used), [contender for contender, _ in found.picks]
    # The leading family comes first. Each pick gets one member, from the folds in turn.
    field = sorted(dict.fromkeys(picked), key=lambda c: -picked.count(c))
    blocks, weights = [], []
    for c in field:
        turns = np.array([turn for turn, owner in enumerate(picked) if owner is c])
        rungs = np.array([found.picks[turn][1] for turn in turns])
        blocks.append(c.block(c.strengths[rungs]))
        weights.append(c.members(rungs, turns % c.folds))
    leader = field[0].at(found.picks)
    if share < 1:
        leader, block = _for_all_rows(found, leader, share, settings)
        blocks, weights = [block], [leader.members(np.zeros(1, int), np.zeros(1, int))]
    expected, flagged = np.zeros(source.y.shape), np.zeros(source.y.shape, bool)
    if len(numbers) < len(expected):
        expected[:] = predict(leader, rows)
    expected[numbers], flagged[numbers] = found.units.encode(found.expected), found.flagged
    calibration = Calibration.fit(rows, expected, None if share < 1 else flagged)
    report = calibration.report(rows, expected, out_of_sample=True)
    if share == 1 and settings.keep is None:
        report = replace(report, flags=flagged)
    clean = 1 - report.flags.sum(axis=0) / source.counted.sum(axis=0)
    keeps = np.clip(clean, settings.keep or 0.5, settings.keep or settings.max_keep).tolist()
    selection = Selection(blocks, keeps, found.candidates, len(numbers), leader.folds)
    set_aside = None if settings.keep else _small_outliers(report, source.counted)
    choice = Choice(selection, weights, rows.targets, problem.seed, set_aside)
    if share < 1:
        if len(source.used) > _ROWS_A_WEIGHT * sum(array.size for array in weights[0]):
            return choice
        calibration = Calibration.fit(rows.take(numbers), expected[numbers], found.flagged)
    return replace(choice, evidence=Evidence(calibration, clean, None), report=report)


def predict(contender: Contender, rows: Rows) -> Array:
    """Returns the mean output of a contender's members, in their own units."""

    def mean(chunk: slice) -> list[Array]:
        x = np.asarray(rows.encoder.unpack(rows.packed[chunk]))
        return [contender.trials.predict(contender.weights, x).mean(axis=0, dtype=np.float64)]

    return in_chunks(mean, len(rows.packed), 25 * rows.encoder.chunk)[0]


def _for_all_rows(
    found: Search, leader: Contender, share: float, settings: Settings
) -> tuple[Contender, Block]:
    """Returns one member for data of which the search saw a `share`: wider, and less restrained."""
    if leader.learner.generates:
        task = found.current_task()
        leader = leader.redesigned(task, size=1, width=_WIDE)
        weights = leader.new_weights(1, task, np.random.default_rng(int(task.sampler.seed)))
        weights = leader.learner.decayed(weights, leader.decays)
        course = Course(_WIDE_STEPS, leader.learner.rate / 2, found.bounds() / found.units.scale)
        weights = leader.trials.train(weights, leader.strengths, np.array([-1]), task, course)
        leader.weights = leader.learner.decayed(weights, leader.decays * share)
    return leader, leader.block(leader.strengths * (share if settings.strength is None else 1))


def _small_outliers(report: OutlierReport, counted: Array) -> Array | None:
    """Returns those flagged targets that are no larger than some good ones.

    Flags are in local noise sd, but the trimmed loss ranks by size. Left in the data term, such a
    target would be kept, and a good row where the noise is large would be trimmed in its place.
    """
    sizes = np.where(counted, np.abs(report.observed - report.expected), 0)
    small = report.flags & (sizes < _SIZE_MARGIN * np.where(report.flags, 0, sizes).max(axis=0))
    return small if small.any() else None
