"""Decides what each input holds, and later matches new data to that."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import columns
from keras_artl.data.columns import Column, Table
from keras_artl.limits import MAX_CATEGORIES

_CYCLES = {"day": 86_400.0, "week": 604_800.0, "year": 31_556_952.0}
_DECIMAL = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)\s*")
_SYNONYMS = {"True": "1", "False": "0", "1": "True", "0": "False"}
_NUMBER_OR_DATE = re.compile(r"\s*[-+<>$€£]?\s*[.,]?\d[\d.,:/ eETZ+'-]*[^\d]{0,8}")


@dataclass(frozen=True)
class Field:
    """One named input of the model: a column of a frame, a whole array, or a network's input."""

    name: str
    kind: str  # "array", "number", "flag", "date", "category", or one of `tensors.KINDS`
    shape: list[int] = field(default_factory=list)
    levels: list[str] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    cycles: dict[str, float] = field(default_factory=dict)
    rows: int = 0  # How many training rows the `shares` are of.
    form: str | None = None  # `Column.form` of numbers and dates, if that is known.
    # For a network's input, it is the dtype.


def infer(data: Array | Table) -> list[Field]:
    """Returns the fields of training data."""
    if not isinstance(data, dict):
        return [Field("x", "array", list(data.shape[1:]) or [1])]
    return [_infer_column(name, column) for name, column in data.items()]


def with_levels(f: Field, values: Array, used: Array) -> Field:
    """Gives a category the levels that several `used` rows hold. Others count as unseen.

    One row teaches nothing that can be checked, and its text may be a person's name, which must
    not reach a saved file.
    """
    if f.kind != "category":
        return f
    counts = {text: n for text, n in sorted(Counter(values[used].tolist()).items()) if n > 1}
    total = sum(counts.values())
    return replace(f, levels=list(counts), shares=[n / total for n in counts.values()], rows=total)


def read(fields: list[Field], x: Any) -> list[Array]:
    """Reads the columns of `x` that the fields name, and no others."""
    kinds = None if fields[0].kind == "array" else {f.name: f.kind for f in fields}
    return match(fields, columns.read(x, "x", kinds))


def match(fields: list[Field], data: Array | Table) -> list[Array]:
    """Returns the values of each field in `data`, or says what does not fit."""
    if fields[0].kind == "array":
        values = [_shaped(columns.side_by_side(data, "x"), fields[0].shape)]
    elif isinstance(data, dict):
        absent = [f.name for f in fields if f.name not in data]
        if absent:
            raise ValueError(f"`x` lacks the column(s) {absent}, which the model was fitted on.")
        values = [_matched(f, data[f.name]) for f in fields]
    elif any(f.kind == "category" for f in fields):
        raise ValueError(f"`x` must be a frame with the columns {[f.name for f in fields]}.")
    else:
        values = list(_shaped(data, [len(fields)]).T)
    return checked(fields, values)


def checked(fields: list[Field], values: list[Array]) -> list[Array]:
    """Returns the values, unless they differ in length or hold infinity."""
    for f, array in zip(fields, values, strict=True):
        if len(array) != len(values[0]):
            raise ValueError(
                f"Column {f.name!r} of `x` has {len(array)} rows, but {fields[0].name!r} has "
                f"{len(values[0])}."
            )
        refuse_infinity(array, "`x`" if f.kind == "array" else f"Column {f.name!r} of `x`")
    return values


def refuse_infinity(values: Array, where: str) -> None:
    """Raises an error that names the first infinite value."""
    if values.dtype.kind == "f" and np.isinf(values).any():
        place = tuple(np.argwhere(np.isinf(values))[0])
        raise ValueError(
            f"{where} holds {values[place]} in row {place[0]}. Infinity is not a measurement: "
            "replace it with NaN to mark the value as missing."
        )


