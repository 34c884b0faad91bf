"""The paper's robust cross-validation, for a series of trials on one data set."""

import copy

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.diagnostics.calibration import Calibration, readings
from keras_artl.diagnostics.estimation import judge_of
from keras_artl.metrics import TrimmedLoss
from keras_artl.search import choose
from keras_artl.search.choose import Choice, Problem
from keras_artl.search.contenders import Contender, train_all
from keras_artl.search.rounds import Search
from keras_artl.search.trials import Course

_STEPS, _WARM_UP_STEPS = 600, 1500


class Study:
    """What the trials share: the folds, the flagged rows and the trimming share of the score.

    These come from one automatic search, the pilot. A score that trimmed as much as the trial
    did would always favour the smallest h, and a trial that trimmed from its first step would lose
    steep structure and hide the loss from its own score.
    """

    def __init__(self, problem: Problem, folds: int) -> None:
        self.pilot, self.numbers = choose.explore(problem, folds, lambda _: None)
        self.keeps = self.pilot.clean.sum(axis=0) / self.pilot.counted.sum(axis=0)
        self.rows, self._learner = problem.rows, problem.learner

    def trial(self, problem: Problem, effort: float) -> tuple[Choice, float]:
        """Trains the folds under a trial's settings. Returns the choice and the score."""
        found, settings = copy.copy(self.pilot), problem.settings
        sample = problem.rows.take(self.numbers)
        found.task = found.task._replace(x=sample.x, sampler=problem.sampler)
        effort *= found.effort
        if problem.learner == self._learner and settings.standardize:
            found.picks = self._continued(problem)
        else:
            found.targets = found.rows.targets if settings.standardize else problem.rows.targets
            found.picks = [(_warmed_up(found, problem, effort), 0)]
        picked = [contender for contender, _ in found.picks]
        field = list(dict.fromkeys(picked))
        # Flagged rows pull nothing under ARTL either, so they are left out and not ranked again.
        keep = min(1.0, settings.max_keep / self.keeps.min())
        course = Course(max(1, round(_STEPS * effort)), 0.3, keep=keep)
        trained = train_all(field, found.current_task(), course)
        shares = [picked.count(contender) / len(picked) for contender in field]
        mean = np.tensordot(shares, np.concatenate(trained), 1)
        if not np.isfinite(mean).all():
            raise FloatingPointError("Training diverged in cross-validation.")
        found.expected = found.targets.decode(mean)
        score = trimmed_score(sample.source, found.targets.bounded(found.expected), self.keeps)
        error = score / float(np.mean(self.rows.targets.scale**2))
        found.candidates = [c.candidate(0, error, s) for c, s in zip(field, shares, strict=True)]
        # A row that the pilot explains is not wrong just because this trial is too stiff.
        found.leeway = np.stack(
            [
                np.minimum(found.leeway[..., 0], found.expected),
                np.maximum(found.leeway[..., 1], found.expected),
            ],
            -1,
        )
        outputs = enumerate(readings(sample, found.expected))
        found.judges = [
            judge_of(own.take(rows), settings.bounds_of(n)) for n, (own, rows) in outputs
        ]
        return choose.conclude(problem, found, self.numbers), score

    def keeps_of(self, source: Source) -> Array:
        """Returns the share of other rows that the pilot finds clean, for each output."""
        rows, pilot = Rows.of(source, self.rows.encoder, self.pilot.targets), self.pilot
        leader = pilot.picks[len(pilot.picks) // 2][0].at(pilot.picks)
        judges = Calibration(pilot.judges, [], []).for_new_rows()
        flags = judges.report(rows, choose.predict(leader, rows), out_of_sample=True).flags
        return np.maximum(1 - flags.sum(axis=0) / np.maximum(source.counted.sum(axis=0), 1), 0.5)

    def _continued(self, problem: Problem) -> list[tuple[Contender, int]]:
        """Returns the pilot's mix of families, each with the fold members of one rung."""
        settings, pilot, own = problem.settings, self.pilot, {}
        for c in dict.fromkeys(contender for contender, _ in pilot.picks):
            order = settings.order or c.design.order
            changes = {"order": order, "samples": settings.samples, "trims": True}
            own[c] = c.at(pilot.picks).redesigned(pilot.task, size=c.folds, **changes)
            own[c].strength = settings.strength
        return [(own[contender], 0) for contender, _ in pilot.picks]


def _warmed_up(found: Search, problem: Problem, effort: float) -> Contender:
    """Returns new members, trained on the unflagged rows without trimming."""
    recipe = problem.learner.recipes(problem.settings)[0]
    recipe = recipe._replace(ladder=recipe.ladder[:1])
    contender = Contender.of(problem.learner, recipe, problem.settings, found.task, trims=True)
    contender.restart(found.current_task(), np.random.default_rng(0))
    steps = _WARM_UP_STEPS * effort * (1 if problem.learner.quick else 0.4)
    train_all([contender], found.current_task(), Course(max(1, round(steps)), 1.0))
    return contender


def trimmed_score(source: Source, predictions: Array, keeps: Array) -> float:
    """Returns `TrimmedLoss` in y's units, with a share for each output."""
    outputs = zip(keeps.tolist(), source.y.T, predictions.T, strict=True)
    return float(np.mean([TrimmedLoss(k)(y, p, source.sample_weight) for k, y, p in outputs]))
