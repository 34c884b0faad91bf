"""ξ, the entry a row that absorbs its residual when the row is trimmed."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.maths import trimming
from keras_artl.training import replicas

NAME = "artl_xi"


class Xi:
    """Holds ξ, shaped (rows, members × outputs), and the size above which a row is trimmed.

    This is no Keras layer, because Keras can neither resize a weight nor keep one out of an export.

    At its minimiser ξ is r/2 on kept rows and r on trimmed ones, so ξ and the threshold together
    give back every row's latest residual. Targets that count nowhere have a residual of zero.
    """

    def __init__(self, trainable: bool = False, any_shape: bool = False) -> None:
        """With `any_shape`, one variable serves all data, so functions need no new trace."""
        self.trainable = trainable
        shape = [None, None] if any_shape else None
        self.values: Any = replicas.local_variable(tf.zeros([0, 1]), shape, NAME)
        self.threshold = replicas.local_variable(tf.zeros([0]), [None])
        self.trimmed = replicas.local_variable(tf.zeros([0], tf.int32), [None])

    @property
    def started(self) -> bool:
        """Whether it holds the rows' values. It does not after a file without them was loaded."""
        return bool(self.trimmed.numpy().size)

    @property
    def trained(self) -> list[keras.Variable]:
        """The variable, if an optimizer trains it like a weight."""
        return [self.values] if isinstance(self.values, keras.Variable) else []

    def keep(self) -> Callable[[], None]:
        """Returns a function that puts the present variable and its state back."""
        values, state = self.values, self.state()

        def undo() -> None:
            self.values = values
            self.restore(*state)

        return undo

    def start(self, residuals: tf.Tensor, trimmed: Array, threshold: Array | None = None) -> None:
        """Puts ξ at its minimiser, with `trimmed` rows, n − h, left out of each column."""
        counts, sizes = tf.constant(trimmed, tf.int32), tf.abs(residuals)
        edge = threshold_between(sizes, counts) if threshold is None else threshold
        self.restore(trimming.best_xi(residuals, sizes <= edge), edge, counts)

    def restore(
        self, values: tf.Tensor | Array, threshold: tf.Tensor | Array, trimmed: tf.Tensor | Array
    ) -> None:
        """Sets the whole state, for any number of rows, from `state` or `outline`."""
        if len(values.shape) == 1:
            # An optimizer needs a trained ξ to exist before its values do.
            values = np.zeros(np.multiply(values, [self.trainable, 1]), np.float32)
        if self.values.shape.is_compatible_with(values.shape):
            self.values.assign(values)
        elif self.trainable and len(values):
            self.values = keras.Variable(np.asarray(values), dtype="float32", name=NAME)
        else:
            self.values = replicas.local_variable(values, name=NAME)
        self.threshold.assign(threshold)
        self.trimmed.assign(trimmed)

    def state(self) -> list[Array]:
        """Returns the arguments of `restore`."""
        return [np.array(v.numpy()) for v in (self.values, self.threshold, self.trimmed)]

    def outline(self) -> list[Array]:
        """Returns a state that holds no residual: ξ's shape, and a threshold between two rows."""
        values, threshold, trimmed = self.state()
        if self.started:
            sizes = np.abs(values) * np.where(np.abs(values) > threshold, 1, np.float32(2))
            threshold = threshold_between(tf.constant(sizes), tf.constant(trimmed)).numpy()
        return [np.array(values.shape), threshold, trimmed[:0]]

    def land(
        self, rows: tf.Tensor | None, residuals: tf.Tensor, is_kept: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Moves ξ to its minimiser, and returns which rows are kept and r − ξ.

        `rows=None` stands for all the rows in order, whose threshold is then exact.
        """
        if is_kept is None:
            sizes = tf.abs(residuals)
            is_kept = sizes <= self._threshold_for(rows, sizes)
        landed = trimming.best_xi(residuals, is_kept)
        self.write(rows, landed)
        return is_kept, residuals - landed

    def read(self, rows: tf.Tensor | None, like: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns which rows the subgradient of V keeps, and their ξ."""
        if rows is None:
            values = tf.convert_to_tensor(self.values)
        else:
            handle = self.values.handle
            values = tf.raw_ops.ResourceGather(resource=handle, indices=rows, dtype=tf.float32)
        values = tf.ensure_shape(values, like.shape)
        sizes = tf.abs(values)
        return sizes <= self._threshold_for(rows, sizes), values

    def write(self, rows: tf.Tensor | None, values: tf.Tensor) -> None:
        """Sets ξ on some rows."""
        if rows is None:
            self.values.assign(values)
        else:
            replicas.scatter(self.values, rows, values)

    def refresh(self, landed: bool, columns: int) -> None:
        """Takes the threshold anew over all rows: by residual if ξ has `landed`, else by |ξ|."""
        values = tf.ensure_shape(tf.convert_to_tensor(self.values), [None, columns])
        if landed:
            values = tf.where(tf.abs(values) > self.threshold, values, values * 2)
        threshold = threshold_between(tf.abs(values), self._counts(columns))
        self.threshold.assign(threshold)
        if landed:
            self.values.assign(trimming.best_xi(values, tf.abs(values) <= threshold))

    def _counts(self, columns: int | None) -> tf.Tensor:
        return tf.ensure_shape(tf.convert_to_tensor(self.trimmed), [columns])

    def _threshold_for(self, rows: tf.Tensor | None, sizes: tf.Tensor) -> tf.Tensor:
        if rows is not None:
            return tf.ensure_shape(tf.convert_to_tensor(self.threshold), sizes.shape[1:])
        largest = _largest_kept(sizes, self._counts(sizes.shape[1]))
        self.threshold.assign(largest)
        return largest


def threshold_between(sizes: tf.Tensor, trimmed: tf.Tensor) -> tf.Tensor:
    """Returns the size halfway between each column's largest kept and smallest trimmed row.

    At the largest kept size itself, that row would be trimmed whenever a step raised its residual,
    and would then drift away.
    """
    largest = _largest_kept(sizes, trimmed)
    return (largest + tf.reduce_min(tf.where(sizes > largest, sizes, np.inf), 0)) / 2


def _largest_kept(sizes: tf.Tensor, trimmed: tf.Tensor) -> tf.Tensor:
    columns = tf.reshape(sizes, [1, -1]) if sizes.shape[1] == 1 else tf.transpose(sizes)
    return tf.reshape(trimming.kth_smallest(columns, tf.shape(sizes)[0] - trimmed), [-1])
