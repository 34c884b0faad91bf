"""Brings values that lie far from the rest near to them, without a jump and in the same order."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array

# In spans of the main range: what is left of a wide gap, and of the far values behind it.
_GAP, _GROUP = 0.5, 1.0
# In spans too. Nothing is more unknown than a value this far out.
_FARTHEST = 30.0
# This many far rows are enough to learn from.
_COMPANY = 8


@dataclass(frozen=True, eq=False)
class Reach:
    """How far each channel's values go, in standardised units.

    A far value may be a sentinel, a typing error or real, and only the targets can tell. So it
    stays a value of its own, which stretches neither the scaling nor Ω.

    Attributes:
        lower: Where the main range begins, for each channel; like `upper`.
        gaps: From there to the nearest far value, below and above; 0 where there is none.
        groups: From the nearest far value to the farthest.
        company: How many training rows hold those.
        room: How many spans past all training values an input is taken as it is. Further out it is
            ever more likely a code or a slip, and fades back to the edge.
    """

    lower: Array
    upper: Array
    gaps: Array
    groups: Array
    company: Array
    room: Array

    @property
    def _span(self) -> Array:
        return np.where(self.upper > self.lower, self.upper - self.lower, 1.0)

    def __call__(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the values as the network gets them, and how much of a wide gap each crossed."""
        inside, sign, out = self._split(values)
        crossed = moved = tf.zeros_like(out)
        if self.gaps.any():
            gap, group = _sided(sign, self.gaps), _sided(sign, self.groups)
            crossed = tf.math.divide_no_nan(tf.minimum(out, gap), gap)
            along = tf.math.divide_no_nan(tf.clip_by_value(out - gap, 0, group), group)
            moved = crossed * _GAP * self._span + along * tf.minimum(group, _GROUP * self._span)
            out = tf.nn.relu(out - gap - group)
        faded = out / (1 + tf.square(tf.square(out / (self.room * self._span))))
        return inside + sign * (moved + faded), crossed

    def distances(self, values: tf.Tensor) -> tf.Tensor:
        """Returns how many spans each value lies from where training rows are plenty."""
        _, sign, out = self._split(values)
        if self.gaps.any():
            gap, group = _sided(sign, self.gaps), _sided(sign, self.groups)
            lonely = 1 / (1 + tf.square(_sided(sign, self.company) / _COMPANY))
            aside = tf.abs(out - tf.clip_by_value(out, gap, gap + group))
            out = tf.minimum(out, aside + lonely * tf.minimum(out, _FARTHEST * self._span))
        return tf.minimum(out / self._span, _FARTHEST)

    def _split(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        inside = tf.minimum(tf.maximum(values, self.lower), self.upper)
        sign = tf.stop_gradient(tf.sign(values - inside))
        # The limit keeps the fourth power finite.
        return inside, sign, tf.minimum(sign * (values - inside), 1e50)


def _sided(sign: tf.Tensor, pair: Array) -> tf.Tensor:
    return tf.where(sign < 0, tf.constant(pair[0]), tf.constant(pair[1]))
