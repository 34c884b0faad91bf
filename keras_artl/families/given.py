"""A user's network as a `Learner`."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import tensors
from keras_artl.data.features import Encoder
from keras_artl.data.fields import Field
from keras_artl.data.inputs import Inputs
from keras_artl.data.rows import AnyEncoder
from keras_artl.data.source import Source
from keras_artl.data.targets import TargetScale
from keras_artl.families import anatomy, inspection, stacks, units
from keras_artl.families.learner import Form, Learner, Plan, Recipe, Suited, refuse_unless
from keras_artl.settings import Settings

_LADDER, _PILOT = np.linspace(-6.0, 0.0, 6), (-5.0, -2.5)
# A higher rate would undo what a pretrained base has learned.
_FINE_RATE = 2e-4


@dataclass(frozen=True, eq=False)
class Given(Learner):
    """The one network. It is `smooth` if derivatives above the first are worth penalising.

    Unless its copies can be `stacked`, the tuner trains them one after another.
    """

    network: keras.Layer
    initial: list[Array] | None = None
    smooth: bool = True
    stacked: bool = True

    @property
    def rate(self) -> float:
        kernels = [v.shape for v in self.network.trainable_variables if len(v.shape) > 1]
        fan_in = max([math.prod(shape[:-1]) for shape in kernels], default=1)
        return float(np.clip(1 / fan_in, 0.002, 0.03))

    @property
    def compilable(self) -> bool:
        # A loop's lists of tensors cannot cross from XLA to its gradient outside.
        return not anatomy.is_recurrent(self.network)

    def inputs(self, x: Any, settings: Settings, streamed: bool) -> list[Field] | None:
        known = units.declared(self.network, x, as_table=not streamed)
        if known is None or settings.domain is None:
            return known
        if known[0].kind != tensors.SINGLE or "float" not in (known[0].form or ""):
            raise ValueError("`domain` needs a network with one input, of floating-point numbers.")
        return None

    def suit(
        self, source: Source, settings: Settings, initial: list[Array] | None, earlier: Plan | None
    ) -> Suited:
        network, given = self.network, settings.standardize
        count = len(source.fields) if tensors.are_inputs(source.fields) else 1
        scaled = [given is True] * count + [given is not False]
        if given is None and earlier and len(earlier.scaled) == len(scaled):
            scaled = earlier.scaled
        elif given is None and units.is_trained(network) and self._predicts(source, settings):
            scaled = [False] * len(scaled)
        elif given is None:
            scaled = [*(not own for own in units.prepared(network, source.fields[:count])), True]
        encoder = self._encoder(source, settings, scaled[:-1])
        x = inspection.probes(source, encoder, settings)
        smooth = inspection.inspect(network, x, source.y.shape[1], settings)
        targets, ends = TargetScale.of(source, scaled[-1]), units.output_range(network, x)
        if np.isfinite(ends).any() and given is not False:
            inspection.refuse_bounded(settings)
            targets, scaled = units.within_range(source, ends), [*scaled[:-1], False]
        once = isinstance(encoder, Inputs) or not inspection.stacks_up(network, x, settings)
        if settings.searches:
            initial = initial or [weight.numpy() for weight in network.weights]
        learner = Given(network, initial, smooth and not once, not once)
        rate = earlier.rate if earlier else _FINE_RATE if units.tunes_a_base(network) else None
        return Suited(learner, encoder, targets, Plan(scaled, rate, once))

    def _encoder(self, source: Source, settings: Settings, scaled: list[bool]) -> AnyEncoder:
        if tensors.are_inputs(source.fields):
            return Inputs.fit(source, scaled)
        return inspection.suited(Encoder.fit(source, settings, scaled[0], False), self.network)

    def _predicts(self, source: Source, settings: Settings) -> bool:
        """Says whether it already predicts the targets from raw inputs, as after a stock `fit`."""
        encoder = self._encoder(source, settings, [False] * len(source.fields))
        some = source.take(source.used[:: 1 + len(source.used) // encoder.chunk])
        x = encoder.unpack(encoder.pack_all(some.values))
        return units.knows(np.asarray(stacks.as_table(self.network(x, training=False))), some.y)

    def plain(self, settings: Settings, *_: object) -> tuple[str, int, list[Array]]:
        weights = self.start("network", 1) if settings.searches else []
        return "network", 2 if self.smooth else 1, weights

    def recipes(self, settings: Settings) -> list[Recipe]:
        usual = [(2 if self.smooth else 1, 2.0), (1, 1.0)]
        penalties = dict.fromkeys((settings.order or k, settings.power or q) for k, q in usual)
        rungs = (_LADDER, _PILOT) if settings.strength is None else (np.zeros(1), [0.0])
        return [Recipe("network", order, power, *rungs) for order, power in penalties]

    def stack(self, name: str, size: int, width: int) -> stacks.Stack:
        return stacks.Copies(self.network, size if self.stacked else 1)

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
        return self.network, [stacks.Single(self.network)]
