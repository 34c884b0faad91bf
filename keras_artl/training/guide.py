"""What a training step is told when λ and h are chosen as it goes."""

import math
from typing import NamedTuple

import tensorflow as tf

from keras_artl.data.rows import Batch
from keras_artl.training.step import bounded_pull

# Of a batch. It is under a half, since a batch may by chance hold more than its share of mistakes.
_LEAST_KEPT = 0.4


class Guide(NamedTuple):
    """All in the network's units. It is made of tensors, so new values need no new trace.

    Attributes:
        strengths: λ for each member.
        bound: On the pull, for each member and output.
        leak: The share of that pull which a trimmed row keeps, so that a fit which has missed a
            whole kind of row can still find it.
        ends: The lowest and the highest target that could be right, for each output.
        levels: The first of some evenly spaced predictions, and their spacing, for each output.
        limits: The lowest and the highest target that is kept at each: (outputs, levels, 2).
            Empty if rows are trimmed by rank.
    """

    strengths: tf.Tensor
    bound: tf.Tensor
    leak: tf.Tensor
    ends: tf.Tensor
    levels: tuple[tf.Tensor, ...] = ()
    limits: tuple[tf.Tensor, ...] = ()

    def pull(self, batch: Batch, left: tf.Tensor, residuals: tf.Tensor) -> tf.Tensor:
        """Returns each row's pull, given what ξ has `left` of its residual, as ξ is held."""
        own, whole = (bounded_pull(r, self.bound) for r in (2 * left, residuals))
        possible = tf.tile(self._possible(batch.y), [1, self.strengths.shape[0] or 1])
        return own + tf.where(possible, self.leak * (whole - own), 0.0)

    def keeps(self, batch: Batch, predictions: tf.Tensor) -> tf.Tensor | None:
        """Says which targets lie within the limits, as ξ is held.

        The nearest ones are kept in any case. Else one long step could leave all the right targets
        outside the limits, and nothing would bring the network back.
        """
        if not self.limits:
            return None
        y, (first, spacing), (limits,) = batch.y, self.levels, self.limits
        mean = tf.reduce_mean(predictions, 0)
        # A prediction that is NaN must not become an index.
        steps = tf.where(tf.math.is_finite(mean), (mean - first) / spacing, 0.0)
        places = tf.clip_by_value(tf.round(steps), 0, tf.cast(tf.shape(limits)[1] - 1, tf.float32))
        own = tf.gather(limits, tf.transpose(tf.cast(places, tf.int32)), batch_dims=1)
        lower, upper = tf.unstack(tf.transpose(own), 2)
        off = mean - first - places * spacing
        kept = (y >= lower + tf.minimum(off, 0)) & (y <= upper + tf.maximum(off, 0))
        sizes = tf.where(batch.counted & self._possible(y), tf.abs(y - mean), math.inf)
        nearest = tf.sort(sizes, 0)[int(_LEAST_KEPT * (y.shape[0] or 0))]
        return tf.tile(kept | (sizes < nearest), [1, self.strengths.shape[0] or 1])

    def _possible(self, y: tf.Tensor) -> tf.Tensor:
        """Says which targets are no sentinels."""
        low, high = tf.unstack(self.ends)
        return (y >= low) & (y <= high)