def _infer_column(name: str, column: Column) -> Field:
    values = _one_a_row(name, column.values)
    if column.kind in ("text", "category"):
        return _category(name, column.kind, values)
    if column.kind == "date":
        return Field(name, "date", cycles=_cycles(values[~np.isnan(values)]), form=column.form)
    return Field(name, column.kind, form=column.form)


def _category(name: str, kind: str, values: Array) -> Field:
    counts = Counter(values.tolist())
    levels = sorted(counts)
    numeric = [level for level in levels if _NUMBER_OR_DATE.fullmatch(level)]
    present = len(values) - counts[""]
    if kind == "text" and sum(counts[level] for level in numeric) > 0.6 * present:
        row = columns.odd_row(values)
        raise ValueError(
            f"Column {name!r} holds numbers or dates as text: row {row} holds {values[row]!r}. "
            "Convert it to numbers or dates, or give it a categorical dtype if these are labels."
        )
    if len(levels) > max(8, 0.8 * present) or len(levels) > max(100, 0.5 * present):
        raise ValueError(
            f"Column {name!r} has {len(levels):,} different values in {present:,} rows, so it "
            "names rows and cannot predict new ones. Drop it, or make it the index."
        )
    if len(levels) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {name!r} has {len(levels):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Merge the rare ones."
        )
    return Field(name, "category")


def _cycles(seconds: Array) -> dict[str, float]:
    """Returns the cycles that the dates cover twice and that their spacing can resolve."""
    span = np.ptp(seconds) if len(seconds) else 0.0
    return {
        name: period
        for name, period in _CYCLES.items()
        if span >= 2 * period and len(np.unique(np.floor(seconds / period % 1 * 24))) > 2
    }


def _matched(f: Field, column: Column) -> Array:
    values = _one_a_row(f.name, column.values)
    if f.kind == "category":
        return _levelled(f, values, column.form) if f.levels else values
    held = f.form or f"{f.kind}s"
    if column.kind in ("text", "category"):
        if not any(values):
            return np.full(len(values), np.nan)
        row = columns.odd_row(values)
        raise ValueError(
            f"Column {f.name!r} of `x` held {held} in training, but row {row} now holds the text "
            f"{values[row]!r}."
        )
    alike = (f.kind == "date") == (column.kind == "date") and f.form in (None, column.form)
    if not (alike or np.isnan(values).all()):
        zone = " without a time zone" * (f.kind == column.kind == "date")
        raise ValueError(
            f"Column {f.name!r} of `x` held {f.form or held + zone} in training, but now holds "
            f"{column.form or f'{column.kind}s{zone}'}. Pass it as it was then."
        )
    return values


def _levelled(f: Field, values: Array, form: str) -> Array:
    """Matches booleans to 0 and 1, and refuses numbers that were text, such as 1 for "01"."""
    levels = set(f.levels)
    unseen = set(values.tolist()) - levels
    if unseen and form == columns.NUMBERS:
        written = {Decimal(level): level for level in levels if _DECIMAL.fullmatch(level)}
        for text in filter(_DECIMAL.fullmatch, sorted(unseen)):
            if level := written.get(Decimal(text)):
                raise ValueError(
                    f"Column {f.name!r} of `x` held the text {level!r} in training, but now holds "
                    f"the number {text}. Read it as text."
                )
    renamed = {text: _SYNONYMS[text] for text in unseen if _SYNONYMS.get(text) in levels}
    return np.array([renamed.get(text, text) for text in values], object) if renamed else values


def _one_a_row(name: str, values: Array) -> Array:
    if values.size != len(values):
        raise ValueError(
            f"Column {name!r} must hold one value a row, but has shape {values.shape}."
        )
    return values.reshape(-1)


def _shaped(values: Array, shape: list[int]) -> Array:
    if values.ndim == 1 and shape == [1]:
        return values[:, None]
    if list(values.shape[1:]) != shape:
        raise ValueError(
            f"`x` must have shape (rows, {', '.join(map(str, shape))}), as in training. "
            f"Received shape {values.shape}."
        )
    return values
