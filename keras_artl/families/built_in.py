"""The built-in networks as a `Learner`."""

import math
from dataclasses import dataclass

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.families.learner import Form, Learner, Recipe, refuse_unless
from keras_artl.families.perceptrons import Ensemble, Family, Perceptrons, initial_weights
from keras_artl.families.stacks import Stack
from keras_artl.selection import WIDTH
from keras_artl.settings import Settings

# Order, power, log10 of λ over the decay, and the pilot's rungs, for each family.
_PENALTIES = {
    "smooth": (2, 2.0, -0.3, (-4.4, -2.2)),
    "steps": (1, 1.0, 1.5, (-5.2, -4.0)),
    "waves": (2, 2.0, -1.5, (-5.5, -3.1)),
}
_LADDER = np.linspace(-5.5, -1.9, 4)


@dataclass(frozen=True)
class BuiltIn(Learner):
    """Perceptrons of three families, for rows of one shape."""

    shape: tuple[int, ...] = ()
    outputs: int = 0
    generates = True
    rate = 0.03

    def suit(self, source: Source, settings: Settings, _: object) -> tuple[Learner, Encoder]:
        encoder = Encoder.fit(source, settings.standardize, bend=settings.domain is None)
        return BuiltIn(encoder.shape, source.y.shape[1]), encoder

    def plain(
        self, settings: Settings, rows: Rows, random: np.random.Generator
    ) -> tuple[str, int, list[Array]]:
        some = rows.take(random.choice(rows.source.used, 1000))
        return "smooth", 2, self.start("smooth", 1, WIDTH, some.x, some.y, random)

    def recipes(self, settings: Settings) -> list[Recipe]:
        recipes = []
        for name, (usual, power, offset, pilot) in _PENALTIES.items():
            order, power = settings.order or usual, settings.power or power
            offset -= 1.2 * (order - usual)
            recipes.append(Recipe(name, order, power, _LADDER, pilot, offset))
        return recipes

    def stack(self, name: str, size: int, width: int) -> Stack:
        family = Family.named(name, width)
        return Perceptrons(family, size, math.prod(self.shape), self.outputs, decays=True)

    def start(
        self, name: str, size: int, width: int, x: Array, y: Array, random: np.random.Generator
    ) -> list[Array]:
        return initial_weights(Family.named(name, width), size, x, y, random)

    def assemble(self, form: Form, present: keras.Layer | None) -> tuple[keras.Layer, list[Stack]]:
        refuse_unless(all(name in _PENALTIES for name, *_ in form.blocks))
        sizes = (math.prod(form.shape), form.outputs, form.decays)
        wanted = [(Family.named(name, width), size, *sizes) for name, width, size in form.blocks]
        if not (isinstance(present, Ensemble) and [b.form for b in present.blocks] == wanted):
            present = Ensemble([Perceptrons(*arguments) for arguments in wanted])
        return present, list(present.blocks)

    def decayed(self, weights: list[Array], decays: Array) -> list[Array]:
        return [*weights[:-1], decays[:, None].astype(np.float32)]

    def stored(self, network: keras.Layer) -> dict[str, keras.Variable]:
        blocks = enumerate(network.blocks)
        return {f"{n}.{v.name}": v for n, block in blocks for v in block.variables}
