"""Higher-order variation regularisation (HOVR)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Nest
from keras_artl.limits import MAX_ORDER, check_count, check_number

type Function = Callable[[Nest], tf.Tensor]


class Domain(NamedTuple):
    """Ω's corners, and which features are continuous. Each is shaped and nested like one input."""

    lower: Nest
    upper: Nest
    continuous: Nest


class Points(NamedTuple):
    """Uniform points in Ω, a unit vector for each, and the number that placed those vectors.

    A part whose direction is `None` is not differentiated. Given the `units` along all the `axes`,
    a first derivative is taken along each of them, which costs no more than along one.
    """

    at: Nest
    directions: Nest
    start: tf.Tensor
    units: Nest = ()
    axes: int = 0


class Sampler(NamedTuple):
    """Draws the penalty's points. It is made of tensors, so new data needs no new trace.

    All but `like`, which is one input, list the features of every part of the input in a row.
    """

    like: Nest
    lower: tf.Tensor
    span: tf.Tensor
    discrete: tf.Tensor
    axes: tf.Tensor
    axis_count: tf.Tensor
    seed: tf.Tensor

    @classmethod
    def over(cls, domain: Domain, seed: Any) -> Sampler:
        """Returns a sampler of Ω."""
        lower, upper, continuous = (
            np.concatenate([np.ravel(part) for part in tf.nest.flatten(nest)]) for nest in domain
        )
        axes = np.flatnonzero(continuous)
        return cls(
            tf.nest.map_structure(tf.zeros_like, domain.lower),
            tf.constant(lower, tf.float32),
            tf.constant(upper - lower, tf.float32),
            tf.constant(~continuous),
            # An axis of -1 gives the zero vector.
            tf.constant(np.pad(axes, (0, len(lower) - len(axes)), constant_values=-1), tf.int32),
            tf.constant(max(len(axes), 1)),
            tf.convert_to_tensor(seed, tf.int64),
        )

    def draw(self, count: int, step: tf.Tensor | int, batch: Nest = None) -> Points:
        """Returns a step's points. Discrete features take their values from rows of `batch`.

        The points take the continuous axes in turn from a random start. So each one's axis is
        uniform, yet the axes get equal shares, which lowers the variance.
        """
        width, discrete = self.lower.shape[0] or 0, tf.get_static_value(self.discrete)
        seed = tf.stack([self.seed, tf.cast(step, tf.int64)])
        # One op, where `tf.random.stateless_uniform` builds a dozen.
        uniform = tf.raw_ops.StatelessRandomUniform(shape=[count * (width + 1) + 1], seed=seed)
        cube, picks, start = tf.split(uniform, [count * width, count, 1])
        points = self.lower + self.span * tf.reshape(cube, [count, width])
        if discrete is None or discrete.any():
            parts = tf.nest.flatten(batch)
            rows = tf.cast(picks * tf.cast(tf.shape(parts[0])[0], tf.float32), tf.int32)
            picked = [tf.reshape(tf.gather(part, rows), [count, -1]) for part in parts]
            points = tf.where(self.discrete, tf.concat(picked, 1), points)
        turns = tf.range(count) + tf.cast(start * tf.cast(self.axis_count, tf.float32), tf.int32)
        directions = tf.one_hot(
            tf.gather(self.axes, tf.math.floormod(turns, self.axis_count)), width
        )
        return Points(self._nested(points), self._nested(directions), start)

    def _nested(self, table: tf.Tensor) -> Nest:
        shapes = [part.shape for part in tf.nest.flatten(self.like)]
        parts = tf.split(table, [shape.num_elements() for shape in shapes], 1)
        shaped = [tf.reshape(p, [-1, *shape]) for p, shape in zip(parts, shapes, strict=True)]
        return tf.nest.pack_sequence_as(self.like, shaped)


