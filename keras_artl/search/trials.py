"""Trains many members at once, each with its own λ and its own held-out fold."""

import collections
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, in_chunks
from keras_artl.data.rows import Rows
from keras_artl.data.targets import Link
from keras_artl.families import stacks
from keras_artl.families.learner import Learner
from keras_artl.maths import trimming
from keras_artl.maths.variation import Sampler
from keras_artl.optimizer import SGSD
from keras_artl.training import step
from keras_artl.training.loop import Graph, Pacer, repeat
from keras_artl.training.xi import Xi

BATCH_SIZE, _PREDICTED_ROWS = 128, 2048
# The penalty is most of a step's work, and changes slowly. So its gradient serves this many steps.
_STRIDE = 4
_MOST_SHARED, _WIDEST_SHARED = 12, 512


class Task(NamedTuple):
    """The data of one round of training, as the network receives it."""

    x: Array
    y: Array
    sample_weight: Array
    folds: Array
    sampler: Sampler
    link: Link

    @classmethod
    def of(
        cls, rows: Rows, trust: Array, folds: Array, sampler: Sampler, curved: bool = False
    ) -> Task:
        """Each target's weight is multiplied by its `trust`. `curved` is as in `general_link`."""
        weights = rows.weights * trust
        y, link = np.where(weights > 0, rows.y, 0), rows.targets.general_link(curved)
        return cls(rows.x, y, weights, folds, sampler, link)


class Stint(NamedTuple):
    """How to train: under ARTL at the share `keep`, or else with each row's pull `bound`ed."""

    steps: int
    rate: float
    bound: Array | float = 1e6
    keep: float = 1.0


class Design(NamedTuple):
    """All that the trace of some trials depends on. With `trims`, they train under ARTL."""

    learner: Learner
    name: str
    size: int
    width: int
    order: int
    power: float
    samples: int
    trims: bool


