"""Scaled, numbered rows as tensors, ready to be drawn in batches."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.samples import Samples
from keras_artl.data.targets import TargetScale


class Rows(NamedTuple):
    """Packed features, and targets and weights shaped (rows, outputs).

    A target that counts nowhere has weight 0 and value 0. The other weights average 1, so that λ
    does not depend on their unit.
    """

    x: tf.Tensor
    y: tf.Tensor
    weights: tf.Tensor

    @classmethod
    def encode(
        cls,
        samples: Samples,
        encoder: Encoder,
        targets: TargetScale,
        packed: tf.Tensor | None = None,
    ) -> "Rows":
        """Scales `samples`, whose features may be `packed` already."""
        x = encoder.pack_all(samples.values) if packed is None else packed
        y = np.where(samples.counted, targets.encode(samples.y), 0).astype(np.float32)
        weights = relative_weights(samples)
        return cls(x, tf.constant(y), tf.constant(weights))


def relative_weights(samples: Samples) -> Array:
    """Returns each target's weight over the mean weight of those that count."""
    weights = samples.counted.astype(np.float32)
    if samples.weights is not None:
        weights *= (samples.weights / samples.weights[samples.used].mean())[:, None]
    return weights