def hovr(
    function: Function,
    lower: Any,
    upper: Any,
    *,
    order: int = 2,
    power: float = 2.0,
    samples: int = 16,
    seed: int | keras.random.SeedGenerator | None = None,
) -> tf.Tensor:
    """Returns an unbiased, differentiable estimate of C_{k,q}(f).

    That is the mean of |∂^k f / ∂x_j^k|^q over the box Ω, the axes j and the outputs of f. Each
    point is differentiated along one axis, so the cost does not grow with the number of axes.

    Args:
        function: Maps a float32 batch of points to one or more outputs a point, row by row.
        lower: The lowest corner of Ω, shaped like one input; a dict of them for several inputs.
        upper: The highest corner.
        order: k, the order of the derivative.
        power: q, at least 1.
        samples: How many points to draw.
        seed: As in `keras.random`: an integer gives the same points at every call, while `None`
            and a `SeedGenerator` give fresh ones.

    Example:
        >>> float(hovr(lambda x: x**2, [0.0], [1.0], order=2, power=2))
        4.0
    """
    order = check_count("order", order, 1, MAX_ORDER)
    power = check_number("power", power, 1)
    samples = check_count("samples", samples, 1)
    low, high = _corner(lower), _corner(upper)
    for a, b in zip(tf.nest.flatten(low), tf.nest.flatten(high), strict=True):
        if a.shape != b.shape or not np.all(np.isfinite(b - a) & (a <= b)):
            raise ValueError(
                "`lower` and `upper` must be finite and of one shape, with lower <= upper. "
                f"Received: lower={lower!r}, upper={upper!r}."
            )
    domain = Domain(low, high, tf.nest.map_structure(np.isfinite, low))
    key = keras.random.randint((), 0, 2**31 - 1, "int64", seed)

    def as_member(points: Nest) -> tf.Tensor:
        own = tf.nest.map_structure(lambda part: part[0], points)
        return tf.reshape(function(own), [1, samples, -1])

    return mean_variation(as_member, 1, Sampler.over(domain, key).draw(samples, 0), order, power)[0]


def _corner(corner: Any) -> Nest:
    if isinstance(corner, Mapping):
        return {name: _corner(part) for name, part in corner.items()}
    return np.atleast_1d(np.asarray(corner, np.float32))


def mean_variation(
    function: Function, members: int, points: Points, order: int, power: float
) -> tf.Tensor:
    """Returns each member's mean of |k-th derivative|^q, by k nested gradient tapes.

    `function` maps inputs shaped (members, points, ...) to (members, points, outputs).
    """
    each = tf.nest.map_structure(lambda part: tf.stack([part] * members), points.at)
    every = order == 1 and points.axes > 0
    given = tf.nest.flatten(points.units if every else points.directions)
    parts = [
        part for part, own in zip(tf.nest.flatten(each), given, strict=True) if own is not None
    ]
    directions = [own for own in given if own is not None]
    if not parts:
        return tf.zeros([members])

    def derivative(depth: int) -> list[tf.Tensor]:
        if depth == 0:
            return [_one_output_each(function(each), points.start)]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(parts)
            lower = derivative(depth - 1)
        slopes = tape.gradient(lower, parts, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return [tf.convert_to_tensor(s) * d for s, d in zip(slopes, directions, strict=True)]

    # Along one axis a point's gradient has one entry left, so entries sum as points do.
    sizes = [_absolute_power(along, power) for along in derivative(order)]
    totals = [tf.reduce_sum(size, list(range(1, len(size.shape)))) for size in sizes]
    return tf.add_n(totals) / float(parts[0].shape[1] * (points.axes if every else 1))


def _one_output_each(values: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Keeps one random output a point: a tape would differentiate the sum of them all."""
    if values.shape[2] == 1:
        return values
    seed = tf.pad(tf.bitcast(start, tf.int32), [[0, 1]])
    chosen = tf.random.stateless_uniform(
        tf.shape(values)[1:2], seed, 0, tf.shape(values)[2], tf.int32, alg="philox"
    )
    return values * tf.one_hot(chosen, tf.shape(values)[2], dtype=values.dtype)


def _absolute_power(values: tf.Tensor, power: float) -> tf.Tensor:
    if power == 2:
        return tf.square(values)
    return tf.abs(values) if power == 1 else tf.pow(tf.abs(values), power)
