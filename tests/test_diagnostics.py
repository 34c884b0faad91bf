import pickle
from xml.etree import ElementTree

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_artl as artl
from keras_artl.diagnostics.calibration import Calibration
from keras_artl.diagnostics.judge import stuck_runs
from keras_artl.maths import robust
from tests.helpers import GRID, curve_error, dirty_curve, fitted, fixed


@given(st.floats(1e3, 1e30), st.integers(0, 49))
def test_the_scale_of_y_does_not_depend_on_the_size_of_outliers(size, count):
    y = np.random.default_rng(0).normal(size=100)
    wrong = np.arange(100) < count
    assert robust.centre_and_scale(np.where(wrong, size, y)) == robust.centre_and_scale(
        np.where(wrong, 100, y)
    )


def test_only_improbable_runs_are_suspicious():
    random = np.random.default_rng(0)
    smooth = random.normal(size=300)
    stuck = np.where((np.arange(300) >= 50) & (np.arange(300) < 60), 0.25, smooth)
    innocent = [np.maximum(smooth, 0.3), np.sort(smooth.round()), random.integers(0, 3, 300)]
    runs = stuck_runs(np.column_stack([stuck, *innocent]))
    assert np.argwhere(runs >= 0).tolist() == [[row, 0] for row in range(50, 60)]


@given(st.integers(19, 60), st.sampled_from([0.5, 0.8, 0.9, 0.95]))
def test_a_conformal_bound_is_the_least_that_covers_an_exchangeable_score(rows, coverage):
    scores = np.arange(rows + 1.0)
    bounds = [
        Calibration([], [np.delete(scores, n)], [np.arange(rows) + 1]).multiples(coverage)[0]
        for n in range(rows + 1)
    ]
    assert coverage - 1e-9 <= np.mean(scores <= bounds) < coverage + 1 / (rows + 1)


def test_new_rows_are_scored_in_noise_sd(automatic):
    report = automatic.outliers([0.0 + np.pi / 6] * 3, [0.0, 0.5, np.nan])
    assert report.mask.tolist() == [False, True, False]
    assert report.score[1] == pytest.approx(10, rel=0.25)
    assert np.isnan(report.score[2])
    assert "1 of 3 rows flagged" in str(report)


def test_a_fit_without_a_search_gets_intervals_from_dirty_held_out_rows(curve):
    model = fitted(fixed(), *curve[:2])
    with pytest.raises(RuntimeError, match="calibrate"):
        model.predict_interval(GRID)
    held_out, test = dirty_curve(1000, 0.2, seed=1), dirty_curve(3000, 0, seed=2)
    model.calibrate(*held_out[:2])
    for coverage in (0.5, 0.9):
        lower, upper = model.predict_interval(test.x, coverage)
        assert np.mean((lower[:, 0] < test.y) & (test.y < upper[:, 0])) == pytest.approx(
            coverage, abs=0.04
        )
    with pytest.raises(ValueError, match="needs 9999 clean"):
        model.predict_interval(GRID, 0.9999)
    model.fit(*curve[:2], epochs=0, validation_data=held_out[:2], verbose=0)
    np.testing.assert_allclose(model.predict_interval(test.x), (lower, upper))


def test_the_report_keeps_the_index_and_the_output_names_through_a_file(tmp_path):
    days = pd.date_range("2026-03-25", periods=10, tz="Europe/Berlin")
    index = pd.MultiIndex.from_product([["=1+1", "b"], days], names=["site", None])
    y = pd.DataFrame({"u": np.arange(20.0), "a/b": np.r_[1e6, np.arange(1, 20.0)]}, index)
    fitted(fixed(save_report=True), np.arange(20), y).save_weights(tmp_path / "m.weights.h5")
    model = fixed()
    model.load_weights(tmp_path / "m.weights.h5")
    table = model.outliers().to_frame()
    pd.testing.assert_index_equal(table.index, index)
    assert table.iloc[0][["outlier", "outlier_u", "outlier_a/b"]].tolist() == [True, False, True]
    np.testing.assert_array_equal(model.outliers(np.arange(20), y[["a/b", "u"]]).observed, y)


