"""The model's metrics."""

from typing import Any

import keras
import tensorflow as tf

from keras_artl.data.targets import TargetScale
from keras_artl.training import replicas
from keras_artl.training.trimmed_loss import TrimmedLoss


class Logs:
    """Holds the metrics out of Keras's sight, so that nothing per row is saved or exported."""

    def __init__(self, loss: keras.Metric, trimmed: TrimmedLoss, compiled: list[Any]) -> None:
        self.loss, self.trimmed, self.compiled = loss, trimmed, compiled
        self.variation = keras.metrics.Mean(name="variation", dtype="float32")

    @property
    def metrics(self) -> list[keras.Metric]:
        """Everything that training logs."""
        return [self.loss, self.variation, self.trimmed, *self.compiled]

    def build(self, outputs: int) -> None:
        """Makes Keras create the variables of compiled metrics, which no graph loop can do."""
        for metric in self.compiled:
            if not getattr(metric, "built", True):
                metric.build(tf.zeros([1, outputs]), tf.zeros([1, outputs]))

    def compare(
        self,
        y: tf.Tensor,
        predictions: tf.Tensor,
        weights: tf.Tensor,
        targets: TargetScale,
        alone: bool = False,
    ) -> None:
        """Updates the metrics of fit from a whole standardised batch, in the user's units."""
        errors = tf.cast(tf.where(weights > 0, y - predictions, 0.0), tf.float64)
        self.trimmed.add(errors * targets.scale, tf.cast(weights, tf.float64), alone)
        if self.compiled:
            whole = tf.reduce_all(weights > 0, axis=1) & replicas.own_rows(tf.shape(y)[0])
            parts = (targets.decode(y), targets.decode(predictions), weights[:, 0])
            for metric in self.compiled:
                metric.update_state(*(tf.boolean_mask(part, whole) for part in parts))


def results(metrics: list[keras.Metric]) -> dict[str, tf.Tensor]:
    """Returns the metrics' values by name."""
    values: dict[str, tf.Tensor] = {}
    for metric in metrics:
        result = metric.result()
        values |= result if isinstance(result, dict) else {metric.name: result}
    return values
