"""Reads a dataset or a generator once, so that each row gets a number that never changes."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.limits import MAX_STREAMED_BYTES, MAX_STREAMED_ROWS

_MAX_BATCHES = 200_000
_ENDLESS = (
    "Trimming ranks all the rows, so the data must end. Remove `.repeat()`, or cut the data "
    "to one pass with `.take(batches)`."
)


def is_stream(data: Any) -> bool:
    """Says whether `data` yields batches."""
    return isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def collect(stream: Any) -> tuple[Any, Any, Any, int]:
    """Returns the x, y and weights of all batches, None where absent, and the batch size."""
    batches = []
    rows = size = 0
    for batch in _batches(stream):
        parts = keras.utils.unpack_x_y_sample_weight(batch)
        given = tuple(part for part in parts if part is not None)
        arrays = keras.tree.map_structure(np.asarray, given)
        leaves = keras.tree.flatten(arrays)
        if any(leaf.ndim == 0 or len(leaf) != len(leaves[0]) for leaf in leaves):
            raise ValueError(
                "The dataset must yield batches whose parts have equal lengths, but it gave "
                f"shapes {[leaf.shape for leaf in leaves]}. Call `.batch(size)` on it."
            )
        batches.append(arrays)
        rows += len(leaves[0])
        size += sum(leaf.nbytes for leaf in leaves)
        if len(batches) > _MAX_BATCHES or rows > MAX_STREAMED_ROWS or size > MAX_STREAMED_BYTES:
            raise ValueError(
                f"The dataset looks endless: it was still going after {len(batches):,} batches "
                f"({rows:,} rows, {size / 2**30:.1f} GiB). {_ENDLESS}"
            )
    if not batches:
        raise ValueError("The dataset has no rows.")
    joined = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches)
    x, y, weights = (*joined, None, None)[:3]
    return x, y, weights, len(keras.tree.flatten(batches[0])[0])


def _batches(stream: Any) -> Iterable[Any]:
    if isinstance(stream, tf.data.Dataset):
        if stream.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError(f"The dataset is endless. {_ENDLESS}")
        return stream.as_numpy_iterator()
    if isinstance(stream, keras.utils.PyDataset):
        if stream.num_batches is None:
            raise ValueError(f"The PyDataset is endless, having no length. {_ENDLESS}")
        return (stream[number] for number in range(stream.num_batches))
    return iter(stream)
