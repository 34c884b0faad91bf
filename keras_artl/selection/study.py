"""The paper's robust cross-validation, for a series of trials on one data set."""

import copy
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.samples import Samples
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.calibration import NEW_ROW_CUTOFF, Calibration, Predicted
from keras_artl.selection import choose, contenders
from keras_artl.selection.choose import Choice, Problem
from keras_artl.selection.contenders import Contender
from keras_artl.selection.result import Candidate
from keras_artl.selection.search import Search
from keras_artl.selection.trials import Course
from keras_artl.settings import Settings
from keras_artl.training.inspection import Profile
from keras_artl.training.step import Sampler
from keras_artl.training.trimmed_loss import weighted_trimmed_loss

_STEPS, _WARM_UP_STEPS = 600, 1500


class Study:
    """What the trials share: the folds, the flagged rows and the trimming share of the score.

    These come from one automatic search, the pilot. A score that trimmed as much as the trial
    did would always favour the smallest h, and a trial that trimmed from its first step would lose
    steep structure and hide the loss from its own score.
    """

    def __init__(self, problem: Problem, folds: int) -> None:
        self.pilot, self.rows = choose.explore(problem, Settings(), lambda _: None, folds)
        self.keeps = self.pilot.clean.sum(axis=0) / self.pilot.counted.sum(axis=0)
        self.problem = problem

    def trial(self, problem: Problem, settings: Settings, effort: float) -> tuple[Choice, float]:
        """Trains the folds under `settings`. Returns where the final fit starts, and the score."""
        found = copy.copy(self.pilot)
        effort *= found.effort
        if problem.profile is None:
            found.picks = self._built_in_picks(settings)
        else:
            x = problem.encoder.unpack(tf.gather(problem.packed, self.rows)).numpy()
            found.task = found.task._replace(
                x=x, sampler=Sampler.over(problem.domain, problem.seed)
            )
            found.units = TargetScale.identity(len(self.keeps))
            found.picks = [(self._warmed_up(found, problem.profile, settings, effort), 0)]
        picked = [contender for contender, _ in found.picks]
        field = list(dict.fromkeys(picked))
        # Flagged rows pull nothing under ARTL either, so they are left out and not ranked again.
        keep = min(1.0, settings.max_keep / self.keeps.min())
        course = Course(max(1, round(_STEPS * effort)), 0.3, keep=keep)
        outputs = contenders.train_all(field, found.current_task(), course)
        shares = [picked.count(contender) / len(picked) for contender in field]
        mean = np.tensordot(shares, np.concatenate(outputs), 1)
        if not np.isfinite(mean).all():
            raise FloatingPointError("Training diverged in cross-validation.")
        found.expected = mean * found.units.scale + found.units.centre
        residuals = np.where(found.counted, found.task.y - found.expected, 0)
        error = trimmed_error(residuals, found.task.weights, self.keeps)
        found.candidates = [
            Candidate(c.name, c.order, c.power, c.strengths[0], c.decays[0], error, share, True)
            for c, share in zip(field, shares, strict=True)
        ]
        score = trimmed_error(residuals * problem.targets.scale, found.task.weights, self.keeps)
        return choose.conclude(problem, settings, found, self.rows), score

    def keeps_of(self, samples: Samples) -> Array:
        """Returns the share of other rows that the pilot finds clean, for each output."""
        problem, units = self.problem, self.pilot.units
        packed = problem.encoder.pack_all(samples.values)
        x = problem.encoder.unpack(packed).numpy()
        leader, rung = self.pilot.picks[len(self.pilot.picks) // 2]
        members = leader.trials.predict(leader.weights, x)[rung * leader.folds :][: leader.folds]
        expected = members.mean(axis=0, dtype=np.float64) * units.scale + units.centre
        rows = Predicted(samples, packed, expected, problem.encoder, problem.targets)
        flags = Calibration(self.pilot.judges, []).report(rows, True, NEW_ROW_CUTOFF).flags
        return np.maximum(1 - flags.sum(axis=0) / np.maximum(samples.counted.sum(axis=0), 1), 0.5)

    def _built_in_picks(self, settings: Settings) -> list[tuple[Contender, int]]:
        """Returns the pilot's mix of families, each with the fold members of one rung."""
        task, trials = self.pilot.task, {}
        for c in dict.fromkeys(contender for contender, _ in self.pilot.picks):
            rungs = [rung for contender, rung in self.pilot.picks if contender is c]
            middle, order = np.array([rungs[len(rungs) // 2]]), settings.order or c.order
            shapes = (c.folds, task.x.shape[1:], task.y.shape[1])
            trials[c] = replace(
                c,
                order=order,
                trials=contenders.built_in_trials(
                    c.name, *shapes, order, c.power, settings.samples, True
                ),
                strength_at=contenders.strength_rule(settings),
                weights=c.members(middle),
                rungs=c.rungs[middle],
            )
        return [(trials[contender], 0) for contender, _ in self.pilot.picks]

    def _warmed_up(
        self, found: Search, profile: Profile, settings: Settings, effort: float
    ) -> Contender:
        """Returns copies of a user's network, trained on the unflagged rows without trimming."""
        folds = self.pilot.picks[0][0].folds
        contender = contenders.from_network(settings, profile, folds, trims=True)[0]
        contender.restart(found.task, np.random.default_rng(0))
        steps = _WARM_UP_STEPS * effort * (1 if profile.stacks else 0.4)
        contenders.train_all([contender], found.current_task(), Course(max(1, round(steps)), 1.0))
        return contender


def trimmed_error(residuals: Array, weights: Array, keeps: Array) -> float:
    """Returns T_h of residuals shaped (rows, outputs), with a share for each output."""
    errors, weighing = (tf.constant(array.T, tf.float64) for array in (residuals, weights))
    return float(weighted_trimmed_loss(errors, weighing, keeps))
