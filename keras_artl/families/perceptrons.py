"""The built-in network: small perceptrons of four families, stacked and averaged."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

_RAMPS_A_FEATURE, _MOST_BESIDE_RAMPS = 40, 100
# The vectors of all the levels hold about this many numbers, so that more levels cost no more.
_LEVEL_WEIGHTS, _RANKS = 6000, (2, 12)
# Up to this many levels a column, one product is quicker than gathering each row's vectors.
_FEW_LEVELS = 16
_LASSO_BESIDE_GAINS = 0.1


class Sizes(NamedTuple):
    """The inputs and outputs of a member. The last features are codes, one for each of `levels`."""

    features: int
    outputs: int
    levels: tuple[int, ...]

    @property
    def numeric(self) -> int:
        """How many features are not codes."""
        return self.features - len(self.levels)

    @property
    def rank(self) -> int:
        """The length of a level's vector."""
        return int(np.clip(_LEVEL_WEIGHTS // max(sum(self.levels), 1), *_RANKS))


@dataclass(frozen=True)
class Family:
    """The kinds of unit in the first layer, and the SiLU layers after it.

    A step is a tanh of one feature, placed at one of its quantiles: it follows jumps, peaks and
    skewed features much as a tree does. A wave is a sine of all features, for fine detail.
    A ramp is a fixed input that rises between two quantiles of one feature. All the members share
    the ramps, so there can be many.
    """

    name: str
    smooth: int
    steps: int
    waves: int
    hidden: list[int]
    ramps: int = 0

    @classmethod
    def named(cls, name: str, width: int) -> Family:
        """Returns "table", "smooth", "steps" or "waves" at a given width."""
        half = width // 2
        return {
            "table": cls(name, 3 * width // 4, 0, 0, [half], ramps=160),
            "smooth": cls(name, width, 0, 0, [width, width]),
            "steps": cls(name, half, 3 * half, 0, [width]),
            "waves": cls(name, half, 0, width, [width]),
        }[name]

    def inputs(self, sizes: Sizes) -> tuple[int, int]:
        """Returns how many features its dense units take, and how many ramps."""
        features = min(sizes.numeric, _MOST_BESIDE_RAMPS) if self.ramps else sizes.numeric
        return features, min(self.ramps, _RAMPS_A_FEATURE * features)


class Perceptrons(keras.Layer):
    """`size` networks of one family, each with a linear path from its inputs to its outputs.

    Each member's regulariser is its `decay` times a group lasso over the features and over the
    steps, waves and levels, plus a ridge on the deeper layers. It drops irrelevant features, and
    restrains the discrete ones, which HOVR does not reach.
    """

    def __init__(self, family: Family, size: int, sizes: Sizes, decays: bool) -> None:
        super().__init__(name=family.name, dtype="float32")
        self.family, self.size, self.sizes, self.decays = family, size, sizes, decays
        self.form = (family, size, sizes, decays)
        self.by_name = {
            name: self.add_weight(
                (size, *shape), "zeros", name=name, trainable=not name.startswith("fixed")
            )
            for name, shape in shapes(family, sizes).items()
        }
        self.built = True

    def at(self, points: tf.Tensor) -> tf.Tensor:
        """Runs each member on its own points, or on one set for all."""
        w = self._read()
        x = points
        if points.shape.rank != 3:
            x = tf.reshape(points, [points.shape[0], -1, self.sizes.features])
        if self.sizes.levels:
            x, codes = tf.split(x, [self.sizes.numeric, len(self.sizes.levels)], -1)
        if self.family.ramps:
            x = _ramped(x, w["fixed_ramps"])
        # Each batched product wakes TensorFlow's thread pool, so there are as few as possible.
        first = [(w["linear"], w["output_bias"]), (w["smooth"], w["smooth_bias"])]
        activations = [_silu]
        if self.family.steps:
            sharpness = tf.exp(w["step_sharpness"])
            first.append(
                (w["fixed_axes"] * sharpness, w["fixed_places"] * sharpness + w["step_bias"])
            )
            activations.append(tf.tanh)
        if self.family.waves:
            first.append((w["waves"], w["wave_bias"]))
            activations.append(tf.sin)
        kernels, biases = zip(*first, strict=True)
        together = x @ tf.concat(kernels, -1) + tf.concat(biases, -1)
        if self.sizes.levels:
            rest = [[0, 0], [0, 0], [0, self.family.steps + self.family.waves]]
            together += self._looked_up(codes, w) @ tf.pad(w["mix"], rest)
        linear, *sums = tf.split(together, [kernel.shape[-1] for kernel in kernels], -1)
        hidden = tf.concat([f(z) for f, z in zip(activations, sums, strict=True)], -1)
        for depth in range(len(self.family.hidden)):
            hidden = _silu(hidden @ w[f"hidden{depth}"] + w[f"hidden{depth}_bias"])
        return linear + hidden @ w["output"]

    def on_batch(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs every member on one batch."""
        return self.at(x[None]), []

    def restraint(self) -> list[tf.Tensor]:
        """Returns the sum of the members' regularisers."""
        return [self._regulariser()] if self.decays else []

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Returns every member's outputs."""
        return self.at(x[None])

    def _looked_up(self, codes: tf.Tensor, w: dict[str, tf.Tensor]) -> tf.Tensor:
        """Adds up the vectors of a row's levels. An unseen level gets its column's mean."""
        counts, rank = np.array(self.sizes.levels, np.int32), self.sizes.rank
        gains, shares = tf.split(w["fixed_levels"][0], 2, -1)
        table = gains * tf.reshape(tf.transpose(w["levels"], [1, 0, 2]), [-1, self.size * rank])
        owners = np.repeat(np.arange(len(counts)), counts)
        means = tf.math.unsorted_segment_sum(shares * table, owners, len(counts))
        table, firsts = tf.concat([table, means], 0), (counts.cumsum() - counts).astype(np.int32)
        # The members' points differ in no code.
        own, unseen = tf.cast(codes[0], tf.int32), sum(counts) + tf.range(len(counts))
        places = tf.where(own < counts, own + firsts, unseen)
        if counts.mean() > _FEW_LEVELS:
            total = tf.reduce_sum(tf.gather(table, places), 1)
        else:
            cells = tf.stack([tf.range(tf.shape(own)[0])[:, None] + 0 * own, places], -1)
            shape = [tf.shape(own)[0], table.shape[0]]
            total = tf.scatter_nd(cells, tf.ones_like(codes[0]), shape) @ table
        total = tf.reshape(total - tf.reduce_sum(means, 0), [-1, self.size, rank])
        return tf.transpose(total, [1, 0, 2])

    def _read(self) -> dict[str, tf.Tensor]:
        return {name: tf.convert_to_tensor(variable) for name, variable in self.by_name.items()}

    def _regulariser(self) -> tf.Tensor:
        w = self._read()

        def squares(name: str) -> tf.Tensor:
            return tf.reduce_sum(tf.square(w[name]), -1)

        first = squares("hidden0")
        # The linear path is nearly free, so the stiffest candidate is a line, not a shrunken one.
        groups = [squares("smooth") + squares("linear") / 25, first[:, self.family.smooth :] / 4]
        if self.family.waves:
            groups.append(squares("waves") / 100)
        deeper = [squares(f"hidden{depth}") for depth in range(1, len(self.family.hidden))]
        looked_up = [squares("mix")] if self.sizes.levels else []
        ridge = tf.concat([first, *deeper, *looked_up, squares("output")], -1)
        if self.family.ramps:
            # The inputs' gains already weigh the features, so the lasso is light.
            ridge, groups = tf.concat([ridge, groups[0]], -1), [groups[0] * _LASSO_BESIDE_GAINS**2]
        if self.sizes.levels:
            groups.append(squares("levels"))
        terms = tf.concat([tf.sqrt(tf.concat(groups, -1) + 1e-8), ridge / 2], -1)
        return tf.reduce_sum(w["fixed_decay"] * terms)


class Ensemble(keras.Layer):
    """The mean of the members of several `Perceptrons`."""

    def __init__(self, blocks: list[Perceptrons]) -> None:
        super().__init__(name="ensemble", dtype="float32")
        self.blocks = blocks
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Returns the mean output."""
        return tf.reduce_mean(tf.concat([block.at(x[None]) for block in self.blocks], 0), 0)

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, int]:
        """Returns (rows, outputs)."""
        return input_shape[0], self.blocks[0].by_name["output"].shape[-1]


def shapes(family: Family, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each variable of one member."""
    features, outputs = sizes.numeric, sizes.outputs
    inputs = sum(family.inputs(sizes))
    own: dict[str, tuple[int, ...]] = {
        "smooth": (inputs, family.smooth),
        "smooth_bias": (1, family.smooth),
    }
    if family.ramps:
        own["fixed_ramps"] = (5, inputs)
    if sizes.levels:
        own |= {"levels": (sum(sizes.levels), sizes.rank), "fixed_levels": (sum(sizes.levels), 2)}
        own["mix"] = (sizes.rank, outputs + family.smooth)
    if family.steps:
        own["fixed_axes"] = (features, family.steps)
        own |= dict.fromkeys(("fixed_places", "step_sharpness", "step_bias"), (1, family.steps))
    if family.waves:
        own |= {"waves": (features, family.waves), "wave_bias": (1, family.waves)}
    units = family.smooth + family.steps + family.waves
    for depth, width in enumerate(family.hidden):
        own |= {f"hidden{depth}": (units, width), f"hidden{depth}_bias": (1, width)}
        units = width
    return own | {
        "output": (units, outputs),
        "output_bias": (1, outputs),
        "linear": (inputs, outputs),
        "fixed_decay": (1,),
    }


def _ramped(x: tf.Tensor, ramps: tf.Tensor) -> tf.Tensor:
    """Returns each input as a clipped line in one feature: the features, then the ramps."""
    feature, slope, offset, low, high = tf.unstack(ramps[0])
    lines = tf.gather(x, tf.cast(feature, tf.int32), axis=-1) * slope + offset
    return tf.minimum(tf.maximum(lines, low), high)


def _silu(x: tf.Tensor) -> tf.Tensor:
    # tf.nn.silu's custom gradient recomputes the sigmoid at every order of derivative.
    return x * tf.sigmoid(x)
