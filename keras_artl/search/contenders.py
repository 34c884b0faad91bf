"""The kinds of model that the search compares, each along a ladder from flexible to stiff."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.families.learner import Learner, Recipe
from keras_artl.search.trials import BATCH_SIZE, Design, Stint, Task, Trials
from keras_artl.selection import WIDTH, Block, Candidate
from keras_artl.settings import Settings
from keras_artl.training.progress import training_cost

_STACKED, _REPORT_SECONDS = 2, 0.2
# A share of the error, and two distances in decades.
_NEARLY, _STEEP, _AROUND = 0.05, 0.1, np.array([-0.35, 0.25])


@dataclass(eq=False)
class Contender:
    """One family, order and power. It has a member for every rung of its ladder and every fold.

    `strength` is the user's λ, if that is fixed. The rungs then set only the weight decay.
    """

    recipe: Recipe
    design: Design
    trials: Trials
    strength: float | None
    folds: int
    weights: list[Array] = field(default_factory=list)
    rungs: Array = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(
        cls, learner: Learner, recipe: Recipe, settings: Settings, task: Task, trims: bool = False
    ) -> Contender:
        """Returns a contender that has no members yet."""
        name, order, power, *_ = recipe
        folds = int(task.folds.max()) + 1
        size = min(len(recipe.ladder), _STACKED) * folds
        design = Design(learner, name, size, WIDTH, order, power, settings.samples, trims)
        return cls(recipe, design, Trials.of(design, task.x.shape[1:]), settings.strength, folds)

    @property
    def learner(self) -> Learner:
        """What makes its members."""
        return self.design.learner

    @property
    def strengths(self) -> Array:
        """λ at each rung."""
        own = 10 ** (self.rungs + self.recipe.offset)
        return own if self.strength is None else np.full(len(own), self.strength)

    @property
    def decays(self) -> Array:
        """The weight decay of generated members at each rung."""
        return 10**self.rungs * self.learner.generates

    @property
    def cost(self) -> float:
        """The nominal seconds of one step of a stint, for all its members."""
        stacks = len(self.rungs) * self.folds / self.trials.size
        weights = sum(array.size for array in self.weights) / stacks
        return stacks * training_cost(self.recipe.pace, BATCH_SIZE, round(weights))

    def block(self, strengths: Array) -> Block:
        """Describes some of its members as part of a final model."""
        design = self.design
        return Block(design.name, design.order, design.power, strengths.tolist(), design.width)

    def candidate(self, rung: int, error: float, share: float, refined: bool = True) -> Candidate:
        """Describes one rung, with its score."""
        kind = (self.design.name, self.design.order, self.design.power)
        strength, decay = float(self.strengths[rung]), float(self.decays[rung])
        return Candidate(*kind, strength, decay, error, share, refined)

    def at(self, picks: list[tuple[Contender, int]]) -> Contender:
        """Returns a copy with only the middle one of its picked rungs."""
        rungs = [rung for contender, rung in picks if contender is self]
        middle = np.array([rungs[len(rungs) // 2]])
        return replace(self, weights=self.members(middle), rungs=self.rungs[middle])

    def redesigned(self, task: Task, **changes: Any) -> Contender:
        """Returns a copy that trains through other trials."""
        design = self.design._replace(**changes)
        return replace(self, design=design, trials=Trials.of(design, task.x.shape[1:]))

    def new_weights(self, size: int, task: Task, random: np.random.Generator) -> list[Array]:
        """Returns untrained members."""
        rows = random.permutation(np.flatnonzero(task.sample_weight.any(axis=1)))[:2000]
        name, width = self.design.name, self.design.width
        return self.learner.start(name, size, width, task.x[rows], task.y[rows], random)

    def restart(self, task: Task, random: np.random.Generator, noise: float | None) -> None:
        """Spreads new members over the ladder, or over the pilot's if the `noise` is not known."""
        recipe, rows = self.recipe, task.sample_weight.any(axis=1).sum()
        self.rungs = np.array(recipe.pilot)
        if noise is not None:
            self.rungs = recipe.ladder + recipe.follows_noise * np.log10(noise / rows)
        self.weights = self.new_weights(len(self.rungs) * self.folds, task, random)

    def zoom(self, errors: Array) -> None:
        """Moves the best rung's members to two rungs around the stiffest that is nearly as good.

        Longer training needs more restraint. But where the error falls steeply right up to the
        flexible end, the best lies beyond it.
        """
        best, logs = int(errors.argmin()), np.log(errors + 1e-30)
        stiffer = np.maximum.accumulate(logs[best:])
        centre = np.interp(logs[best] + _NEARLY, stiffer, self.rungs[best:])
        centre -= np.ptp(_AROUND) * (centre < self.rungs[0] + _STEEP)
        self.rungs = centre + (_AROUND if len(self.rungs) > 1 else np.zeros(1))
        self.weights = self.members(np.full(len(self.rungs), best))

    def members(self, rungs: Array, folds: Array | None = None) -> list[Array]:
        """Returns the weights at some rungs: of one given fold each, or else of every fold."""
        if folds is None:
            rungs, folds = rungs[:, None], np.arange(self.folds)
        return [array[(rungs * self.folds + folds).reshape(-1)] for array in self.weights]

    def train(self, task: Task, stint: Stint, goes_on: Callable[[float], bool]) -> Array:
        """Trains every member. Returns out-of-fold predictions shaped (rungs, rows, outputs)."""
        weights = self.learner.decayed(self.weights, np.repeat(self.decays, self.folds))
        held_out = np.tile(np.arange(self.folds), len(self.rungs))
        strengths = np.repeat(self.strengths, self.folds)
        steps = math.ceil(stint.steps * self.recipe.pace)
        stint = stint._replace(steps=steps, rate=stint.rate * self.learner.rate)
        self.weights = self.trials.train(weights, strengths, held_out, task, stint, goes_on)
        outputs = self.trials.predict(self.weights, task.x)
        by_fold = outputs.reshape(len(self.rungs), self.folds, *outputs.shape[1:])
        return np.asarray(by_fold[:, task.folds, np.arange(len(task.x))], np.float64)


def train_all(
    contenders: list[Contender],
    task: Task,
    stint: Stint,
    report: Callable[[float], None] = lambda _: None,
) -> list[Array]:
    """Trains the contenders, and returns the out-of-fold predictions of each."""
    stop, done = threading.Event(), dict.fromkeys(contenders, 0.0)

    def train(contender: Contender) -> Array:
        def goes_on(share: float) -> bool:
            done[contender] = share
            return not stop.is_set()

        return contender.train(task, stint, goes_on)

    # Small stacks leave cores idle, so they train side by side. But copies of one Keras network
    # must not be traced at the same time.
    with ThreadPoolExecutor(len(contenders) if contenders[0].learner.generates else 1) as pool:
        try:
            running = [pool.submit(train, contender) for contender in contenders]
            while wait(running, _REPORT_SECONDS).not_done:
                report(np.average(list(done.values()), weights=[c.cost for c in contenders]))
            return [future.result() for future in running]
        finally:
            stop.set()