@pytest.mark.parametrize("kind", ["raised", "two_sided", "sentinel", "stuck", "decimal"])
def test_corruption_changes_just_the_rows_that_it_marks(kind):
    clean = np.random.default_rng(0).normal(5, 2, 300)
    dirty, mask = artl.datasets.corrupt(clean, 0.2, kind, seed=0)
    np.testing.assert_array_equal(dirty != clean, mask)
    assert mask.sum() == 60
    shifts = (dirty - clean)[mask] / clean.std()
    holds = {
        "raised": (shifts >= 3) & (shifts <= 8),
        "two_sided": (np.abs(shifts) >= 3) & (shifts.min() < 0 < shifts.max()),
        "sentinel": dirty[mask] == -9999,
        "stuck": dirty[mask] == np.roll(dirty, 1)[mask],
        "decimal": np.isclose(np.abs(np.log10(np.abs(dirty / clean)))[mask], 1),
    }
    assert holds[kind].all()


def test_the_papers_problems_are_as_published():
    point = np.array([[np.pi / 4, np.pi]])
    values = [surface(point)[0] for surface in artl.datasets.SURFACES.values()]
    assert values == pytest.approx([1, np.exp(-(np.pi**2) / 16), 1, -3 * np.pi / 4])
    x, y, outliers, truth = artl.datasets.paper_problem("stripe", seed=0)
    assert (x.shape, x.max(), outliers.sum()) == ((100, 2), 2 * np.pi, 3)
    assert y[outliers] == pytest.approx(5, abs=0.1)
    assert np.std((y - truth(x))[~outliers]) == pytest.approx(0.2, rel=0.2)


def test_the_report_and_the_intervals_follow_training_after_a_search(automatic, curve):
    test = dirty_curve(3000, 0, seed=2)
    model = pickle.loads(pickle.dumps(automatic))
    model.compile(keras.optimizers.Adam(0.05))
    model.fit(*curve[:2], epochs=2, verbose=0)
    assert curve_error(model) > 30 * curve_error(automatic)
    np.testing.assert_allclose(model.outliers().expected, model.predict(curve.x), atol=1e-5)
    lower, upper = model.predict_interval(test.x)
    assert 0.84 < np.mean((lower[:, 0] < test.y) & (test.y < upper[:, 0])) < 0.96


@given(st.integers(0, 20), st.floats(0.05, 0.99))
def test_binning_widens_a_bound_by_at_most_two_per_cent_and_only_once(seed, coverage):
    scores = np.sort(np.abs(np.random.default_rng(seed).standard_t(3, 300)))
    exact = Calibration([], [scores], [np.arange(300) + 1])
    binned = exact.binned()
    assert 1 - 1e-6 <= (binned.multiples(coverage) / exact.multiples(coverage))[0] <= 1.02
    assert binned.multiples(0.9) == exact.multiples(0.9)
    np.testing.assert_allclose(binned.binned().bounds, binned.bounds)


def test_the_report_renders_as_a_table_in_which_text_stays_text(curve):
    name = "<script>alert(1)</script>"
    y = pd.Series(curve.y, [f"<b>{n}</b> & co" for n in range(200)], name=name)
    report = fitted(fixed(), curve.x, y, epochs=300).outliers()
    page = ElementTree.fromstring(report._repr_html_())
    assert {node.tag for node in page.iter()} == {
        "div",
        "p",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    label, output, observed, *_, reason = (cell.text for cell in page.find("table/tbody/tr"))
    assert (label, output, reason) == (y.index[report.score.argmax()], name, "high")
    assert float(observed) == pytest.approx(y[label], rel=1e-5)
