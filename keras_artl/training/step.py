"""The parts of a training step, shared by `ARTLModel.train_step` and the search."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_artl.training import replicas


def descend(
    optimizer: keras.optimizers.Optimizer,
    tape: tf.GradientTape,
    variables: list[keras.Variable],
    predictions: tf.Tensor,
    pull: tf.Tensor,
    penalty: tf.Tensor,
    others: Sequence[tuple[tf.Tensor, keras.Variable]] = (),
    held: Sequence[tf.Tensor | None] = (),
) -> None:
    """Moves θ down the data term and the penalty.

    The data term enters by its gradient alone: in float32, U − V is NaN for a row far enough out.

    Args:
        optimizer: Applies the gradients.
        tape: Has recorded `predictions` and `penalty`.
        variables: θ.
        predictions: For this replica's share of the batch, shaped (members, rows, outputs).
        pull: Minus the data term's gradient in the predictions, for the whole batch.
        penalty: λC and the regularisers, summed over the members.
        others: Further gradients, with their variables.
        held: Gradients in θ from an earlier step, to add to this one's.
    """
    # The optimizer sums over replicas, and each has computed all but the data term in full.
    once = optimizer.scale_loss(tf.constant(1 / replicas.count()))
    seeds = [optimizer.scale_loss(-replicas.share(pull, axis=1)), once]
    gradients: Any = tape.gradient([predictions, penalty], variables, output_gradients=seeds)
    for n, earlier in enumerate(held):
        parts = [tf.convert_to_tensor(g) for g in (gradients[n], earlier) if g is not None]
        gradients[n] = tf.add_n(parts) if parts else None
    optimizer.apply(
        [*gradients, *(gradient * once for gradient, _ in others)],
        [*variables, *(variable for _, variable in others)],
    )


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turns TF32 off. With it a GPU rounds products to ten bits, too few for a derivative."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def compiler(jit_compile: bool) -> Callable[[Any], Any]:
    """Returns a decorator that hands a function to XLA, or leaves it as it is."""
    return (lambda f: tf.function(lambda x: f(x), jit_compile=True)) if jit_compile else lambda f: f


def bounded_pull(residuals: tf.Tensor, bound: tf.Tensor) -> tf.Tensor:
    """Returns the pull of the pseudo-Huber loss: r while it is small, and never above `bound`."""
    return residuals * bound * tf.math.rsqrt(tf.square(bound) + tf.square(residuals))


def by_row(values: tf.Tensor) -> tf.Tensor:
    """Rearranges (members, rows, outputs) as ξ is held: (rows, members × outputs)."""
    members, _, outputs = values.shape
    if members == 1:
        return tf.squeeze(values, 0)
    return tf.reshape(tf.transpose(values, [1, 0, 2]), [-1, (members or 1) * (outputs or 1)])


def by_member(values: tf.Tensor, members: int) -> tf.Tensor:
    """Undoes `by_row`."""
    if members == 1:
        return tf.expand_dims(values, 0)
    outputs = (values.shape[1] or 0) // members
    return tf.transpose(tf.reshape(values, [-1, members, outputs]), [1, 0, 2])
