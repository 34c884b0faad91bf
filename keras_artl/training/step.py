"""The one training step, shared by `train_step`, cross-validation and the search."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_artl.data.features import Domain
from keras_artl.maths import trimming, variation
from keras_artl.training import replicas
from keras_artl.training.sgsd import SGSD
from keras_artl.training.stacks import Stack
from keras_artl.training.xi import Xi


class Term(NamedTuple):
    """A stack and its penalty: λ for each member, k and q."""

    stack: Stack
    strength: tf.Tensor
    order: int
    power: float


class Sampler(NamedTuple):
    """Draws the penalty's points. It is made of tensors, so new data needs no new trace."""

    lower: tf.Tensor
    span: tf.Tensor
    discrete: tf.Tensor | None
    axes: tf.Tensor
    seed: tf.Tensor

    @classmethod
    def over(cls, domain: Domain, seed: int) -> "Sampler":
        """Returns a sampler of Ω."""
        axes = np.flatnonzero(domain.continuous)
        return cls(
            tf.constant(domain.lower, tf.float32),
            tf.constant(domain.upper - domain.lower, tf.float32),
            None if domain.continuous.all() else tf.constant(~domain.continuous),
            tf.constant(axes if len(axes) else [-1], tf.int32),
            tf.constant(seed, tf.int64),
        )

    def draw(self, x: tf.Tensor, count: int, step: tf.Tensor) -> list[tf.Tensor]:
        """Returns uniform points, a direction for each, and the number that placed the directions.

        Discrete features take the values of rows of the batch `x`, and are not differentiated.
        """
        shape = tuple(size or 0 for size in self.lower.shape)
        seed = tf.stack([self.seed, tf.cast(step, tf.int64)])
        size = count * math.prod(shape)
        # One op, where `tf.random.stateless_uniform` builds a dozen.
        uniform = tf.raw_ops.StatelessRandomUniform(shape=[size + count + 1], seed=seed)
        cube, picks, start = tf.split(uniform, [size, count, 1])
        start = tf.reshape(start, [])
        points = self.lower + self.span * tf.reshape(cube, [count, *shape])
        if self.discrete is not None:
            rows = tf.cast(picks * tf.cast(tf.shape(x)[0], tf.float32), tf.int32)
            points = tf.where(self.discrete, tf.gather(x, rows), points)
        return [points, variation.axis_directions(start, self.axes, count, shape), start]


class Pull(NamedTuple):
    """How hard each target pulls each member: minus the data term's gradient in the predictions."""

    force: tf.Tensor
    kept_squares: tf.Tensor | float = 0.0
    xi_gradient: tf.Tensor | None = None


class Outcome(NamedTuple):
    """What a step saw before it moved the weights."""

    predictions: tf.Tensor
    pull: Pull
    variation: tf.Tensor
    penalty: tf.Tensor


