"""Reads a dataset or a generator: whole if it is small and stays the same, or else part by part."""

import collections
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest, hashed
from keras_artl.limits import MAX_HELD_BATCHES, MAX_HELD_BYTES

# A sample of a stream, and a window of it, hold about this much.
_SAMPLE_ROWS, _SAMPLE_BYTES, _WINDOW_BYTES = 20_000, 2**25, 2**24
# A window has enough rows to rank, and few enough steps for the ranking to stay fresh.
_FEWEST_ROWS, _MOST_STEPS = 128, 128

# Takes this worker's arrays, and returns those of every worker.
type Exchange = Callable[[list[Array]], list[list[Array]]]


class Part(NamedTuple):
    """Some rows as a stream gave them: x, and then the targets and the weights if it has them."""

    given: tuple[Nest, ...]

    @classmethod
    def joined(cls, parts: list[Part]) -> Part:
        """Returns the rows of all the parts."""
        columns = list(zip(*(part.leaves for part in parts), strict=True))
        if len(shapes := {tuple(leaf.shape[1:] for leaf in p.leaves) for p in parts}) > 1:
            raise ValueError(
                f"The rows of a dataset must all have one shape, but it gave {list(shapes)[:2]}. "
                "Pad or resize them to a fixed size."
            )
        return parts[0].like([np.concatenate(column) for column in columns])

    @property
    def leaves(self) -> list[Array]:
        """Every array."""
        return list(tf.nest.flatten(self.given))

    @property
    def rows(self) -> int:
        """How many rows it holds."""
        return len(self.leaves[0])

    @property
    def size(self) -> int:
        """How many bytes it holds, text included."""
        texts = (
            sys.getsizeof(t) for leaf in self.leaves if leaf.dtype == object for t in leaf.flat
        )
        return sum(leaf.nbytes for leaf in self.leaves) + sum(texts)

    @property
    def data(self) -> tuple[Any, Any, Any]:
        """x, y and the weights; `None` where absent."""
        x, y, weights = (*self.given, None, None)[:3]
        return x, y, weights

    def like(self, leaves: list[Array]) -> Part:
        """Returns other arrays in the same arrangement."""
        return Part(tf.nest.pack_sequence_as(self.given, leaves))

    def take(self, rows: Array | slice) -> Part:
        """Returns some of the rows."""
        return self.like([leaf[rows] for leaf in self.leaves])


