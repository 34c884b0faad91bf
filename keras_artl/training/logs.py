"""The model's metrics."""

import math
from typing import Any

import keras
import tensorflow as tf

from keras_artl.data.rows import Batch
from keras_artl.data.targets import TargetScale
from keras_artl.metrics import TrimmedLoss
from keras_artl.training import replicas


class Logs:
    """Holds the metrics out of Keras's sight, so that nothing per row is saved or exported.

    Attributes:
        given: The metrics that `compile` was given, but for `trimmed`.
        compiled: Keras's container of those, if there is one.
        held_out: ½T_h at the model's `keep`, which evaluation logs as `loss`.
        names: Those of the model's own metrics, for each of which lower is better.
    """

    trimmed: TrimmedLoss
    variation: keras.Metric
    given: list[Any]

    def __init__(self, metrics: Any, earlier: Logs | None) -> None:
        listed = [] if metrics is None else keras.tree.flatten(metrics)
        if earlier and any(metric is earlier.variation for metric in listed):
            # KerasTuner compiles again with `model.metrics`.
            listed = [earlier.trimmed, *earlier.given]
        self.trimmed = next((m for m in listed if isinstance(m, TrimmedLoss)), TrimmedLoss())
        self.given = [metric for metric in listed if metric is not self.trimmed]
        self.compiled: list[Any] = []
        self.loss, self.variation = (
            keras.metrics.Mean(name, "float32") for name in ("loss", "variation")
        )
        self.held_out = TrimmedLoss(name="loss")
        self.names = [metric.name for metric in (self.loss, self.variation, self.trimmed)]

    def build(self, outputs: int) -> None:
        """Makes Keras create the variables of compiled metrics, which no graph loop can do."""
        for metric in self.compiled:
            if not metric.built:
                metric.build(tf.zeros([1, outputs]), tf.zeros([1, outputs]))

    def compare(
        self, batch: Batch, predictions: tf.Tensor, targets: TargetScale, training: bool
    ) -> None:
        """Updates the metrics of fit from a whole standardised batch, in the user's units."""
        weights = tf.cast(batch.weights, tf.float64)
        y, mean = (targets.decode(tf.cast(z, tf.float64)) for z in (batch.y, predictions))
        mean = targets.bounded(mean)
        errors = tf.where(weights > 0, y - mean, tf.zeros((), tf.float64))
        self.trimmed.add(errors, weights, alone=training and batch.rows is None)
        if not training:
            residuals = tf.where(weights > 0, targets.link().residuals(batch.y, predictions), 0.0)
            self.held_out.add(tf.cast(residuals, tf.float64) / math.sqrt(2), weights)
        for metric in self.compiled:
            whole = tf.reduce_all(weights > 0, axis=1) & replicas.own_rows(tf.shape(errors)[0])
            parts = (y, mean, batch.weights[:, 0])
            metric.update_state(*(tf.boolean_mask(part, whole) for part in parts))


def results(metrics: list[keras.Metric]) -> dict[str, tf.Tensor]:
    """Returns the metrics' values by name."""
    values: dict[str, tf.Tensor] = {}
    for metric in metrics:
        result = metric.result() if getattr(metric, "built", True) else {}
        values |= result if isinstance(result, dict) else {metric.name: result}
    return values
