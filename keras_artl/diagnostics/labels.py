"""A pandas index as plain arrays, which can be saved, and opened without pandas."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_artl.arrays import Array


@dataclass(frozen=True, eq=False)
class RowLabels:
    """The parts of each level of an index. The `index` itself is not saved."""

    levels: list[Array]
    names: list[Any]
    zones: list[str | None]
    dtypes: list[str | None]
    index: Any = None

    @classmethod
    def of(cls, index: Any) -> RowLabels | None:
        """Takes an index apart."""
        if index is None:
            return None
        parts = [_parts(index.get_level_values(number)) for number in range(index.nlevels)]
        levels, zones, dtypes = map(list, zip(*parts, strict=True))
        return cls(levels, list(index.names), zones, dtypes, index)

    def to_index(self) -> Any:
        """Returns the index, put together again if need be."""
        import pandas as pd

        if self.index is not None:
            return self.index
        levels = []
        for values, name, zone, dtype in zip(
            self.levels, self.names, self.zones, self.dtypes, strict=True
        ):
            if dtype == "date":
                values, dtype = values.astype(object), None
            level = pd.Index(values, dtype, name=tuple(name) if isinstance(name, list) else name)
            levels.append(level.tz_localize("UTC").tz_convert(zone) if zone else level)
        return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)


def _parts(level: Any) -> tuple[Array, str | None, str | None]:
    if zone := getattr(level, "tz", None):
        return np.array(level.tz_convert(None)), _zone_name(zone), None
    if level.inferred_type == "period":
        return np.array(level.astype(str), object), None, str(level.dtype)
    if level.inferred_type == "date":
        return np.array(level, "datetime64[D]"), None, "date"
    plain = isinstance(level.dtype, np.dtype) or level.hasnans or level.inferred_type == "interval"
    return np.array(level), None, None if plain else str(level.dtype)


def _zone_name(zone: datetime.tzinfo) -> str:
    """Returns text from which pandas makes the zone again."""
    # A zone of dateutil shows its name only as it prints.
    if file := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)", str(zone)):
        return f"dateutil/{file[1]}"
    offset = zone.utcoffset(None)
    return str(zone if offset is None or hasattr(zone, "key") else datetime.timezone(offset))
