"""What the training step needs in order to run on several replicas.

Every replica sees the whole batch and runs the network on its share of it. The predictions are then
gathered, so each replica keeps its own identical copy of ξ and of the trimming threshold.
"""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf


def count() -> int:
    """Returns the number of replicas that share the current step."""
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def local_variable(value: Any, shape: Any = None, name: str | None = None) -> tf.Variable:
    """Returns a variable that each replica updates for itself, without communication."""
    return tf.Variable(
        value,
        trainable=False,
        name=name,
        shape=shape,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


def scatter(variable: tf.Variable, rows: tf.Tensor, values: tf.Tensor) -> None:
    """Writes rows of a local variable, for which `Variable.scatter_update` is not implemented."""
    tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)


def share(batch: Any, axis: int = 0) -> Any:
    """Returns this replica's rows of a batch whose size is a multiple of the replica count."""
    if count() == 1:
        return batch
    if tf.nest.is_nested(batch):
        return tf.nest.map_structure(lambda part: share(part, axis), batch)
    size = tf.shape(batch)[axis] // count()
    first = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32) * size
    mine = tf.gather(batch, first + tf.range(size), axis=axis)
    shape = batch.shape.as_list()
    shape[axis] = (shape[axis] or 0) // count()
    return tf.ensure_shape(mine, shape)


def gather(mine: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Joins the shares of all replicas. Outside a replica it returns its argument."""
    context = tf.distribute.get_replica_context()
    if context is None or count() == 1:
        return mine
    shape = mine.shape.as_list()
    shape[axis] = (shape[axis] or 0) * count() or None
    return tf.ensure_shape(context.all_gather(mine, axis), shape)


def own_rows(rows: tf.Tensor) -> tf.Tensor:
    """Returns a mask that gives each of so many `rows` to exactly one replica."""
    number = tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)
    return tf.equal(tf.math.floormod(tf.range(rows), count()), number)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Says whether this process holds the first replica."""
    if not spans_workers(strategy):
        return True
    numbers = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    return int(strategy.experimental_local_results(numbers)[0]) == 0


def spans_workers(strategy: tf.distribute.Strategy) -> bool:
    """Says whether other processes hold replicas."""
    total = strategy.num_replicas_in_sync
    return bool(total > 1 and total > len(strategy.extended.worker_devices))


def from_chief(strategy: tf.distribute.Strategy, arrays: dict[str, Any]) -> Any:
    """Returns the chief's named `arrays` to every worker. The others pass none."""
    return _from_each(_gatherer(strategy), arrays)[0]


def exchange(strategy: tf.distribute.Strategy) -> Callable[[list[Any]], list[list[Any]]] | None:
    """Returns a function that gives every worker the arrays of all, if there are several."""
    gather = _gatherer(strategy)

    def share_all(arrays: list[Any]) -> list[list[Any]]:
        named = {str(n): _as_bytes(a) if a.dtype == object else a for n, a in enumerate(arrays)}
        each = _from_each(gather, named)[:: len(strategy.extended.worker_devices)]
        return [
            [
                own[name].astype(a.dtype) if a.dtype == object else own[name]
                for name, a in zip(named, arrays, strict=True)
            ]
            for own in each
        ]

    return share_all if spans_workers(strategy) else None


def _as_bytes(texts: Any) -> Any:
    return np.array([tf.compat.as_bytes(text) for text in texts.flat], bytes).reshape(texts.shape)


def _gatherer(strategy: tf.distribute.Strategy) -> Callable[[tf.Tensor], Any]:
    """Returns a function that joins each replica's vector. Eager calls would each trace."""

    def gather(words: tf.Tensor) -> tf.Tensor:
        return strategy.gather(strategy.run(tf.identity, (words,)), 0)

    return tf.function(gather, input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)


def _from_each(gather: Callable[[tf.Tensor], Any], arrays: dict[str, Any]) -> list[Any]:
    """Returns the named arrays of each replica's worker."""
    np.savez(file := io.BytesIO(), **arrays)
    message = file.getvalue()
    framed = len(message).to_bytes(8, "little") + message + bytes(-len(message) % 4)
    words = tf.constant(np.frombuffer(framed, np.int32))
    joined, loaded = io.BytesIO(gather(words).numpy().tobytes()), []
    while size := int.from_bytes(joined.read(8), "little"):
        loaded.append(np.load(io.BytesIO(joined.read(size + -size % 4)[:size])))
    return loaded


def run[T](strategy: tf.distribute.Strategy, function: Callable[..., T], *arguments: Any) -> T:
    """Runs `function` on every replica, and returns what the first local one returned."""
    first: T = strategy.experimental_local_results(strategy.run(function, arguments))[0]
    return first


def locally[T](work: Callable[[], T]) -> T:
    """Runs `work` outside any strategy's scope, which belongs to the thread that entered it."""
    if not tf.distribute.has_strategy():
        return work()
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result()
    finally:
        pool.shutdown(wait=False)
