"""The kinds of model that the search compares, each along a ladder from flexible to stiff."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from keras_artl.arrays import Array
from keras_artl.selection.trials import Course, Task, Trials
from keras_artl.settings import Settings
from keras_artl.training import inspection, stacks
from keras_artl.training.perceptrons import RATE, Family, Perceptrons, initial_weights

# Order, power, and log10 of λ over the decay, for each family of the built-in network.
_FAMILIES = {"smooth": (2, 2.0, -0.3), "steps": (1, 1.0, 1.5), "waves": (2, 2.0, -1.5)}
_BUILT_IN_LADDER = np.linspace(-5.5, -1.9, 4)
_NETWORK_LADDER = np.linspace(-6.0, 0.0, 5)
_SHORT_LADDER = np.linspace(-5.0, -1.0, 3)

Initial = Callable[[int, Task, np.random.Generator], list[Array]]


@dataclass(eq=False)
class Contender:
    """One family, order and power. It has a member for every rung of its ladder and every fold."""

    name: str
    order: int
    power: float
    trials: Trials
    initial: Initial
    rate: float
    ladder: Array
    strength_at: Callable[[Array], Array]
    folds: int
    decay_index: int | None = None
    weights: list[Array] = field(default_factory=list)
    rungs: Array = field(default_factory=lambda: np.zeros(0))

    @property
    def is_built_in(self) -> bool:
        """Whether it is a family of the built-in network, and so has a decay among its weights."""
        return self.decay_index is not None

    @property
    def strengths(self) -> Array:
        """λ at each rung."""
        return self.strength_at(self.rungs)

    @property
    def decays(self) -> Array:
        """The built-in network's weight decay at each rung."""
        return 10**self.rungs * self.is_built_in

    def restart(self, task: Task, random: np.random.Generator) -> None:
        """Spreads new members over the whole ladder."""
        self.rungs = self.ladder
        self.weights = self.initial(len(self.ladder) * self.folds, task, random)

    def zoom(self, rung: int) -> None:
        """Moves to a finer ladder around a rung, with members copied from the nearest."""
        spacing = np.ptp(self.ladder) / max(len(self.ladder) - 1, 1)
        finer = self.rungs[rung] + spacing * np.linspace(-0.6, 0.6, len(self.ladder))
        # Never copy from a stiffer rung than the best: what it has pruned does not grow back.
        nearest = np.minimum(np.abs(finer[:, None] - self.rungs).argmin(axis=1), rung)
        self.weights = self.members(nearest)
        self.rungs = finer

    def members(self, rungs: Array, folds: Array | None = None) -> list[Array]:
        """Returns the weights at some rungs: of one given fold each, or else of every fold."""
        if folds is None:
            rungs, folds = rungs[:, None], np.arange(self.folds)
        return [array[(rungs * self.folds + folds).reshape(-1)] for array in self.weights]

    def train(self, task: Task, course: Course, stop: threading.Event | None = None) -> Array:
        """Trains every member. Returns out-of-fold predictions shaped (rungs, rows, outputs)."""
        if self.decay_index is not None:
            decays = np.repeat(self.decays, self.folds)
            self.weights[self.decay_index] = decays[:, None].astype(np.float32)
        held_out = np.tile(np.arange(self.folds), len(self.rungs))
        strengths = np.repeat(self.strengths, self.folds)
        course = course._replace(rate=course.rate * self.rate)
        self.weights = self.trials.train(self.weights, strengths, held_out, task, course, stop)
        return self.predict(task.x, task.folds)

    def predict(self, x: Array, folds: Array) -> Array:
        """Returns, for each rung and row, the output of the member that held the row's fold out."""
        outputs = self.trials.predict(self.weights, x)
        by_fold = outputs.reshape(len(self.rungs), self.folds, *outputs.shape[1:])
        return np.asarray(by_fold[:, folds, np.arange(len(x))], np.float64)


