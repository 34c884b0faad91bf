"""Reads arrays, lists, tensors and frames into plain NumPy columns."""

import datetime
import decimal
import re
import uuid
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import narwhals as nw
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array

type Kind = Literal["number", "flag", "date", "text", "category"]
_EPOCH = datetime.datetime(1970, 1, 1)
_PLAIN_NUMBER = re.compile(r"[-+.0-9eE]+")


class Column(NamedTuple):
    """Strings for text and categories, "" where missing; else numbers, NaN where missing.

    Dates are seconds since 1970 in UTC. The `form` says what the values no longer show: that they
    were `ZONED` or `DURATIONS`, or labels that came as `NUMBERS`.
    """

    kind: Kind
    values: Array
    form: str = ""


type Table = dict[str, Column]
ZONED, DURATIONS, NUMBERS = "dates with a time zone", "durations", "numbers"


def read(
    data: Any, argument: str, kinds: Mapping[str, str] | None = None, text: bool = False
) -> Array | Table:
    """Returns a frame or a mapping as named columns, and anything else as an array.

    Given the `kinds` that some columns had in training, it reads those alone. An array must be
    numeric, unless it may hold `text`.
    """
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame):
        data = {series.name: series for series in frame.iter_columns()}
    if isinstance(data, Mapping):
        table: Table = {}
        for name, values in ((str(name), values) for name, values in data.items()):
            if name in table:
                raise ValueError(f"`{argument}` has two columns that are both written {name!r}.")
            if kinds is None or name in kinds:
                labelled = kinds is not None and kinds[name] == "category"
                table[name] = _read_column(values, f"column {name!r}", labelled)
        return table
    column = _read_column(data, f"`{argument}`")
    if column.kind in ("text", "category") and not text:
        row = odd_row(column.values.ravel())
        raise ValueError(
            f"`{argument}` must hold numbers, but row {row // column.values[:1].size} holds "
            f"{column.values.flat[row]!r}. Features that are text belong in a DataFrame."
        )
    return column.values


def odd_row(texts: Array) -> int:
    """Returns the row to quote. One odd cell turns a whole column of a file into text."""
    odd = (n for n, text in enumerate(texts) if text and not _PLAIN_NUMBER.fullmatch(text))
    return next(odd, int(np.argmax(texts != "")))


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


def _read_column(data: Any, where: str, labelled: bool = False) -> Column:
    series = nw.from_native(data, pass_through=True, series_only=True)
    if isinstance(series, nw.Series):
        return _from_series(series, where, labelled)
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    if isinstance(data, tf.SparseTensor) or hasattr(data, "toarray"):
        raise TypeError(f"{where} is sparse, which is not supported. Pass a dense array.")
    try:
        values = np.asarray(data, object if labelled and isinstance(data, list) else None)
    except ValueError as error:
        raise ValueError(f"The rows of {where} differ in length: {error}") from None
    if values.ndim == 0:
        raise ValueError(f"{where} must have one entry a row. Received: {data!r}.")
    return (
        _labels(list(values.flat), values.shape, where) if labelled else _from_array(values, where)
    )


def _from_series(series: nw.Series[Any], where: str, labelled: bool) -> Column:
    dtype = series.dtype
    if labelled or dtype in (nw.Categorical, nw.Enum):
        return _labels(series.to_list(), (len(series),), where)
    if dtype.is_numeric():
        return Column("number", series.cast(nw.Float64).to_numpy())
    if dtype == nw.Datetime and getattr(dtype, "time_zone", None):
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return _from_array(series.to_numpy(), where)._replace(form=ZONED)
    return _from_array(series.to_numpy(), where)


