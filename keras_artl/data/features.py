"""Turns raw inputs into what the network receives, in TensorFlow ops that can be exported."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_artl.arrays import Array, Nest
from keras_artl.data import usual
from keras_artl.data.fields import Field, with_levels
from keras_artl.data.reach import Reach
from keras_artl.data.source import Source
from keras_artl.limits import MAX_FEATURES
from keras_artl.maths import robust
from keras_artl.maths.variation import Domain, Sampler
from keras_artl.settings import Settings

_CHUNK_VALUES = 1 << 19
# In spans: `Reach.room`. A long tail has more, and the trend of a date holds its last level.
# In raw units or a stated domain, the limit only keeps float32 finite.
_ROOM, _TAIL_ROOM, _DATE_ROOM, _FREE_ROOM = 3.0, 15.0, 1e-6, 1e6
# A row is unfamiliar from this many spans on. New rows often lie a little past the extremes.
_BEYOND = 0.05
_MOST_SHOWN = 64


class _Channel(NamedTuple):
    """In x's units. `below` and `above` give the gap to the far values, their span and count."""

    centre: float
    scale: float
    floor: float
    ceiling: float
    lowest: float
    highest: float
    continuous: bool
    marked: bool
    below: tuple[float, float, float] = (0.0, 0.0, 0.0)
    above: tuple[float, float, float] = (0.0, 0.0, 0.0)
    bend: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Scales numbers, unfolds dates, marks missing values and numbers the categories.

    The network receives, in order: the numeric channels, a log-like copy of each skewed one if
    asked for, a marker for each that had missing or far values, and the categories. Training rows
    are held packed, with one code a category. Unless the network takes those `codes`, they are
    one-hot encoded a batch at a time.

    The arrays have one entry a numeric channel. Values outside `floor` and `ceiling` count as
    missing, and are replaced by `fill`.
    """

    fields: list[Field]
    centre: Array
    scale: Array
    floor: Array
    ceiling: Array
    fill: Array
    reach: Reach
    continuous: Array
    marked: Array
    bent: Array
    bends: Array
    codes: bool = False

    @classmethod
    def fit(cls, source: Source, settings: Settings, standardize: bool, bend: bool) -> Encoder:
        """Measures the used rows. With `bend`, skewed channels get a log-like copy."""
        values, used = source.values, source.used
        fields = [with_levels(*pair, used) for pair in zip(source.fields, values, strict=True)]
        _check_width(sum(len(f.levels) or math.prod(f.shape) for f in fields))
        channels = [_measure(c, standardize, bend) for c in _channels(fields, values, used)]
        table = np.array([tf.nest.flatten(c) for c in channels], np.float64).reshape(-1, 18).T
        centre, scale, floor, ceiling, lowest, highest, continuous, marked = table[:8]
        gaps, groups, company = table[8:14].reshape(2, 3, -1).swapaxes(0, 1)
        lower, upper = (lowest - centre) / scale, (highest - centre) / scale
        free = settings.domain is not None or not standardize
        usual = np.where(table[-1], _TAIL_ROOM, _ROOM)
        room = np.where(_trends(fields), _DATE_ROOM, _FREE_ROOM if free else usual)
        reach = Reach(lower, upper, gaps / scale, groups / scale, company, room)
        fill = np.zeros_like(lower) if standardize else (lower + upper) / 2
        bent = np.flatnonzero(table[-1])
        limits = (floor, ceiling, fill, reach, continuous > 0)
        return cls(fields, centre, scale, *limits, np.flatnonzero(marked), bent, table[14:, bent])

    def without_markers(self) -> Encoder:
        """Returns an encoder that puts missing values below the range, and adds no features."""
        fill, lower, upper = self.fill.copy(), self.reach.lower, self.reach.upper
        fill[self.marked] = (lower - np.maximum((upper - lower) / 4, 1))[self.marked]
        return replace(self, fill=fill, marked=self.marked[:0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row as the network receives it."""
        levels = len(self._categories) if self.codes else sum(len(f.levels) for f in self.fields)
        return (*self.fields[0].shape[:-1], self.numeric + levels)

    @property
    def levels(self) -> tuple[int, ...]:
        """How many levels each code that the network receives has, beside one for the unseen."""
        return tuple(len(f.levels) for f in self._categories if self.codes)

    @property
    def chunk(self) -> int:
        """How many rows to run through a network at once."""
        return int(np.clip(_CHUNK_VALUES // math.prod(self.shape), 32, 4096))

    @property
    def numeric(self) -> int:
        """How many features come before the categories."""
        return len(self.centre) + len(self.bent) + len(self.marked)

    @property
    def empty(self) -> Array:
        """Which channels held no value in training."""
        return np.asarray(self.floor > self.ceiling)

    @property
    def drifts(self) -> Array:
        """Which channels are the trend of a date."""
        return _trends(self.fields)

    @property
    def _categories(self) -> list[Field]:
        return [f for f in self.fields if f.kind == "category"]

    @property
    def names(self) -> list[str]:
        """The features, with one for each level of a category."""
        numeric = []
        for f in self.fields:
            if f.kind == "array":
                numeric += [f"x{number}" for number in range(f.shape[-1])]
            elif f.kind != "category":
                waves = [f"{f.name}: {wave} {c}" for c in f.cycles for wave in ("sin", "cos")]
                numeric += [f.name, *waves]
        levels = [f"{f.name}={level}" for f in self.fields for level in f.levels]
        logs = [f"{numeric[channel]}: log" for channel in self.bent]
        return numeric + logs + [f"{numeric[c]} is missing" for c in self.marked] + levels

    @property
    def owners(self) -> Array:
        """The number of the user's column behind each packed channel."""
        widths = [usual.width(f) for f in self.fields]
        numeric, codes = [], []
        for f, end, width in zip(self.fields, np.cumsum(widths), widths, strict=True):
            if f.kind == "category":
                codes.append(end - 1)
            else:
                own = np.resize(np.arange(end - width, end), (f.shape or [1])[-1])
                numeric += [*own, *[end - 1] * 2 * len(f.cycles)]
        copies = [numeric[channel] for channel in (*self.bent, *self.marked)]
        return np.array(numeric + copies + codes, np.int32)

    @property
    def signature(self) -> list[tf.TensorSpec]:
        """The export's inputs, one a field."""
        return [
            tf.TensorSpec([None, *f.shape], tf.bool if f.kind == "flag" else _dtype(f))
            for f in self.fields
        ]

    def domain(self, corners: Sequence[ArrayLike] | None = None) -> Domain:
        """Returns Ω: the box around the training rows, or that of `corners`, in x's units."""
        lower, upper = self.reach.lower, self.reach.upper
        if corners is not None:
            if any(f.kind in ("category", "date") for f in self.fields):
                raise ValueError("`domain` needs numeric features, without categories or dates.")
            if any(np.shape(corner) not in ((), (1,), lower.shape) for corner in corners):
                raise ValueError(
                    f"Each corner of `domain` must be a number, or {len(lower)} of them, one a "
                    f"feature. Received shapes {[np.shape(corner) for corner in corners]}."
                )
            lower, upper = ((np.array(corner) - self.centre) / self.scale for corner in corners)
        ends = [np.concatenate([end, self._bend(tf.constant(end))]) for end in (lower, upper)]
        continuous = np.concatenate([self.continuous, self.continuous[self.bent]])
        padded = (np.pad(a, (0, self.shape[-1] - len(a))) for a in (*ends, continuous))
        return Domain(*(np.broadcast_to(array, self.shape) for array in padded))

    def sampler(self, corners: Sequence[ArrayLike] | None, seed: int) -> Sampler:
        """Returns the sampler of the penalty's points in that `domain`. A graph may ask for it."""
        with tf.init_scope():
            domain = self.domain(corners)
        return Sampler.over(domain, seed)

    def tensors(self, values: list[Array], rows: slice | Array) -> list[tf.Tensor]:
        """Returns some rows of `values` as the tensors that `pack` takes."""
        return [
            tf.convert_to_tensor(np.asarray(array[rows], _dtype(f).as_numpy_dtype), _dtype(f))
            for f, array in zip(self.fields, values, strict=True)
        ]

    def conform(self, inputs: tf.Tensor | Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """Returns one tensor, or a mapping of columns, as the tensors that `pack` takes."""
        if isinstance(inputs, Mapping):
            raw = [inputs[f.name] for f in self.fields]
        else:
            whole = self.fields[0].kind == "array"
            raw = [inputs] if whole else tf.unstack(inputs, len(self.fields), axis=1)
        return [
            tf.reshape(tf.cast(tensor, _dtype(f)), [tf.shape(tensor)[0], *f.shape])
            for f, tensor in zip(self.fields, raw, strict=True)
        ]

    def pack_all(self, values: list[Array]) -> tf.Tensor:
        """Packs every row, a chunk at a time, so that no float64 copy of the data is made."""
        size = max(1, _CHUNK_VALUES // sum(math.prod(f.shape) for f in self.fields))
        chunks = (slice(start, start + size) for start in range(0, len(values[0]), size))
        return tf.concat([self.pack(self.tensors(values, chunk)) for chunk in chunks], 0)

    def pack(self, raw: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns scaled channels, markers and category codes."""
        parts = []
        if len(self.centre):
            scaled, present = self._scaled(raw)
            near, crossed = self.reach(scaled)
            parts.append(tf.where(present, near, self.fill))
            if len(self.bent):
                parts.append(self._bend(parts[0]))
            if len(self.marked):
                marks = tf.where(present, crossed, tf.ones((), tf.float64))
                parts.append(tf.gather(marks, self.marked, axis=-1))
        parts += [codes[:, None] for codes in self._codes(raw)]
        return tf.concat([tf.cast(part, tf.float32) for part in parts], -1)

    def unpack(self, packed: Nest) -> Nest:
        """Returns what the network receives. An unseen category is the mix seen in training."""
        if self.codes or not self._categories:
            return packed
        parts = [packed[:, : self.numeric]]
        for column, f in enumerate(self._categories, self.numeric):
            codes = tf.cast(packed[:, column], tf.int32)
            seen = codes[:, None] < len(f.levels)
            parts.append(tf.where(seen, tf.one_hot(codes, len(f.levels)), tf.constant(f.shares)))
        return tf.concat(parts, -1)

    def table(self, packed: Nest) -> tf.Tensor:
        """Flattens what the network receives. Codes become markers of the commonest levels."""
        x = tf.reshape(self.unpack(packed), [-1, math.prod(self.shape)])
        if not self.levels:
            return x
        columns = np.repeat(np.arange(len(self.levels)), self.levels)
        codes = np.concatenate([np.arange(count, dtype=np.float32) for count in self.levels])
        shares = np.concatenate([f.shares for f in self._categories])
        shown = np.argsort(-shares * (1 - shares), kind="stable")[:_MOST_SHOWN]
        held = tf.gather(x, self.numeric + columns[shown], axis=1) == codes[shown]
        return tf.concat([x[:, : self.numeric], tf.cast(held, tf.float32)], 1)

    def novelty(self, raw: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns each channel's `Reach.distances` and gaps, and the rows that held each level."""
        distances = missing = none = tf.zeros([tf.shape(raw[0])[0], 0], tf.float64)
        if len(self.centre):
            scaled, present = self._scaled(raw)
            inner = list(range(1, len(self.shape)))
            distances = tf.reduce_mean(self.reach.distances(scaled), inner)
            missing = tf.reduce_mean(1 - tf.cast(present, tf.float64), inner)
        pairs = zip(self._categories, self._codes(raw), strict=True)
        counts = [tf.gather(np.append(f.shares, 0) * f.rows, codes)[:, None] for f, codes in pairs]
        return distances, missing, tf.concat([none, *counts], 1)

    def unfamiliar(self, raw: Sequence[tf.Tensor]) -> tf.Tensor:
        """Says which rows lie beyond the training rows, or hold a level or a gap that none did."""
        distances, missing, counts = self.novelty(raw)
        expected = np.isin(np.arange(len(self.centre)), self.marked) | (
            self.fill < self.reach.lower
        )
        strange = [distances > _BEYOND, (missing > 0) & ~(expected | self.empty)]
        return tf.reduce_any(tf.concat([*strange, counts == 0], 1), 1)

    def _scaled(self, raw: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the channels, with a harmless value in each gap, and which are present."""
        numbers = _numbers(self.fields, raw)
        present = (numbers >= self.floor) & (numbers <= self.ceiling)
        # Centre in float64: a timestamp loses its seconds in float32.
        return tf.where(present, (numbers - self.centre) / self.scale, self.reach.lower), present

    def _codes(self, raw: Sequence[tf.Tensor]) -> Iterator[tf.Tensor]:
        for f, text in zip(self.fields, raw, strict=True):
            if f.kind == "category":
                # The levels come first, so they keep their numbers and unseen text gets others.
                codes = tf.unique(tf.concat([tf.constant(f.levels, tf.string), text], 0)).idx
                yield tf.minimum(codes[len(f.levels) :], len(f.levels))

    def _bend(self, scaled: tf.Tensor) -> tf.Tensor:
        origin, knee, centre, scale = self.bends
        # Levelled off below the training range, where a logarithm would plunge.
        beyond = tf.maximum((tf.gather(scaled, self.bent, axis=-1) - origin) / knee, -0.5)
        return (tf.math.log1p(beyond) - centre) / scale


def _dtype(f: Field) -> tf.DType:
    # Booleans too are numbers here, since they may be missing.
    return tf.string if f.kind == "category" else tf.float64


def _trends(fields: list[Field]) -> Array:
    numeric = (f for f in fields if f.kind != "category")
    each = [
        [f.kind == "date"] * (f.shape or [1])[-1] + [False] * 2 * len(f.cycles) for f in numeric
    ]
    return np.array([trend for own in each for trend in own], bool)


def _numbers(fields: list[Field], raw: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the numeric channels in float64, along the last axis."""
    if fields[0].kind == "array":
        return raw[0]
    channels = []
    for f, values in zip(fields, raw, strict=True):
        if f.kind != "category":
            channels.append(tf.cast(values, tf.float64))
        for period in f.cycles.values():
            angle = tf.math.floormod(values, period) * (2 * math.pi / period)
            channels += [tf.sin(angle), tf.cos(angle)]
    return tf.stack(channels, -1)


def _channels(fields: list[Field], values: list[Array], used: Array) -> Iterator[Array]:
    rows = used if len(used) < len(values[0]) else slice(None)
    for f, array in zip(fields, values, strict=True):
        if f.kind == "array":
            yield from (array[rows, ..., channel] for channel in range(f.shape[-1]))
        elif f.kind != "category":
            yield from _numbers([f], [tf.constant(array[rows], tf.float64)]).numpy().T


def _measure(channel: Array, standardize: bool, bend: bool) -> _Channel:
    ordered = np.sort(channel.astype(np.float64, order="C"), axis=None)
    present = ordered[: np.searchsorted(ordered, np.nan)]
    low, high = robust.fences(present)
    first, end = np.searchsorted(present, low), np.searchsorted(present, high, "right")
    main, floor, ceiling = present[first:end], -np.inf, np.inf
    # Nothing is learned about an empty or constant channel, so new values in it count as missing.
    if len(main) == 0:
        return _Channel(0.0, 1.0, np.inf, -np.inf, 0.0, 0.0, False, False)
    lowest, highest, marked = main[0], main[-1], len(main) < len(ordered)
    continuous = np.searchsorted(main, lowest, "right") < np.searchsorted(main, highest)
    centre, scale = robust.feature_centre_and_scale(main) if standardize else (0.0, 1.0)
    if lowest == highest and not marked:
        floor = ceiling = lowest
    outward = (lowest - present[:first][::-1], present[end:] - highest)
    below, above = ((o[0], o[-1] - o[0], len(o)) if len(o) else (0.0, 0.0, 0.0) for o in outward)
    ranges = (centre, scale, floor, ceiling, lowest, highest)
    measured = _Channel(*ranges, bool(continuous), marked, below, above)
    if not (bend and standardize and continuous):
        return measured
    sample = main[np.linspace(0, len(main) - 1, min(len(main), 5000)).astype(int)]
    return measured._replace(bend=robust.straightening_log((sample - centre) / scale))


def _check_width(width: int) -> None:
    if not 0 < width <= MAX_FEATURES:
        raise ValueError(
            f"`x` has {width:,} feature(s) a row, counting each category as one. It needs at "
            f"least 1, and the limit is {MAX_FEATURES:,}."
        )
