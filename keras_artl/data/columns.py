"""Reads arrays, lists, tensors and frames into plain NumPy columns."""

import datetime
import decimal
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import narwhals as nw
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array

Kind = Literal["number", "flag", "date", "text", "category"]
_EPOCH = datetime.datetime(1970, 1, 1)


class Column(NamedTuple):
    """Strings for text and categories, "" where missing; else numbers, NaN where missing.

    Dates are seconds since 1970 in UTC.
    """

    kind: Kind
    values: Array


Table = dict[str, Column]


def read(data: Any, argument: str) -> Array | Table:
    """Returns a frame or a mapping as named columns, and anything else as a numeric array."""
    if isinstance(data, Mapping):
        return {str(name): _read_column(v, f"column {name!r}") for name, v in data.items()}
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame):
        return {str(s.name): _from_series(s, f"column {s.name!r}") for s in frame.iter_columns()}
    column = _read_column(data, f"`{argument}`")
    if column.kind in ("text", "category"):
        raise ValueError(
            f"`{argument}` must hold numbers, but row 0 holds {str(column.values.flat[0])!r}. "
            "Features that are text belong in the columns of a DataFrame."
        )
    return column.values


def read_numbers(data: Any, argument: str) -> Array:
    """Returns `data` as one numeric array. A frame's columns stand side by side."""
    return side_by_side(read(data, argument), argument)


def side_by_side(data: Array | Table, argument: str) -> Array:
    """Joins numeric columns into one array."""
    if not isinstance(data, dict):
        return data
    for name, column in data.items():
        if column.kind in ("text", "category"):
            raise ValueError(f"`{argument}` must hold numbers, but column {name!r} holds text.")
    return np.column_stack([column.values for column in data.values()])


def read_labels(data: Any, argument: str) -> Array:
    """Returns a whole number for each row, equal where the labels in `data` are equal."""
    values = _read_column(data, f"`{argument}`").values
    return np.unique(values, return_inverse=True)[1].reshape(-1)


def read_index(data: Any) -> Any:
    """Returns the pandas index of `data`, or None."""
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    return nw.maybe_get_index(frame) if isinstance(frame, nw.DataFrame | nw.Series) else None


def read_name(data: Any) -> str | None:
    """Returns the name of a Series, or None."""
    series = nw.from_native(data, pass_through=True, series_only=True)
    return str(series.name) if isinstance(series, nw.Series) and series.name else None


def as_text(column: Column) -> Array:
    """Returns a column as strings, so that 3, 3.0 and "3" name one category."""
    if column.kind in ("text", "category"):
        return column.values
    distinct, inverse = np.unique(column.values, return_inverse=True)
    names = ["" if np.isnan(v) else str(v).removesuffix(".0") for v in distinct]
    return np.array(names, object)[inverse]


def _read_column(data: Any, where: str) -> Column:
    series = nw.from_native(data, pass_through=True, series_only=True)
    if isinstance(series, nw.Series):
        return _from_series(series, where)
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    if isinstance(data, tf.SparseTensor) or hasattr(data, "toarray"):
        raise TypeError(f"{where} is sparse, which is not supported. Pass a dense array.")
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {where} differ in length: {error}") from None
    if values.ndim == 0:
        raise ValueError(f"{where} must have one entry a row. Received: {data!r}.")
    return _from_array(values, where)


def _from_series(series: "nw.Series[Any]", where: str) -> Column:
    dtype = series.dtype
    if dtype.is_numeric():
        return Column("number", series.cast(nw.Float64).to_numpy())
    if dtype == nw.Datetime and getattr(dtype, "time_zone", None):
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    column = _from_array(series.to_numpy(), where)
    if dtype in (nw.Categorical, nw.Enum):
        return Column("category", as_text(column))
    return column


def _from_array(values: Array, where: str) -> Column:
    code = values.dtype.kind
    if code == "b":
        return Column("flag", values)
    if code == "M":
        return Column("date", (values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if code == "m":
        return Column("number", values / np.timedelta64(1, "s"))
    if code in "OUST":
        return _from_objects(values.astype(object), where)
    if code == "c":
        raise ValueError(f"Complex data not supported: {where} must hold real numbers.")
    return Column("number", values if code in "iuf" else values.astype(np.float64))


def _from_objects(values: Array, where: str) -> Column:
    """Reads Python objects, each distinct value once."""
    items = values.ravel().tolist()
    try:
        cells = {item: _cell(item) for item in set(items)}
    except TypeError as error:
        raise TypeError(
            f"Each cell of {where} as an argument must be a string, a number or a date: {error}."
        ) from None
    kinds = {kind for kind, _ in cells.values() if kind}
    if "text" in kinds:
        if len(kinds) > 1:
            row = next(i for i, item in enumerate(items) if cells[item][0] == "text")
            raise ValueError(
                f"{where} mixes text with other values: row {row // values[:1].size} holds "
                f"{items[row]!r}. Convert it to numbers, or to text throughout."
            )
        texts = [cells[item][1] if cells[item][0] else "" for item in items]
        return Column("text", np.array(texts, object).reshape(values.shape))
    numbers = np.array([cells[item][1] for item in items], np.float64).reshape(values.shape)
    return Column(kinds.pop() if len(kinds) == 1 else "number", numbers)


def _cell(item: Any) -> tuple[Kind | None, Any]:
    if isinstance(item, str | bytes):
        return "text", tf.compat.as_text(item)
    # NaN and NaT do not equal themselves, and pandas.NA answers neither True nor False.
    same = item == item
    if item is None or not (isinstance(same, bool | np.bool_) and same):
        return None, np.nan
    if isinstance(item, bool | np.bool_):
        return "flag", float(item)
    if isinstance(item, Real | decimal.Decimal):
        return "number", float(item)
    if isinstance(item, datetime.datetime):
        return "date", item.timestamp() if item.tzinfo else (item - _EPOCH).total_seconds()
    if isinstance(item, datetime.date):
        return "date", (item - _EPOCH.date()).total_seconds()
    if isinstance(item, datetime.time):
        return "number", (datetime.datetime.combine(_EPOCH, item, None) - _EPOCH).total_seconds()
    raise TypeError(f"found {item!r}")
