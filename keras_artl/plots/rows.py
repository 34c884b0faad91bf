"""Figures of a model on some rows."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import ListedColormap

from keras_artl.arrays import Array
from keras_artl.data import usual
from keras_artl.data.reading import read_features
from keras_artl.diagnostics.calibration import COVERAGE
from keras_artl.diagnostics.explanation import Explanation
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.model import ARTLModel
from keras_artl.plots.drawing import Column, Laid, axes, text
from keras_artl.result import FitResult

_MOST_POINTS, _MOST_EFFECTS = 20_000, 6
_EXPLAINED_VALUES, _EXPLAINED_ROWS = 20_000_000, (10, 3000)
# A second column turns a curve into a map if it has this share of the first one's importance.
_WORTH_A_MAP = 0.5
# The view reaches this share of the kept targets' range past them. Further rows sit on its edge.
_MARGIN = 0.3
# In noise sd. A scale that bent within the noise would pile it up on both sides of zero.
_STRAIGHT = 5
# A map stays pale, so that the rows show on it.
_PALE = ListedColormap(plt.get_cmap("GnBu")(np.linspace(0, 0.7, 64)))


def fit(
    model: ARTLModel,
    x: Any,
    y: Any,
    *,
    features: Any = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draws the fit over one column as a curve, or over two as a map, with flagged rows marked.

    Args:
        model: A fitted model.
        x: The rows to show.
        y: Their targets.
        features: One or two column names or numbers; by default the most important. The others
            are held at their medians, or at their commonest category.
        output: Which output to show.
        ax: Where to draw.
    """
    result = model._current()
    values = read_features(x, result.encoder.fields)
    every = Column.every(result.encoder.fields, values)
    if features is None and len(every) > 2:
        importance = _explained(result, values, output)[0].importance
        first, *others = _ranked(every, importance)
        features = [
            first,
            *(n for n in others[:1] if importance[n] > _WORTH_A_MAP * importance[first]),
        ]
    numbers = _named(every, features)
    if len(numbers) not in (1, 2):
        raise ValueError(f"`features` must be one or two columns. Received: {features!r}.")
    report, training = model.outliers(x, y), result.report
    if training and np.array_equal(report.observed, training.observed, equal_nan=True):
        report = training
    points = 400 if len(numbers) == 1 else 80
    shown = [_drawable(every[n]).laid(report.expected[:, output], points) for n in numbers]
    ax, grid = axes(ax), _grid(result, dict(zip(numbers, shown, strict=True)))
    target = text(report.output_names[output])
    shown[0].label(ax.xaxis)
    if len(shown) == 1:
        _curve(ax, result, grid, shown[0], report, output)
        ax.set_ylabel(target)
        return ax
    across, up = shown
    surface = result.predict(grid)[0][:, output].reshape(len(up.grid), -1)
    image = ax.pcolormesh(across.places, up.places, surface, cmap=_PALE, shading="nearest")
    ax.figure.colorbar(image, ax=ax, label=target)
    _scatter(ax, across.rows, up.rows, report.flags[:, output])
    up.label(ax.yaxis)
    return ax


def effects(
    model: ARTLModel, x: Any, *, features: Any = None, output: int = 0, ax: Any = None
) -> Array:
    """Draws each main column's contribution against its value, and returns an array of axes.

    Rows spread above one value where the column acts together with others. A date is drawn as the
    time of day, week or year if its contribution follows that more closely than the calendar.

    Args:
        model: A fitted model.
        x: The rows to show.
        features: Column names or numbers; by default the six most important, or one for each `ax`.
        output: Which output to show.
        ax: Where to draw: one axes for each column.
    """
    result = model._fitted()
    explanation, some = _explained(result, read_features(x, result.encoder.fields), output)
    every, importance = Column.every(result.encoder.fields, some), explanation.importance
    most = _MOST_EFFECTS if ax is None else np.size(ax)
    numbers = _ranked(every, importance)[:most] if features is None else _named(every, features)
    panels = _panels(len(numbers)) if ax is None else np.ravel(ax)
    if len(panels) < len(numbers):
        raise ValueError(f"`ax` must hold {len(numbers)} axes. Received: {len(panels)}.")
    for panel, n in zip(panels, numbers, strict=False):
        heights = explanation.contributions[:, n, 0]
        column = _drawable(every[n]).folded(heights).laid(heights, 2)
        panel.axhline(0, color="0.7", linewidth=1)
        panel.scatter(column.rows, heights, color="tab:blue", label="rows", **_dots(len(heights)))
        column.label(panel.xaxis)
        panel.set_title(f"{importance[n]:.0%} of the importance", fontsize="medium")
        if panel.yaxis.get_tick_params().get("labelleft", True):
            panel.set_ylabel(f"contribution to {text(result.output_names[output])}")
    return panels


def residuals(
    model: ARTLModel, x: Any = None, y: Any = None, *, output: int = 0, ax: Axes | None = None
) -> Axes:
    """Draws each row's signed score against its expected value: the training rows, or new ones."""
    report, ax = model.outliers(x, y), axes(ax)
    ax.axhline(0, color="tab:blue", linewidth=1)
    ax.set_yscale("symlog", linthresh=_STRAIGHT, linscale=2)
    _scatter(ax, *(a[:, output] for a in (report.expected, report.deviations, report.flags)))
    low, high = ax.get_ylim()
    ticks = np.outer([-1, 1], [0, 2, 5, 20, *10.0 ** np.arange(2, 20)]).ravel()
    ax.set_yticks(np.unique(ticks[(ticks >= low) & (ticks <= high)]) + 0.0)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.locator_params("x", nbins=5)
    name = text(report.output_names[output])
    ax.set(xlabel=f"expected {name}", ylabel="residual, in local noise sd")
    return ax