class Trials:
    """A stack, an optimizer and their traced loop, reusable for any data of the stack's width."""

    def __init__(self, design: Design) -> None:
        self._stack = stack = design.learner.stack(design.name, design.size, design.width)
        self._members = stacks.Members([stack], [(design.order, design.power)])
        self.size = stack.size
        self._design, self._optimizer = design, SGSD(1.0)
        self._optimizer.build(stack.trainable_variables)
        self._xi, self._lock = Xi(any_shape=True), threading.Lock()
        # One for each size of batch and form of link: a step of known shapes is much quicker.
        self._loops: dict[object, Graph] = collections.defaultdict(lambda: Graph(self._run))
        self._at = Graph(lambda x, _: [tf.transpose(self._members.at(x), [1, 0, 2])])

    @staticmethod
    def of(design: Design, shape: tuple[int, ...]) -> Trials:
        """Returns trials. A few small ones are kept, so that later fits trace nothing."""
        shared = design.learner.generates and math.prod(shape) <= _WIDEST_SHARED
        return _shared(design) if shared else Trials(design)

    def train(
        self,
        weights: list[Array],
        strengths: Array,
        held_out: Array,
        task: Task,
        stint: Stint,
        goes_on: Callable[[float], bool] = lambda _: True,
    ) -> list[Array]:
        """Returns the members' trained weights. They may be several stacks' worth.

        `goes_on` is told what share is done, and may stop the training.
        """
        trained, parts = [], self._parts(weights)
        with self._lock:
            for n, part in enumerate(parts):
                stacks.assign(self._stack.variables, [array[part] for array in weights])
                for share in self._train_stack(strengths[part], held_out[part], task, stint):
                    if not goes_on((n + share) / len(parts)):
                        return weights
                trained.append([variable.numpy() for variable in self._stack.variables])
        return [np.concatenate(arrays) for arrays in zip(*trained, strict=True)]

    def predict(self, weights: list[Array], x: Array) -> Array:
        """Returns the members' outputs, shaped (members, rows, outputs)."""
        outputs = []
        with self._lock:
            for part in self._parts(weights):
                stacks.assign(self._stack.variables, [array[part] for array in weights])
                outputs.append(self._predict(x))
        return np.concatenate(outputs)[: len(weights[0])]

    def _parts(self, weights: list[Array]) -> Array:
        """Returns the members of each stack. The last is filled up from the first."""
        size, count = self.size, len(weights[0])
        return np.resize(np.arange(count), (-(-count // size), size))

    def _predict(self, x: Array) -> Array:
        (outputs,) = in_chunks(lambda rows: self._at(tf.constant(x[rows])), len(x), _PREDICTED_ROWS)
        return outputs.swapaxes(0, 1)

    def _train_stack(
        self,
        strengths: Array,
        held_out: Array,
        task: Task,
        stint: Stint,
    ) -> Iterator[float]:
        """Yields the share that is done, before each call of the loop."""
        drawn = np.flatnonzero(task.sample_weight.any(axis=1))
        seen = (task.folds != held_out[:, None])[..., None] * task.sample_weight
        total = np.maximum(seen[:, drawn].mean((1, 2), keepdims=True), 1e-12)
        size = min(BATCH_SIZE, 32 * -(-len(task.x) // 32))
        shares = (seen / total / size / task.y.shape[1]).astype(np.float32)
        random = np.random.default_rng(int(task.sampler.seed))
        strides = -(-stint.steps // _STRIDE)
        passes = -(-strides * _STRIDE * size // len(drawn))
        order = random.permuted(np.tile(drawn.astype(np.int32), (passes, 1)), axis=1).reshape(-1)
        for variable in self._optimizer.variables:
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        self._optimizer.anneal(stint.rate, strides * _STRIDE)
        if self._design.trims:
            counted = tf.constant((shares > 0).sum(axis=1).reshape(-1), tf.int32)
            y, outputs = (tf.constant(a, tf.float32) for a in (task.y, self._predict(task.x)))
            residuals = tf.where(shares > 0, task.link.residuals(y, outputs), 0.0)
            trimmed = tf.nn.relu(counted - trimming.kept_count(stint.keep, counted))
            self._xi.start(step.by_row(residuals), trimmed.numpy())
        arrays = (
            task.x,
            task.y,
            np.broadcast_to(stint.bound, task.y.shape),
            shares.swapaxes(0, 1),
        )
        by_row = [tf.constant(array, tf.float32) for array in arrays]
        batches = order[: strides * _STRIDE * size].reshape(strides, _STRIDE, size)
        epoch_steps = -(-len(drawn) // size)
        fixed = (
            tf.constant(strengths, tf.float32),
            task.sampler,
            task.link,
            tf.constant(epoch_steps),
        )
        for first, last in Pacer().slices(0, strides):
            yield first / strides
            self._loops[(size, *map(len, task.link))](
                (tf.constant(batches[first:last]), by_row), fixed
            )

    def _run(
        self,
        data: tuple[tf.Tensor, list[tf.Tensor]],
        fixed: tuple[tf.Tensor, Sampler, Link, tf.Tensor],
    ) -> list[tf.Tensor]:
        (batches, by_row), (strengths, sampler, link, epoch_steps) = data, fixed
        members, xi, optimizer = self._members, self._xi, self._optimizer

        variables = self._stack.trainable_variables

        def stride(number: tf.Tensor) -> list[tf.Tensor]:
            own = tf.gather(batches, number)
            x = tf.gather(by_row[0], own[0])
            points = sampler.draw(2 * self._design.samples, optimizer.iterations, x)
            with tf.GradientTape() as tape:
                penalty = tf.reduce_sum(strengths * members.variation(points)) + members.restraint()
            held = tape.gradient(penalty, variables)
            return repeat(tf.constant(_STRIDE), lambda n: one(tf.gather(own, n), held))[:0]

        def one(rows: tf.Tensor, held: Any) -> list[tf.Tensor]:
            x, y, bound, shares = (tf.gather(tensor, rows) for tensor in by_row)
            shares = tf.transpose(shares, [1, 0, 2])
            with tf.GradientTape() as tape:
                predictions, regularisers = members.on_batch(x)
            residuals = link.residuals(y, predictions)
            if self._design.trims:
                residuals = step.by_row(tf.where(shares > 0, residuals, 0.0))
                left = optimizer.update_xi(xi, rows, residuals, step.by_row(shares)).left
                pull = 2 * step.by_member(left, members.size)
                columns, elapsed = (
                    members.size * y.shape[1],
                    tf.cast(optimizer.iterations, tf.int32),
                )
                tf.cond(elapsed % epoch_steps == 0, lambda: xi.refresh(True, columns), lambda: None)
            else:
                pull = step.bounded_pull(residuals, bound)
            step.descend(
                optimizer, tape, variables, predictions, shares * pull, regularisers, held=held
            )
            return []

        return repeat(tf.shape(batches)[0], stride)


_shared = functools.lru_cache(_MOST_SHARED)(Trials)