def step(
    terms: Sequence[Term],
    optimizer: keras.optimizers.Optimizer,
    x: tf.Tensor,
    drawn: list[tf.Tensor],
    pull: Callable[[tf.Tensor], Pull],
    xi: keras.Variable | None = None,
    jit_compile: bool = False,
) -> Outcome:
    """Takes one step on the data term, λC and the regularisers of every member.

    Args:
        terms: The stacks.
        optimizer: Applies the gradients.
        x: The whole batch, of which each replica takes its share.
        drawn: What `Sampler.draw` returned.
        pull: Gives the data term's pull from predictions shaped (members, rows, outputs).
        xi: ξ, if the optimizer trains it along with θ.
        jit_compile: Whether XLA compiles the networks and the penalty.
    """

    def forward(mine: tf.Tensor, drawn: list[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        results = [_forward(term, mine, *drawn) for term in terms]
        outputs, variations, penalties = zip(*results, strict=True)
        return _join(outputs), _join(variations), tf.add_n(penalties)

    run = tf.function(forward, jit_compile=True) if jit_compile else forward
    weights = [variable for term in terms for variable in term.stack.trainable_variables]
    with tf.GradientTape() as tape:
        mine, variations, penalty = run(replicas.share(x), drawn)
    predictions = replicas.gather(mine, axis=1)
    pulled = pull(predictions)
    # The optimizer sums over replicas, and each has computed the whole penalty.
    once = tf.constant(1 / replicas.count())
    seeds = [-replicas.share(pulled.force, axis=1), once]
    gradients = tape.gradient([mine, penalty], weights, output_gradients=seeds)
    if xi is not None and pulled.xi_gradient is not None:
        gradients, weights = [*gradients, pulled.xi_gradient * once], [*weights, xi]
    optimizer.apply(gradients, weights)
    return Outcome(predictions, pulled, variations, penalty)


def trimmed_pull(
    predictions: tf.Tensor,
    y: tf.Tensor,
    counted: tf.Tensor,
    shares: tf.Tensor,
    rows: tf.Tensor | None,
    xi: Xi,
    optimizer: keras.optimizers.Optimizer,
) -> Pull:
    """Moves ξ, and returns ARTL's pull, 2(r − ξ) times each target's share of the data term.

    U − V is never evaluated: in float32 it is NaN for a row that is far enough out.
    """
    residuals = by_row(tf.where(counted, y - predictions, 0.0))
    row_shares = by_row(tf.broadcast_to(shares, predictions.shape))
    xi_gradient = None
    if xi.trainable:
        is_kept, values = xi.read(rows, residuals)
        left = residuals - values
        xi_gradient = row_shares * trimming.xi_slope(residuals, values, is_kept)
        if rows is not None:
            xi_gradient = tf.scatter_nd(rows[:, None], xi_gradient, xi.values.shape)
    elif isinstance(optimizer, SGSD):
        is_kept, left = optimizer.update_xi(xi, rows, residuals, row_shares)
    else:
        is_kept, left = xi.land(rows, residuals)
    kept_squares = tf.reduce_sum(row_shares * tf.square(tf.where(is_kept, residuals, 0.0)))
    return Pull(_by_member(2 * row_shares * left, predictions.shape), kept_squares, xi_gradient)


def lands(xi: Xi, optimizer: keras.optimizers.Optimizer) -> bool:
    """Says whether each step puts ξ at its minimiser, and does not move it by a gradient."""
    return not xi.trainable and (not isinstance(optimizer, SGSD) or optimizer.adaptive)


def bounded_pull(predictions: tf.Tensor, y: tf.Tensor, shares: tf.Tensor, bound: tf.Tensor) -> Pull:
    """Returns the pull of the pseudo-Huber loss: r while it is small, and never above `bound`."""
    residuals = y - predictions
    return Pull(shares * residuals * bound * tf.math.rsqrt(tf.square(bound) + tf.square(residuals)))


def by_row(values: tf.Tensor) -> tf.Tensor:
    """Rearranges (members, rows, outputs) as ξ is held: (rows, members × outputs)."""
    members, _, outputs = values.shape
    if members == 1:
        return tf.squeeze(values, 0)
    return tf.reshape(tf.transpose(values, [1, 0, 2]), [-1, (members or 1) * (outputs or 1)])


def _by_member(values: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    if shape[0] == 1:
        return values[None]
    return tf.transpose(tf.reshape(values, [-1, shape[0], shape[2]]), [1, 0, 2])


def _forward(
    term: Term, x: tf.Tensor, points: tf.Tensor, directions: tf.Tensor, start: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    outputs, regularisers = term.stack.on_batch(x)
    each = tf.stack([points] * term.stack.size)
    measured = variation.mean_variation(
        term.stack.at, each, directions, start, term.order, term.power
    )
    penalties = [term.strength * measured, *regularisers]
    return outputs, measured, tf.add_n([tf.reduce_sum(tf.cast(p, tf.float32)) for p in penalties])


def _join(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return parts[0] if len(parts) == 1 else tf.concat(parts, 0)
