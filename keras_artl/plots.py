"""Diagnostic figures. Each function draws on `ax`, or on a new figure, and returns the axes.

They need Matplotlib, which the `plots` extra installs.
"""

from typing import Any

import keras
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from keras_artl.arrays import Array
from keras_artl.data import fields, tensors
from keras_artl.data.reading import read_features
from keras_artl.diagnostics.calibration import COVERAGE
from keras_artl.maths import robust
from keras_artl.model import ARTLModel

_KEPT: dict[str, Any] = {"s": 12, "color": "0.35", "alpha": 0.6, "linewidths": 0, "label": "kept"}
_FLAGGED: dict[str, Any] = {"s": 28, "color": "tab:red", "marker": "x", "label": "flagged"}
_MOST_POINTS = 20_000


def fit(
    model: ARTLModel,
    x: Any,
    y: Any,
    *,
    features: Any = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draws the fit over one feature as a curve, or over two as a map, with flagged rows marked.

    Args:
        model: A fitted model.
        x: The rows to show.
        y: Their targets.
        features: One or two column names or numbers; needed if `x` has more than two. The other
            features are held at their medians, or at their commonest category.
        output: Which output to show.
        ax: Where to draw.
    """
    result = model._current()
    known = result.encoder.fields
    table = _by_column(known, read_features(x, known))
    shown = _shown(list(table), features)
    if any(table[name].dtype == object for name in shown):
        raise ValueError(f"`features` must be numbers or dates. Received: {shown}.")
    report, training = model.outliers(x, y), result.report
    if training and np.array_equal(report.observed, training.observed, equal_nan=True):
        report = training
    observed, flags = report.observed[:, output], report.flags[:, output]
    spans = [_span(table[name]) for name in shown]
    axes = [np.linspace(*span, 400 if len(shown) == 1 else 80) for span in spans]
    mesh = np.meshgrid(*axes)
    grid = {name: np.full(mesh[0].size, _typical(values)) for name, values in table.items()}
    grid |= {name: values.ravel() for name, values in zip(shown, mesh, strict=True)}
    values = [np.column_stack(list(grid.values()))] if _is_array(known) else [*grid.values()]
    surface = result.predict(values)[0][:, output].reshape(mesh[0].shape)
    dates = {f.name for f in known if f.kind == "date"}

    def placed(name: str, values: Array) -> Array:
        return (values * 1000).astype("datetime64[ms]") if name in dates else values

    at = [placed(n, np.clip(table[n], *span)) for n, span in zip(shown, spans, strict=True)]
    axes = [placed(name, values) for name, values in zip(shown, axes, strict=True)]
    ax, target = _axes(ax), _text(report.output_names[output])
    if len(shown) == 1:
        if result.has_intervals and result.calibration:
            ends = result.predict(values, result.calibration.multiples(COVERAGE))[1:]
            lower, upper = (end[:, output] for end in ends)
            ax.fill_between(axes[0], lower, upper, alpha=0.2, linewidth=0, label="90% interval")
        ax.plot(axes[0], surface, linewidth=2, label="fit", zorder=3)
        pinned = _within_view(observed, flags)
        for marker, rows in (("^", observed > pinned), ("v", observed < pinned)):
            if rows.any():
                style: dict[str, Any] = _FLAGGED | {
                    "marker": marker,
                    "label": "flagged, off the scale",
                }
                ax.scatter(at[0][rows], pinned[rows], **style)
        _scatter(ax, at[0], np.where(observed == pinned, observed, np.nan), flags)
    else:
        ax.figure.colorbar(ax.contourf(*axes, surface, 20, cmap="GnBu"), ax=ax, label=target)
        _scatter(ax, at[0], at[1], flags)
    ax.set(xlabel=_text(shown[0]), ylabel=target if len(shown) == 1 else _text(shown[1]))
    return ax


def residuals(
    model: ARTLModel, x: Any = None, y: Any = None, *, output: int = 0, ax: Axes | None = None
) -> Axes:
    """Draws each row's signed score against its expected value: the training rows, or new ones."""
    report = model.outliers(x, y)
    expected = report.expected[:, output]
    signed = np.sign(report.observed[:, output] - expected) * report.scores[:, output]
    ax = _axes(ax)
    ax.axhline(0, color="tab:blue", linewidth=1)
    _scatter(ax, expected, signed, report.flags[:, output])
    ax.set_yscale("symlog", linthresh=1)
    name = _text(report.output_names[output])
    ax.set(xlabel=f"expected {name}", ylabel="residual, in local noise sd")
    return ax


def strength_curve(model: ARTLModel, *, ax: Axes | None = None) -> Axes:
    """Draws the out-of-fold error against λ for each family, and rings the chosen candidates."""
    candidates = model.selection.candidates
    if not candidates:
        raise ValueError("This model was fitted without a search, so it has no λ curve.")
    ax = _axes(ax)
    for colour, kind in enumerate(dict.fromkeys((c.family, c.order, c.power) for c in candidates)):
        for refined, style in ((False, ".:"), (True, "o-")):
            own = [
                c for c in candidates if (c.family, c.order, c.power, c.refined) == (*kind, refined)
            ]
            label = f"{kind[0]}, k={kind[1]}, q={kind[2]:g}" + (", refined" if refined else "")
            if own:
                points = [c.strength for c in own], [c.error for c in own]
                ax.plot(*points, style, color=f"C{colour}", markersize=5, label=label)
    chosen = np.array([(c.strength, c.error) for c in candidates if c.share])
    ax.scatter(
        chosen[:, 0], chosen[:, 1], s=130, facecolors="none", edgecolors="black", label="chosen"
    )
    ax.set(xscale="log", yscale="log", xlabel="strength λ", ylabel="out-of-fold error")
    ax.legend(fontsize="small")
    return ax


def history(record: keras.callbacks.History, *, ax: Axes | None = None) -> Axes:
    """Draws what `fit` logged, epoch by epoch."""
    ax = _axes(ax)
    for name, values in record.history.items():
        epochs = np.linspace(record.epoch[0], record.epoch[-1], len(values)) + 1
        ax.plot(epochs, values, "--" if name.startswith("val_") else "-", label=_text(name))
    ax.set(yscale="log", xlabel="epoch")
    ax.legend(fontsize="small")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _text(name: str) -> str:
    return name.replace("$", r"\$")


def _scatter(ax: Axes, across: Array, up: Array, flags: Array) -> None:
    for rows, style in ((~flags, _KEPT), (flags, _FLAGGED)):
        some = np.flatnonzero(rows)[:: 1 + rows.sum() // _MOST_POINTS]
        ax.scatter(across[some], up[some], **style)
    ax.legend(fontsize="small")


def _within_view(observed: Array, flags: Array) -> Array:
    """Pins far outliers to the edge of the view, so that a sentinel does not flatten the curve."""
    kept = observed[~flags] if (~flags).any() else observed
    low, high = np.nanmin(kept), np.nanmax(kept)
    margin = 2 * (high - low) or 1.0
    return np.asarray(np.clip(observed, low - margin, high + margin))


def _is_array(known: list[fields.Field]) -> bool:
    return known[0].kind in ("array", tensors.SINGLE)


def _by_column(known: list[fields.Field], values: list[Array]) -> dict[str, Array]:
    if not (_is_array(known) or tensors.are_inputs(known)):
        return {f.name: array for f, array in zip(known, values, strict=True)}
    if values[0].ndim != 2 or not _is_array(known):
        raise ValueError(
            "`plots.fit` needs a table, or one array of vectors. Use `plots.residuals`."
        )
    return {f"x{number}": column for number, column in enumerate(values[0].T)}


def _shown(names: list[str], features: Any) -> list[str]:
    wanted: Any = names if features is None else [features] if np.isscalar(features) else features
    shown = [names[f] if isinstance(f, int) and f < len(names) else f for f in wanted]
    if len(shown) not in (1, 2) or not set(shown) <= set(names):
        raise ValueError(f"`features` must be one or two of {names}. Received: {features!r}.")
    return shown


def _span(values: Array) -> tuple[float, float]:
    inside = robust.main_values(values[~np.isnan(values)].astype(np.float64))
    return inside[0], inside[-1]


def _typical(values: Array) -> Any:
    if values.dtype == object:
        levels, counts = np.unique(values, return_counts=True)
        return levels[counts.argmax()]
    return np.nanquantile(values.astype(np.float64), 0.5, method="lower")
