"""The user's columns, and the values that each usually takes. Explanations start from those."""

from collections import Counter
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.fields import Field
from keras_artl.data.source import Source

# The quantiles that are kept. They are no round numbers, or evenly spaced dates would all fall on
# one time of day.
SHARES = (np.arange(32) + np.arange(1, 33) * np.sqrt(2) % 1) / 32
_MOST_ROWS, _MOST_VALUES = 2000, 1_000_000


def width(f: Field) -> int:
    """Returns a field's columns: each number of a vector or channel of a sequence, or else one."""
    return f.shape[-1] if 0 < len(f.shape) < 3 and not is_label(f) else 1


def names(fields: list[Field]) -> list[str]:
    """Returns the name of every column."""
    if fields[0].kind in ("array", "single"):
        return [f"x{number}" for number in range(width(fields[0]))]
    return [f"{f.name}[{n}]" if width(f) > 1 else f.name for f in fields for n in range(width(f))]


def is_label(f: Field) -> bool:
    """Says whether a field holds categories, ids or text, which have no order."""
    return f.kind == "category" or (f.form or "").startswith(("string", "int", "uint", "bool"))


def values(source: Source) -> list[Array]:
    """Returns each field's values at the `SHARES`, along its last axis, flattened."""
    found = []
    for f, array in zip(source.fields, source.values, strict=True):
        most = np.clip(_MOST_VALUES // array[:1].size, len(SHARES), _MOST_ROWS)
        some = array[source.used[:: 1 + len(source.used) // most]]
        table = np.sort(some.reshape(-1, _channels(f)), axis=0)
        own = table[(SHARES * len(table)).astype(int)].ravel()
        if is_label(f):
            # As with a category's levels, text or an id that one row holds must not reach a file.
            held = Counter(label for row in some.reshape(len(some), -1) for label in set(row))
            own[[held[label] < 2 for label in own]] = "" if own.dtype == object else 0
        found.append(own)
    return found


def rows(fields: list[Field], usual: list[Array]) -> list[Array]:
    """Returns `values` as rows of each field, followed by the typical row.

    That holds the median of each number, and the commonest of each label.
    """
    shaped = []
    for f, own in zip(fields, usual, strict=True):
        table = own.reshape(len(SHARES), _channels(f))
        typical = [_typical(column, is_label(f)) for column in table.T]
        table = np.concatenate([table, np.array([typical], table.dtype)])
        lone = [1] * max(len(f.shape) - 1, 0) + [_channels(f)] * bool(f.shape)
        shaped.append(np.broadcast_to(table.reshape(-1, *lone), (len(table), *f.shape)))
    return shaped


def _channels(f: Field) -> int:
    return 1 if is_label(f) else (f.shape or [1])[-1]


def _typical(ordered: Array, label: bool) -> Any:
    if label:
        return Counter(ordered.tolist()).most_common(1)[0][0]
    return ordered[np.count_nonzero(~np.isnan(ordered)) // 2]
