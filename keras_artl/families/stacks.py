"""Stacks of networks that share one training step, along a leading axis of members."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest
from keras_artl.families.anatomy import layers_in
from keras_artl.maths.variation import Points, mean_variation


class Stack(Protocol):
    """`size` networks of one shape. Outputs are shaped (members, rows, outputs).

    `variables` holds the `trainable_variables`, θ, and then the others.
    """

    size: int
    variables: list[keras.Variable]
    trainable_variables: list[keras.Variable]

    def on_batch(self, x: Nest) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs every member on one batch in training mode, and returns its regularisers too."""

    def at(self, points: Nest) -> tf.Tensor:
        """Runs each member in inference mode on its own points, or on one set for all."""

    def restraint(self) -> list[tf.Tensor]:
        """Returns any further regularisers, which need no batch."""
        return []


class Members(NamedTuple):
    """Stacks that train together, with the k and q of each one's penalty."""

    stacks: Sequence[Stack]
    penalties: Sequence[tuple[int, float]]

    @property
    def size(self) -> int:
        """The number of members."""
        return sum(stack.size for stack in self.stacks)

    def on_batch(self, x: Nest) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns every member's outputs in training mode, and the sum of their regularisers."""
        outputs, losses = zip(*(stack.on_batch(x) for stack in self.stacks), strict=True)
        sums = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in tf.nest.flatten(losses)]
        return tf.concat(outputs, 0), tf.add_n(sums or [tf.zeros(())])

    def restraint(self) -> tf.Tensor:
        """Returns the sum of the regularisers that need no batch."""
        return tf.add_n([term for s in self.stacks for term in s.restraint()] or [tf.zeros(())])

    def variation(self, points: Points) -> tf.Tensor:
        """Returns each member's estimate of C_{k,q}."""
        pairs = zip(self.stacks, self.penalties, strict=True)
        return tf.concat([mean_variation(s.at, s.size, points, *kq) for s, kq in pairs], 0)

    def at(self, x: Nest) -> tf.Tensor:
        """Returns every member's outputs in inference mode."""
        for_all = tf.nest.map_structure(lambda part: part[None], x)
        return tf.concat([stack.at(for_all) for stack in self.stacks], 0)

    def start_from(self, weights: list[list[Array]]) -> None:
        """Takes a list of weights for each stack. An empty one leaves that stack as it is."""
        for stack, values in zip(self.stacks, weights, strict=True):
            for variable, value in zip(stack.variables if values else [], values, strict=True):
                variable.assign(value.reshape(variable.shape))


class Single(Stack):
    """A user's network as a stack of one, training its own weights."""

    def __init__(self, network: keras.Layer) -> None:
        self.network, self.size = network, 1
        self.trainable_variables = list(network.trainable_variables)
        self.variables = [*network.trainable_variables, *network.non_trainable_variables]

    def on_batch(self, x: Nest) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs the network in training mode, and returns its regularisers too."""
        with precisely(self.network, training=True):
            outputs = self.network(x, training=True)
        return tf.expand_dims(as_table(outputs), 0), self.network.losses

    def at(self, points: Nest) -> tf.Tensor:
        """Runs the network in inference mode."""
        x = tf.nest.map_structure(lambda part: tf.squeeze(part, 0), points)
        with precisely(self.network):
            return tf.expand_dims(as_table(self.network(x, training=False)), 0)


class Copies(Stack):
    """Copies of a user's network with weights of their own. The network itself is not changed."""

    def __init__(self, network: keras.Layer, size: int) -> None:
        self.network, self.size = network, size
        self.trainable_variables = [_stacked(v, size) for v in network.trainable_variables]
        self._state = [_stacked(v, size) for v in network.non_trainable_variables]
        self.variables = self.trainable_variables + self._state

    def on_batch(self, x: Nest) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Runs every copy on one batch in training mode, and returns its regularisers too."""

        def one(weights: list[tf.Tensor], state: list[tf.Tensor]) -> Any:
            outputs, state, losses = self.network.stateless_call(
                weights, state, x, training=True, return_losses=True
            )
            return as_table(outputs), state, losses

        outputs, state, losses = self._each(one)
        for variable, value in zip(self._state, state, strict=True):
            variable.assign(value)
        return outputs, losses

    def at(self, points: Nest) -> tf.Tensor:
        """Runs each copy in inference mode."""

        def one(weights: list[tf.Tensor], state: list[tf.Tensor], *own: Nest) -> tf.Tensor:
            x = own[0] if own else tf.nest.map_structure(lambda part: part[0], points)
            return as_table(self.network.stateless_call(weights, state, x, training=False)[0])

        each_own = tf.nest.flatten(points)[0].shape[0] == self.size
        outputs: tf.Tensor = self._each(one, *([points] if each_own else []))
        return outputs

    def _each(self, function: Callable[..., Any], *more: Nest) -> Any:
        groups = (self.trainable_variables, self._state)
        arguments = (*([tf.convert_to_tensor(v) for v in group] for group in groups), *more)
        if self.size > 1:
            return tf.vectorized_map(
                lambda a: function(*a), arguments, fallback_to_while_loop=False
            )
        only = function(*keras.tree.map_structure(lambda tensor: tensor[0], arguments))
        return keras.tree.map_structure(lambda tensor: tf.convert_to_tensor(tensor)[None], only)


@contextlib.contextmanager
def precisely(network: keras.Layer, training: bool = False) -> Iterator[None]:
    """Lets a network compute in float32, and without cuDNN, while it is traced or called.

    Derivatives and residuals need the precision. cuDNN's recurrent kernels have no second
    gradient, and a CPU cannot serve them. In `training`, only the last weights and what follows
    them change, so the rest keeps its speed.
    """
    every = layers_in(network)
    last = max((n for n, layer in enumerate(every) if layer.weights), default=0)
    chosen = [
        p for n, p in enumerate(every) if not training or n >= last or every[last] in layers_in(p)
    ]
    with contextlib.ExitStack() as undo:
        for layer in chosen:
            if layer.compute_dtype != layer.variable_dtype == "float32":
                undo.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
            if not training and getattr(layer, "use_cudnn", False):
                undo.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
                layer.use_cudnn = False
        yield


def assign(variables: Sequence[keras.Variable], values: Sequence[Array]) -> None:
    """Sets each variable."""
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def keep(variables: Sequence[keras.Variable]) -> Callable[[], None]:
    """Returns a function that gives the variables their present values back."""
    return functools.partial(assign, variables, [variable.numpy() for variable in variables])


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
