"""What the figures share: new axes, plain text, and a column laid along an axis."""

from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from keras_artl.arrays import Array
from keras_artl.data import usual
from keras_artl.data.columns import ZONED
from keras_artl.data.fields import Field
from keras_artl.maths import robust

_MOST_LEVELS, _LONGEST_LABEL = 30, 16
_SECONDS_A_DAY, _BINS = 86_400, 24
# Each cycle's axis: its words, its unit, and how far into the cycle 1970 began, in seconds.
_CLOCKS = {
    "day": ("hour of the day", 3600, 0),
    "week": ("days since Monday", _SECONDS_A_DAY, 3 * _SECONDS_A_DAY),
    "year": ("day of the year", _SECONDS_A_DAY, 0),
}


class Column(NamedTuple):
    """One of the user's columns, and the field that holds it."""

    name: str
    field: Field
    values: Array

    @classmethod
    def every(cls, fields: list[Field], values: list[Array]) -> list[Column | None]:
        """Returns each column, or `None` for one that has several values a row."""
        found, names = [], iter(usual.names(fields))
        for f, array in zip(fields, values, strict=True):
            table = array.reshape(len(array), -1)
            for own in table.T[: usual.width(f)]:
                column = cls(next(names), f, own)
                found.append(column if table.shape[1] == usual.width(f) else None)
        return found

    def folded(self, heights: Array) -> Column:
        """Returns a date as its place in a cycle, if the `heights` follow that more closely."""
        views, zone = [self], " (UTC)" * (self.field.form == ZONED)
        for cycle, period in self.field.cycles.items():
            words, unit, start = _CLOCKS[cycle]
            name = f"{self.name}: {words}{zone}"
            views.append(Column(name, Field(name, "number"), (self.values + start) % period / unit))
        return min(views, key=lambda view: _spread(view.values, heights)) if views[1:] else self

    def laid(self, heights: Array, points: int) -> Laid:
        """Places the rows on an axis. The commonest labels stand in order of their `heights`."""
        if usual.is_label(self.field):
            levels, own, counts = np.unique(self.values, return_inverse=True, return_counts=True)
            shown = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
            shown = shown[np.argsort((np.bincount(own, heights) / counts)[shown], kind="stable")]
            places = np.full(len(levels), np.nan)
            places[shown] = np.arange(len(shown))
            # A seeded draw could repeat one in the user's data, and would then show as a slope.
            scattered = places[own] + (np.arange(len(own)) * np.sqrt(2) % 1 - 0.5) / 2
            return Laid(self, scattered, levels[shown], places[shown])
        values = self.values.astype(np.float64)
        main = robust.main_values(values[~np.isnan(values)])
        grid = np.linspace(main[0], main[-1], points) if len(main) else np.zeros(points)
        unit = _SECONDS_A_DAY if self.field.kind == "date" else 1
        return Laid(self, np.clip(values, grid[0], grid[-1]) / unit, grid, grid / unit)


class Laid(NamedTuple):
    """A column on an axis: where its `rows` lie, and a `grid` of values with their `places`."""

    column: Column
    rows: Array
    grid: Array
    places: Array

    def label(self, axis: Axis) -> None:
        """Names the axis, and writes its dates or labels."""
        axis.set_label_text(text(self.column.name))
        if self.column.field.kind == "date":
            axis.set_major_locator(locator := dates.AutoDateLocator(maxticks=7))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif usual.is_label(self.column.field):
            words = [text(str(level)[:_LONGEST_LABEL] or "(missing)") for level in self.grid]
            upright: Any = axis.axes and axis is axis.axes.xaxis and len("".join(words)) > 30
            axis.set_ticks(self.places, words, rotation=90 * upright, fontsize="x-small")


def axes(ax: Axes | None) -> Axes:
    """Returns `ax`, or the axes of a new figure."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def text(name: str) -> str:
    """Keeps Matplotlib from reading a name as a formula."""
    return name.replace("$", r"\$")


def _spread(places: Array, heights: Array) -> float:
    """Returns the squares of the heights about their means in equal stretches of the axis."""
    bins = np.digitize(places, np.histogram_bin_edges(places[~np.isnan(places)], _BINS)[1:-1])
    means = np.bincount(bins, heights) / np.maximum(np.bincount(bins), 1)
    return float(np.sum(np.square(heights - means[bins])))
