"""Functions that take float64 arrays or tensors alike, so that the export shares NumPy's code."""

from typing import Any

import numpy as np
import tensorflow as tf


def library(values: Any) -> Any:
    """Returns the module whose `exp`, `round` and the like suit the values."""
    return tf.math if isinstance(values, tf.Tensor) else np


def clip(values: Any, low: Any, high: Any) -> Any:
    """Returns the values, held between `low` and `high`."""
    xp = library(values)
    return xp.minimum(xp.maximum(values, low), high)


def where(condition: Any, chosen: Any, other: Any) -> Any:
    """Returns `chosen` where the condition holds, and `other` elsewhere."""
    if _none_is_tensor(condition, chosen, other):
        return np.where(condition, chosen, other)
    return tf.where(condition, _float64(chosen), _float64(other))


def flat(values: Any) -> Any:
    """Returns the values along one axis."""
    return np.ravel(values) if _none_is_tensor(values) else tf.reshape(values, [-1])


def distinct(values: Any) -> tuple[Any, Any]:
    """Returns a vector's different values, and the place of each entry among them as a float."""
    if _none_is_tensor(values):
        found, places = np.unique(values, return_inverse=True)
        return found, places.astype(np.float64)
    found, places = tf.unique(values)
    return found, tf.cast(places, tf.float64)


def running_maximum(values: Any) -> Any:
    """Returns the largest value so far along the last axis."""
    if _none_is_tensor(values):
        return np.maximum.accumulate(values, -1)
    # TensorFlow has no such op, so each pass looks twice as far back as the one before.
    for back in (2**n for n in range(values.shape[-1].bit_length())):
        values = tf.maximum(values, tf.concat([values[..., :back], values[..., :-back]], -1))
    return values


def interpolate(at: Any, knots: Any, values: Any) -> Any:
    """Joins the values by straight lines, and holds the ends. By default `knots` are 0, 1, …."""
    if _none_is_tensor(at, values):
        return np.interp(at, np.arange(len(values)) if knots is None else knots, values)
    values = _float64(values)
    count = tf.size(values)
    knots = tf.cast(tf.range(count), tf.float64) if knots is None else _float64(knots)
    after = tf.clip_by_value(tf.searchsorted(knots, at), 1, count - 1)
    first, last, low, high = (tf.gather(a, after + n) for a in (knots, values) for n in (-1, 0))
    return low + (high - low) * clip((at - first) / (last - first), 0.0, 1.0)


def _none_is_tensor(*values: Any) -> bool:
    return not any(isinstance(value, tf.Tensor) for value in values)


def _float64(values: Any) -> tf.Tensor:
    return tf.convert_to_tensor(values, tf.float64)