def _from_array(values: Array, where: str) -> Column:
    code = values.dtype.kind
    if code == "b":
        return Column("flag", values)
    if code == "M":
        return Column("date", (values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    if code == "m":
        return Column("number", values / np.timedelta64(1, "s"), DURATIONS)
    if code in "OUST":
        return _from_objects(values.astype(object), where)
    if code == "c":
        raise ValueError(f"Complex data not supported: {where} must hold real numbers.")
    return Column("number", values if code in "iuf" else values.astype(np.float64))


def _from_objects(values: Array, where: str) -> Column:
    items = values.ravel().tolist()
    cells = _cells(items, where)
    kinds = {cell.kind for cell in cells.values() if cell.kind}
    if "text" in kinds:
        if len(kinds) > 1:
            row = next(i for i, item in enumerate(items) if cells[item].kind == "text")
            raise ValueError(
                f"{where} mixes text with other values: row {row // values[:1].size} holds "
                f"{items[row]!r}. Convert it to numbers, or to text throughout."
            )
        texts = [cells[item].value if cells[item].kind else "" for item in items]
        return Column("text", np.array(texts, object).reshape(values.shape))
    forms = {cell.form for cell in cells.values() if cell.kind}
    if kinds == {"date"} and len(forms) > 1 and values.ndim == 1:
        raise ValueError(f"{where} mixes dates with and without a time zone. Give them all one.")
    numbers = np.array([cells[item].value for item in items], np.float64).reshape(values.shape)
    return Column(kinds.pop() if len(kinds) == 1 else "number", numbers, max(forms, default=""))


def _labels(items: list[Any], shape: tuple[int, ...], where: str) -> Column:
    """Names each value by itself, so that 3, 3.0 and "3" are one category in any company."""
    cells = _cells(items, where)
    names = {item: _label(item, cell) for item, cell in cells.items()}
    texts = np.array([names[item] for item in items], object).reshape(shape)
    return Column("category", texts, NUMBERS * any(c.kind == "number" for c in cells.values()))


def _label(item: Any, cell: _Cell) -> str:
    if cell.kind in (None, "text"):
        return cell.value if cell.kind else ""
    if cell.kind == "flag" or (isinstance(item, Integral) and not cell.form):
        return str(item)
    with np.errstate(over="ignore"):
        single = np.float32(cell.value)
    # 0.1 in float32 is 0.10000000149 in float64, but it is the same label.
    rounded = float(single) == cell.value and not cell.value.is_integer()
    return str(single if rounded else cell.value + 0.0).removesuffix(".0")


class _Cell(NamedTuple):
    kind: Kind | None
    value: Any
    form: str = ""


def _cells(items: list[Any], where: str) -> dict[Any, _Cell]:
    """Reads Python objects, each distinct value once."""
    try:
        return {item: _cell(item) for item in set(items)}
    except TypeError as error:
        raise TypeError(
            f"Each cell of {where} as an argument must be a string, a number or a date: {error}."
        ) from None


def _cell(item: Any) -> _Cell:
    if isinstance(item, str | bytes):
        return _Cell("text", tf.compat.as_text(item))
    # NaN and NaT do not equal themselves, and pandas.NA answers neither True nor False.
    same = item == item
    if item is None or not (isinstance(same, bool | np.bool_) and same):
        return _Cell(None, np.nan)
    if isinstance(item, bool | np.bool_):
        return _Cell("flag", float(item))
    if isinstance(item, np.datetime64 | np.timedelta64):
        kind, seconds, form = _from_array(np.array([item]), "")
        return _Cell(kind, float(seconds[0]), form)
    if isinstance(item, Real | decimal.Decimal):
        return _Cell("number", float(item))
    if isinstance(item, datetime.timedelta):
        return _Cell("number", item.total_seconds(), DURATIONS)
    if isinstance(item, datetime.datetime) and item.tzinfo:
        return _Cell("date", item.timestamp(), ZONED)
    if isinstance(item, datetime.date):
        epoch = _EPOCH if isinstance(item, datetime.datetime) else _EPOCH.date()
        return _Cell("date", (item - epoch).total_seconds())
    if isinstance(item, datetime.time):
        since = datetime.datetime.combine(_EPOCH, item, None) - _EPOCH
        return _Cell("number", since.total_seconds())
    # A period and an interval of pandas, which need not be installed.
    if hasattr(item, "start_time"):
        return _cell(item.start_time)
    if hasattr(item, "closed_left") or isinstance(item, uuid.UUID):
        return _Cell("text", str(item))
    raise TypeError(f"found {item!r}")