def _explained(
    result: FitResult, values: list[Array], output: int
) -> tuple[Explanation, list[Array]]:
    """Explains one output on a sample of the rows, and returns that sample too."""
    columns = sum(map(usual.width, result.encoder.fields))
    # A row costs two predictions a column, and each of those grows with the columns too.
    most = int(np.clip(_EXPLAINED_VALUES // columns**2, *_EXPLAINED_ROWS))
    some = [array[:: 1 + len(array) // (most + 1)] for array in values]
    whole = result.explain([some])
    own = slice(output, output + 1 or None)
    parts = whole.baseline[own], whole.contributions[..., own], whole.columns
    return Explanation(*parts, whole.output_names[own], None), some


def _ranked(every: list[Column | None], importance: Array) -> list[int]:
    """Returns the columns that can be drawn, the most important first."""
    return [int(n) for n in np.argsort(-importance, kind="stable") if every[n]] or [0]


def _named(every: list[Column | None], features: Any) -> list[int]:
    if features is None:
        return _ranked(every, np.zeros(len(every)))
    known: dict[Any, int] = {n: n for n in range(len(every))}
    known |= {column.name: n for n, column in enumerate(every) if column}
    wanted = [features] if np.isscalar(features) else list(features)
    if not all(feature in known for feature in wanted):
        names = [column.name for column in every if column]
        raise ValueError(f"`features` must be among {names}. Received: {features!r}.")
    return [known[feature] for feature in wanted]


def _drawable(column: Column | None) -> Column:
    if column is None:
        raise ValueError("An image or a sequence cannot lie along an axis. Use `plots.residuals`.")
    return column


def _grid(result: FitResult, shown: dict[int, Laid]) -> list[Array]:
    """Returns typical rows in which the `shown` columns run through their grids."""
    fields, mesh = result.encoder.fields, np.meshgrid(*(own.grid for own in shown.values()))
    typical = (array[-1:] for array in usual.rows(fields, result.usual))
    values = [np.repeat(row, mesh[0].size, axis=0) for row in typical]
    places = [(n, entry) for n, f in enumerate(fields) for entry in range(usual.width(f))]
    for column, own in zip(shown, mesh, strict=True):
        n, entry = places[column]
        values[n] = values[n].astype(own.dtype)
        values[n].reshape(own.size, -1)[:, entry] = own.ravel()
    return values


def _curve(
    ax: Axes, result: FitResult, grid: list[Array], across: Laid, report: OutlierReport, output: int
) -> None:
    calibration = result.calibration if result.has_intervals else None
    found = result.predict(grid, calibration.multiples(COVERAGE) if calibration else None)
    curve, *ends = (table[:, output] for table in found)
    steps = usual.is_label(across.column.field)
    if ends:
        style: dict[str, Any] = {"alpha": 0.25, "linewidth": 0, "label": "90% interval"}
        ax.fill_between(across.places, ends[0], ends[1], step="mid" if steps else None, **style)
    ax.plot(across.places, curve, "o" if steps else "-", linewidth=2, label="fit", zorder=4)
    observed, flags = report.observed[:, output], report.flags[:, output]
    kept = observed[~flags] if (~flags).any() else observed
    low, high = np.nanmin(kept), np.nanmax(kept)
    margin = _MARGIN * (high - low) or 1.0
    # The axes may show more already, as when they share their scale with others.
    view = [low - margin, high + margin, *ax.get_ylim()]
    pinned, label = np.clip(observed, min(view), max(view)), "flagged, off the scale"
    for marker, rows in (("^", observed > pinned), ("v", observed < pinned)):
        if rows.any():
            style = _dots(int(rows.sum())) | {"marker": marker, "color": "tab:red", "label": label}
            ax.scatter(across.rows[rows], pinned[rows], **style)
            label = "_once in the legend is enough"
    _scatter(ax, across.rows, np.where(observed == pinned, observed, np.nan), flags)


def _panels(count: int) -> Array:
    across = min(count, 3)
    down = math.ceil(count / across)
    size = (3.6 * across + 0.6, 3.2 * down)
    _, grid = plt.subplots(down, across, figsize=size, sharey=True, layout="constrained")
    for spare in np.ravel(grid)[count:]:
        spare.remove()
    return np.ravel(grid)[:count]


def _dots(count: int) -> dict[str, Any]:
    """Many points are drawn smaller and fainter, so that their density shows."""
    crowd = np.clip(count / 300, 1, 60)
    return {"s": 16 / crowd**0.45, "alpha": 0.7 / crowd**0.2, "linewidths": 0}


def _scatter(ax: Axes, across: Array, up: Array, flags: Array) -> None:
    """The flagged rows lie under the kept ones, and are thinned out with them."""
    every, dots = 1 + len(flags) // _MOST_POINTS, _dots(len(flags))
    for label, rows, colour in (("flagged", flags, "tab:red"), ("kept", ~flags, "0.25")):
        some = np.flatnonzero(rows)[:: every if rows.sum() > _MOST_POINTS // 10 else 1]
        ax.scatter(across[some], up[some], color=colour, label=label, **dots)
    # Above the axes, where it covers no row.
    legend = ax.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=3, fontsize="small", frameon=False
    )
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set(sizes=[16], alpha=0.9)
