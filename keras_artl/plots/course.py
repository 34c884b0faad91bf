"""Figures of how a fit went."""

import keras
import numpy as np
from matplotlib.axes import Axes

from keras_artl.model import ARTLModel
from keras_artl.plots.drawing import axes, text


def strength_curve(model: ARTLModel, *, ax: Axes | None = None) -> Axes:
    """Draws the out-of-fold error against λ for each family, and rings the chosen candidates."""
    candidates = model.selection.candidates
    if not candidates:
        raise ValueError("This model was fitted without a search, so it has no λ curve.")
    ax = axes(ax)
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
    ax = axes(ax)
    for name, values in record.history.items():
        epochs = np.linspace(record.epoch[0], record.epoch[-1], len(values)) + 1
        ax.plot(epochs, values, "--" if name.startswith("val_") else "-", label=text(name))
    ax.set(yscale="log", xlabel="epoch")
    ax.legend(fontsize="small")
    return ax
