"""Moves targets between the user's units and the network's."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.source import Source
from keras_artl.maths import robust

# A target this far out is trimmed whatever its size, and sums of its square still fit in float32.
_FARTHEST = 1e15


@dataclass(frozen=True, eq=False)
class TargetScale:
    """A centre and a scale for each output, in float64."""

    centre: Array
    scale: Array

    @classmethod
    def of(cls, source: Source, standardize: bool) -> "TargetScale":
        """Returns the scale in which a fit on these rows starts."""
        y = source.y
        return cls.robust(y, source.counted) if standardize else cls.identity(y.shape[1])

    @classmethod
    def robust(cls, y: Array, counted: Array) -> "TargetScale":
        """Uses the middle of the counted targets, and their median absolute deviation."""
        pairs = [_middle(v[mask]) for v, mask in zip(y.T, counted.T, strict=True)]
        return cls(*np.array(pairs).T)

    @classmethod
    def identity(cls, outputs: int) -> "TargetScale":
        """Leaves targets as they are."""
        return cls(np.zeros(outputs), np.ones(outputs))

    def then(self, inner: "TargetScale") -> "TargetScale":
        """Returns the scale that encodes by this one, and then by `inner`."""
        return TargetScale(self.centre + self.scale * inner.centre, self.scale * inner.scale)

    def towards(self, whole: "TargetScale") -> "TargetScale":
        """Returns the `inner` scale for which `then` gives `whole`."""
        return TargetScale(self.encode(whole.centre), whole.scale / self.scale)

    def encode(self, y: Array) -> Array:
        """Returns targets in the network's units."""
        with np.errstate(over="ignore"):
            scaled: Array = np.clip((y - self.centre) / self.scale, -_FARTHEST, _FARTHEST)
        return scaled

    def decode(self, outputs: tf.Tensor | Array) -> tf.Tensor:
        """Returns the network's outputs in the user's units."""
        return tf.cast(tf.convert_to_tensor(outputs), tf.float64) * self.scale + self.centre


def _middle(values: Array) -> tuple[float, float]:
    """Averages around the median, which is itself a target and so must not be saved."""
    median, scale = robust.centre_and_scale(values)
    near = (values[np.abs(values - median) < scale] - median) / scale
    return median + scale * float(np.average(near, weights=1 - near**2)), scale
