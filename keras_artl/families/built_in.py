"""The built-in networks as a `Learner`."""

import math
from dataclasses import dataclass, replace

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.data.targets import TargetScale
from keras_artl.families.learner import Form, Learner, Plan, Recipe, Suited, refuse_unless
from keras_artl.families.perceptrons import Ensemble, Family, Perceptrons, Sizes
from keras_artl.families.stacks import Stack
from keras_artl.families.starts import initial_weights
from keras_artl.selection import WIDTH
from keras_artl.settings import Settings

_LADDER = np.linspace(-5.5, -1.9, 4)
_RECIPES = {
    "smooth": Recipe("smooth", 2, 2.0, _LADDER, (-4.4, -2.2), -0.3),
    "table": Recipe("table", 1, 1.0, np.array([-0.2, 0.9]), (-4.4, -3.2), 0.0, 0.5, True),
    "steps": Recipe("steps", 1, 1.0, _LADDER, (-5.2, -4.0), 1.5),
    "waves": Recipe("waves", 2, 2.0, _LADDER, (-5.5, -3.1), -2.5),
}
# Rows can show fine detail in this many dimensions. A column of categories splits them like three.
_DETAILED, _A_CATEGORY = 6, 3
# They can in this many too, if no more than this share of the variance is noise.
_PRECISE_WIDTH, _PRECISE = 12, 0.12
# A smooth network gains nothing on the table's in much noise, or beside categories in any at all.
_NOISY, _EXACT = 0.5, 0.02


@dataclass(frozen=True)
class BuiltIn(Learner):
    """Perceptrons of four families, for rows of one shape."""

    shape: tuple[int, ...] = ()
    outputs: int = 0
    levels: tuple[int, ...] = ()
    generates = True
    rate = 0.03

    def suit(self, source: Source, settings: Settings, *_: object) -> Suited:
        scaled = [settings.standardize in (None, True), settings.standardize is not False]
        encoder = Encoder.fit(source, settings, scaled[0], bend=settings.domain is None)
        encoder = replace(encoder, codes=True)
        learner = BuiltIn(encoder.shape, source.y.shape[1], encoder.levels)
        return Suited(learner, encoder, TargetScale.of(source, scaled[1]), Plan(scaled))

    def plain(
        self, settings: Settings, rows: Rows, random: np.random.Generator
    ) -> tuple[str, int, list[Array]]:
        some = rows.take(random.choice(rows.source.used, 1000))
        return "smooth", 2, self.start("smooth", 1, WIDTH, some.x, some.y, random)

    def recipes(self, settings: Settings) -> list[Recipe]:
        size = math.prod(self.shape) + (_A_CATEGORY - 1) * len(self.levels)
        smooth, table, *detailed = _RECIPES.values()
        recipes = [smooth._replace(noisiest=_EXACT if self.levels else _NOISY), table]
        if size <= _DETAILED:
            recipes = [smooth, *detailed, *[table._replace(pilot=())] * (size > _A_CATEGORY)]
        elif size <= _PRECISE_WIDTH and not self.levels:
            recipes += [recipe._replace(pilot=(), noisiest=_PRECISE) for recipe in detailed]
        for n, usual in enumerate(recipes):
            order, power = settings.order or usual.order, settings.power or usual.power
            offset = usual.offset - 1.2 * (order - usual.order)
            recipes[n] = usual._replace(order=order, power=power, offset=offset)
        return recipes

    def stack(self, name: str, size: int, width: int) -> Stack:
        sizes = Sizes(math.prod(self.shape), self.outputs, self.levels)
        return Perceptrons(Family.named(name, width), size, sizes, decays=True)

    def start(
        self, name: str, size: int, width: int, x: Array, y: Array, random: np.random.Generator
    ) -> list[Array]:
        return initial_weights(Family.named(name, width), size, x, y, self.levels, random)

    def assemble(self, form: Form, present: keras.Layer | None) -> tuple[keras.Layer, list[Stack]]:
        refuse_unless(all(name in _RECIPES for name, *_ in form.blocks))
        sizes = (Sizes(math.prod(form.shape), form.outputs, tuple(form.levels)), form.decays)
        wanted = [(Family.named(name, width), size, *sizes) for name, width, size in form.blocks]
        if not (isinstance(present, Ensemble) and [b.form for b in present.blocks] == wanted):
            present = Ensemble([Perceptrons(*arguments) for arguments in wanted])
        return present, list(present.blocks)

    def decayed(self, weights: list[Array], decays: Array) -> list[Array]:
        return [*weights[:-1], decays[:, None].astype(np.float32)]

    def stored(self, network: keras.Layer) -> dict[str, keras.Variable]:
        blocks = enumerate(network.blocks)
        return {f"{n}.{v.name}": v for n, block in blocks for v in block.variables}
