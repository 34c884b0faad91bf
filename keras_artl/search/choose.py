"""Settles what the settings leave open, and where the final fit starts."""

from dataclasses import dataclass, replace

import numpy as np

from keras_artl.arrays import Array, in_chunks
from keras_artl.data import tensors
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.data.support import Support
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics import panel
from keras_artl.diagnostics.calibration import Calibration, Evidence
from keras_artl.diagnostics.judge import stuck_runs
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.limits import MIN_SEARCH_ROWS
from keras_artl.maths.warp import Warp
from keras_artl.search.contenders import Contender
from keras_artl.search.folds import assign_folds
from keras_artl.search.head_start import head_start
from keras_artl.search.problem import Problem
from keras_artl.search.rounds import SUSPECT, Findings, Search, effort_for
from keras_artl.search.trials import Stint, Task
from keras_artl.selection import Block, Selection
from keras_artl.settings import Settings
from keras_artl.training.progress import Progress

_ADVICE = " Give numbers for `strength` and `keep` to fit without a search."
_FOLDS = 5
_WIDE, _WIDE_STEPS = 64, 3000
_ROWS_A_WEIGHT = 10
_SIZE_MARGIN = 1.5
# Nominal seconds, for the progress bar.
_SCOUTING, _SEARCHING = 0.4, 3.0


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
        ahead: Whether the weights come from a head start.
    """

    selection: Selection
    weights: list[list[Array]]
    targets: TargetScale
    seed: int
    set_aside: Array | None = None
    evidence: Evidence | None = None
    report: OutlierReport | None = None
    ahead: bool = False


def choose(problem: Problem, progress: Progress) -> Choice:
    """Settles λ, h, k and q: by cross-validation if λ or h is open, and the network allows."""
    rows, learner, settings, seed, plan, converges = problem
    if settings.searches and not plan.once:
        return conclude(problem, *explore(problem, _FOLDS, progress))
    source, random = rows.source, np.random.default_rng(seed)
    if settings.searches:
        source.require(MIN_SEARCH_ROWS, "Choosing `strength` or `keep`", _ADVICE)
    name, order, weights = learner.plain(settings, rows, random)
    block = Block(name, settings.order or order, settings.power or 2.0, [settings.strength or 0.0])
    sample = rows.take(rows.sample(random))
    supports = []
    for n, bounds in enumerate(map(settings.bounds_of, range(source.y.shape[1]))):
        some, every = (own.y[own.counted[:, n], n] for own in (sample.source, source))
        # The start of a stream says nothing about the bounds of the rest.
        bounds = bounds or ((-np.inf, np.inf) if source.stream else None)
        supports.append(Support.find(some, bounds).covering(every, bounds))
    sample = replace(sample, targets=rows.targets.within(supports, settings))
    sample = sample.doubting(sample.source.counted)
    enough = sample.source.counted.sum(0).min() >= MIN_SEARCH_ROWS
    # The scout reads only tables, and a watched fit has a start of its own.
    scouted = not (settings.searches or tensors.are_inputs(source.fields))
    ahead = None
    if converges and enough and scouted and settings.keep != 1:
        ahead = head_start(problem, sample, block, weights)
    selection = Selection([block], [settings.keep or settings.max_keep] * source.y.shape[1])
    aside = _or_none(_outside(supports, source))
    return Choice(selection, [ahead or weights], sample.targets, seed, aside, ahead=bool(ahead))


def explore(problem: Problem, folds: int, progress: Progress) -> tuple[Findings, Array]:
    """Runs a search, and returns it with the numbers of the rows that it used."""
    rows, learner, settings, seed, *_ = problem
    source, random = rows.source, np.random.default_rng(seed)
    source.require(MIN_SEARCH_ROWS, "Cross-validation", _ADVICE)
    numbers = rows.sample(random)
    progress.stage(
        "first look", _SCOUTING * source.y.shape[1], _SEARCHING * effort_for(len(numbers))
    )
    sample = rows.take(numbers)
    sightings = problem.sightings(sample, curved=bool(settings.standardize))
    warp = Warp.joined([seen.warp for seen in sightings])
    targets = TargetScale.of(sample.source, True, warp) if settings.standardize else rows.targets
    sample = replace(sample, targets=targets.within([s.judge.support for s in sightings], settings))
    runs = stuck_runs(np.where(source.counted, source.y, np.nan))[numbers]
    twins = np.column_stack([sample.x.reshape(len(numbers), -1), sample.y])
    split = assign_folds(twins, runs, sample.source.blocks, folds, random)
    task = Task.of(sample, sample.source.counted, split, problem.sampler)
    field = [Contender.of(learner, recipe, settings, task) for recipe in learner.recipes(settings)]
    search = Search(field, task, sample, runs, sightings, settings, progress)
    return search.run(), numbers


def conclude(
    problem: Problem, found: Findings, numbers: Array, judged_by: Array | None = None
) -> Choice:
    """Takes the members that a search picked, and judges every training row.

    Rows outside the sample are `judged_by` these expected values, or else by the members'.
    """
    settings, source = problem.settings, problem.rows.source
    rows = replace(problem.rows, targets=found.rows.targets)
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
    expected = predict(leader, rows) if len(numbers) < len(source.y) else np.zeros(source.y.shape)
    expected[numbers] = found.expected
    leeway = np.stack([expected if judged_by is None else judged_by] * 2, -1)
    leeway[numbers] = found.leeway
    report = panel.report(found.judges, rows, expected, True, leeway)
    judges, clean = panel.covering(found.judges, report, settings), source.share(report.clean)
    suspects = (report.probabilities > SUSPECT) & source.counted
    keeps = np.clip(
        1 - source.share(suspects), settings.keep or 0.5, settings.keep or settings.max_keep
    ).tolist()
    selection = Selection(blocks, keeps, found.candidates, len(numbers), leader.folds)
    supports = [judge.support for judge in judges]
    aside = _outside(supports, source)
    if settings.keep is None:
        aside |= _small_outliers(report, suspects, rows)
    targets = rows.targets.within(supports, settings)
    choice = Choice(selection, weights, targets, problem.seed, _or_none(aside))
    if share < 1 and len(source.used) > _ROWS_A_WEIGHT * sum(array.size for array in weights[0]):
        return choice
    calibration = Calibration.of(judges, found.rows, found.expected, report.clean[numbers])
    return replace(choice, evidence=Evidence(calibration, clean, None), report=report)


def predict(contender: Contender, rows: Rows) -> Array:
    """Returns the mean output of a contender's members, in y's units."""

    def mean(chunk: slice) -> list[Array]:
        outputs = contender.trials.predict(contender.weights, rows.take(chunk).x)
        return [rows.targets.decode(outputs.mean(axis=0, dtype=np.float64))]

    return in_chunks(mean, len(rows.source.y), 25 * rows.encoder.chunk)[0]


def _for_all_rows(
    found: Findings, leader: Contender, share: float, settings: Settings
) -> tuple[Contender, Block]:
    """Returns one member for data of which the search saw a `share`: wider, and less restrained."""
    if leader.learner.generates:
        task = found.task
        leader = leader.redesigned(task, size=1, width=_WIDE)
        weights = leader.new_weights(1, task, np.random.default_rng(int(task.sampler.seed)))
        weights = leader.learner.decayed(weights, leader.decays)
        stint = Stint(_WIDE_STEPS, leader.learner.rate / 2, found.bounds)
        weights = leader.trials.train(weights, leader.strengths, np.array([-1]), task, stint)
        leader.weights = leader.learner.decayed(weights, leader.decays * share)
    return leader, leader.block(leader.strengths * (share if settings.strength is None else 1))


def _small_outliers(report: OutlierReport, suspects: Array, rows: Rows) -> Array:
    """Says which suspects are no larger than some good ones.

    Flags are in local noise sd, but the trimmed loss ranks by size. Left in the data term, such a
    target would be kept, and a good row where the noise is large would be trimmed in its place.
    """
    sizes = np.abs(report.observed - report.expected) * rows.targets.slope(report.expected)
    largest = np.where(report.clean & ~suspects, sizes, 0).max(axis=0)
    return np.asarray(suspects & (sizes < _SIZE_MARGIN * largest))


def _outside(supports: list[Support], source: Source) -> Array:
    """Says which targets lie outside the bounds that the user stated."""
    pairs = zip(supports, source.y.T, strict=True)
    return np.stack([support.beyond(y, stated=True) for support, y in pairs], axis=1)


def _or_none(mask: Array) -> Array | None:
    return mask if mask.any() else None
