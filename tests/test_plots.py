import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import keras_artl as artl
from keras_artl.data import columns, fields
from keras_artl.plots import drawing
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


def test_rows_within_a_shared_scale_are_drawn_where_they_lie(automatic, curve):
    _, (left, right) = plt.subplots(1, 2, sharey=True)
    left.scatter(curve.x, curve.y)
    artl.plots.fit(automatic, *curve[:2], ax=right)
    heights = marked(right, "flagged")[:, 1].compressed()
    np.testing.assert_allclose(heights, curve.y[automatic.outliers().mask])


def test_a_map_keeps_names_as_text(on_frame):
    model, frame, y, _ = on_frame
    ax = artl.plots.fit(model, frame, y, features=["time", "$x$"])
    assert ax.get_ylabel() == r"\$x\$"
    assert len(marked(ax, "flagged")) == model.outliers().mask.sum()
    ax.figure.savefig(io.BytesIO())
    with pytest.raises(ValueError, match="one or two"):
        artl.plots.fit(model, frame, y, features=[0, 1, 2])
    with pytest.raises(ValueError, match="must be among"):
        artl.plots.fit(model, frame, y, features="absent")


def test_without_features_the_most_important_columns_are_drawn(on_frame):
    model, frame, y, _ = on_frame
    ax = artl.plots.fit(model, frame, y)
    assert {ax.get_xlabel(), ax.get_ylabel()} == {"a/b", "time"}
    order = [part.get_label() for part in ax.collections]
    assert order.index("flagged") < order.index("kept")


def test_a_category_lies_along_the_axis_in_the_order_of_its_level(on_frame):
    model, frame, y, _ = on_frame
    ax = artl.plots.fit(model, frame, y, features="größe")
    assert ax.get_xticklabels()[-1].get_text() == "größe"
    heights = ax.lines[0].get_ydata()
    np.testing.assert_allclose(heights[-1] - heights[:2], 1, atol=0.05)
    ax.figure.savefig(io.BytesIO())


def test_effects_show_the_true_terms_of_the_main_columns(on_frame):
    model, frame, *_ = on_frame
    panels = {ax.get_xlabel(): ax for ax in artl.plots.effects(model, frame)}
    assert set(list(panels)[-2:]) == {"Grade", r"\$x\$"}
    load, heights = np.ma.compress_rows(marked(panels["a/b"], "rows")).T
    assert np.std(heights - 2 * load) < 0.03
    hours, heights = marked(panels["time: hour of the day (UTC)"], "rows").T
    assert np.std(heights - np.sin(2 * np.pi * (hours + 1) / 24)) < 0.05
    panels["a/b"].figure.savefig(io.BytesIO())
    (only,) = artl.plots.effects(model, frame, features="Grade", ax=plt.subplots()[1])
    assert only.get_xlabel() == "Grade"


def test_a_date_lies_along_the_cycle_that_its_effect_follows():
    times = pd.date_range("2023-01-01", "2025-12-31", periods=2000)
    seconds = (times - pd.Timestamp(0)).total_seconds().to_numpy()
    (field,) = fields.infer({"t": columns.Column("date", seconds)})
    column = drawing.Column("t", field, np.r_[seconds, np.nan])
    effects = {
        "t": seconds,
        "t: hour of the day": times.hour,
        "t: day of the year": np.cos(times.month / 2),
        "t: days since Monday": times.day_of_week,
    }
    views = [column.folded(np.r_[heights, np.average(heights)]) for heights in effects.values()]
    assert [view.name for view in views] == list(effects)
    np.testing.assert_array_equal(np.floor(views[-1].values[:-1]), times.day_of_week)


def test_plain_noise_has_one_peak_on_the_screen(automatic):
    random = np.random.default_rng(0)
    x = random.uniform(size=(5000, 1))
    ax = artl.plots.residuals(automatic, x, wave(x) + random.normal(0, 0.05, 5000))
    up = ax.yaxis.get_transform().transform(np.asarray(marked(ax, "kept")[:, 1]))
    counts, _ = np.histogram(up, 9, np.abs(up).max() * np.array([-0.7, 0.7]))
    assert np.count_nonzero(np.diff(np.sign(np.diff(counts)))) == 1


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
