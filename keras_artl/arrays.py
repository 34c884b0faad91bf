"""The array types of the package's annotations, the one way through many rows, and their hashes."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
# One tensor or array, or a dict of them.
type Nest = Any

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def in_chunks(function: Callable[[slice], Sequence[Any]], rows: int, size: int) -> list[Array]:
    """Calls `function` on `size` rows at a time, and joins each of the tables that it returns."""
    joined: list[Array] = []
    for first in range(0, max(rows, 1), size):
        chunk = slice(first, first + size)
        parts = [np.asarray(part) for part in function(chunk)]
        joined = joined or [np.empty((rows, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(joined, parts, strict=True):
            whole[chunk] = part
    return joined


def ahead[T](items: Iterator[T]) -> Iterator[T]:
    """Yields the items, each made in another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def hashed(arrays: Sequence[Array], salt: int = 0) -> Array:
    """Returns 64 bits a row that are equal for equal rows, whatever their dtype."""
    hashes = np.full(len(arrays[0]), salt, np.uint64)
    for array in arrays:
        size = 1 + 2**17 // max(array[:1].size, 1)
        for rows in (slice(start, start + size) for start in range(0, len(array), size)):
            hashes[rows] = hashes[rows] * _MIXER + _bits(array[rows])
    return hashes


def _bits(values: Array) -> Array:
    if values.dtype.kind in "OSU":
        texts = (text if isinstance(text, bytes) else str(text).encode() for text in values.flat)
        values = np.reshape([zlib.crc32(text) for text in texts], values.shape)
    bits = values.reshape(len(values), -1).astype(np.float64, order="C").view(np.uint64)
    for _ in range(2):
        bits ^= bits >> np.uint64(32)
        bits *= np.arange(1, 2 * bits.shape[1], 2, dtype=np.uint64) * _MIXER
    return np.asarray(bits.sum(axis=1))
