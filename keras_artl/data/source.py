"""Checked data in the user's units: what `fit`, `evaluate` and the tuner start from."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import columns, fields, streams
from keras_artl.data.fields import Field
from keras_artl.limits import MAX_OUTPUTS, MIN_ROWS, check_number

# Six blocks a fold, so that few lie at an end of time. A handful of dates acts as a category.
_BLOCKS, _FEWEST_DATES = 30, 10


@dataclass(frozen=True, eq=False)
class Source:
    """Features by field, and targets shaped (rows, outputs), NaN where they count nowhere."""

    fields: list[Field]
    values: list[Array]
    y: Array
    sample_weight: Array | None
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
        weights = self.sample_weight
        return present if weights is None else present & (weights[:, None] > 0)

    @cached_property
    def blocks(self) -> Array | None:
        """The `groups`, or else blocks of time: rows close in time share their noise.

        Of several dates, the one that the rows' order follows most closely is taken for their time.
        """
        dates = [
            values
            for f, values in zip(self.fields, self.values, strict=True)
            if f.kind == "date" and len(np.unique(values)) >= _FEWEST_DATES
        ]
        if self.groups is not None or not dates:
            return self.groups
        time = max(dates, key=lambda values: abs(np.nansum(np.sign(np.diff(values)))))
        known = ~np.isnan(time)
        edges = np.quantile(time[known], np.arange(1, _BLOCKS) / _BLOCKS, method="lower")
        blocks = np.where(known, np.searchsorted(edges, time), _BLOCKS + np.arange(len(time)))
        # A date that most rows hold is a default, and would make one fold of them all.
        return blocks if np.bincount(blocks).max() <= len(blocks) / 2 else None

    def take(self, rows: slice | Array) -> "Source":
        """Returns some of the rows."""
        return replace(
            self,
            values=[array[rows] for array in self.values],
            y=self.y[rows],
            sample_weight=None if self.sample_weight is None else self.sample_weight[rows],
            groups=None if self.groups is None else self.groups[rows],
            index=None if self.index is None else self.index[rows],
        )

    def split(self, share: float) -> tuple["Source", "Source"]:
        """Sets the last rows aside for validation, as Keras does."""
        cut = math.floor(len(self.y) * (1 - check_number("validation_split", share, 0, 1)))
        first, last = self.take(slice(cut)), self.take(slice(cut, None))
        if not (first.counted.any() and last.counted.any()):
            raise ValueError(
                f"`validation_split={share}` leaves no usable rows on one side of {len(self.y)}."
            )
        return first, last

    def relative_weights(self) -> Array:
        """Returns a weight for each target. They average 1, so λ does not depend on their unit."""
        weights = self.counted.astype(np.float32)
        if self.sample_weight is not None:
            weights *= (self.sample_weight / self.sample_weight[self.used].mean())[:, None]
        return weights

    def share(self, targets: Array) -> Array:
        """Returns how many `targets` are marked in each output, over how many count."""
        return np.asarray(targets.sum(axis=0) / np.maximum(self.counted.sum(axis=0), 1))

    def require(self, least: int, purpose: str, advice: str = "") -> None:
        """Refuses an output that has too few usable targets."""
        for name, count in zip(self.output_names, self.counted.sum(axis=0), strict=True):
            if count < least:
                raise ValueError(
                    f"{purpose} needs at least {least} rows with a target, but {name!r} has "
                    f"{count} sample(s).{advice}"
                )


def read_features(x: Any, known: list[Field]) -> list[Array]:
    """Returns the values of the `known` fields. A dataset's targets are ignored."""
    if streams.is_stream(x):
        x = streams.collect(x)[0]
    return fields.read(known, x)


def read_training(
    x: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
) -> tuple[Source, Source | None]:
    """Reads the data arguments of `fit`. Returns the rows to learn from, and to validate on."""
    source, validation = read_source(x, y, sample_weight, groups), None
    if validation_data is not None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(validation_data)
        try:
            validation = read_source(x, y, sample_weight, None, source.fields, source.output_names)
        except ValueError as error:
            raise ValueError(f"In `validation_data`: {error}") from None
    elif validation_split:
        source, validation = source.split(validation_split)
    source.require(MIN_ROWS, "A fit")
    return source, validation


def read_source(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    known: list[Field] | None = None,
    output_names: list[str] | None = None,
) -> Source:
    """Reads and checks data. New rows must have the `known` fields and the `output_names`."""
    stream_batch = None
    if streams.is_stream(x):
        if y is not None or sample_weight is not None:
            raise ValueError("A dataset carries its own targets and weights: pass it alone.")
        x, y, sample_weight, stream_batch = streams.collect(x)
    if y is None:
        raise ValueError("`y` is required: pass targets, or a dataset that yields (x, y).")
    if known:
        values = fields.read(known, x)
    elif not (known := fields.infer(table := columns.read(x, "x"))):
        raise ValueError("`x` has no columns.")
    else:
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
    index = _shared_index(x=x, y=y, sample_weight=sample_weight, groups=groups)
    source = Source(known, values, targets, weights, labels, index, names, stream_batch)
    if not source.counted.any():
        raise ValueError("`y` has no usable target: each is NaN or has a `sample_weight` of zero.")
    return source


def _shared_index(**arguments: Any) -> Any:
    """Returns the index of x or y. Refuses any argument that has its labels in another order."""
    indexes = [(k, i) for k, v in arguments.items() if (i := columns.read_index(v)) is not None]
    for (first, index), (name, other) in itertools.combinations(indexes, 2):
        if not index.equals(other) and other.is_unique and other.isin(index).all():
            raise ValueError(
                f"`{first}` and `{name}` have the same index labels in different orders, so it is "
                f"unclear which rows belong together. Pass `{name}.loc[{first}.index]` to pair "
                f"them by label, or `{name}.to_numpy()` to pair them by position."
            )
    return next((index for name, index in indexes if name in ("x", "y")), None)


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
