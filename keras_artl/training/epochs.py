"""Drives `train_step` and `test_step` over rows, and shows them to the callbacks."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Nest
from keras_artl.data.rows import Batch
from keras_artl.metrics import TrimmedLoss
from keras_artl.training import logs, replicas
from keras_artl.training.callbacks import watches_batches
from keras_artl.training.feeds import SHORT_EPOCH, Feed, Held, Layout
from keras_artl.training.guide import Guide
from keras_artl.training.loop import Graph, Pacer, repeat

type Unpack = Callable[[Nest], Nest]
type Values = dict[str, Any]


class Pilot(Protocol):
    """What chooses λ and h as training goes. `step` counts this fit's steps."""

    def guide(self, step: int, variation: float) -> Guide:
        """Returns what the next steps must follow, given the latest value of the penalty's C."""

    def goes_on(self, step: int) -> bool:
        """Says, between epochs, whether to train further."""


class Training:
    """The traced loops of `train_step`, for one model, one set of rows and one layout."""

    def __init__(
        self, model: keras.Model, layout: Layout, unpack: Unpack, refresh: Callable[[], None]
    ) -> None:
        self._model, self._layout, self._unpack, self._refresh_xi = model, layout, unpack, refresh
        self._trimmed = next(m for m in model.metrics if isinstance(m, TrimmedLoss))
        self._names: list[str] = []
        self._epochs, self._steps, self._refresh, self._reset, self._rank, self._forget = (
            Graph(function, model.run_eagerly)
            for function in (
                self._run_epochs,
                self._run_steps,
                self._run_refresh,
                lambda *_: model.reset_metrics(),
                lambda *_: self._trimmed.result(),
                lambda *_: self._trimmed.reset_state(),
            )
        )

    def run(
        self,
        feed: Feed,
        epochs: range,
        watchers: keras.callbacks.CallbackList,
        validate: Callable[[int], Values] | None,
        report: Callable[[float], None],
        pilot: Pilot | None,
    ) -> Values:
        """Trains for `epochs`, unless a callback or the pilot stops it. Returns the last logs.

        `validate` returns further logs after an epoch, and `report` is told what share is done.
        """
        model, layout = self._model, self._layout
        watching = [c for c in watchers.callbacks if type(c) is not keras.callbacks.History]
        # Workers that cut their loops by their own clocks would wait for each other for ever.
        piece = SHORT_EPOCH if replicas.spans_workers(model.distribute_strategy) else None
        if by_batch := any(map(watches_batches, watching)):
            piece = model.steps_per_execution
        each = getattr(model.optimizer, "gradient_accumulation_steps", None) or 1
        step = begun = int(tf.convert_to_tensor(model.optimizer.iterations)) * each

        def guide(at: int) -> Guide | tuple[()]:
            return pilot.guide(at - begun, done[-1].get("variation", 0.0)) if pilot else ()

        pacer = Pacer()
        done: list[Values] = [{}]
        short = isinstance(feed, Held) and feed.steps <= SHORT_EPOCH
        alone = bool(watching or validate or piece or pilot or not short)
        for first, end in Pacer().slices(epochs.start, epochs.stop, 1 if alone else None):
            if model.stop_training or (pilot and not pilot.goes_on(step - begun)):
                break
            watchers.on_epoch_begin(first)
            taken = 0
            if isinstance(feed, Held) and short and not by_batch:
                starts = range(step, step + (taken := (end - first) * feed.steps), feed.steps)
                order = [() if layout.whole else feed.batches(start) for start in starts]
                given = (tf.constant(step), feed.data, guide(step))
                table = self._epochs(tf.constant(np.array(order, np.int32)), given).numpy()
                names = [*self._names, self._trimmed.name]
                done = [dict(zip(names, row, strict=True)) for row in table.tolist()]
                _check(done[-1])
            else:
                for taken, latest in self._pieces(feed, step, guide, watchers, pacer, piece):
                    share = min(taken / (feed.steps or math.inf), 1)
                    report((first + share - epochs.start) / len(epochs))
                    done = [latest]
            if not taken:
                warnings.warn(f"The data ran out after {first} epoch(s).", stacklevel=5)
                break
            for epoch, values in enumerate(done, first):
                values |= validate(epoch) if validate else {}
                # The list would convert the logs again, which costs a fifth of a small step.
                (watchers if watching else model.history).on_epoch_end(epoch, values)
            report((end - epochs.start) / len(epochs))
            step += taken
        return done[-1]

    def _pieces(
        self,
        feed: Feed,
        step: int,
        guide: Callable[[int], Any],
        watchers: keras.callbacks.CallbackList,
        pacer: Pacer,
        size: int | None,
    ) -> Iterator[tuple[int, Values]]:
        """Runs one epoch in several calls. Yields how many steps are done, and the logs."""
        start, ranked, trimmed, streamed = 0, 0, 0.0, self._layout.short
        self._reset()
        for data, batches in feed.parts(step):
            stop, led = start + len(batches), guide(step + start)
            for first, end in pacer.slices(start, stop, size):
                watchers.on_train_batch_begin(first)
                order = tf.constant(batches[first - start : end - start], tf.int32)
                row = self._steps(order, (tf.constant(step + first), data, led)).numpy().tolist()
                values = _check(dict(zip(self._names, row, strict=True)))
                if end == stop and not (led and led.limits):
                    self._refresh()
                if streamed and end == stop:
                    # A stream's errors are ranked window by window, so that none is held for long.
                    ranked, trimmed = (
                        end,
                        (start * trimmed + len(batches) * float(self._rank())) / end,
                    )
                    self._forget()
                # Ranking all the errors so far at every batch would take quadratic time.
                elif (not streamed and end == feed.steps) or (
                    size and end - ranked > ranked // SHORT_EPOCH and not (streamed and start)
                ):
                    ranked, trimmed = end, float(self._rank())
                values |= {self._trimmed.name: trimmed} if ranked else {}
                watchers.on_train_batch_end(end - 1, values)
                yield end, values
                if self._model.stop_training:
                    return
            start = stop

    def _run_epochs(self, order: tf.Tensor, given: tuple[Any, ...]) -> tf.Tensor:
        step, data, guide = given

        def epoch(number: tf.Tensor) -> list[tf.Tensor]:
            self._model.reset_metrics()
            if self._layout.whole:
                return [self._step(None, step + number, data, guide), self._trimmed.snapshot()]
            first = step + number * self._layout.steps
            values = self._run_steps(tf.gather(order, number), (first, data, guide))
            if not (guide and guide.limits):
                self._run_refresh()
            return [values, self._trimmed.snapshot()]

        # Ranking the errors of all the epochs at once, afterwards, saves a tenth of a small step.
        table, errors = repeat(tf.shape(order)[0], epoch, 2)
        return tf.concat([table, self._trimmed.result_of(errors)[:, None]], 1)

    def _run_steps(self, order: tf.Tensor, given: tuple[Any, ...]) -> tf.Tensor:
        step, *rest = given
        (table,) = repeat(
            tf.shape(order)[0], lambda n: [self._step(tf.gather(order, n), step + n, *rest)], 1
        )
        return table[-1]

    def _run_refresh(self, *_: object) -> None:
        if not self._layout.whole:
            self._model.distribute_strategy.run(self._refresh_xi)

    def _step(
        self, rows: tf.Tensor | None, step: tf.Tensor, data: list[Nest], guide: Any
    ) -> tf.Tensor:
        """Runs `train_step` on some rows, and returns the logs but for the trimmed loss."""
        model, layout, (x, y, weights, counted) = self._model, self._layout, data
        if rows is None or layout.whole:
            rows = None
        else:
            padded, real = layout.padded, rows >= 0
            rows = tf.maximum(rows, -1 - rows) if padded else rows
            x, y, weights, counted = tf.nest.map_structure(lambda part: tf.gather(part, rows), data)
            weights = tf.where(real[:, None], weights, 0.0) if padded else weights
        mean_size = layout.used / layout.steps
        batch = Batch(self._unpack(x), y, weights, counted, rows, step, mean_size, guide or None)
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
        self._reset = Graph(lambda *_: [m.reset_state() for m in metrics], model.run_eagerly)
        self._results = Graph(self._read, model.run_eagerly)
        self._names: list[str] = []

    def __call__(
        self, parts: Iterable[list[Nest]], size: int, watchers: keras.callbacks.CallbackList
    ) -> dict[str, float]:
        """Returns each metric over all the rows, which the callbacks see as one batch."""
        watchers.on_test_begin()
        watchers.on_test_batch_begin(0)
        self._reset()
        for data in parts:
            self._graph(data, tf.constant(size))
        values = self._results()
        results = {name: float(values[name]) for name in self._names}
        watchers.on_test_batch_end(0, results)
        watchers.on_test_end(results)
        return results

    def _run(self, data: list[Nest], size: tf.Tensor) -> list[tf.Tensor]:
        def one(number: tf.Tensor) -> list[tf.Tensor]:
            x, *rest = tf.nest.map_structure(lambda t: t[number * size : (number + 1) * size], data)
            batch = Batch(self._unpack(x), *rest)
            replicas.run(self._model.distribute_strategy, self._model.test_step, batch)
            return []

        return repeat((tf.shape(data[1])[0] + size - 1) // size, one)

    def _read(self, *_: object) -> dict[str, tf.Tensor]:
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
