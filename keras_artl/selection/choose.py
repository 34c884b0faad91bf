"""Turns a search into the settings and the starting weights of the final fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.features import Domain, Encoder
from keras_artl.data.rows import relative_weights
from keras_artl.data.samples import Samples
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.calibration import Calibration, Predicted, sample_size
from keras_artl.diagnostics.judge import stuck_runs
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.limits import MIN_SEARCH_ROWS
from keras_artl.selection import contenders
from keras_artl.selection.contenders import Contender
from keras_artl.selection.folds import assign_folds
from keras_artl.selection.result import Block, Selection
from keras_artl.selection.search import ROUNDS, Search
from keras_artl.selection.trials import Course, Task, Trials
from keras_artl.settings import Settings
from keras_artl.training.inspection import Profile
from keras_artl.training.step import Sampler

_WIDE, _WIDE_STEPS = 64, 3000
_ROWS_A_WEIGHT = 10


class Problem(NamedTuple):
    """Training data that has come through the door, and the network that is to learn it."""

    samples: Samples
    packed: tf.Tensor
    encoder: Encoder
    targets: TargetScale
    domain: Domain
    profile: Profile | None
    seed: int

    def task(self, folds: int) -> tuple[Task, Array, Array]:
        """Returns a sample split into folds, its row numbers, and its suspicious runs."""
        samples, random = self.samples, np.random.default_rng(self.seed)
        for name, count in zip(samples.output_names, samples.counted.sum(axis=0), strict=True):
            if count < MIN_SEARCH_ROWS:
                raise ValueError(
                    f"Cross-validation needs at least {MIN_SEARCH_ROWS} rows with a target, but "
                    f"{name!r} has {count} sample(s). Give numbers for `strength` and `keep` to "
                    "fit without a search."
                )
        rows = samples.used
        # Every candidate holds a prediction for each output, so outputs weigh like many features.
        most = min(sample_size(self.encoder.shape), sample_size((20, samples.y.shape[1])))
        if len(rows) > most:
            # Each output first gets rows of its own, in case it is rarely measured.
            own = [random.permutation(np.flatnonzero(c))[:50] for c in samples.counted.T]
            rows = np.union1d(random.choice(rows, most, replace=False), np.concatenate(own))
        counted = samples.counted[rows]
        x = self.encoder.unpack(tf.gather(self.packed, rows)).numpy()
        y = np.where(counted, self.targets.encode(samples.y[rows]), 0)
        runs = stuck_runs(np.where(samples.counted, samples.y, np.nan))[rows]
        groups = None if samples.groups is None else samples.groups[rows]
        split = assign_folds(
            np.column_stack([x.reshape(len(x), -1), y]), runs, groups, folds, random
        )
        weights = relative_weights(samples)[rows]
        return Task(x, y, weights, split, Sampler.over(self.domain, self.seed)), rows, runs


class Choice(NamedTuple):
    """The outcome of a search.

    Attributes:
        selection: The settings.
        weights: The starting weights of each block.
        targets: The scale in which those weights predict.
        report: The verdict on the training rows.
        calibration: From out-of-fold residuals. `None` where the rows so outnumber the weights that
            the final fit's own residuals are as honest, and describe it better.
    """

    selection: Selection
    weights: list[list[Array]]
    targets: TargetScale
    report: OutlierReport
    calibration: Calibration | None


def search(problem: Problem, settings: Settings, progress: Callable[[float], None]) -> Choice:
    """Cross-validates whatever `settings` leaves open, and returns the choice."""
    return conclude(problem, settings, *explore(problem, settings, progress))


def explore(
    problem: Problem, settings: Settings, progress: Callable[[float], None], folds: int = 5
) -> tuple[Search, Array]:
    """Runs a search, and returns it with the numbers of the rows that it used."""
    profile = problem.profile
    task, rows, runs = problem.task(folds if profile is None or profile.stacks else 3)
    folds, outputs = int(task.folds.max()) + 1, task.y.shape[1]
    effort = float(np.clip((len(rows) / 800) ** 0.4, 0.7, 2.5))
    if profile is None:
        field = contenders.built_in(settings, problem.encoder.shape, outputs, folds)
    else:
        field = contenders.from_network(settings, profile, folds)
        effort *= 1 if profile.stacks else 0.4
    rescale = settings.standardize and profile is None
    found = Search(field, task, runs, settings.keep, rescale, effort)
    found.run(lambda done: progress(done / ROUNDS))
    return found, rows


def conclude(problem: Problem, settings: Settings, found: Search, rows: Array) -> Choice:
    """Takes the members that a search picked, and judges every training row."""
    units, samples = found.units, problem.samples
    targets = TargetScale(
        problem.targets.centre + problem.targets.scale * units.centre,
        problem.targets.scale * units.scale,
    )
    blocks, weights = _members(found.picks)
    trials = _leader(found.picks).trials
    sampled = len(rows) < len(samples.used)
    if sampled:
        blocks, weights, trials = _for_all_rows(found, settings, len(rows) / len(samples.used))
    expected = np.zeros(samples.y.shape)
    unseen = np.arange(len(expected)) if sampled else np.setdiff1d(np.arange(len(expected)), rows)
    if len(unseen):
        expected[unseen] = _predict(trials, weights[0], problem, unseen)
    expected[rows] = units.encode(found.expected)
    flagged = np.zeros(samples.y.shape, bool)
    flagged[rows] = found.flagged
    predicted = Predicted(samples, problem.packed, expected, problem.encoder, targets)
    calibration = Calibration.fit(predicted, None if sampled else flagged)
    report = calibration.report(predicted, out_of_sample=True)
    if not sampled and settings.keep is None:
        report = replace(report, flags=flagged)
    unflagged = 1 - report.flags.sum(axis=0) / samples.counted.sum(axis=0)
    keeps = np.clip(unflagged, 0.5, settings.max_keep).tolist()
    keeps = keeps if settings.keep is None else [settings.keep] * len(keeps)
    selection = Selection(blocks, keeps, found.candidates, len(rows), found.picks[0][0].folds)
    if not sampled:
        return Choice(selection, weights, targets, report, calibration)
    if len(samples.used) > _ROWS_A_WEIGHT * sum(array.size for array in weights[0]):
        return Choice(selection, weights, targets, report, None)
    out_of_fold = Calibration.fit(predicted.take(rows), found.flagged)
    return Choice(selection, weights, targets, report, out_of_fold)


def _leader(picks: list[tuple[Contender, int]]) -> Contender:
    picked = [contender for contender, _ in picks]
    return max(picked, key=picked.count)


def _members(picks: list[tuple[Contender, int]]) -> tuple[list[Block], list[list[Array]]]:
    """Takes one member for each pick, from the folds in turn. The leading family comes first."""
    picked = [contender for contender, _ in picks]
    blocks, weights = [], []
    for c in sorted(dict.fromkeys(picked), key=lambda c: -picked.count(c)):
        turns = np.array([turn for turn, owner in enumerate(picked) if owner is c])
        rungs = np.array([picks[turn][1] for turn in turns])
        blocks.append(Block(c.name, c.order, c.power, c.strengths[rungs].tolist()))
        weights.append(c.members(rungs, turns % c.folds))
    return blocks, weights


def _for_all_rows(
    found: Search, settings: Settings, share: float
) -> tuple[list[Block], list[list[Array]], Trials]:
    """Returns one member for data of which the search saw a `share`: wider, and less restrained."""
    leader = _leader(found.picks)
    rungs = [rung for contender, rung in found.picks if contender is leader]
    rung = np.array([rungs[len(rungs) // 2]])
    strength = leader.strengths[rung]
    weights, trials = leader.members(rung, np.zeros(1, int)), leader.trials
    task, penalty = found.current_task(), (leader.order, leader.power)
    if (decay := leader.decay_index) is not None:
        shapes = (task.x.shape[1:], task.y.shape[1])
        trials = contenders.built_in_trials(
            leader.name, 1, *shapes, *penalty, settings.samples, width=_WIDE
        )
        random = np.random.default_rng(int(task.sampler.seed))
        weights = contenders.built_in_weights(leader.name, 1, task, random, _WIDE)
        weights[decay][:] = leader.decays[rung]
        course = Course(_WIDE_STEPS, leader.rate / 2, found.bounds() / found.units.scale)
        weights = trials.train(weights, strength, np.array([-1]), task, course)
        weights[decay] *= share
    strength = strength * (share if settings.strength is None else 1)
    return [Block(leader.name, *penalty, strength.tolist(), _WIDE)], [weights], trials


def _predict(trials: Trials, weights: list[Array], problem: Problem, rows: Array) -> Array:
    """Returns the first member's outputs."""
    first = [np.repeat(array[:1], trials.stack.size, axis=0) for array in weights]
    chunks = np.array_split(rows, 1 + len(rows) // (5 * sample_size(problem.encoder.shape)))
    inputs = (problem.encoder.unpack(tf.gather(problem.packed, chunk)).numpy() for chunk in chunks)
    return np.concatenate([trials.predict(first, x)[0] for x in inputs])
