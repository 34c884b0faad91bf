"""The trimmed loss as a Keras metric. It also scores the tuner's trials."""

from typing import Any

import keras
import tensorflow as tf

from keras_artl.limits import check_number
from keras_artl.maths import trimming
from keras_artl.training import replicas


@keras.saving.register_keras_serializable(package="keras_artl")
class TrimmedLoss(keras.metrics.Metric):
    """T_h: the smallest `keep` share of the squared errors, summed, over the number of rows.

    It holds every error since the last reset, so it is exact whatever the batch size. Each output
    is trimmed by itself and the results are averaged. Rows with a NaN target or a zero weight count
    nowhere; other weights multiply the kept squares. It cannot run under XLA in a stock model.

    Args:
        keep: The share of rows to keep, h/n.
        name: The name in the logs.

    Example:
        >>> metric = TrimmedLoss(keep=0.75)
        >>> float(metric([1.0, 2.0, 3.0, 100.0], [0.0, 0.0, 0.0, 0.0]))
        3.5
    """

    def __init__(self, keep: float = 0.8, name: str = "trimmed_loss", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype or "float64")
        self.keep = check_number("keep", keep, 1e-6, 1)
        self._errors = _Errors()

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Adds a batch."""
        truth, predictions = _table(y_true), _table(y_pred)
        if not truth.shape.is_compatible_with(predictions.shape):
            raise ValueError(
                f"`y_true` and `y_pred` must match. Received {truth.shape} and {predictions.shape}."
            )
        weights = tf.cast(tf.logical_not(tf.math.is_nan(truth)), tf.float64)
        if sample_weight is not None:
            weights *= _table(sample_weight)
        errors = tf.where(weights > 0, truth - predictions, tf.zeros((), tf.float64))
        self.add(replicas.gather(errors), replicas.gather(weights))

    def add(self, errors: tf.Tensor, weights: tf.Tensor, alone: bool = False) -> None:
        """Adds float64 errors shaped (rows, outputs), which are zero where the weights are.

        A batch that stands `alone` replaces whatever was held, which is quicker.
        """
        (self._errors.replace if alone else self._errors.append)(tf.stack([errors, weights], 1))

    def snapshot(self) -> tf.Tensor:
        """Returns the errors and weights held, shaped (rows, 2, outputs)."""
        return self._errors.read()

    def result_of(self, snapshots: tf.Tensor) -> tf.Tensor:
        """Returns the trimmed loss of a snapshot, or of each of a stack of them."""
        errors, weights = (tf.linalg.matrix_transpose(t) for t in tf.unstack(snapshots, 2, axis=-2))
        counted = tf.reduce_sum(tf.cast(weights > 0, tf.int32), -1)
        # Rows that count nowhere have no error, so they take the first places among the kept.
        kept = tf.shape(errors)[-1] - tf.nn.relu(counted - trimming.kept_count(self.keep, counted))
        return tf.reduce_mean(trimming.trimmed_mean_square(errors, kept, weights), -1)

    def result(self) -> tf.Tensor:
        """Returns the trimmed loss of all rows since the last reset."""
        # One row of zero weight stands in for an empty table.
        return self.result_of(tf.pad(self.snapshot(), [[0, 1], [0, 0], [0, 0]]))

    def reset_state(self) -> None:
        """Forgets all rows."""
        self._errors.clear()

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that make this metric again."""
        return {**super().get_config(), "keep": self.keep}


def _table(values: Any) -> tf.Tensor:
    tensor = tf.cast(tf.convert_to_tensor(values, dtype_hint=tf.float64), tf.float64)
    return tf.reshape(tensor, [-1, tensor.shape[1:].num_elements() or 1])


class _Errors:
    """A growing table. Keras tracks none of it, so it is neither saved nor exported."""

    def __init__(self) -> None:
        with tf.init_scope():
            self.table = replicas.local_variable(tf.zeros([1, 2, 1], tf.float64), [None, 2, None])
            self.rows = replicas.local_variable(0)

    def append(self, batch: tf.Tensor) -> None:
        start = tf.convert_to_tensor(self.rows)
        end, outputs = start + tf.shape(batch)[0], tf.shape(batch)[2]
        room = tf.raw_ops.VariableShape(input=self.table.handle)

        def grow() -> None:
            held = tf.reshape(
                tf.convert_to_tensor(self.table)[:start], tf.stack([start, 2, outputs])
            )
            spare = tf.zeros(tf.stack([2 * end - start, 2, outputs]), tf.float64)
            self.table.assign(tf.concat([held, spare], 0))

        tf.cond((end > room[0]) | (room[2] != outputs), grow, lambda: None)
        replicas.scatter(self.table, tf.range(start, end), batch)
        self.rows.assign(end)

    def replace(self, batch: tf.Tensor) -> None:
        self.table.assign(batch)
        self.rows.assign(tf.shape(batch)[0])

    def read(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.table)[: self.rows]

    def clear(self) -> None:
        self.rows.assign(0)