def train_all(contenders: list[Contender], task: Task, course: Course) -> list[Array]:
    """Trains the contenders, and returns the out-of-fold predictions of each."""
    # Small stacks leave cores idle, so the built-in families train side by side. Copies of one
    # Keras network must not be traced at the same time.
    together = all(contender.is_built_in for contender in contenders)
    stop = threading.Event()
    with ThreadPoolExecutor(len(contenders) if together else 1) as pool:
        try:
            return list(pool.map(lambda contender: contender.train(task, course, stop), contenders))
        finally:
            stop.set()


def built_in(
    settings: Settings, shape: tuple[int, ...], outputs: int, folds: int
) -> list[Contender]:
    """Returns the three families of the built-in network."""
    contenders = []
    for name, (usual_order, usual_power, offset) in _FAMILIES.items():
        order, power = settings.order or usual_order, settings.power or usual_power
        size = len(_BUILT_IN_LADDER) * folds
        trials = built_in_trials(name, size, shape, outputs, order, power, settings.samples)
        names = [variable.name for variable in trials.variables]
        strength_at = strength_rule(settings, offset - 1.2 * (order - usual_order))
        initial = functools.partial(built_in_weights, name)
        contenders.append(
            Contender(
                name,
                order,
                power,
                trials,
                initial,
                RATE,
                _BUILT_IN_LADDER,
                strength_at,
                folds,
                decay_index=names.index("fixed_decay"),
            )
        )
    return contenders


def from_network(
    settings: Settings, profile: inspection.Profile, folds: int, trims: bool = False
) -> list[Contender]:
    """Returns a user's network under each penalty that suits it."""
    usual = [(2, 2.0), (1, 1.0)] if profile.smooth else [(1, 2.0), (1, 1.0)]
    penalties = [(settings.order or k, settings.power or q) for k, q in usual]
    ladder = _NETWORK_LADDER if profile.stacks else _SHORT_LADDER
    if settings.strength is not None:
        ladder = ladder[2:3]
    initial = functools.partial(network_weights, profile)
    return [
        Contender(
            "network",
            order,
            power,
            network_trials(profile, len(ladder) * folds, order, power, settings.samples, trims),
            initial,
            profile.rate,
            ladder,
            strength_rule(settings),
            folds,
        )
        for order, power in dict.fromkeys(penalties if profile.stacks else penalties[:1])
    ]


@functools.lru_cache(maxsize=12)
def built_in_trials(
    name: str,
    size: int,
    shape: tuple[int, ...],
    outputs: int,
    order: int,
    power: float,
    samples: int,
    trims: bool = False,
    width: int = 32,
) -> Trials:
    """Returns trials that are kept for later fits of the same shape, which then trace nothing."""
    block = Perceptrons(Family.named(name, width), size, int(np.prod(shape)), outputs, decays=True)
    return Trials(block, block.ordered, order, power, samples, trims)


def network_trials(
    profile: inspection.Profile,
    size: int,
    order: int,
    power: float,
    samples: int,
    trims: bool = False,
) -> Trials:
    """Returns trials of copies of a user's network: as one stack if it allows, else one by one."""
    copies = stacks.Copies(profile.network, size if profile.stacks else 1)
    return Trials(copies, copies.variables, order, power, samples, trims)


def built_in_weights(
    name: str, size: int, task: Task, random: np.random.Generator, width: int = 32
) -> list[Array]:
    """Returns new weights for members of a family."""
    rows = random.permutation(np.flatnonzero(task.weights.any(axis=1)))[:2000]
    weights = initial_weights(Family.named(name, width), size, task.x[rows], task.y[rows], random)
    return list(weights.values())


def network_weights(profile: inspection.Profile, size: int, *_: object) -> list[Array]:
    """Returns the network's weights from before any fit, once for each member."""
    return [np.repeat(array[None], size, axis=0) for array in profile.initial]


def strength_rule(settings: Settings, offset: float = 0.0) -> Callable[[Array], Array]:
    """Returns the function from rungs to λ."""
    if settings.strength is None:
        return lambda rungs: 10 ** (rungs + offset)
    return lambda rungs: np.full(len(rungs), settings.strength)
