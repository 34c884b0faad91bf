"""Reads x as the inputs of a network: images, sequences, ids and text, one tensor or several."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest
from keras_artl.data import columns, fields
from keras_artl.data.fields import Field

# The kinds of field: how the network takes its inputs.
SINGLE, LISTED, NAMED = KINDS = "single", "listed", "named"


def nested(known: list[Field], parts: list[Any]) -> Nest:
    """Arranges one part a field as the network takes them."""
    if known[0].kind == NAMED:
        return {f.name: part for f, part in zip(known, parts, strict=True)}
    return parts if known[0].kind == LISTED else parts[0]


def are_inputs(known: list[Field]) -> bool:
    """Says whether the fields are a network's inputs, and not a table's columns."""
    return known[0].kind in KINDS


def by_name(x: Any) -> Mapping[str, Any] | None:
    """Returns the entries of a dict or the columns of a frame; `None` for anything else."""
    frame = nw.from_native(x, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return {str(series.name): series.to_native() for series in frame.iter_columns()}
    return {str(name): part for name, part in x.items()} if isinstance(x, Mapping) else None


def split(known: list[Field], x: Any) -> list[Any]:
    """Returns the part of `x` for each input, by its name or else by its place."""
    names, table = [f.name for f in known], by_name(x)
    if table is not None and set(names) <= set(table):
        return [table[name] for name in names]
    if known[0].kind == SINGLE and not isinstance(x, Mapping):
        return [x]
    if table is None and isinstance(x, list | tuple) and len(x) == len(names):
        if known[0].kind == LISTED or len(x) == 1:
            return list(x)
    elif table is None and len(known) == 1:
        return [x]
    forms = "a dict or a frame with those names" + ", or a list" * (known[0].kind == LISTED)
    received = f"the names {list(table)[:12]}" if table is not None else f"a {type(x).__name__}"
    raise ValueError(
        f"The network has the inputs {names}, so `x` must be {forms}. Received {received}."
    )


def as_array(part: Any, name: str) -> Array:
    """Returns numbers in their own dtype, and text as Python strings."""
    series = nw.from_native(part, pass_through=True, series_only=True)
    if isinstance(series, nw.Series):
        part = series.to_numpy()
        # A column of images or of windows.
        part = list(part) if len(part) and np.ndim(part[0]) else part
    table = columns.read(part, f"x[{name!r}]", text=True)
    return columns.side_by_side(table, "x")


def described(known: list[Field], x: Any) -> list[Field]:
    """Completes what a network declares from the data: a size of 0, or a missing `form`."""
    completed = []
    for f, part in zip(known, split(known, x), strict=True):
        values = as_array(part, f.name)
        if f.form is None:
            # Bytes with several axes are pixels, and other whole numbers are ids.
            ids = values.dtype.kind in "iu" and not (values.itemsize == 1 and values.ndim > 2)
            form = "string" if values.dtype == object else values.dtype.name if ids else "float32"
            f = replace(f, form=form, shape=list(values.shape[1:]))
        elif 0 in f.shape:
            sizes = zip(f.shape, (*values.shape[1:], *[1] * len(f.shape)), strict=False)
            f = replace(f, shape=[declared or size for declared, size in sizes])
        completed.append(f)
    return completed


def read(known: list[Field], x: Any) -> list[Array]:
    """Returns the values of each input, or says what does not fit."""
    parts = zip(known, split(known, x), strict=True)
    return fields.checked(known, [_matched(f, as_array(part, f.name)) for f, part in parts])


def _matched(f: Field, values: Array) -> Array:
    where, dtype = f"Input {f.name!r}", tf.as_dtype(f.form or "float32")
    if [n for n in values.shape[1:] if n != 1] != [n for n in f.shape if n != 1]:
        raise ValueError(
            f"{where} takes rows of shape {tuple(f.shape)}, but `x` gives it shape {values.shape}."
        )
    if (values.dtype == object) != (dtype == tf.string):
        held = "text" if values.dtype == object else "numbers"
        raise ValueError(f"{where} takes {dtype.name}, but `x` gives it {held}.")
    if dtype.is_integer or dtype.is_bool:
        with np.errstate(invalid="ignore"):
            changed = values.astype(dtype.as_numpy_dtype, copy=False) != values
        if changed.any():
            place = tuple(np.argwhere(changed)[0])
            raise ValueError(
                f"{where} takes {dtype.name}, but row {place[0]} holds {values[place]}."
            )
    return values.reshape(len(values), *f.shape)
