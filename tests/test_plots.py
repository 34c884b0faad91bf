import io

import matplotlib.pyplot as plt
import numpy as np
import pytest

import keras_artl as artl
from tests.helpers import fixed, wave


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def marked(ax, label):
    return next(part for part in ax.collections if part.get_label() == label).get_offsets()


def test_a_curve_shows_the_fit_and_the_flagged_rows(automatic, curve):
    ax = artl.plots.fit(automatic, *curve[:2])
    across, up = ax.lines[0].get_data()
    np.testing.assert_allclose(up, wave(across[:, None]), atol=0.1)
    crosses, pinned = (marked(ax, label) for label in ("flagged", "flagged, off the scale"))
    shown = np.r_[crosses[:, 0].compressed(), pinned[:, 0]]
    np.testing.assert_array_equal(np.sort(shown), np.sort(curve.x[automatic.outliers().mask, 0]))


def test_a_map_keeps_names_as_text(on_frame):
    model, frame, y, _ = on_frame
    ax = artl.plots.fit(model, frame, y, features=["time", "$x$"])
    assert ax.get_ylabel() == r"\$x\$"
    assert len(marked(ax, "flagged")) == model.outliers().mask.sum()
    ax.figure.savefig(io.BytesIO())
    with pytest.raises(ValueError, match="one or two"):
        artl.plots.fit(model, frame, y)


def test_residuals_and_the_strength_curve_show_the_models_own_numbers(automatic):
    report = automatic.outliers()
    shown = marked(artl.plots.residuals(automatic), "flagged")
    np.testing.assert_allclose(np.abs(shown[:, 1]), report.score[report.mask])
    chosen = [(c.strength, c.error) for c in automatic.selection.candidates if c.share]
    np.testing.assert_allclose(marked(artl.plots.strength_curve(automatic), "chosen"), chosen)


def test_the_history_has_a_line_for_each_log(curve):
    model = fixed()
    history = model.fit(*curve[:2], epochs=4, verbose=0, validation_split=0.2)
    lines = {line.get_label(): list(line.get_ydata()) for line in artl.plots.history(history).lines}
    assert lines == history.history
    with pytest.raises(ValueError, match="without a search"):
        artl.plots.strength_curve(model)
