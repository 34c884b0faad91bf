"""ARTL on one batch: what `train_step` and `test_step` compute."""

import math
from collections.abc import Callable

import keras
import tensorflow as tf

from keras_artl.data.targets import TargetScale
from keras_artl.training import step
from keras_artl.training.logs import Logs
from keras_artl.training.loop import Batch
from keras_artl.training.trimmed_loss import TrimmedLoss
from keras_artl.training.xi import Xi


class Objective:
    """Binds the shared step to one model's members, Ω, ξ and metrics."""

    def __init__(
        self,
        terms: list[step.Term],
        sampler: step.Sampler,
        samples: int,
        xi: Xi,
        logs: Logs,
        targets: TargetScale,
        keep: float,
    ) -> None:
        self._terms, self._sampler, self._samples = terms, sampler, samples
        self._xi, self._logs, self._targets = xi, logs, targets
        self._held_out = TrimmedLoss(keep, name="loss")
        self.members = sum(term.stack.size for term in terms)
        self.test_metrics = [self._held_out, logs.trimmed, *logs.compiled]
        logs.build(len(targets.scale))

    def train(
        self, batch: Batch, optimizer: keras.optimizers.Optimizer, jit_compile: bool
    ) -> dict[str, tf.Tensor]:
        """Moves θ and ξ, and returns the epoch's running `loss` and `variation`."""
        weights = batch.weights if batch.real is None else batch.weights * batch.real
        counted, shares = batch.weights > 0, weights / (batch.mean_size * len(self._targets.scale))
        if batch.set_aside is not None:
            counted &= tf.logical_not(batch.set_aside)

        def pull(predictions: tf.Tensor) -> step.Pull:
            return step.trimmed_pull(
                predictions, batch.y, counted, shares, batch.rows, self._xi, optimizer
            )

        drawn = self._sampler.draw(batch.x, self._samples, optimizer.iterations)
        trained_xi = self._xi.values if self._xi.trainable else None
        seen = step.step(self._terms, optimizer, batch.x, drawn, pull, trained_xi, jit_compile)
        logs, mean = self._logs, tf.reduce_mean(seen.predictions, 0)
        logs.compare(batch.y, mean, weights, self._targets, alone=batch.rows is None)
        # A NaN prediction would count as trimmed, and divergence would pass unseen.
        poison = 0 * tf.reduce_sum(mean)
        loss = (seen.pull.kept_squares / 2 + seen.penalty) / self.members + poison
        variation = tf.reduce_mean(seen.variation)
        if batch.rows is not None:
            loss, variation = logs.loss(loss), logs.variation(variation)
        return {"loss": loss, "variation": variation}

    def test(self, batch: Batch, members: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """Adds a batch to the metrics of an evaluation."""
        predictions = tf.reduce_mean(members(batch.x), 0)
        errors = tf.cast(tf.where(batch.weights > 0, batch.y - predictions, 0.0), tf.float64)
        self._held_out.add(errors / math.sqrt(2), tf.cast(batch.weights, tf.float64))
        self._logs.compare(batch.y, predictions, batch.weights, self._targets)

    def refresh(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Takes the trimming threshold anew over all rows."""
        columns = self.members * len(self._targets.scale)
        self._xi.refresh(step.lands(self._xi, optimizer), columns)
