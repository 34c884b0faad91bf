"""Reads the arguments of `fit`, `evaluate` and `predict` into a checked `Source`."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import columns, fields, streams, tensors
from keras_artl.data.fields import Field
from keras_artl.data.source import Source
from keras_artl.limits import MAX_OUTPUTS, MIN_ROWS, check_count

_UNUSABLE = "`y` has no usable target: each is NaN or has a `sample_weight` of zero."

# The fields and the outputs' names, where they are not to be inferred.
type Known = tuple[list[Field] | None, list[str] | None]
# It is given x, and whether that is streamed.
type Expect = Callable[[Any, bool], Known]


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


def windows(source: Source) -> Iterator[Source]:
    """Yields an epoch of the stream of which `source` is a sample."""
    for part in source.stream.windows() if source.stream else ():
        yield _read(*part.data, None, source.fields, source.output_names)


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
