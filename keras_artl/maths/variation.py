"""Higher-order variation regularisation (HOVR)."""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_artl.limits import MAX_ORDER, check_count, check_number

Function = Callable[[tf.Tensor], tf.Tensor]


def hovr(
    function: Function,
    lower: ArrayLike,
    upper: ArrayLike,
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
        lower: The lowest corner of Ω, shaped like one input.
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
    low, high = (np.atleast_1d(np.asarray(corner, np.float32)) for corner in (lower, upper))
    if low.shape != high.shape or not np.all(np.isfinite(high - low) & (low <= high)):
        raise ValueError(
            "`lower` and `upper` must be finite and of one shape, with lower <= upper. "
            f"Received: lower={lower!r}, upper={upper!r}."
        )
    uniform = keras.random.uniform((samples, *low.shape), dtype="float32", seed=seed)
    start = keras.random.uniform((), dtype="float32", seed=_another(seed))
    directions = axis_directions(start, tf.range(low.size), samples, low.shape)
    points = low + (high - low) * uniform
    return mean_variation(
        lambda batch: tf.reshape(function(batch[0]), [1, samples, -1]),
        points[None],
        directions[None],
        start,
        order,
        power,
    )[0]


def _another(
    seed: int | keras.random.SeedGenerator | None,
) -> int | keras.random.SeedGenerator | None:
    return seed + 1 if isinstance(seed, int | np.integer) else seed


def axis_directions(
    start: tf.Tensor, axes: tf.Tensor, samples: int, shape: tuple[int, ...]
) -> tf.Tensor:
    """Returns one unit vector a point, taking `axes` in turn from a `start` uniform in [0, 1).

    Each point's axis is uniform, yet the axes get equal shares, which lowers the variance. An
    axis of -1 gives the zero vector.
    """
    count = tf.size(axes)
    turns = tf.range(samples) + tf.cast(start * tf.cast(count, tf.float32), tf.int32)
    chosen = tf.gather(axes, turns % count)
    return tf.reshape(tf.one_hot(chosen, math.prod(shape)), [samples, *shape])


def mean_variation(
    function: Function,
    points: tf.Tensor,
    directions: tf.Tensor,
    start: tf.Tensor,
    order: int,
    power: float,
) -> tf.Tensor:
    """Returns each member's mean of |k-th derivative|^q along `directions`.

    Args:
        function: Maps (members, points, ...) to (members, points, outputs).
        points: Shaped (members, points, ...).
        directions: Unit vectors that broadcast against `points`.
        start: The number that placed the directions. It also picks one output a point.
        order: k.
        power: q.
    """

    def derivative(depth: int) -> tf.Tensor:
        if depth == 0:
            return _one_output_each(function(points), start)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(points)
            lower = derivative(depth - 1)
        gradient = tape.gradient(lower, points, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        return tf.convert_to_tensor(gradient) * directions

    # Each point's gradient has one entry left, so a sum over entries is a sum over points.
    along = derivative(order)
    total = tf.reduce_sum(_absolute_power(along, power), list(range(1, len(points.shape))))
    return total / float(points.shape[1] or 1)


def _one_output_each(values: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Keeps one random output a point: a tape would differentiate the sum of them all."""
    if values.shape[2] == 1:
        return values
    seed = tf.stack([tf.bitcast(start, tf.int32), 0])
    chosen = tf.random.stateless_uniform(
        tf.shape(values)[1:2], seed, 0, tf.shape(values)[2], tf.int32, alg="philox"
    )
    return values * tf.one_hot(chosen, tf.shape(values)[2], dtype=values.dtype)


def _absolute_power(values: tf.Tensor, power: float) -> tf.Tensor:
    if power == 2:
        return tf.square(values)
    return tf.abs(values) if power == 1 else tf.pow(tf.abs(values), power)
