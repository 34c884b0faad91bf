"""Runs many training steps, or many whole epochs, in one call to TensorFlow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.training import logs
from keras_artl.training.trimmed_loss import TrimmedLoss

SHORT_EPOCH = 32
_MOST_CONSTANTS = 10_000


class Batch(NamedTuple):
    """What `train_step` receives, in the network's units.

    Attributes:
        x: The features.
        y: The targets, shaped (rows, outputs).
        weights: Shaped like `y`; zero where a target counts nowhere.
        rows: Each row's number, which is its place in ξ; `None` for all the rows in order.
        real: 1 for a row and 0 for the padding that fills a last batch; `None` if there is none.
        set_aside: Targets that are left out of the data term only; `None` if there are none.
        mean_size: Rows a batch over the epoch, so that a short last batch does not count for more.
    """

    x: tf.Tensor
    y: tf.Tensor
    weights: tf.Tensor
    rows: tf.Tensor | None = None
    real: tf.Tensor | None = None
    set_aside: tf.Tensor | None = None
    mean_size: float = 1.0


class Layout(NamedTuple):
    """How an epoch is cut into batches. Every step has one shape, `width`, so it is traced once."""

    used: int
    size: int
    width: int
    whole: bool

    @classmethod
    def of(cls, rows: int, used: int, batch_size: int, replicas: int) -> "Layout":
        """Returns the layout of `used` rows among `rows`."""
        size = min(batch_size, used)
        width = replicas * math.ceil(size / replicas)
        return cls(used, size, width, whole=rows == used == size == width)

    @property
    def steps(self) -> int:
        """Steps an epoch."""
        return math.ceil(self.used / self.size)

    def batches(self, order: Array) -> Array:
        """Cuts an order of rows into (steps, width). Padding repeats other rows, as −1 − row."""
        if self.steps * self.width == self.used:
            return order.reshape(self.steps, self.width)
        places = np.arange(self.steps)[:, None] * self.size + np.arange(self.width)
        rows = order[places % self.used]
        return np.where((np.arange(self.width) < self.size) & (places < self.used), rows, -1 - rows)


class Loop:
    """The traced loops of one model, for one set of rows and one layout."""

    def __init__(
        self,
        model: keras.Model,
        layout: Layout,
        unpack: Callable[[tf.Tensor], tf.Tensor],
        refresh: Callable[[], None],
    ) -> None:
        self._model, self._layout, self._unpack, self._refresh = model, layout, unpack, refresh
        self._step_names: list[str] = []
        self.names: list[str] = []
        traced = (lambda f: f) if model.run_eagerly else tf.function(autograph=False)
        self._functions = {f.__name__: traced(f) for f in (self._epochs, self._steps)}
        self._constants: list[Array] = []
        self._concrete: dict[str, Any] = {}
        self.reset, self.refresh = traced(model.reset_metrics), traced(self._refresh_all)
        self.results = traced(self._results)

    def epochs(self, data: Rows, set_aside: tf.Tensor | None, order: Array) -> Array:
        """Runs whole epochs, given as (epochs, steps, width). Returns each one's logs."""
        return np.asarray(self._call("_epochs", data, set_aside, order))

    def steps(self, data: Rows, set_aside: tf.Tensor | None, order: Array) -> dict[str, float]:
        """Runs part of an epoch, given as (steps, width). Returns what `train_step` last did."""
        values = self._call("_steps", data, set_aside, order).numpy().tolist()
        return dict(zip(self._step_names, values, strict=True))

    def _call(self, name: str, data: Rows, set_aside: tf.Tensor | None, order: Array) -> Any:
        arguments = [
            tf.constant(order, tf.int32),
            *data,
            *([] if set_aside is None else [set_aside]),
        ]
        if name not in self._concrete:
            function = self._functions[name]
            if self._layout.whole and int(tf.size(data.x)) <= _MOST_CONSTANTS:
                # As constants, whatever depends on the data alone is worked out once.
                self._constants = [tensor.numpy() for tensor in arguments[1:]]
            if not self._model.run_eagerly:
                specs = [tf.TensorSpec([None, *order.shape[1:]], tf.int32), *arguments[1:]]
                function = function.get_concrete_function(*specs)
            self._concrete[name] = function
        return self._concrete[name](*arguments)

    def _epochs(self, order: tf.Tensor, *data: tf.Tensor) -> tf.Tensor:
        # Ranking the errors of all the epochs at once, afterwards, saves a tenth of a small step.
        trimmed = next(m for m in self._model.metrics if isinstance(m, TrimmedLoss))
        others = [metric for metric in self._model.metrics if metric is not trimmed]

        def epoch(number: tf.Tensor, table: tf.TensorArray, errors: tf.TensorArray) -> Any:
            if self._layout.whole:
                for metric in self._model.metrics[3:]:
                    metric.reset_state()
                values = self._step(None, data)
            else:
                self._model.reset_metrics()
                last = self._steps(tf.gather(order, number), *data)
                values = dict(
                    zip(self._step_names, tf.unstack(last, len(self._step_names)), strict=True)
                )
                self._refresh_all()
            values |= logs.results([metric for metric in others if metric.name not in values])
            self.names = [*values, trimmed.name]
            return (
                number + 1,
                table.write(number, _vector(values)),
                errors.write(number, trimmed.snapshot()),
            )

        count = tf.shape(order)[0]
        start = (tf.constant(0), *(tf.TensorArray(tf.float64, count) for _ in range(2)))
        _, table, errors = tf.while_loop(
            lambda n, *_: n < count, epoch, start, parallel_iterations=1
        )
        return tf.concat([table.stack(), trimmed.result_of(errors.stack())[:, None]], 1)

    def _steps(self, order: tf.Tensor, *data: tf.Tensor) -> tf.Tensor:
        count = tf.shape(order)[0]
        last: tf.Tensor = tf.while_loop(
            lambda number, _: number < count,
            lambda number, _: (number + 1, _vector(self._step(tf.gather(order, number), data))),
            (tf.constant(0), tf.zeros([0], tf.float64)),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
            parallel_iterations=1,
        )[1]
        return last

    def _step(self, rows: tf.Tensor | None, data: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
        layout, real = self._layout, None
        if rows is None or layout.whole:
            rows, data = None, tuple(map(tf.constant, self._constants)) or data
        else:
            if layout.steps * layout.width != layout.used:
                real = tf.cast(rows >= 0, tf.float32)[:, None]
                rows = tf.maximum(rows, -1 - rows)
            data = tuple(tf.gather(tensor, rows) for tensor in data)
        x, y, weights, *set_aside = data
        returned = run(
            self._model,
            self._model.train_step,
            Batch(
                self._unpack(x),
                y,
                weights,
                rows,
                real,
                set_aside[0] if set_aside else None,
                layout.used / layout.steps,
            ),
        )
        self._step_names = list(returned)
        return dict(returned)

    def _refresh_all(self) -> None:
        if not self._layout.whole:
            self._model.distribute_strategy.run(self._refresh)

    def _results(self) -> dict[str, tf.Tensor]:
        return logs.results(self._model.metrics)


def run(model: keras.Model, step: Callable[[Batch], Any], batch: Batch) -> Any:
    """Runs a step on every replica, and returns what the first local one returned."""
    strategy = model.distribute_strategy
    return strategy.experimental_local_results(strategy.run(step, (batch,)))[0]


def _vector(values: dict[str, tf.Tensor]) -> tf.Tensor:
    return tf.stack([tf.reshape(tf.cast(value, tf.float64), []) for value in values.values()])
