"""Cuts rows into batches: those held in memory, or a stream's, a window at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from keras_artl.arrays import Array, Nest, ahead
from keras_artl.data.reading import windows
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source
from keras_artl.settings import FitOptions
from keras_artl.training import progress

SHORT_EPOCH, _REFRESHES = 32, 8
# The share of the usual steps that is left after a search on all the rows, and on a sample.
_AFTER_SEARCH, _AFTER_SAMPLE = 0.1, 0.4
_USUAL_WEIGHTS = 20_000


class Layout(NamedTuple):
    """How rows are cut into batches. Every step has one shape, `width`, so it is traced once.

    For a stream, `used` is the rows of a window, which may come `short`.
    """

    used: int
    size: int
    width: int
    whole: bool
    short: bool = False

    @classmethod
    def of(
        cls, source: Source, options: FitOptions, replica_count: int, smallest: int = 128
    ) -> Layout:
        """By default, batches grow eightfold from the `smallest` with the rows, and are even."""
        used, stream = len(source.used), source.stream
        even = math.ceil(used / math.ceil(used / np.clip(used // 64, smallest, 8 * smallest)))
        size = min(options.batch_size or (options.epochs and source.stream_batch) or even, used)
        if stream:
            used = stream.batch_size * stream.window
            size = min(options.batch_size or stream.batch_size, used)
        width = replica_count * math.ceil(size / replica_count)
        whole = len(source.y) == used == size == width and not stream
        return cls(used, size, width, whole, bool(stream))

    @property
    def steps(self) -> int:
        """Steps an epoch, or a window."""
        return math.ceil(self.used / self.size)

    @property
    def padded(self) -> bool:
        """Whether a batch may hold padding."""
        return self.short or self.steps * self.width != self.used

    def total(self, epochs: int | None, searched: int) -> float:
        """Returns the steps of some epochs, or else enough after a search on so many rows."""
        if epochs is not None:
            return epochs * self.steps
        share = _AFTER_SEARCH if searched == self.used else _AFTER_SAMPLE if searched else 1
        return float(3000 * max(self.used / 1000, 1.0) ** 0.3 * share)

    def cost(self, steps: float, weights: int = _USUAL_WEIGHTS) -> float:
        """Returns the nominal seconds of a final fit. A step has the penalty to work out too."""
        return progress.TRACING + progress.training_cost(1.5 * steps, self.size, weights)

    def batches(self, order: Array) -> Array:
        """Cuts an order of rows into (steps, width). Padding repeats other rows, as −1 − row."""
        steps, count = math.ceil(len(order) / self.size), len(order)
        if steps * self.width == count:
            return order.reshape(steps, self.width)
        places = np.arange(steps)[:, None] * self.size + np.arange(self.width)
        rows = order[places % count]
        return np.where((np.arange(self.width) < self.size) & (places < count), rows, -1 - rows)


class Held(NamedTuple):
    """Rows in memory: `Rows.tensors`, the rows to draw, and the shuffling's seed, if any."""

    layout: Layout
    data: list[Nest]
    used: Array
    seed: int | None

    @property
    def steps(self) -> int:
        """Steps an epoch."""
        return self.layout.steps

    def batches(self, step: int) -> Array:
        """Returns the epoch that starts at this step, so a resumed fit goes as an unbroken one."""
        if self.seed is None or self.steps == 1:
            return self.layout.batches(self.used)
        return self.layout.batches(np.random.default_rng([self.seed, step]).permutation(self.used))

    def parts(self, step: int) -> Iterator[tuple[list[Nest], Array]]:
        """Yields an epoch's data and batches. The threshold is refreshed after each part."""
        batches, period = self.batches(step), max(SHORT_EPOCH, math.ceil(self.steps / _REFRESHES))
        return ((self.data, batches[n : n + period]) for n in range(0, self.steps, period))


class Streamed(NamedTuple):
    """A stream. ξ has a row for each of a window's, so the threshold is a running quantile.

    Attributes:
        sample: Of the stream, with its scaling.
        withhold: Sees each window, and says which rows must not be trained on.
    """

    layout: Layout
    sample: Rows
    withhold: Callable[[Source], Array | bool]

    @property
    def steps(self) -> int | None:
        """Steps an epoch, once that is known."""
        stream = self.sample.source.stream
        rows = (stream.steps or stream.length or 0) * stream.batch_size if stream else 0
        return math.ceil(rows / self.layout.size) or None

    def parts(self, _: int) -> Iterator[tuple[list[Nest], Array]]:
        """Yields an epoch's data and batches, window by window."""
        size, sample = self.layout.used, self.sample
        stream, weight = sample.source.stream, sample.source.weight
        read = (
            Rows.of(replace(source, usual_weight=weight), sample.encoder, sample.targets)
            for source in windows(sample.source)
        )
        # Workers must exchange their windows and their gradients in one order.
        for window in read if stream and stream.exchange else ahead(read):
            source = window.source
            usable = source.counted.any(axis=1) & np.logical_not(self.withhold(source))
            used = np.flatnonzero(usable)
            for first in np.unique(used // size) * size:
                # Rows are copied only to fill up a short window: they may be large.
                own, count = used[used // size == first // size] - first, len(source.y) - first
                rows = slice(first, first + size) if count >= size else first + np.resize(own, size)
                order = own if count >= size else np.arange(len(own))
                yield window.take(rows).tensors(), self.layout.batches(order)


type Feed = Held | Streamed
