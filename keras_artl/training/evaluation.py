"""Runs `test_step` over rows."""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_artl.data.rows import Rows
from keras_artl.training import logs, loop


class Evaluation:
    """One traced pass over any number of rows."""

    def __init__(
        self,
        model: keras.Model,
        metrics: list[keras.Metric],
        unpack: Callable[[tf.Tensor], tf.Tensor],
    ) -> None:
        self._model, self._metrics, self._unpack = model, metrics, unpack
        self._function: Callable[..., dict[str, tf.Tensor]] | None = None
        self._names: list[str] = []

    def __call__(
        self, data: Rows, batch_size: int, callbacks: keras.callbacks.CallbackList
    ) -> dict[str, float]:
        """Returns each metric over all the rows, which the callbacks see as one batch."""
        size = tf.constant(batch_size)
        if self._function is None:
            specs = [tf.TensorSpec([None, *tensor.shape[1:]]) for tensor in data]
            traced = tf.function(self._run, autograph=False)
            eager = self._model.run_eagerly
            self._function = self._run if eager else traced.get_concrete_function(size, *specs)
        callbacks.on_test_begin()
        callbacks.on_test_batch_begin(0)
        values = self._function(size, *data)
        results = {name: float(values[name]) for name in self._names}
        callbacks.on_test_batch_end(0, results)
        callbacks.on_test_end(results)
        return results

    def _run(self, size: tf.Tensor, *data: tf.Tensor) -> dict[str, tf.Tensor]:
        def batch(first: tf.Tensor) -> list[tf.Tensor]:
            x, y, weights = (tensor[first : first + size] for tensor in data)
            loop.run(self._model, self._model.test_step, loop.Batch(self._unpack(x), y, weights))
            return [first + size]

        for metric in self._metrics:
            metric.reset_state()
        count = tf.shape(data[0])[0]
        tf.while_loop(lambda first: first < count, batch, [tf.constant(0)], parallel_iterations=1)
        values = logs.results(self._metrics)
        self._names = list(values)
        return values