@dataclass(eq=False)
class Stream:
    """Rows that are read anew at each pass, a window at a time.

    Attributes:
        data: What the user passed.
        steps: How many batches make an epoch, if the user said.
        restarts: Whether each epoch begins at the first batch, as Keras's validation does.
        exchange: Shares each window among workers that read different shards.
        first: Its first batch.
        batch_size: The rows of one step, over all the shards; like `batch_bytes`.
        length: How many batches a pass has, once that is known.
        varies: Whether a second pass was seen to give other rows.
    """

    data: Any
    steps: int | None = None
    restarts: bool = False
    exchange: Exchange | None = None
    first: Part = field(init=False)
    batch_size: int = 0
    batch_bytes: int = 0
    length: int | None = None
    varies: bool = False
    _passes: Iterator[Iterator[Part]] = field(init=False)
    _open: Iterator[Part] = field(init=False)

    def __post_init__(self) -> None:
        self._rewind()

    @property
    def window(self) -> int:
        """How many batches a window has."""
        fewest = -(-_FEWEST_ROWS // self.batch_size)
        steps = np.clip(_WINDOW_BYTES // self.batch_bytes, fewest, _MOST_STEPS)
        return int(min(steps, self.length or steps))

    @property
    def repeatable(self) -> bool:
        """Whether it can be read from its start to its end more than once."""
        return not isinstance(self.data, Iterator) and _length(self.data) != np.inf

    def windows(self) -> Iterator[Part]:
        """Yields an epoch: a pass, or `steps` batches from where the last epoch ended."""
        if self.restarts and self.steps and not isinstance(self.data, Iterator):
            self._rewind()
        batches, count = itertools.islice(self._epoch(), self.steps), 0
        while (window := self._shared(some := _next(batches, self.window))) is not None:
            count += len(some)
            yield window
        if self.steps is None and self.exchange is None:
            self.length = count or self.length

    def survey(self) -> Part:
        """Reads a whole pass, and returns a uniform sample: a stream may be sorted."""
        whole, random = replace(self, steps=None), np.random.default_rng(0)
        whole.first, most = self.first, _sample_rows(self.batch_size, self.batch_bytes)
        sample, keys, rows = self.first.take(slice(0)), np.zeros(0), 0
        for window in whole.windows():
            new, rows = random.random(window.rows), rows + window.rows
            taken = new < (keys.max() if len(keys) == most else 1)
            sample, keys = Part.joined([sample, window.take(taken)]), np.r_[keys, new[taken]]
            lowest = np.sort(np.argsort(keys)[:most])
            sample, keys = sample.take(lowest), keys[lowest]
        self.length = -(-rows // self.batch_size)
        return sample

    def _rewind(self) -> None:
        self._passes, self._open = _passes(self.data), iter(())

    def _epoch(self) -> Iterator[Part]:
        """Yields the rest of the open pass, or the next one. With `steps`, more follow."""
        # Not `yield from`, which would close the user's generator along with this one.
        for given in itertools.count():
            if (batch := next(self._open, None)) is None and (self.steps or not given):
                self._open = next(self._passes, self._open)
                batch = next(self._open, None)
            if batch is None:
                return
            yield batch

    def _shared(self, batches: list[Part]) -> Part | None:
        """Joins batches with those of the other workers, in turns, so that each step has both."""
        own = Part.joined(batches or [self.first.take(slice(0))])
        if self.exchange is not None:
            shards = [own.like(leaves) for leaves in self.exchange(own.leaves)]
            turns = np.concatenate([np.arange(shard.rows) for shard in shards])
            own = Part.joined(shards).take(np.argsort(turns, kind="stable"))
        return own if own.rows else None


def is_stream(data: Any) -> bool:
    """Says whether `data` yields batches."""
    return isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Iterator)


def open_stream(
    data: Any, steps: int | None, exchange: Exchange | None, argument: str
) -> tuple[Part, Stream, bool]:
    """Returns rows, their stream, and whether those are all its rows, for good.

    `argument` is the name under which the user gives `steps`.
    """
    stream, length = _started(data, steps, argument), _length(data)
    small = steps is None and (length or 0) * stream.batch_bytes <= MAX_HELD_BYTES
    most = (
        MAX_HELD_BATCHES
        if small
        else -(-_sample_rows(stream.batch_size, stream.batch_bytes) // stream.batch_size)
    )
    head, ended = _head(stream._open, most)
    rows = Part.joined(head)
    if isinstance(data, Iterator):
        if not ended and steps is None:
            raise ValueError(
                f"The generator looks endless: it was still going after {len(head):,} batches "
                f"({rows.size / 2**20:.0f} MiB). Pass `{argument}`, or a `tf.data.Dataset`."
            )
        stream._open = itertools.chain(head, stream._open)
    else:
        stream.length = len(head) if ended else None if length == np.inf else length
        # A dataset made from a spent generator has no second pass.
        if ended and (second := _head(next(stream._passes, iter(())), most)[0]):
            again = Part.joined(second)
            stream.varies = not np.array_equal(np.sort(_hashes(rows)), np.sort(_hashes(again)))
        stream._rewind()
    whole = small and ended and not stream.varies
    if exchange is not None:
        digest = np.bitwise_xor.reduce(_hashes(rows))
        own = [whole, digest, stream.length or 0, stream.batch_size, stream.batch_bytes]
        facts = np.array([each for (each,) in exchange([np.array(own, np.uint64)])])
        wholes, digests, lengths = facts.T[:3]
        whole, stream.length = bool(wholes.all()), int(lengths.max() * lengths.all()) or None
        if not (whole and len(set(digests)) == 1):
            stream.exchange, some = exchange, None if whole else _sample_rows(rows.rows, rows.size)
            stream.batch_size, stream.batch_bytes = facts[:, 3:].sum(axis=0).tolist()
            rows = stream._shared([rows.take(slice(some))]) or rows
    if not whole:
        # A dataset that repeats itself would fill the sample with twins.
        rows = rows.take(
            np.unique(np.linspace(0, rows.rows - 1, _sample_rows(rows.rows, rows.size)).astype(int))
        )
        rows = rows.take(np.sort(np.unique(_hashes(rows), return_index=True)[1]))
    return rows, stream, whole


def scan(data: Any, steps: int | None) -> Iterator[Part]:
    """Yields one pass, or `steps` batches, in large parts."""
    stream = _started(data, steps, "steps")
    batches = itertools.islice(stream._open, steps)
    while some := _next(batches, max(_SAMPLE_BYTES // stream.first.size, 1)):
        yield Part.joined(some)


def _started(data: Any, steps: int | None, argument: str) -> Stream:
    if steps is None and _length(data) == np.inf:
        raise ValueError(
            f"The dataset is endless. Pass `{argument}` where there is such an argument, or cut it "
            "to one pass with `.take(batches)`."
        )
    stream = Stream(data, steps, restarts=argument != "steps_per_epoch")
    batches = next(stream._passes, stream._open)
    if (first := next(batches, None)) is None or first.rows == 0:
        raise ValueError("The dataset has no rows.")
    stream.first, stream._open = first, itertools.chain([first], batches)
    stream.batch_size, stream.batch_bytes = first.rows, first.size
    return stream


def _next(batches: Iterator[Part], count: int) -> list[Part]:
    return list(itertools.islice(batches, count))


def _head(batches: Iterator[Part], most: int) -> tuple[list[Part], bool]:
    """Returns the first batches, and whether there are no more."""
    head, size = [], 0
    for batch in batches:
        head.append(batch)
        size += batch.size
        if len(head) > most or size > MAX_HELD_BYTES:
            return head, False
    return head, True


def _sample_rows(rows: int, size: int) -> int:
    """Returns how many rows a sample has, if so many `rows` take `size` bytes."""
    return int(np.clip(_SAMPLE_BYTES * rows // size, _FEWEST_ROWS, _SAMPLE_ROWS))


def _hashes(part: Part) -> Array:
    return hashed(part.leaves)


def _length(data: Any) -> Any:
    """Returns the number of batches, infinity, or `None` if that is not known."""
    if isinstance(data, keras.utils.PyDataset):
        return np.inf if data.num_batches is None else data.num_batches
    count = int(data.cardinality()) if isinstance(data, tf.data.Dataset) else None
    return {tf.data.INFINITE_CARDINALITY: np.inf, tf.data.UNKNOWN_CARDINALITY: None}.get(
        count, count
    )


def _passes(data: Any) -> Iterator[Iterator[Part]]:
    """Yields pass after pass. Each must be read to its end before the next."""
    if isinstance(data, tf.data.Dataset):
        # One iterator for all. Under a global seed, each new one repeats the same random draws.
        items = data.enumerate().repeat().prefetch(2).as_numpy_iterator()
        starts = itertools.accumulate(items, lambda a, b: (a[0] + (b[0] == 0), b[1]))
        for _, own in itertools.groupby(starts, lambda item: item[0]):
            yield _batches(batch for _, batch in own)
    elif isinstance(data, keras.utils.PyDataset):
        yield from (_batches(_items(data)) for _ in itertools.count())
    else:
        yield _batches(data)


def _batches(given: Iterable[Any]) -> Iterator[Part]:
    for batch in given:
        parts = keras.utils.unpack_x_y_sample_weight(batch)
        part = Part(tf.nest.map_structure(np.asarray, tuple(p for p in parts if p is not None)))
        if any(leaf.ndim == 0 or len(leaf) != len(part.leaves[0]) for leaf in part.leaves):
            raise ValueError(
                "The dataset must yield batches whose parts have equal lengths, but it gave "
                f"shapes {[leaf.shape for leaf in part.leaves]}. Call `.batch(size)` on it."
            )
        yield part


def _items(data: keras.utils.PyDataset) -> Iterator[Any]:
    """Yields one pass in order, between the dataset's own hooks. Its workers are threads."""
    numbers = itertools.islice(itertools.count(), data.num_batches)
    data.on_epoch_begin()
    if data.workers > 1:
        with ThreadPoolExecutor(data.workers) as pool:
            ahead = collections.deque[Any]()
            for number in numbers:
                ahead.append(pool.submit(data.__getitem__, number))
                if len(ahead) > data.max_queue_size:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)
    else:
        yield from map(data.__getitem__, numbers)
    data.on_epoch_end()
