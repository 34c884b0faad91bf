"""Moves targets between the user's units and the network's."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.maths import robust

# A target this far out is trimmed whatever its size, and sums of its square still fit in float32.
_FARTHEST = 1e15


@dataclass(frozen=True, eq=False)
class TargetScale:
    """A centre and a scale for each output, in float64."""

    centre: Array
    scale: Array

    @classmethod
    def robust(cls, y: Array, counted: Array) -> "TargetScale":
        """Uses the median and the median absolute deviation of the counted targets."""
        pairs = [robust.centre_and_scale(v[mask]) for v, mask in zip(y.T, counted.T, strict=True)]
        return cls(*np.array(pairs).T)

    @classmethod
    def identity(cls, outputs: int) -> "TargetScale":
        """Leaves targets as they are."""
        return cls(np.zeros(outputs), np.ones(outputs))

    def encode(self, y: Array) -> Array:
        """Returns targets in the network's units."""
        with np.errstate(over="ignore"):
            scaled: Array = np.clip((y - self.centre) / self.scale, -_FARTHEST, _FARTHEST)
        return scaled

    def decode(self, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the network's outputs in the user's units."""
        return tf.cast(outputs, tf.float64) * self.scale + self.centre
