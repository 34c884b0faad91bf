"""The paper's robust cross-validation, for a series of trials on one data set."""

from dataclasses import replace

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.diagnostics import panel
from keras_artl.diagnostics.calibration import Calibration
from keras_artl.metrics import TrimmedLoss
from keras_artl.search import choose
from keras_artl.search.choose import Choice
from keras_artl.search.contenders import Contender, train_all
from keras_artl.search.problem import Problem
from keras_artl.search.trials import Stint, Task
from keras_artl.training.progress import Progress

_STEPS, _WARM_UP_STEPS, _CATCH_UP_STEPS = 600, 1500, 300


class Study:
    """What the trials share: the folds, the flagged rows and the trimming share of the score.

    These come from one automatic search, the pilot. A score that trimmed as much as the trial
    did would always favour the smallest h, and a trial that trimmed from its first step would lose
    steep structure and hide the loss from its own score.
    """

    def __init__(self, problem: Problem, folds: int) -> None:
        self.problem = problem
        self._pilot, self._numbers = choose.explore(problem, folds, Progress())
        self._clean = self._pilot.task.sample_weight > 0
        self._keeps = self._pilot.rows.source.share(self._clean)
        self._expected = self._expect(problem.rows.source)[1]

    def trial(self, problem: Problem, effort: float) -> tuple[Choice, float]:
        """Trains the folds under a trial's settings. Returns the choice and the score."""
        pilot, settings = self._pilot, problem.settings
        sample, effort = problem.rows.take(self._numbers), effort * pilot.effort
        if settings.standardize:
            sample = replace(sample, targets=pilot.rows.targets)
        task = Task.of(sample, self._clean, pilot.task.folds, problem.sampler)
        if problem.learner == self.problem.learner and settings.standardize:
            picked = self._continued(problem)
        else:
            picked = [_warmed_up(problem, task, effort)]
        field = list(dict.fromkeys(picked))
        # Flagged rows pull nothing under ARTL either, so they are left out and not ranked again.
        keep = min(1.0, settings.max_keep / self._keeps.min())
        trained = train_all(field, task, Stint(max(1, round(_STEPS * effort)), 0.3, keep=keep))
        shares = [picked.count(contender) / len(picked) for contender in field]
        expected = sample.targets.decode(np.tensordot(shares, np.concatenate(trained), 1))
        if not np.isfinite(expected).all():
            raise FloatingPointError("Training diverged in cross-validation.")
        score = trimmed_score(sample.source, sample.targets.bounded(expected), self._keeps)
        # The final fit would trim a member's held-out rows first, just because they are new to it.
        unfolded = task._replace(folds=np.full_like(task.folds, -1))
        train_all(field, unfolded, Stint(max(1, round(_CATCH_UP_STEPS * effort)), 0.3))
        error = score / float(np.mean(self.problem.rows.targets.scale**2))
        # A row that the pilot explains is not wrong just because this trial is too stiff.
        found = replace(
            pilot,
            expected=expected,
            rows=sample,
            task=task,
            picks=[(contender, 0) for contender in picked],
            candidates=[c.candidate(0, error, s) for c, s in zip(field, shares, strict=True)],
        )
        # The verdict on the rows stays the pilot's, but the intervals must be this trial's own.
        choice = choose.conclude(problem, found, self._numbers, self._expected)
        if choice.evidence is None:
            return choice, score
        own = Calibration.on_unseen(choice.evidence.calibration.judges, sample, expected)
        return replace(choice, evidence=replace(choice.evidence, calibration=own)), score

    def keeps_of(self, source: Source) -> Array:
        """Returns the share of other rows that the pilot finds clean, for each output."""
        flags = panel.report_new(self._pilot.judges, *self._expect(source)).flags
        return np.maximum(1 - source.share(flags), 0.5)

    def _expect(self, source: Source) -> tuple[Rows, Array]:
        """Returns the rows as the pilot scales them, and what it expects of them."""
        picks, own = self._pilot.picks, self._pilot.rows
        rows = Rows.of(source, own.encoder, own.targets)
        return rows, choose.predict(picks[len(picks) // 2][0].at(picks), rows)

    def _continued(self, problem: Problem) -> list[Contender]:
        """Returns the pilot's mix of families, each with the fold members of one rung."""
        settings, pilot, own = problem.settings, self._pilot, {}
        for c in dict.fromkeys(contender for contender, _ in pilot.picks):
            order = settings.order or c.design.order
            changes = {"order": order, "samples": settings.samples, "trims": True}
            own[c] = c.at(pilot.picks).redesigned(pilot.task, size=c.folds, **changes)
            own[c].strength = settings.strength
        return [own[contender] for contender, _ in pilot.picks]


def _warmed_up(problem: Problem, task: Task, effort: float) -> Contender:
    """Returns new members, trained on the unflagged rows without trimming."""
    recipe = problem.learner.recipes(problem.settings)[0]
    recipe = recipe._replace(ladder=recipe.ladder[:1])
    contender = Contender.of(problem.learner, recipe, problem.settings, task, trims=True)
    contender.restart(task, np.random.default_rng(0), noise=1.0)
    steps = _WARM_UP_STEPS * effort
    train_all([contender], task, Stint(max(1, round(steps)), 1.0))
    return contender


def trimmed_score(source: Source, predictions: Array, keeps: Array) -> float:
    """Returns `TrimmedLoss` in y's units, with a share for each output."""
    outputs = zip(keeps.tolist(), source.y.T, predictions.T, strict=True)
    return float(np.mean([TrimmedLoss(k)(y, p, source.sample_weight) for k, y, p in outputs]))
