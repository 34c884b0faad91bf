"""Drives `train_step` and `test_step` over rows, and shows them to the callbacks."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest
from keras_artl.data.rows import Batch
from keras_artl.data.source import Source
from keras_artl.metrics import TrimmedLoss
from keras_artl.settings import FitOptions
from keras_artl.training import logs, progress, replicas
from keras_artl.training.callbacks import watches_batches
from keras_artl.training.loop import Graph, Pacer, repeat

_SHORT_EPOCH = 32
_REFRESHES = 8
# The share of the usual steps that is left after a search on all the rows, and on a sample.
_AFTER_SEARCH, _AFTER_SAMPLE = 0.1, 0.4
_USUAL_WEIGHTS = 20_000

Unpack = Callable[[tf.Tensor], Nest]
Values = dict[str, Any]


class Layout(NamedTuple):
    """How an epoch is cut into batches. Every step has one shape, `width`, so it is traced once."""

    used: int
    size: int
    width: int
    whole: bool

    @classmethod
    def of(cls, source: Source, options: FitOptions, replica_count: int) -> "Layout":
        """By default, batches grow from 128 to 1,024 with the rows, and divide them evenly."""
        used = len(source.used)
        even = math.ceil(used / math.ceil(used / np.clip(used // 64, 128, 1024)))
        size = min(options.batch_size or (options.epochs and source.stream_batch) or even, used)
        width = replica_count * math.ceil(size / replica_count)
        return cls(used, size, width, whole=len(source.y) == used == size == width)

    @property
    def steps(self) -> int:
        """Steps an epoch."""
        return math.ceil(self.used / self.size)

    def epochs(self, searched: int) -> int:
        """Returns enough epochs to converge, for members that have `searched` so many rows."""
        share = _AFTER_SEARCH if searched == self.used else _AFTER_SAMPLE if searched else 1
        steps = 3000 * max(self.used / 1000, 1.0) ** 0.3
        return math.ceil(steps * share / self.steps)

    def cost(self, epochs: int | None, searched: int, weights: int = _USUAL_WEIGHTS) -> float:
        """Returns the nominal seconds of a final fit. A step has the penalty to work out too."""
        steps = self.steps * (self.epochs(searched) if epochs is None else epochs)
        return progress.TRACING + progress.training_cost(1.5 * steps, self.size, weights)

    def batches(self, order: Array) -> Array:
        """Cuts an order of rows into (steps, width). Padding repeats other rows, as −1 − row."""
        if self.steps * self.width == self.used:
            return order.reshape(self.steps, self.width)
        places = np.arange(self.steps)[:, None] * self.size + np.arange(self.width)
        rows = order[places % self.used]
        return np.where((np.arange(self.width) < self.size) & (places < self.used), rows, -1 - rows)


class Training:
    """The traced loops of `train_step`, for one model, one set of rows and one layout."""

    def __init__(
        self, model: keras.Model, layout: Layout, unpack: Unpack, refresh: Callable[[], None]
    ) -> None:
        self._model, self._layout, self._unpack, self._refresh_xi = model, layout, unpack, refresh
        self._trimmed = next(m for m in model.metrics if isinstance(m, TrimmedLoss))
        self._names: list[str] = []
        self._epochs, self._steps, self._refresh, self._reset, self._rank = (
            Graph(function, model.run_eagerly)
            for function in (
                self._run_epochs,
                self._run_steps,
                self._run_refresh,
                lambda *_: model.reset_metrics(),
                lambda *_: self._trimmed.result(),
            )
        )

    def run(
        self,
        data: list[tf.Tensor],
        used: Array,
        seed: int | None,
        epochs: range,
        watchers: keras.callbacks.CallbackList,
        validate: Callable[[int], Values] | None,
        report: Callable[[float], None],
    ) -> Values:
        """Trains for `epochs`, unless a callback stops it, and returns the last logs.

        Args:
            data: What `Rows.tensors` returned.
            used: The rows to draw.
            seed: Of the shuffling, or `None` for none.
            epochs: Their numbers.
            watchers: The callbacks.
            validate: Returns further logs after an epoch.
            report: Is told what share is done.
        """
        model, layout, steps = self._model, self._layout, self._layout.steps
        watching = [c for c in watchers.callbacks if type(c) is not keras.callbacks.History]
        # Workers that cut their loops by their own clocks would wait for each other for ever.
        piece = _SHORT_EPOCH if replicas.spans_workers(model.distribute_strategy) else None
        if by_batch := any(map(watches_batches, watching)):
            piece = model.steps_per_execution
        # Seeds follow the count of steps, so that a resumed fit goes as an unbroken one would.
        each = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        earlier = (
            int(tf.convert_to_tensor(model.optimizer.iterations)) * each - epochs.start * steps
        )

        def batches(epoch: int) -> Array:
            if seed is None or steps == 1:
                return layout.batches(used)
            random = np.random.default_rng([seed, earlier + epoch * steps])
            return layout.batches(random.permutation(used))

        pacer = Pacer()
        values: Values = {}
        alone = bool(watching or validate or piece or steps > _SHORT_EPOCH)
        for first, end in Pacer().slices(epochs.start, epochs.stop, 1 if alone else None):
            if model.stop_training:
                break
            watchers.on_epoch_begin(first)
            step = earlier + first * steps
            if by_batch or steps > _SHORT_EPOCH:
                for share, latest in self._pieces(
                    data, batches(first), step, watchers, pacer, piece
                ):
                    report((first + share - epochs.start) / len(epochs))
                    done = [latest]
            else:
                order = [() if layout.whole else batches(epoch) for epoch in range(first, end)]
                given = tf.constant(np.array(order, np.int32)), (tf.constant(step), data)
                table, names = self._epochs(*given).numpy(), [*self._names, self._trimmed.name]
                done = [dict(zip(names, row, strict=True)) for row in table.tolist()]
                _check(done[-1])
            for epoch, values in enumerate(done, first):
                values |= validate(epoch) if validate else {}
                # The list would convert the logs again, which costs a fifth of a small step.
                (watchers if watching else model.history).on_epoch_end(epoch, values)
            report((end - epochs.start) / len(epochs))
        return values

    def _pieces(
        self,
        data: list[tf.Tensor],
        batches: Array,
        step: int,
        watchers: keras.callbacks.CallbackList,
        pacer: Pacer,
        size: int | None,
    ) -> Iterator[tuple[float, Values]]:
        """Runs one epoch in several calls. Yields the share that is done, and the logs."""
        steps, ranked, trimmed = len(batches), 0, 0.0
        period = max(_SHORT_EPOCH, math.ceil(steps / _REFRESHES))
        self._reset()
        for start in range(0, steps, period):
            for first, end in pacer.slices(start, min(start + period, steps), size):
                watchers.on_train_batch_begin(first)
                order = tf.constant(batches[first:end], tf.int32)
                row = self._steps(order, (tf.constant(step + first), data)).numpy().tolist()
                values = _check(dict(zip(self._names, row, strict=True)))
                if end % period == 0 or end == steps:
                    self._refresh()
                # Ranking all the errors so far at every batch would take quadratic time.
                if end == steps or (size and end - ranked > ranked // _SHORT_EPOCH):
                    ranked, trimmed = end, float(self._rank())
                values |= {self._trimmed.name: trimmed} if ranked else {}
                watchers.on_train_batch_end(end - 1, values)
                yield end / steps, values
                if self._model.stop_training:
                    return

    def _run_epochs(self, order: tf.Tensor, given: tuple[tf.Tensor, list[tf.Tensor]]) -> tf.Tensor:
        step, data = given

        def epoch(number: tf.Tensor) -> list[tf.Tensor]:
            self._model.reset_metrics()
            if self._layout.whole:
                return [self._step(None, step + number, data), self._trimmed.snapshot()]
            first = step + number * self._layout.steps
            values = self._run_steps(tf.gather(order, number), (first, data))
            self._run_refresh()
            return [values, self._trimmed.snapshot()]

        # Ranking the errors of all the epochs at once, afterwards, saves a tenth of a small step.
        table, errors = repeat(tf.shape(order)[0], epoch, 2)
        return tf.concat([table, self._trimmed.result_of(errors)[:, None]], 1)

    def _run_steps(self, order: tf.Tensor, given: tuple[tf.Tensor, list[tf.Tensor]]) -> tf.Tensor:
        step, data = given
        (table,) = repeat(
            tf.shape(order)[0], lambda n: [self._step(tf.gather(order, n), step + n, data)], 1
        )
        return table[-1]

    def _run_refresh(self, *_: object) -> None:
        if not self._layout.whole:
            self._model.distribute_strategy.run(self._refresh_xi)

    def _step(self, rows: tf.Tensor | None, step: tf.Tensor, data: list[tf.Tensor]) -> tf.Tensor:
        """Runs `train_step` on some rows, and returns the logs but for the trimmed loss."""
        model, layout, (x, y, weights, counted) = self._model, self._layout, data
        if rows is None or layout.whole:
            rows = None
        else:
            padded, real = layout.steps * layout.width != layout.used, rows >= 0
            rows = tf.maximum(rows, -1 - rows) if padded else rows
            x, y, weights, counted = (tf.gather(tensor, rows) for tensor in data)
            weights = tf.where(real[:, None], weights, 0.0) if padded else weights
        batch = Batch(self._unpack(x), y, weights, counted, rows, step, layout.used / layout.steps)
        values = dict(replicas.run(model.distribute_strategy, model.train_step, batch))
        values.pop(self._trimmed.name, None)
        others = [m for m in model.metrics if m is not self._trimmed and m.name not in values]
        values |= logs.results(others)
        self._names = list(values)
        return tf.stack([tf.reshape(tf.cast(value, tf.float64), []) for value in values.values()])


class Evaluation:
    """One traced pass of `test_step` over any number of rows."""

    def __init__(self, model: keras.Model, metrics: list[keras.Metric], unpack: Unpack) -> None:
        self._model, self._metrics, self._unpack = model, metrics, unpack
        self._graph = Graph(self._run, model.run_eagerly)
        self._names: list[str] = []

    def __call__(
        self, data: list[tf.Tensor], size: int, watchers: keras.callbacks.CallbackList
    ) -> dict[str, float]:
        """Returns each metric over all the rows, which the callbacks see as one batch."""
        watchers.on_test_begin()
        watchers.on_test_batch_begin(0)
        values = self._graph(data, tf.constant(size))
        results = {name: float(values[name]) for name in self._names}
        watchers.on_test_batch_end(0, results)
        watchers.on_test_end(results)
        return results

    def _run(self, data: list[tf.Tensor], size: tf.Tensor) -> dict[str, tf.Tensor]:
        def one(number: tf.Tensor) -> list[tf.Tensor]:
            x, *rest = (tensor[number * size : (number + 1) * size] for tensor in data)
            batch = Batch(self._unpack(x), *rest)  # type: ignore[arg-type]
            replicas.run(self._model.distribute_strategy, self._model.test_step, batch)
            return []

        for metric in self._metrics:
            metric.reset_state()
        repeat((tf.shape(data[0])[0] + size - 1) // size, one)
        values = logs.results(self._metrics)
        self._names = list(values)
        return values


def _check(values: Values) -> Values:
    if not math.isfinite(values.get("loss", 0)):
        raise divergence(f"the loss was {values['loss']}")
    return values


def divergence(evidence: str) -> FloatingPointError:
    """Returns the error for a fit that has blown up."""
    return FloatingPointError(
        f"Training diverged: {evidence}. Lower the learning rate, or lower `keep` if more rows "
        "are wrong than it trims. The model is as it was before this fit."
    )
