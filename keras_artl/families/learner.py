"""The interface through which the rest of the package knows what is being fitted."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.fields import Field
from keras_artl.data.rows import AnyEncoder, Rows
from keras_artl.data.source import Source
from keras_artl.data.targets import TargetScale
from keras_artl.families.stacks import Stack
from keras_artl.settings import Settings


class Recipe(NamedTuple):
    """A family and a penalty for the search to try, at λ = 10^(rung + offset) along a ladder.

    The `pilot` rungs are few, and only have to fit well enough to show which rows are wrong.
    A recipe without any joins after the pilots.

    Attributes:
        pace: How many times the usual steps its members need.
        follows_noise: Whether the ladder counts from log10 of the noise's variance over the rows.
        noisiest: It can win only where a quick fit leaves less than this share of the variance.
    """

    name: str
    order: int
    power: float
    ladder: Array
    pilot: Sequence[float]
    offset: float = 0.0
    pace: float = 1.0
    follows_noise: bool = False
    noisiest: float = math.inf


@dataclass(frozen=True)
class Form:
    """What decides a fit's variables. `blocks` gives each one's family, width and members.

    `levels` is `Encoder.levels`.
    """

    shape: list[int]
    outputs: int
    blocks: list[list[Any]]
    decays: bool
    levels: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """How a fit treats its network.

    Attributes:
        scaled: Whether each input of the network, and then the targets, were standardised.
        rate: The learning rate that suits it, if not the learner's usual one.
        once: Whether it is too dear to cross-validate, so that λ and h are chosen as it trains.
        tuned: Whether it has gone on to rows other than those of its search.
        saw_all: Whether a fit in one run has trained on every row, beside validation rows.
        ahead: Whether its weights come from a head start.
    """

    scaled: list[bool]
    rate: float | None = None
    once: bool = False
    tuned: bool = False
    saw_all: bool = False
    ahead: bool = False


class Suited(NamedTuple):
    """A learner that has seen the rows, and how they are to be scaled."""

    learner: Learner
    encoder: AnyEncoder
    targets: TargetScale
    plan: Plan


class Learner(ABC):
    """Makes networks for the search and for the final fit.

    Weights are lists in the order of `Stack.variables`, with a leading axis of members.

    Attributes:
        network: The network that Keras stores by itself, and that outlives every fit; or `None`.
        initial: Its `weights` before any fit, so that cross-validation starts without the rows.
        generates: Whether it can make any number of members, of any width, in any units. The
            search then averages several, and trains them side by side.
    """

    network: keras.Layer | None = None
    initial: list[Array] | None = None
    generates: bool = False

    @property
    def compilable(self) -> bool:
        """Whether XLA can compile it apart from its gradient."""
        return True

    @property
    @abstractmethod
    def rate(self) -> float:
        """A learning rate that suits the networks."""

    @abstractmethod
    def suit(
        self, source: Source, settings: Settings, initial: list[Array] | None, earlier: Plan | None
    ) -> Suited:
        """Suits itself to the rows, in the units of an `earlier` fit. Refuses what cannot work."""

    def inputs(self, x: Any, settings: Settings, streamed: bool) -> list[Field] | None:
        """Returns the network's own inputs, or `None` if it takes `x` as a table."""
        return None

    @abstractmethod
    def plain(
        self, settings: Settings, rows: Rows, random: np.random.Generator
    ) -> tuple[str, int, list[Array]]:
        """Returns the family, the usual k and the starting weights of a fit without a search."""

    @abstractmethod
    def recipes(self, settings: Settings) -> list[Recipe]:
        """Returns what the search should compare."""

    @abstractmethod
    def stack(self, name: str, size: int, width: int) -> Stack:
        """Returns a stack for the search, of `size` members or of a whole fraction of that."""

    @abstractmethod
    def start(
        self, name: str, size: int, width: int, x: Array, y: Array, random: np.random.Generator
    ) -> list[Array]:
        """Returns weights that have not learned from any targets."""

    @abstractmethod
    def assemble(self, form: Form, present: keras.Layer | None) -> tuple[keras.Layer, list[Stack]]:
        """Returns a fit's network and its stacks. It is the `present` one if that has this form."""

    def decayed(self, weights: list[Array], decays: Array) -> list[Array]:
        """Returns `weights` with each member's weight decay set, if the networks have one."""
        return weights

    def matched(self, initial: list[Array] | None, trainable_first: bool) -> list[Array] | None:
        """Returns a saved `initial` in the order of the network's weights, if it fits them."""
        return None

    def stored(self, network: keras.Layer) -> dict[str, keras.Variable]:
        """Returns, by name, those of a fit's variables that Keras does not store by itself."""
        return {}


def refuse_unless(same_network: bool) -> None:
    """Refuses a saved fit that another kind of learner made."""
    if not same_network:
        raise ValueError(
            "These weights are of another network. Make the model with the same `network` "
            "argument as the one that was saved."
        )
