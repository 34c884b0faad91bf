"""The one graph loop, through which the search, the final fit and evaluation all run."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import tensorflow as tf

_CALL_SECONDS = 0.3


def repeat(
    count: tf.Tensor, body: Callable[[tf.Tensor], Sequence[tf.Tensor]], results: int = 0
) -> list[tf.Tensor]:
    """Runs `body` on 0 to `count` − 1. Returns each of its float64 `results`, stacked."""

    def one(number: tf.Tensor, *tables: tf.TensorArray) -> list[Any]:
        written = (t.write(number, v) for t, v in zip(tables, body(number), strict=True))
        return [number + 1, *written]

    start = [tf.constant(0), *(tf.TensorArray(tf.float64, count) for _ in range(results))]
    done, *tables = tf.while_loop(lambda n, *_: n < count, one, start, parallel_iterations=1)
    return [table.stack() for table in tables] or [done]


class Graph:
    """A function that is traced once for its dtypes, and then called with little overhead.

    It takes two nests of tensors. Those of the first may have any length along their first axis.
    """

    def __init__(self, function: Callable[[Any, Any], Any], eager: bool = False) -> None:
        self._function, self._eager = function, eager
        self._traced: dict[tuple[tf.DType, ...], Any] = {}

    def __call__(self, any_length: Any = (), fixed: Any = ()) -> Any:
        if self._eager:
            return self._function(any_length, fixed)
        loose, firm = tf.nest.flatten(any_length), tf.nest.flatten(fixed)
        if (dtypes := tuple(tensor.dtype for tensor in (*loose, *firm))) not in self._traced:
            specs = [tf.TensorSpec([None, *t.shape[1:]], t.dtype) for t in loose]
            specs += [tf.TensorSpec(t.shape, t.dtype) for t in firm]
            # Only the form: the function outlives this call, and must not keep its data alive.
            form, function = tf.nest.map_structure(lambda _: 0, (any_length, fixed)), self._function
            flat = tf.function(
                lambda *given: function(*tf.nest.pack_sequence_as(form, given)), autograph=False
            )
            self._traced[dtypes] = flat.get_concrete_function(*specs)
        return self._traced[dtypes](*loose, *firm)


class Traces:
    """Keeps the latest traced function of each name, while what it captured stays the same."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[object, Sequence[object], Any]] = {}

    def get[T](
        self, name: str, make: Callable[[], T], *captured: object, settings: Hashable = ()
    ) -> T:
        """Returns what `make` returned, calling it again if any other argument has changed."""
        key = ([id(item) for item in captured], settings)
        if name not in self._kept or self._kept[name][0] != key:
            self._kept[name] = key, captured, make()
        made: T = self._kept[name][2]
        return made


class Pacer:
    """Cuts long work into calls that are short enough for Ctrl-C and a progress bar."""

    def __init__(self) -> None:
        self._size = 1

    def slices(self, first: int, last: int, size: int | None = None) -> Iterator[tuple[int, int]]:
        """Yields the start and the end of each call: of one `size`, or else by the clock."""
        while first < last:
            end, start = min(first + (size or self._size), last), time.perf_counter()
            yield first, end
            fits = (end - first) * _CALL_SECONDS / max(time.perf_counter() - start, 1e-6)
            first, self._size = end, max(1, min(int(fits), 16 * self._size))
