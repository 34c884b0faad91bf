"""Stacks of networks that share one training step, along a leading axis of members."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array


class Stack(Protocol):
    """`size` networks of one shape. Outputs are shaped (members, rows, outputs)."""

    @property
    def size(self) -> int:
        """The number of members."""

    @property
    def variables(self) -> list[keras.Variable]:
        """Every variable, trainable or not."""

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """θ."""

    def on_batch(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs every member on one batch in training mode, and returns its regularisers too."""

    def at(self, points: tf.Tensor) -> tf.Tensor:
        """Runs each member in inference mode on its own points, or on one set for all."""


class Single:
    """A user's network as a stack of one, training its own weights."""

    size = 1

    def __init__(self, network: keras.Layer) -> None:
        self.network = network

    @property
    def variables(self) -> list[keras.Variable]:
        """Every variable, trainable or not."""
        return list(self.network.variables)

    @property
    def trainable_variables(self) -> list[keras.Variable]:
        """θ."""
        return list(self.network.trainable_variables)

    def on_batch(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs the network in training mode, and returns its regularisers too."""
        return as_table(self.network(x, training=True))[None], list(self.network.losses)

    def at(self, points: tf.Tensor) -> tf.Tensor:
        """Runs the network in inference mode."""
        return as_table(self.network(tf.squeeze(points, 0), training=False))[None]


class Copies:
    """Copies of a user's network with weights of their own. The network itself is not changed."""

    def __init__(self, network: keras.Layer, size: int) -> None:
        self.network, self.size = network, size
        self.trainable_variables = [_stacked(v, size) for v in network.trainable_variables]
        self._state = [_stacked(v, size) for v in network.non_trainable_variables]
        self.variables = self.trainable_variables + self._state

    def on_batch(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs every copy on one batch in training mode, and returns its regularisers too."""

        def one(weights: list[tf.Tensor], state: list[tf.Tensor]) -> Any:
            outputs, state, losses = self.network.stateless_call(
                weights, state, x, training=True, return_losses=True
            )
            return as_table(outputs), state, losses

        outputs, state, losses = self._each(one)
        for variable, value in zip(self._state, state, strict=True):
            variable.assign(value)
        return outputs, [tf.reduce_sum(loss) for loss in losses]

    def at(self, points: tf.Tensor) -> tf.Tensor:
        """Runs each copy in inference mode."""

        def one(weights: list[tf.Tensor], state: list[tf.Tensor], *own: tf.Tensor) -> tf.Tensor:
            x = own[0] if own else points[0]
            return as_table(self.network.stateless_call(weights, state, x, training=False)[0])

        outputs: tf.Tensor = self._each(one, *([points] if points.shape[0] == self.size else []))
        return outputs

    def _each(self, function: Callable[..., Any], *more: tf.Tensor) -> Any:
        groups = (self.trainable_variables, self._state)
        arguments = (*([tf.convert_to_tensor(v) for v in group] for group in groups), *more)
        if self.size > 1:
            return tf.vectorized_map(
                lambda a: function(*a), arguments, fallback_to_while_loop=False
            )
        only = function(*keras.tree.map_structure(lambda tensor: tensor[0], arguments))
        return keras.tree.map_structure(lambda tensor: tf.convert_to_tensor(tensor)[None], only)


def network_variables(network: keras.Layer) -> list[keras.Variable]:
    """Returns a network's variables in the order of `Copies.variables`."""
    return [*network.trainable_variables, *network.non_trainable_variables]


def assign(variables: Sequence[keras.Variable], values: Sequence[Array]) -> None:
    """Sets each variable."""
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def as_table(outputs: Any) -> tf.Tensor:
    """Returns a network's output, or its several outputs side by side, as (rows, outputs)."""
    tables = [
        tf.cast(tf.reshape(o, [-1, o.shape[1:].num_elements()]), tf.float32)
        if o.shape.rank != 2
        else tf.cast(o, tf.float32)
        for o in keras.tree.flatten(outputs)
    ]
    return tables[0] if len(tables) == 1 else tf.concat(tables, -1)


def _stacked(variable: keras.Variable, size: int) -> keras.Variable:
    values = np.repeat(variable.numpy()[None], size, axis=0)
    stacked = keras.Variable(values, dtype=variable.dtype, trainable=variable.trainable)
    if variable.constraint is not None:
        stacked.constraint = _EachMember(variable.constraint)
    return stacked


class _EachMember(keras.constraints.Constraint):
    def __init__(self, constraint: keras.constraints.Constraint) -> None:
        self.constraint = constraint

    def __call__(self, w: tf.Tensor) -> tf.Tensor:
        return tf.stack([self.constraint(member) for member in tf.unstack(w)])
