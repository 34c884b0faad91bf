"""Trains many members at once, each with its own λ and its own held-out fold."""

import threading
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.maths import trimming
from keras_artl.training import stacks, step
from keras_artl.training.pacing import Pacer
from keras_artl.training.sgsd import SGSD
from keras_artl.training.xi import Xi

BATCH_SIZE = 128
_PREDICTED_ROWS = 2048


class Task(NamedTuple):
    """The data of one round of training, as the network receives it."""

    x: Array
    y: Array
    weights: Array
    folds: Array
    sampler: step.Sampler


class Course(NamedTuple):
    """How to train: under ARTL at the share `keep`, or else with each row's pull `bound`ed."""

    steps: int
    rate: float
    bound: Array | float = 1e6
    keep: float = 1.0


class Trials:
    """A stack, an optimizer and their traced loop, reusable for any data of the stack's width."""

    def __init__(
        self,
        stack: stacks.Stack,
        variables: list[keras.Variable],
        order: int,
        power: float,
        samples: int,
        trims: bool = False,
    ) -> None:
        self.stack, self.variables = stack, variables
        self._penalty, self._samples = (order, power), samples
        self._optimizer = SGSD(1.0)
        self._optimizer.build(stack.trainable_variables)
        self._xi = Xi(any_shape=True) if trims else None
        self._lock = threading.Lock()
        self._loop = tf.function(self._run, autograph=False)
        self._at = tf.function(lambda x: stack.at(x[None]))

    def train(
        self,
        weights: list[Array],
        strengths: Array,
        held_out: Array,
        task: Task,
        course: Course,
        stop: threading.Event | None = None,
    ) -> list[Array]:
        """Returns the members' trained weights. They may be several stacks' worth."""
        size = self.stack.size
        trained = []
        with self._lock:
            for first in range(0, len(strengths), size):
                part = slice(first, first + size)
                stacks.assign(self.variables, [array[part] for array in weights])
                self._train_stack(strengths[part], held_out[part], task, course, stop)
                trained.append([variable.numpy() for variable in self.variables])
        return [np.concatenate(arrays) for arrays in zip(*trained, strict=True)]

    def predict(self, weights: list[Array], x: Array) -> Array:
        """Returns the members' outputs, shaped (members, rows, outputs)."""
        size = self.stack.size
        outputs = []
        with self._lock:
            for first in range(0, len(weights[0]), size):
                stacks.assign(self.variables, [array[first : first + size] for array in weights])
                outputs.append(self._predict(x))
        return np.concatenate(outputs)

    def _predict(self, x: Array) -> Array:
        at = self._at.get_concrete_function(tf.TensorSpec([None, *x.shape[1:]]))
        chunks = range(0, len(x), _PREDICTED_ROWS)
        return np.concatenate([at(tf.constant(x[i : i + _PREDICTED_ROWS])) for i in chunks], axis=1)

    def _train_stack(
        self,
        strengths: Array,
        held_out: Array,
        task: Task,
        course: Course,
        stop: threading.Event | None,
    ) -> None:
        drawn = np.flatnonzero(task.weights.any(axis=1))
        weights = (task.folds != held_out[:, None])[..., None] * task.weights
        total = np.maximum(weights[:, drawn].mean((1, 2), keepdims=True), 1e-12)
        size = min(BATCH_SIZE, 32 * -(-len(task.x) // 32))
        shares = (weights / total / size / task.y.shape[1]).astype(np.float32)
        random = np.random.default_rng(int(task.sampler.seed))
        passes = -(-course.steps * size // len(drawn))
        order = random.permuted(np.tile(drawn.astype(np.int32), (passes, 1)), axis=1)
        batches = order.reshape(-1)[: course.steps * size].reshape(-1, size)
        for variable in self._optimizer.variables:
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        self._optimizer.learning_rate = course.rate
        self._optimizer.anneal(course.steps)
        if self._xi is not None:
            counted = tf.constant((shares > 0).sum(axis=1).reshape(-1), tf.int32)
            residuals = tf.constant(
                np.where(shares > 0, task.y - self._predict(task.x), 0), tf.float32
            )
            trimmed = tf.nn.relu(counted - trimming.kept_count(course.keep, counted))
            self._xi.start(step.by_row(residuals), trimmed.numpy())
        bound = np.broadcast_to(course.bound, task.y.shape)
        by_row = [
            tf.constant(a, tf.float32) for a in (task.x, task.y, bound, shares.swapaxes(0, 1))
        ]
        sampler = task.sampler
        if sampler.discrete is None:
            sampler = sampler._replace(discrete=tf.zeros(sampler.lower.shape, tf.bool))
        rest = (tf.constant(strengths, tf.float32), sampler, tf.constant(-(-len(drawn) // size)))
        loop = self._loop.get_concrete_function(
            _any_rows(tf.constant(batches)),
            [_any_rows(tensor) for tensor in by_row],
            rest[0],
            sampler._replace(axes=_any_rows(sampler.axes)),
            rest[2],
        )
        for first, last in Pacer().slices(course.steps):
            if stop is not None and stop.is_set():
                return
            loop(tf.constant(batches[first:last]), by_row, *rest).numpy()

    def _run(
        self,
        batches: tf.Tensor,
        by_row: list[tf.Tensor],
        strengths: tf.Tensor,
        sampler: step.Sampler,
        epoch_steps: tf.Tensor,
    ) -> tf.Tensor:
        terms = [step.Term(self.stack, strengths, *self._penalty)]
        xi, optimizer = self._xi, self._optimizer

        def one(number: tf.Tensor) -> list[tf.Tensor]:
            rows = tf.gather(batches, number)
            x, y, bound, shares = (tf.gather(tensor, rows) for tensor in by_row)
            shares = tf.transpose(shares, [1, 0, 2])

            def pull(predictions: tf.Tensor) -> step.Pull:
                if xi is None:
                    return step.bounded_pull(predictions, y, shares, bound)
                return step.trimmed_pull(predictions, y, shares > 0, shares, rows, xi, optimizer)

            elapsed = tf.convert_to_tensor(optimizer.iterations)
            step.step(terms, optimizer, x, sampler.draw(x, self._samples, elapsed), pull)
            if xi is not None:
                due = tf.math.floormod(tf.cast(elapsed, tf.int32), epoch_steps) == 0
                columns = self.stack.size * y.shape[1]
                tf.cond(due, lambda: xi.refresh(True, columns), lambda: None)
            return [number + 1]

        count = tf.shape(batches)[0]
        done: tf.Tensor = tf.while_loop(lambda n: n < count, one, [0], parallel_iterations=1)[0]
        return done


def _any_rows(tensor: tf.Tensor) -> Any:
    return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)
