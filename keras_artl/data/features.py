"""Turns raw inputs into what the network receives, in TensorFlow ops that can be exported."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_artl.arrays import Array
from keras_artl.data.fields import Field, with_levels
from keras_artl.data.source import Source
from keras_artl.limits import MAX_FEATURES
from keras_artl.maths import robust
from keras_artl.maths.variation import Domain, Sampler

_CHUNK_VALUES = 1 << 19
_FARTHEST = 1e6


class _Channel(NamedTuple):
    centre: float
    scale: float
    floor: float
    ceiling: float
    lowest: float
    highest: float
    continuous: bool
    gaps: bool
    bend: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Encoder:
    """Scales numbers, unfolds dates, marks missing values and one-hot encodes categories.

    The network receives, in order: the numeric channels, a log-like copy of each skewed one if
    asked for, a 0/1 marker for each that had missing values, and the categories. Training rows are
    held packed, with one code a category, and unpacked a batch at a time.

    The arrays have one entry a numeric channel. Values outside `floor` and `ceiling` count as
    missing, and are replaced by `fill`. `lower` and `upper` span the training values.
    """

    fields: list[Field]
    centre: Array
    scale: Array
    floor: Array
    ceiling: Array
    fill: Array
    lower: Array
    upper: Array
    continuous: Array
    marked: Array
    bent: Array
    bends: Array

    @classmethod
    def fit(cls, source: Source, standardize: bool, bend: bool) -> "Encoder":
        """Measures the used rows. With `bend`, skewed channels get a log-like copy."""
        values, used = source.values, source.used
        fields = [with_levels(*pair, used) for pair in zip(source.fields, values, strict=True)]
        _check_width(sum(len(f.levels) or math.prod(f.shape) for f in fields))
        channels = [_measure(c, standardize, bend) for c in _channels(fields, values, used)]
        table = np.array([(*c[:-1], *c.bend) for c in channels], np.float64).reshape(-1, 12).T
        centre, scale, floor, ceiling, lowest, highest, continuous, gaps = table[:8]
        lower, upper = (lowest - centre) / scale, (highest - centre) / scale
        fill = np.zeros_like(lower) if standardize else (lower + upper) / 2
        bent = np.flatnonzero(table[-1])
        limits = (floor, ceiling, fill, lower, upper, continuous > 0)
        return cls(fields, centre, scale, *limits, np.flatnonzero(gaps), bent, table[8:, bent])

    def without_markers(self) -> "Encoder":
        """Returns an encoder that puts missing values below the range, and adds no features."""
        fill = self.fill.copy()
        fill[self.marked] = (self.lower - np.maximum((self.upper - self.lower) / 4, 1))[self.marked]
        return replace(self, fill=fill, marked=self.marked[:0])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row as the network receives it."""
        return (*self.fields[0].shape[:-1], self._numeric + sum(len(f.levels) for f in self.fields))

    @property
    def chunk(self) -> int:
        """How many rows to run through a network at once."""
        return int(np.clip(_CHUNK_VALUES // math.prod(self.shape), 32, 4096))

    @property
    def _numeric(self) -> int:
        return len(self.centre) + len(self.bent) + len(self.marked)

    @property
    def names(self) -> list[str]:
        """What each entry of the last axis holds."""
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
    def signature(self) -> list[tf.TensorSpec]:
        """The export's inputs, one a field."""
        return [
            tf.TensorSpec([None, *f.shape], tf.bool if f.kind == "flag" else _dtype(f))
            for f in self.fields
        ]

    def domain(self, corners: Sequence[ArrayLike] | None = None) -> Domain:
        """Returns Ω: the box around the training rows, or that of `corners`, in x's units."""
        lower, upper = self.lower, self.upper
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
        """Returns some rows of `values` as the tensors that `__call__` takes."""
        return [
            tf.convert_to_tensor(np.asarray(array[rows], _dtype(f).as_numpy_dtype), _dtype(f))
            for f, array in zip(self.fields, values, strict=True)
        ]

    def conform(self, inputs: tf.Tensor | Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """Returns one tensor, or a mapping of columns, as the tensors that `__call__` takes."""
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
            numbers = _numbers(self.fields, raw)
            present = (numbers >= self.floor) & (numbers <= self.ceiling)
            # Centre in float64: a timestamp loses its seconds in float32.
            scaled = tf.where(present, (numbers - self.centre) / self.scale, self.fill)
            bounded = tf.clip_by_value(scaled, self.lower - _FARTHEST, self.upper + _FARTHEST)
            parts.append(tf.cast(bounded, tf.float32))
            if len(self.bent):
                parts.append(tf.cast(self._bend(bounded), tf.float32))
            if len(self.marked):
                parts.append(tf.cast(~tf.gather(present, self.marked, axis=-1), tf.float32))
        for f, text in zip(self.fields, raw, strict=True):
            if f.kind == "category":
                # The levels come first, so they keep their numbers and unseen text gets others.
                codes = tf.unique(tf.concat([tf.constant(f.levels, tf.string), text], 0)).idx
                parts.append(tf.cast(codes[len(f.levels) :, None], tf.float32))
        return tf.concat(parts, -1)

    def unpack(self, packed: tf.Tensor) -> tf.Tensor:
        """One-hot encodes the categories. An unseen one becomes the mix seen in training."""
        categories = [f for f in self.fields if f.kind == "category"]
        if not categories:
            return packed
        parts = [packed[:, : self._numeric]]
        for column, f in enumerate(categories, self._numeric):
            codes = tf.cast(packed[:, column], tf.int32)
            seen = codes[:, None] < len(f.levels)
            parts.append(tf.where(seen, tf.one_hot(codes, len(f.levels)), tf.constant(f.shares)))
        return tf.concat(parts, -1)

    def __call__(self, raw: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns what the network receives."""
        return self.unpack(self.pack(raw))

    def _bend(self, scaled: tf.Tensor) -> tf.Tensor:
        origin, knee, centre, scale = self.bends
        # Levelled off below the training range, where a logarithm would plunge.
        beyond = tf.maximum((tf.gather(scaled, self.bent, axis=-1) - origin) / knee, -0.5)
        return (tf.math.log1p(beyond) - centre) / scale


def _dtype(f: Field) -> tf.DType:
    # Booleans too are numbers here, since they may be missing.
    return tf.string if f.kind == "category" else tf.float64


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
    floor, ceiling = robust.fences(present)
    good = present[np.searchsorted(present, floor) : np.searchsorted(present, ceiling, "right")]
    # Nothing is learned about an empty or constant channel, so new values in it count as missing.
    if len(good) == 0:
        return _Channel(0.0, 1.0, np.inf, -np.inf, 0.0, 0.0, False, False)
    lowest, highest, gaps = good[0], good[-1], len(good) < len(ordered)
    continuous = np.searchsorted(good, lowest, "right") < np.searchsorted(good, highest)
    centre, scale = 0.0, 1.0
    if standardize:
        centre, scale = robust.feature_centre_and_scale(good)
    if lowest == highest and not gaps:
        floor = ceiling = lowest
    measured = _Channel(centre, scale, floor, ceiling, lowest, highest, bool(continuous), gaps)
    if not (bend and standardize and continuous):
        return measured
    sample = good[np.linspace(0, len(good) - 1, min(len(good), 5000)).astype(int)]
    return measured._replace(bend=robust.straightening_log((sample - centre) / scale))


def _check_width(width: int) -> None:
    if not 0 < width <= MAX_FEATURES:
        raise ValueError(
            f"`x` has {width:,} feature(s) a row, counting each category as one. It needs at "
            f"least 1, and the limit is {MAX_FEATURES:,}."
        )
