"""A user's network as a `Learner`."""

import math
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.source import Source
from keras_artl.families import inspection, stacks
from keras_artl.families.learner import Form, Learner, Recipe, refuse_unless
from keras_artl.settings import Settings

_LADDER, _SHORT_LADDER = np.linspace(-6.0, 0.0, 6), np.linspace(-5.0, -1.0, 3)
_PILOT = (-5.0, -2.5)


@dataclass(frozen=True, eq=False)
class Given(Learner):
    """The one network. It is `smooth` if derivatives above the first are worth penalising."""

    network: keras.Layer
    initial: list[Array] | None = None
    smooth: bool = True
    quick: bool = True

    @property
    def rate(self) -> float:
        kernels = [v.shape for v in self.network.trainable_variables if len(v.shape) > 1]
        fan_in = max([math.prod(shape[:-1]) for shape in kernels], default=1)
        return float(np.clip(1 / fan_in, 0.002, 0.03))

    def suit(
        self, source: Source, settings: Settings, initial: list[Array] | None
    ) -> tuple[Learner, Encoder]:
        network = self.network
        encoder = inspection.suited(Encoder.fit(source, settings, bend=False), network)
        domain = encoder.domain(settings.domain)
        smooth, quick = inspection.inspect(network, domain, source.y.shape[1], settings)
        if settings.searches:
            initial = initial or [weight.numpy() for weight in network.weights]
        return Given(network, initial, smooth, quick), encoder

    def plain(self, *_: object) -> tuple[str, int, list[Array]]:
        return "network", 2 if self.smooth else 1, []

    def recipes(self, settings: Settings) -> list[Recipe]:
        usual = [(2 if self.smooth else 1, 2.0), (1, 1.0)][: 2 if self.quick else 1]
        penalties = dict.fromkeys((settings.order or k, settings.power or q) for k, q in usual)
        ladder = _LADDER if self.quick else _SHORT_LADDER
        rungs = (ladder, _PILOT) if settings.strength is None else (np.zeros(1), [0.0])
        return [Recipe("network", order, power, *rungs) for order, power in penalties]

    def stack(self, name: str, size: int, width: int) -> stacks.Stack:
        return stacks.Copies(self.network, size if self.quick else 1)

    def start(self, name: str, size: int, *_: object) -> list[Array]:
        # What is frozen stays where it is, since no training would bring it back.
        pairs = zip(self.network.weights, self.initial or [], strict=False)
        initial = {id(weight): value for weight, value in pairs if weight.trainable}
        values = (initial.get(id(v), v.numpy()) for v in stacks.Single(self.network).variables)
        return [np.repeat(value[None], size, axis=0) for value in values]

    def matched(self, initial: list[Array] | None, trainable_first: bool) -> list[Array] | None:
        order = stacks.Single(self.network).variables if trainable_first else self.network.weights
        if initial is None or [v.shape for v in order] != [value.shape for value in initial]:
            return None
        values = dict(zip(map(id, order), initial, strict=True))
        return [values[id(weight)] for weight in self.network.weights]

    def assemble(self, form: Form, _: object) -> tuple[keras.Layer, list[stacks.Stack]]:
        refuse_unless(form.blocks[0][0] == "network")
        self.network(tf.zeros([1, *form.shape]), training=False)
        return self.network, [stacks.Single(self.network)]
