"""Checked data in the user's units: what `fit`, `evaluate` and the tuner start from."""

import hashlib
import math
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import columns, fields, streams
from keras_artl.data.fields import Field
from keras_artl.limits import MAX_OUTPUTS, check_number

_MIXER = 0x9E3779B97F4A7C15


@dataclass(frozen=True, eq=False)
class Samples:
    """Features by field, and targets shaped (rows, outputs), NaN where they count nowhere."""

    fields: list[Field]
    values: list[Array]
    y: Array
    weights: Array | None
    groups: Array | None
    index: Any
    output_names: list[str]
    stream_batch: int | None = None

    @cached_property
    def used(self) -> Array:
        """The numbers of the rows that have a target and a weight."""
        return np.flatnonzero(self.counted.any(axis=1)).astype(np.int32)

    @cached_property
    def counted(self) -> Array:
        """Which targets are present and have a weight, shaped like `y`."""
        present: Array = ~np.isnan(self.y)
        return present if self.weights is None else present & (self.weights[:, None] > 0)

    def take(self, rows: slice | Array) -> "Samples":
        """Returns some of the rows."""
        return replace(
            self,
            values=[array[rows] for array in self.values],
            y=self.y[rows],
            weights=None if self.weights is None else self.weights[rows],
            groups=None if self.groups is None else self.groups[rows],
            index=None if self.index is None else self.index[rows],
        )

    def split(self, share: float) -> tuple["Samples", "Samples"]:
        """Sets the last rows aside for validation, as Keras does."""
        cut = math.floor(len(self.y) * (1 - check_number("validation_split", share, 0, 1)))
        first, last = self.take(slice(cut)), self.take(slice(cut, None))
        if not (first.counted.any() and last.counted.any()):
            raise ValueError(
                f"`validation_split={share}` leaves no usable rows on one side of {len(self.y)}."
            )
        return first, last

    def row_hashes(self) -> Array:
        """Returns 64 bits a row that are equal for equal rows, whatever their dtype."""
        hashes = np.full(len(self.y), zlib.crc32(repr(self.fields).encode()), np.uint64)
        for array in (*self.values, self.y, self.weights):
            if array is not None:
                size = 1 + 2**17 // array[:1].size
                for start in range(0, len(array), size):
                    rows = slice(start, start + size)
                    hashes[rows] = hashes[rows] * np.uint64(_MIXER) + _hashed(array[rows])
        return hashes

    def fingerprint(self, hashes: Array) -> str:
        """Returns a digest of the rows, in order, and of their groups."""
        groups = b"" if self.groups is None else self.groups.tobytes()
        return hashlib.sha256(hashes.tobytes() + groups).hexdigest()


def _hashed(values: Array) -> Array:
    if values.dtype == object:
        values = np.array([zlib.crc32(text.encode()) for text in values])
    bits = values.reshape(len(values), -1).astype(np.float64, order="C").view(np.uint64)
    for _ in range(2):
        bits ^= bits >> np.uint64(32)
        bits *= np.arange(1, 2 * bits.shape[1], 2, dtype=np.uint64) * np.uint64(_MIXER)
    return np.asarray(bits.sum(axis=1))


def read_features(x: Any, known: list[Field]) -> list[Array]:
    """Returns the values of the `known` fields. A dataset's targets are ignored."""
    if streams.is_stream(x):
        x = streams.collect(x)[0]
    return fields.match(known, columns.read(x, "x"))


class Training(NamedTuple):
    """The rows to learn from, and those to validate on."""

    samples: Samples
    validation: Samples | None


def read_training(
    x: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
) -> Training:
    """Reads the data arguments of `fit`."""
    samples = read_samples(x, y, sample_weight, groups)
    if validation_data is None:
        return (
            Training(*samples.split(validation_split))
            if validation_split
            else Training(samples, None)
        )
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(validation_data)
    try:
        return Training(
            samples, read_samples(x, y, sample_weight, None, samples.fields, samples.output_names)
        )
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from None


def read_samples(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    known: list[Field] | None = None,
    output_names: list[str] | None = None,
) -> Samples:
    """Reads and checks data. New rows must have the `known` fields and the `output_names`."""
    stream_batch = None
    if streams.is_stream(x):
        if y is not None or sample_weight is not None:
            raise ValueError("A dataset carries its own targets and weights: pass it alone.")
        x, y, sample_weight, stream_batch = streams.collect(x)
    if y is None:
        raise ValueError("`y` is required: pass targets, or a dataset that yields (x, y).")
    table = columns.read(x, "x")
    if isinstance(table, dict) and not table:
        raise ValueError("`x` has no columns.")
    known = known or fields.infer(table)
    values = fields.match(known, table)
    rows = len(values[0])
    if rows == 0:
        raise ValueError("`x` has no rows.")
    targets, names = _read_targets(y, output_names)
    weights = None if sample_weight is None else _read_weights(sample_weight)
    labels = None if groups is None else columns.read_labels(groups, "groups")
    for argument, array in (("y", targets), ("sample_weight", weights), ("groups", labels)):
        if array is not None and len(array) != rows:
            raise ValueError(f"`x` has {rows} rows, but `{argument}` has {len(array)}.")
    index = _shared_index(x, y)
    samples = Samples(known, values, targets, weights, labels, index, names, stream_batch)
    if not samples.counted.any():
        raise ValueError("`y` has no usable target: each is NaN or has a `sample_weight` of zero.")
    return samples


def _shared_index(x: Any, y: Any) -> Any:
    index, other = columns.read_index(x), columns.read_index(y)
    if index is None or other is None:
        return other if index is None else index
    if not index.equals(other) and index.is_unique and other.is_unique and other.isin(index).all():
        raise ValueError(
            "`x` and `y` have the same index labels in different orders, so it is unclear which "
            "target belongs to which row. Pass `y.loc[x.index]` to pair them by label, or "
            "`y.to_numpy()` to pair them by position."
        )
    return index


def _read_targets(y: Any, known: list[str] | None) -> tuple[Array, list[str]]:
    table = columns.read(y, "y")
    if isinstance(table, dict) and known and set(known) <= set(table):
        table = {name: table[name] for name in known}
    targets = np.array(columns.side_by_side(table, "y"), np.float64)
    if targets.ndim > 2 and math.prod(targets.shape[2:]) > 1:
        raise ValueError(f"`y` must be (rows,) or (rows, outputs). Received shape {targets.shape}.")
    targets = targets.reshape(len(targets), math.prod(targets.shape[1:]))
    outputs = targets.shape[1]
    if not 0 < outputs <= MAX_OUTPUTS:
        raise ValueError(f"`y` has {outputs:,} outputs; it must have from 1 to {MAX_OUTPUTS:,}.")
    if known and outputs != len(known):
        raise ValueError(f"`y` has {outputs} output(s), but the model was fitted on {len(known)}.")
    fields.refuse_infinity(targets, "`y`")
    numbered = (
        [columns.read_name(y) or "y"]
        if outputs == 1
        else [f"y{number}" for number in range(outputs)]
    )
    return targets, known or (list(table) if isinstance(table, dict) else numbered)


def _read_weights(sample_weight: Any) -> Array:
    weights = np.array(columns.read_numbers(sample_weight, "sample_weight"), np.float64)
    if weights.size != len(weights):
        raise ValueError(f"`sample_weight` must be one number a row. Received {weights.shape}.")
    weights = weights.reshape(-1)
    wrong = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(wrong):
        raise ValueError(
            f"`sample_weight` must be finite and not negative, but row {wrong[0]} holds "
            f"{weights[wrong[0]]}."
        )
    return weights
