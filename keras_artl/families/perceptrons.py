"""The built-in network: small perceptrons of three families, stacked and averaged."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array

_FREQUENCIES = (1.0, 10.0)


@dataclass(frozen=True)
class Family:
    """The kinds of unit in the first layer, and the SiLU layers after it.

    A step is a tanh of one feature, placed at one of its quantiles: it follows jumps, peaks and
    skewed features much as a tree does. A wave is a sine of all features, for fine detail.
    """

    name: str
    smooth: int
    steps: int
    waves: int
    hidden: list[int]

    @classmethod
    def named(cls, name: str, width: int) -> "Family":
        """Returns "smooth", "steps" or "waves" at a given width."""
        half = width // 2
        return {
            "smooth": cls(name, width, 0, 0, [width, width]),
            "steps": cls(name, half, 3 * half, 0, [width]),
            "waves": cls(name, half, 0, width, [width]),
        }[name]


class Perceptrons(keras.Layer):
    """`size` networks of one family, each with a linear path from its inputs to its outputs.

    Each member's regulariser is its `decay` times a group lasso over the features and over the
    steps and waves, plus a ridge on the deeper layers. It drops irrelevant features, and restrains
    the discrete ones, which HOVR does not reach.
    """

    def __init__(
        self, family: Family, size: int, features: int, outputs: int, decays: bool
    ) -> None:
        super().__init__(name=family.name, dtype="float32")
        self.family, self.size, self.decays = family, size, decays
        self.form = (family, size, features, outputs, decays)
        self.by_name = {
            name: self.add_weight(
                (size, *shape), "zeros", name=name, trainable=not name.startswith("fixed")
            )
            for name, shape in _shapes(family, features, outputs).items()
        }
        self.built = True

    def at(self, points: tf.Tensor) -> tf.Tensor:
        """Runs each member on its own points, or on one set for all."""
        w = self._read()
        x = points
        if points.shape.rank != 3:
            x = tf.reshape(points, [points.shape[0], -1, w["linear"].shape[1]])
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
        linear, *sums = tf.split(together, [kernel.shape[-1] for kernel in kernels], -1)
        hidden = tf.concat([f(z) for f, z in zip(activations, sums, strict=True)], -1)
        for depth in range(len(self.family.hidden)):
            hidden = _silu(hidden @ w[f"hidden{depth}"] + w[f"hidden{depth}_bias"])
        return linear + hidden @ w["output"]

    def on_batch(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs every member on one batch, and returns the sum of their regularisers too."""
        return self.at(x[None]), [self._regulariser()] if self.decays else []

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Returns every member's outputs."""
        return self.at(x[None])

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
        ridge = tf.concat([first, *deeper, squares("output")], -1)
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


def initial_weights(
    family: Family, size: int, x: Array, y: Array, random: np.random.Generator
) -> list[Array]:
    """Returns random `Perceptrons.variables`, suited to a sample of the data, that output zero."""
    x = x.reshape(len(x), -1)
    features = x.shape[1]
    # A one-hot column is mostly zero, so count the inputs by their mean square, not their number.
    reach = np.sqrt(max(np.mean(np.square(x)) * features, 1))
    w = {name: np.zeros((size, *s)) for name, s in _shapes(family, features, y.shape[1]).items()}
    w["smooth"] = random.normal(0, 1 / reach, w["smooth"].shape)
    w["smooth_bias"] = random.normal(0, 0.5, w["smooth_bias"].shape)
    for name in (f"hidden{depth}" for depth in range(len(family.hidden))):
        w[name] = random.normal(0, w[name].shape[1] ** -0.5, w[name].shape)
    if family.waves:
        frequencies = np.geomspace(*_FREQUENCIES, family.waves)
        w["waves"] = random.normal(0, 1 / reach, w["waves"].shape) * frequencies
        w["wave_bias"] = random.uniform(-np.pi, np.pi, w["wave_bias"].shape)
    if family.steps:
        _place_steps(w["fixed_axes"], w["fixed_places"], x, y, random)
    return [w[name].astype(np.float32) for name in sorted(w, key=lambda n: n.startswith("fixed"))]


def _place_steps(
    axes: Array, places: Array, x: Array, y: Array, random: np.random.Generator
) -> None:
    """Spreads the steps over the quantiles of the features, each as wide as the data around it."""
    size, _, count = axes.shape
    ordered = np.sort(x, axis=0)
    varied = np.flatnonzero((np.diff(ordered, axis=0) > 0).sum(0) > 1)
    if len(varied) == 0:
        return
    if len(varied) > count // 2:
        ranks = np.argsort(np.argsort(y, 0), 0) - len(y) / 2
        centred = x[:, varied] - x[:, varied].mean(0)
        shapes = np.stack([centred, np.abs(centred)])
        related = np.abs((shapes - shapes.mean(1, keepdims=True)).transpose(0, 2, 1) @ ranks)
        varied = varied[np.argsort(-related.max((0, 2)) / centred.std(0))[: count // 2]]
    units = np.arange(count)
    feature = varied[units % len(varied)]
    each = np.bincount(feature)[feature]
    level = (units // len(varied) + random.random((size, count))) / each

    def quantile(levels: Array) -> Array:
        return np.asarray(ordered[(np.clip(levels, 0, 1) * (len(x) - 1)).astype(int), feature])

    around = quantile(level + 0.1) - quantile(level - 0.1)
    around = np.where(around > 0, np.maximum(around, 1e-4), x.std(0)[feature])
    slope = 3.5 * random.lognormal(0, 0.7, level.shape) / around
    centre = quantile(level) + random.normal(0, 0.3, level.shape) / slope
    axes[:, feature, units] = slope
    places[:, 0] = -slope * centre


def _shapes(family: Family, features: int, outputs: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        "smooth": (features, family.smooth),
        "smooth_bias": (1, family.smooth),
    }
    if family.steps:
        shapes["fixed_axes"] = (features, family.steps)
        shapes |= dict.fromkeys(("fixed_places", "step_sharpness", "step_bias"), (1, family.steps))
    if family.waves:
        shapes |= {"waves": (features, family.waves), "wave_bias": (1, family.waves)}
    inputs = family.smooth + family.steps + family.waves
    for depth, width in enumerate(family.hidden):
        shapes |= {f"hidden{depth}": (inputs, width), f"hidden{depth}_bias": (1, width)}
        inputs = width
    return shapes | {
        "output": (inputs, outputs),
        "output_bias": (1, outputs),
        "linear": (features, outputs),
        "fixed_decay": (1,),
    }


def _silu(x: tf.Tensor) -> tf.Tensor:
    # tf.nn.silu's custom gradient recomputes the sigmoid at every order of derivative.
    return x * tf.sigmoid(x)
