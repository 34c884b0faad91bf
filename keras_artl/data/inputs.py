"""Hands a network its own inputs: scaled if they are plain numbers, and otherwise untouched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest
from keras_artl.data import tensors, usual
from keras_artl.data.fields import Field
from keras_artl.data.source import Source
from keras_artl.maths import robust
from keras_artl.maths.variation import Points

_MEASURED_VALUES, _FEWEST_MEASURED, _CHUNK_VALUES = 1_000_000, 200, 1 << 17
# In spans of a channel's range: where a scaled value is held, and from where a row is unfamiliar.
_ROOM, _BEYOND = 10.0, 0.05


@dataclass(frozen=True, eq=False)
class Inputs:
    """The encoder of inputs that are no table. Rows stay as they came, so bytes stay bytes.

    Attributes:
        fields: One for each input.
        channels: Each one's centre, scale, lowest and highest value along its last axis, stacked.
            It is empty for ids and text.
        scaled: Whether the network gets each one standardised.
    """

    fields: list[Field]
    channels: list[Array]
    scaled: list[bool]
    levels = ()

    @classmethod
    def fit(cls, source: Source, scaled: list[bool]) -> Inputs:
        """Measures some of the used rows."""
        channels = []
        for f, values in zip(source.fields, source.values, strict=True):
            most = max(_MEASURED_VALUES // values[:1].size, _FEWEST_MEASURED)
            some = values[source.used[:: 1 + len(source.used) // most]]
            columns = some.reshape(-1, (f.shape or [1])[-1]).T[
                : None if _dtype(f).is_floating else 0
            ]
            channels.append(np.array([_measure(column) for column in columns]).reshape(-1, 4).T)
        return cls(source.fields, channels, scaled)

    @property
    def shape(self) -> tuple[int, ...]:
        """How many values a row holds."""
        return (sum(math.prod(f.shape) for f in self.fields),)

    @property
    def chunk(self) -> int:
        """How many rows to run through a network at once."""
        return int(np.clip(_CHUNK_VALUES // self.shape[0], 32, 1024))

    @property
    def names(self) -> list[str]:
        """The inputs."""
        return [f.name for f in self.fields]

    @property
    def drifts(self) -> Array:
        """No input is the trend of a date."""
        return np.zeros(0, bool)

    @property
    def owners(self) -> list[Array]:
        """The number of the user's column behind each input, or each entry of its last axis."""
        widths = [usual.width(f) for f in self.fields]
        return np.split(np.arange(sum(widths), dtype=np.int32), np.cumsum(widths)[:-1])

    @property
    def signature(self) -> list[tf.TensorSpec]:
        """The export's inputs, one a field. Floats are float64, as a table's are."""
        dtypes = (tf.float64 if _dtype(f).is_floating else _dtype(f) for f in self.fields)
        return [
            tf.TensorSpec([None, *f.shape], d) for f, d in zip(self.fields, dtypes, strict=True)
        ]

    def sampler(self, corners: object, seed: int) -> Between:
        """Returns the sampler of the penalty's points."""
        return Between(self, seed)

    def tensors(self, values: list[Array], rows: slice | Array) -> list[tf.Tensor]:
        """Returns some rows of `values` as the tensors that `pack` takes."""
        pairs = zip(self.fields, values, strict=True)
        return [_tensor(array[rows], _dtype(f)) for f, array in pairs]

    def conform(self, inputs: Nest) -> list[tf.Tensor]:
        """Returns tensors, arranged as the network takes them, as `pack` takes them."""
        return [
            tf.reshape(tf.cast(part, _dtype(f)), [-1, *f.shape])
            for f, part in zip(self.fields, tensors.split(self.fields, inputs), strict=True)
        ]

    def pack_all(self, values: list[Array]) -> list[tf.Tensor]:
        """Packs every row. Pixels and other narrow numbers are not widened."""
        packed = []
        for f, own, array in zip(self.fields, self.channels, values, strict=True):
            tensor = _tensor(array, array.dtype if _narrow(f, array) else _dtype(f))
            gaps = own.size and array.dtype.kind == "f" and np.isnan(array.max(initial=0))
            packed.append(_filled(tensor, own) if gaps else tensor)
        return packed

    def pack(self, raw: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Returns the rows as they are, but that a missing number becomes its channel's median."""
        return [
            _filled(t, own) if own.size else t for t, own in zip(raw, self.channels, strict=True)
        ]

    def unpack(self, packed: Nest) -> Nest:
        """Returns what the network receives."""
        parts = []
        for f, own, scaled, part in zip(
            self.fields, self.channels, self.scaled, packed, strict=True
        ):
            if own.size and scaled:
                # Broadcasting along a short last axis is several times slower than along a row.
                centre, scale, lower, upper = np.tile(own, math.prod(f.shape[:-1]))
                rows = tf.reshape(tf.cast(part, _dtype(f)), [-1, len(centre)])
                room = _ROOM * max(np.max((upper - lower) / scale), 1)
                part = tf.reshape(
                    tf.clip_by_value((rows - centre) / scale, -room, room), [-1, *f.shape]
                )
            parts.append(tf.cast(part, tf.float32) if own.size else part)
        return tensors.nested(self.fields, parts)

    def table(self, packed: Nest) -> tf.Tensor:
        """Returns no features: the noise may depend on the level alone."""
        return tf.zeros([tf.shape(packed[0])[0], 0])

    def unfamiliar(self, raw: Sequence[tf.Tensor]) -> tf.Tensor:
        """Says which rows have a vector of numbers that lies beyond the training rows'."""
        strange = tf.zeros(tf.shape(raw[0])[:1], tf.bool)
        for f, own, part in zip(self.fields, self.channels, raw, strict=True):
            if own.size and len(f.shape) < 2:
                *_, lower, upper = own
                values, margin = tf.reshape(part, [-1, len(lower)]), _BEYOND * (upper - lower)
                strange |= tf.reduce_any((values < lower - margin) | (values > upper + margin), 1)
        return strange


class Between(NamedTuple):
    """Draws the penalty's points for `Inputs`. Ids and text come from the batch, and stay fixed.

    A vector of numbers is uniform in its box. But a box of pixels holds hardly any image, so an
    input with more axes is uniform on the line between two rows of the batch.
    """

    inputs: Inputs
    seed: int

    def draw(self, count: int, step: tf.Tensor | int, batch: Nest) -> Points:
        """Returns a step's points. Directions are in standard deviations, scaled or not."""
        inputs, parts = self.inputs, tensors.split(self.inputs.fields, batch)
        sizes = [
            math.prod(f.shape) * bool(c.size)
            for f, c in zip(inputs.fields, inputs.channels, strict=True)
        ]
        key = tf.stack([tf.constant(self.seed, tf.int64), tf.cast(step, tf.int64)])
        boxed = [size * (len(f.shape) < 2) for f, size in zip(inputs.fields, sizes, strict=True)]
        uniform = tf.random.stateless_uniform([count, 4 + sum(boxed)], key)
        ends, along, axis, *cubes = tf.split(uniform, [2, 1, 1, *boxed], 1)
        pairs = tf.cast(ends * tf.cast(tf.shape(parts[0])[0], tf.float32), tf.int32)
        axes = tf.cast(axis[:, 0] * sum(sizes), tf.int32)
        drawn = []
        for n, (f, part) in enumerate(zip(inputs.fields, parts, strict=True)):
            point, unit, direction = tf.gather(part, pairs[:, 0]), None, None
            if sizes[n]:
                centre, scale, lower, upper = inputs.channels[n]
                if inputs.scaled[n]:
                    lower, upper, scale = (lower - centre) / scale, (upper - centre) / scale, 1.0
                if boxed[n]:
                    point = tf.reshape(lower + (upper - lower) * cubes[n], [count, *f.shape])
                else:
                    share = tf.reshape(along, [count, *[1] * len(f.shape)])
                    point += share * (tf.gather(part, pairs[:, 1]) - point)
                unit = tf.constant(scale, tf.float32)
                one = tf.one_hot(axes - sum(sizes[:n]), sizes[n])
                direction = unit * tf.reshape(one, [count, *f.shape])
            drawn.append((point, direction, unit))
        at, directions, units = (
            tensors.nested(inputs.fields, list(own)) for own in zip(*drawn, strict=True)
        )
        return Points(at, directions, axis[0], units, sum(sizes))


def _dtype(f: Field) -> tf.DType:
    """Vectors come in float64, like a table's columns: float32 would cut a timestamp short."""
    dtype = tf.as_dtype(f.form or "float32")
    return dtype if not dtype.is_floating else tf.float64 if len(f.shape) < 2 else tf.float32


def _filled(values: tf.Tensor, channels: Array) -> tf.Tensor:
    return tf.where(tf.math.is_nan(values), _tensor(channels[0], values.dtype), values)


def _narrow(f: Field, values: Array) -> bool:
    return _dtype(f).is_floating and values.itemsize < _dtype(f).size


def _tensor(values: Array, dtype: Any) -> tf.Tensor:
    return tf.convert_to_tensor(np.asarray(values, tf.as_dtype(dtype).as_numpy_dtype), dtype)


def _measure(values: Array) -> tuple[float, float, float, float]:
    main = robust.main_values(values[~np.isnan(values)].astype(np.float64))
    if len(main) == 0:
        return 0.0, 1.0, 0.0, 0.0
    return (*robust.feature_centre_and_scale(main), main[0], main[-1])
