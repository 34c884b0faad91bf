"""The trimmed loss, its transformed form (TTL), and the split of that form into U − V.

Rows run along the last axis.
"""

from typing import Any

import numpy as np
import tensorflow as tf

type Count = tf.Tensor | int


def kept_count(keep: Any, rows: Any) -> tf.Tensor:
    """Returns h: the share `keep` of `rows`, rounded down, and at least one."""
    share = tf.convert_to_tensor(keep, tf.float64)
    # 0.29 * 100 is 28.999… in floating point.
    return tf.maximum(tf.cast(share * tf.cast(rows, tf.float64) + 1e-6, tf.int32), 1)


def kth_smallest(values: tf.Tensor, ranks: Count) -> tf.Tensor:
    """Returns the value of each rank, counted from 1, in linear time. Keeps the last axis."""
    ranks = tf.convert_to_tensor(ranks, tf.int32)
    top = tf.reshape(ranks, []) if ranks.shape.num_elements() == 1 else tf.reduce_max(ranks)
    if ranks.shape.num_elements() != 1:
        # The op takes one rank for all, so lower ranks are lifted by padding with -inf.
        lift = top - tf.expand_dims(ranks, -1)
        infinity = tf.constant(np.inf, values.dtype)
        padding = tf.where(tf.range(tf.reduce_max(lift)) < lift, -infinity, infinity)
        values = tf.concat([values, padding], -1)
    if tf.config.get_visible_devices("GPU"):
        # The quicker op runs only on a CPU, so every step would copy its rows to the host.
        return -tf.math.top_k(-values, top).values[..., -1:]
    return tf.expand_dims(tf.raw_ops.NthElement(input=values, n=top - 1), -1)


def kept_shares(sizes: tf.Tensor, kept: Count) -> tf.Tensor:
    """Returns 1 for the `kept` smallest sizes and 0 for the rest. Ties share the last places."""
    edge = kth_smallest(tf.stop_gradient(sizes), kept)
    below, level = tf.cast(sizes < edge, sizes.dtype), tf.cast(tf.equal(sizes, edge), sizes.dtype)
    places = tf.cast(kept, sizes.dtype) - tf.reduce_sum(below, -1)
    return below + level * tf.expand_dims(places / tf.reduce_sum(level, -1), -1)


def trimmed_mean_square(
    residuals: tf.Tensor, kept: Count, weights: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns T_h: the `kept` smallest squares along the last axis, summed, over its length.

    With `weights`, each kept square is weighted, and the sum is over the total weight.
    """
    shares = kept_shares(tf.abs(residuals), kept)
    # Zero the trimmed rows before squaring: their squares may overflow.
    squares = shares * tf.square(tf.where(shares > 0, residuals, tf.zeros((), residuals.dtype)))
    if weights is None:
        return tf.reduce_mean(squares, -1)
    return tf.math.divide_no_nan(tf.reduce_sum(weights * squares, -1), tf.reduce_sum(weights, -1))


def transformed_trimmed_loss(residuals: tf.Tensor, xi: tf.Tensor, kept: Count) -> tf.Tensor:
    """Returns (1/n)‖r − ξ‖² + T_h(ξ), whose minimum over ξ is ½T_h(r)."""
    _check_shapes(residuals, xi)
    return tf.reduce_mean(tf.square(residuals - xi), -1) + trimmed_mean_square(xi, kept)


def best_xi(residuals: tf.Tensor, is_kept: tf.Tensor) -> tf.Tensor:
    """Returns the minimiser of the transformed loss: r/2 on kept rows and r on trimmed rows."""
    return tf.where(is_kept, residuals * 0.5, residuals)


def smooth_part(residuals: tf.Tensor, xi: tf.Tensor) -> tf.Tensor:
    """Returns U without the penalty: (1/n)(‖r − ξ‖² + ‖ξ‖²)."""
    _check_shapes(residuals, xi)
    return tf.reduce_mean(tf.square(residuals - xi) + tf.square(xi), -1)


def convex_part(xi: tf.Tensor, kept: Count) -> tf.Tensor:
    """Returns V: (1/n)‖ξ‖² − T_h(ξ), which is the sum of the n − h largest squares over n."""
    return tf.reduce_mean((1 - kept_shares(tf.abs(xi), kept)) * tf.square(xi), -1)


def convex_subgradient(xi: tf.Tensor, kept: Count) -> tf.Tensor:
    """Returns a subgradient of V: 2ξ/n on the n − h largest entries, and 0 on the rest."""
    rows = tf.cast(tf.shape(xi)[-1], xi.dtype)
    return (1 - kept_shares(tf.abs(xi), kept)) * xi * 2 / rows


def xi_slope(residuals: tf.Tensor, xi: tf.Tensor, is_kept: tf.Tensor) -> tf.Tensor:
    """Returns n(∂U/∂ξ − v), with the terms that cancel on trimmed rows left out."""
    return (xi - residuals + tf.where(is_kept, xi, tf.zeros((), xi.dtype))) * 2


def _check_shapes(residuals: tf.Tensor, xi: tf.Tensor) -> None:
    if not residuals.shape.is_compatible_with(xi.shape):
        raise ValueError(
            f"`xi` must have the shape of `residuals`, {residuals.shape}. Received: {xi.shape}."
        )
