"""The array types of the package's annotations, and the one way to work through many rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# One tensor or array, or a dict of them.
Nest = Any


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
