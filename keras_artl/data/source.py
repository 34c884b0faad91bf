"""Checked data in the user's units: what `fit`, `evaluate` and the tuner start from."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import columns, fields, streams, tensors
from keras_artl.data.fields import Field
from keras_artl.limits import MAX_OUTPUTS, MIN_ROWS, check_count, check_number

# Six blocks a fold, so that few lie at an end of time. A handful of dates acts as a category.
_BLOCKS, _FEWEST_DATES = 30, 10
_UNUSABLE = "`y` has no usable target: each is NaN or has a `sample_weight` of zero."


@dataclass(frozen=True, eq=False)
class Source:
    """Features by field, and targets shaped (rows, outputs), NaN where they count nowhere.

    If there is a `stream`, these rows are only a sample of it.
    """

    fields: list[Field]
    values: list[Array]
    y: Array
    sample_weight: Array | None
    groups: Array | None
    index: Any
    output_names: list[str]
    stream_batch: int | None = None
    stream: streams.Stream | None = None
    usual_weight: float | None = None

    @property
    def weight(self) -> float:
        """The mean `sample_weight`, unless a `usual_weight` stands for that."""
        weights = self.sample_weight
        return self.usual_weight or (1.0 if weights is None else float(weights[self.used].mean()))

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

    def joined(self, other: "Source") -> "Source":
        """Returns these rows and then the others, without their labels."""
        values = [np.concatenate(pair) for pair in zip(self.values, other.values, strict=True)]
        y, others = np.concatenate([self.y, other.y]), (other.sample_weight, other.groups)
        weights, groups = (
            None if own is None or theirs is None else np.concatenate([own, theirs])
            for own, theirs in zip((self.sample_weight, self.groups), others, strict=True)
        )
        return replace(self, values=values, y=y, sample_weight=weights, groups=groups, index=None)

    def with_outputs(self, names: list[str]) -> "Source":
        """Returns the outputs in the order of these names if they have them, and else renamed."""
        own = self.output_names
        order = [own.index(name) for name in names] if set(own) == set(names) else slice(None)
        return replace(self, y=self.y[:, order], output_names=names)

    def without(self, rows: Array) -> "Source":
        """Returns the same rows, of which the marked ones count nowhere."""
        return replace(self, y=np.where(rows[:, None], np.nan, self.y))

    def windows(self) -> Iterator["Source"]:
        """Yields an epoch of the stream, or else these rows."""
        if self.stream is None:
            yield self
        for part in self.stream.windows() if self.stream else ():
            yield _read(*part.data, None, self.fields, self.output_names)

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
            weights *= (self.sample_weight / self.weight)[:, None]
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


# The fields and the outputs' names, where they are not to be inferred.
Known = tuple[list[Field] | None, list[str] | None]
# It is given x, and whether that is streamed.
Expect = Callable[[Any, bool], Known]


def read_features(x: Any, known: list[Field]) -> list[Array]:
    """Returns the values of the `known` fields."""
    return tensors.read(known, x) if tensors.are_inputs(known) else fields.read(known, x)


def same_columns(known: list[Field], x: Any) -> bool:
    """Says whether `x` has the `known` columns and no others, or rows of the known shape."""
    if tensors.are_inputs(known):
        return True
    if (table := tensors.by_name(x)) is not None:
        return known[0].kind != "array" and set(table) == {f.name for f in known}
    return fields.infer(columns.read(x, "x")) == [replace(f, rows=0) for f in known]


def scan_features(x: Any, known: list[Field], steps: int | None) -> Iterator[list[Array]]:
    """Yields `read_features` of all of `x`, or of each part of a dataset, ignoring its targets."""
    _check_steps(x, steps=steps)
    for part in (p.data[0] for p in streams.scan(x, steps)) if streams.is_stream(x) else [x]:
        yield read_features(part, known)


def scan(
    x: Any, y: Any, sample_weight: Any, known: list[Field], names: list[str], steps: int | None
) -> Iterator[Source]:
    """Yields new rows: all at once, or a dataset's part by part."""
    _check_steps(x, y, sample_weight, steps=steps)
    usual = None
    streamed = (p.data for p in streams.scan(x, steps)) if streams.is_stream(x) else None
    for data in streamed or [(x, y, sample_weight)]:
        source = _read(*data, None, known, names)
        usual = usual or (source.weight if len(source.used) else None)
        yield replace(source, usual_weight=usual)
    if usual is None:
        raise ValueError(_UNUSABLE)


def read_training(
    x: Any = None,
    y: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    *,
    expect: Expect = lambda *_: (None, None),
    exchange: streams.Exchange | None = None,
) -> tuple[Source, Source | None]:
    """Reads the data arguments of `fit`. Returns the rows to learn from, and to validate on."""
    _check_steps(validation_data, validation_steps=validation_steps)
    source = read_source(
        x, y, sample_weight, groups, expect, exchange, steps_per_epoch=steps_per_epoch
    )
    validation, known = None, (source.fields, source.output_names)
    if validation_data is not None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(validation_data)
        try:
            validation = read_source(
                x, y, weights, None, lambda *_: known, exchange, validation_steps=validation_steps
            )
        except ValueError as error:
            raise ValueError(f"In `validation_data`: {error}") from None
    elif validation_split:
        if source.stream:
            raise ValueError("A stream cannot be split. Pass `validation_data` instead.")
        source, validation = source.split(validation_split)
    source.require(MIN_ROWS, "A fit")
    return source, validation


def read_source(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    expect: Expect = lambda *_: (None, None),
    exchange: streams.Exchange | None = None,
    **steps: int | None,
) -> Source:
    """Reads and checks data. `steps` is the count of batches, under the user's name for it."""
    _check_steps(x, y, sample_weight, **steps)
    if not streams.is_stream(x):
        source = _read(x, y, sample_weight, groups, *expect(x, False))
    else:
        ((argument, count),) = steps.items() or [("steps", None)]
        part, stream, whole = streams.open_stream(x, count, exchange, argument)
        if groups is not None and not whole:
            raise ValueError("A stream has no row numbers, so it takes no `groups`.")
        known, names = expect(part.data[0], not whole)
        # A table's scaling and categories must not come from the start of a sorted stream alone.
        if not (whole or known) and stream.repeatable:
            part = stream.survey()
        source = _read(*part.data, groups, known, names)
        source = replace(source, stream_batch=stream.batch_size, stream=None if whole else stream)
    if not source.counted.any():
        raise ValueError(_UNUSABLE)
    return source


def _check_steps(x: Any, *beside: Any, **steps: int | None) -> None:
    if streams.is_stream(x) and any(argument is not None for argument in beside):
        raise ValueError("A dataset carries its own targets and weights: pass it alone.")
    for name, count in steps.items():
        if count is not None and check_count(name, count, 1) and not streams.is_stream(x):
            raise ValueError(f"`{name}` is for datasets: arrays are read whole. Received: {count}.")


def _read(
    x: Any,
    y: Any,
    sample_weight: Any,
    groups: Any,
    known: list[Field] | None,
    output_names: list[str] | None,
) -> Source:
    if y is None:
        raise ValueError("`y` is required: pass targets, or a dataset that yields (x, y).")
    if known:
        values = read_features(x, known)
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
    return Source(known, values, targets, weights, labels, index, names)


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
