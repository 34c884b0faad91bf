"""Drives the epochs of a fit, and shows them to the callbacks."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.training.loop import SHORT_EPOCH, Layout, Loop
from keras_artl.training.pacing import Pacer

_REFRESHES = 8


def default_batch_size(rows: int) -> int:
    """Returns a size that grows from 128 to 1,024 with the rows, and divides them evenly."""
    target = int(np.clip(rows // 64, 128, 1024))
    return math.ceil(rows / math.ceil(rows / target))


def default_epochs(layout: Layout, trained: bool) -> int:
    """Returns enough epochs to converge: fewer for members that the search has `trained`."""
    steps = 3000 * max(layout.used / 1000, 1.0) ** 0.3
    return math.ceil(steps * (0.25 if trained else 1) / layout.steps)


@dataclass
class Epochs:
    """The state of one call to `fit`.

    With `by_batch`, a callback sees every batch. With `lockstep`, calls are not sized by the clock:
    workers that cut their loops differently would wait for each other for ever.
    """

    model: keras.Model
    loop: Loop
    layout: Layout
    data: Rows
    set_aside: tf.Tensor | None
    used: Array
    seed: int | None
    callbacks: keras.callbacks.CallbackList
    validate: Callable[[int], dict[str, float]] | None
    progress: Callable[[float], None]
    by_batch: bool
    lockstep: bool
    _pacer: Pacer = field(default_factory=Pacer)

    def run(self, first: int, last: int) -> dict[str, float]:
        """Trains epochs `first` to `last`, unless a callback stops it. Returns the last logs."""
        watching = [c for c in self.callbacks.callbacks if type(c) is not keras.callbacks.History]
        one_by_one = watching or self.validate or self.lockstep
        size = SHORT_EPOCH if self.lockstep else None
        steps, epoch = self.layout.steps, first
        self._elapsed = int(tf.convert_to_tensor(self.model.optimizer.iterations)) - first * steps
        self._span = (first * steps, (last - first) * steps)
        logs: dict[str, float] = {}
        while epoch < last and not self.model.stop_training:
            self.callbacks.on_epoch_begin(epoch)
            if self.by_batch:
                done = [self._in_pieces(epoch, self.model.steps_per_execution)]
            elif steps > SHORT_EPOCH:
                done = [self._in_pieces(epoch, size)]
            else:
                at_once = 1 if one_by_one else max(1, self._pacer.steps // steps)
                done = self._at_once(epoch, min(at_once, last - epoch))
            for logs in done:
                if self.validate is not None:
                    logs |= self.validate(epoch)
                self.callbacks.on_epoch_end(epoch, logs)
                epoch += 1
            self._report(epoch * steps)
        if not all(np.isfinite(v.numpy()).all() for v in self.model.trainable_variables):
            raise divergence("the last step left weights that are not finite")
        return logs

    def _at_once(self, epoch: int, count: int) -> list[dict[str, float]]:
        start = time.perf_counter()
        order = np.zeros((count, 1, 1), np.int32)
        if not self.layout.whole:
            order = np.stack([self._batches(number) for number in range(epoch, epoch + count)])
        table = self.loop.epochs(self.data, self.set_aside, order)
        self._pacer.record(count * self.layout.steps, time.perf_counter() - start)
        done = [dict(zip(self.loop.names, row, strict=True)) for row in table.tolist()]
        self._check(done[-1], epoch + count)
        return done

    def _in_pieces(self, epoch: int, size: int | None) -> dict[str, float]:
        batches, steps = self._batches(epoch), self.layout.steps
        period = max(SHORT_EPOCH, math.ceil(steps / _REFRESHES))
        self.loop.reset()
        done, logs = 0, {}
        while done < steps and not self.model.stop_training:
            end = min(done + (size or self._pacer.steps), steps, (done // period + 1) * period)
            self.callbacks.on_train_batch_begin(done)
            start = time.perf_counter()
            logs = self.loop.steps(self.data, self.set_aside, batches[done:end])
            self._pacer.record(end - done, time.perf_counter() - start)
            self._check(logs, epoch + 1)
            if end % period == 0 or end == steps:
                self.loop.refresh()
            self.callbacks.on_train_batch_end(end - 1, logs)
            done = end
            self._report(epoch * steps + done)
        return {name: float(value) for name, value in self.loop.results().items()} | logs

    def _batches(self, epoch: int) -> Array:
        if self.seed is None or self.layout.steps == 1:
            return self.layout.batches(self.used)
        # Seeded by the step, so that a resumed fit shuffles as an unbroken one would.
        random = np.random.default_rng([self.seed, self._elapsed + epoch * self.layout.steps])
        return self.layout.batches(random.permutation(self.used))

    def _report(self, step: int) -> None:
        self.progress((step - self._span[0]) / self._span[1])

    def _check(self, logs: dict[str, float], epoch: int) -> None:
        if not math.isfinite(logs.get("loss", 0)):
            raise divergence(f"the loss was {logs['loss']} by epoch {epoch}")


def divergence(evidence: str) -> FloatingPointError:
    """Returns the error for a fit that has blown up."""
    return FloatingPointError(
        f"Training diverged: {evidence}. Lower the learning rate, or lower `keep` if more rows "
        "are wrong than it trims. The model is as it was before this fit."
    )
