"""Default settings give the right result on awkward data."""

import numpy as np
import pytest
import tensorflow as tf

import keras_artl as artl
from keras_artl.search import trials
from keras_artl.search.folds import assign_folds
from tests.helpers import GRID, assert_flags, curve_error, dirty_curve, fitted, mse, wave


def default(x, y, **options):
    return fitted(artl.ARTLModel(seed=0), x, y, **options)


def test_the_default_finds_the_curve_and_the_bad_rows(automatic, curve):
    assert curve_error(automatic) < 5e-4
    assert_flags(automatic, curve.planted)
    selection = automatic.selection
    assert selection.keep == pytest.approx(np.mean(automatic.outliers().probability <= 0.2))
    assert sum(candidate.share for candidate in selection.candidates) == pytest.approx(1)
    assert {candidate.family for candidate in selection.candidates} == {"smooth", "steps", "waves"}
    assert "out-of-fold error" in str(selection)
    absorbed = np.abs(automatic.xi.numpy()).min(axis=1) > 1
    np.testing.assert_array_equal(absorbed, curve.planted)


def test_wild_sizes_units_and_missing_targets_change_nothing_and_trace_no_search(
    automatic, monkeypatch
):
    traced, run = [], trials.step.bounded_pull
    monkeypatch.setattr(trials.step, "bounded_pull", lambda *a: traced.append(1) or run(*a))
    x, y, planted = dirty_curve(share=0.3)
    y = 1e12 + y
    y[planted] = np.resize([-9999, -9999, -9999, 1e12 + 1e3, 1e12 + 1e9, 1e30], 60)
    y[np.flatnonzero(~planted)[:7]] = np.nan
    model = default(1.7e9 + 100 * x, y)
    assert mse(model.predict(1.7e9 + 100 * GRID) - 1e12, wave(GRID)) < 1e-3
    assert_flags(model, planted)
    assert "7 target(s) were missing" in str(model.outliers())
    assert not traced


def test_no_noise_a_constant_and_mostly_zeros_are_learned_and_not_flagged():
    x = np.random.default_rng(0).uniform(size=(200, 1))

    def truth(x):
        return np.column_stack([wave(x), np.full(len(x), 7e-9), 5 * np.maximum(x - 0.6, 0)])

    model = default(x, truth(x))
    assert mse(model.predict(GRID), truth(GRID)) < 1e-4
    np.testing.assert_allclose(model.predict(GRID)[:, 1], 7e-9, rtol=1e-6)
    assert not model.outliers().mask.any()


def test_steep_genuine_structure_is_not_trimmed():
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(size=(400, 1)), axis=0)

    def truth(x):
        return np.exp(9 * x[:, 0] - 6) + 3 * np.exp(-(((x[:, 0] - 0.3) / 0.025) ** 2))

    y, planted = artl.datasets.corrupt(truth(x) + random.normal(0, 0.05, 400), seed=0)
    model = default(x, y)
    assert mse(model.predict(GRID), truth(GRID)) < 5e-3
    assert (model.outliers().mask != planted).sum() <= 2


def test_odd_columns_and_wild_feature_values():
    random = np.random.default_rng(0)
    a, b = random.uniform(size=(2, 500))
    rare = np.arange(500) % 100 == 0
    truth = np.sin(6 * a) + b / 2 + 2 * rare
    x = np.column_stack([a, a, b, np.full(500, 3.0), rare])
    x[1, :2], x[2::5, 2] = 1e6, -9999
    model = default(x, truth + random.normal(0, 0.05, 500))
    errors = model.predict(x)[:, 0] - truth
    assert np.mean(errors[np.abs(x).max(axis=1) < 9] ** 2) < 2e-3
    assert np.abs(errors[rare]).max() < 0.2


def test_a_stuck_run_is_flagged_though_time_is_a_feature():
    x = np.linspace(0, 1, 300)[:, None]
    y = wave(x) + np.random.default_rng(0).normal(0, 0.05, 300)
    y[130:160] = y[129]
    model = default(x, y)
    assert model.outliers().mask[130:160].all()
    assert model.outliers().mask.sum() <= 33
    assert curve_error(model) < 2e-3


def test_sorted_and_doubled_rows_are_fitted_as_well(curve):
    rows = np.repeat(np.argsort(curve.y), 2)
    model = default(curve.x[rows], curve.y[rows])
    assert curve_error(model) < 1e-3
    assert_flags(model, curve.planted[rows])


def test_twins_runs_and_groups_each_share_a_fold():
    random = np.random.default_rng(0)
    x = np.tile(random.normal(size=(50, 2)), (2, 1))
    runs, groups = np.where(np.arange(100) < 6, 0, -1)[:, None], np.arange(100) // 2
    folds = assign_folds(x, runs, groups, 5, random)
    np.testing.assert_array_equal(folds[:50], folds[50:])
    np.testing.assert_array_equal(folds[::2], folds[1::2])
    assert len(set(folds[:6])) == 1
    assert np.bincount(folds).tolist() == [20] * 5


def test_growing_noise_gets_local_flags_and_local_intervals():
    random = np.random.default_rng(0)
    x = random.uniform(size=(4000, 1))
    clean = wave(x) + random.normal(0, 0.05 + 0.45 * x[:, 0])
    y = clean[:600].copy()
    quiet = np.flatnonzero(x[:600, 0] < 0.1)[:5]
    y[quiet] += 0.8
    model = default(x[:600], y)
    flagged = model.outliers().mask
    assert flagged[quiet].all()
    assert flagged.sum() <= 8
    lower, upper = model.predict_interval(x[600:])
    inside = (lower[:, 0] < clean[600:]) & (clean[600:] < upper[:, 0])
    for third in np.array_split(inside[x[600:, 0].argsort()], 3):
        assert 0.8 < third.mean() < 0.97


def test_ten_rows_and_more_features_give_a_sane_fit():
    x = np.random.default_rng(0).normal(size=(210, 15))
    y = 5 + 2 * x[:, 0]
    assert mse(default(x[:10], y[:10]).predict(x[10:]), y[10:]) < 0.5 * y.var()


@pytest.mark.parametrize("given", [{"strength": 1e-4, "order": 3, "power": 1.5}, {"keep": 0.8}])
def test_what_is_fixed_stays_fixed(curve, given):
    model = fitted(artl.ARTLModel(seed=0, **given), *curve[:2])
    assert {name: getattr(model.selection, name) for name in given} == pytest.approx(given)
    assert curve_error(model) < 2e-3


def test_large_data_is_searched_on_a_sample_and_every_row_is_judged(monkeypatch):
    monkeypatch.setattr("keras_artl.data.rows.MOST_SAMPLED", 2000)
    x, y, planted = dirty_curve(6000, kind="sentinel")
    model = default(tf.constant(x), y, epochs=20)
    assert model.selection.rows < 2100
    assert curve_error(model) < 1e-4
    assert model.outliers().mask[planted].all()
    assert model.outliers().mask[~planted].mean() < 0.002
    assert np.mean(np.subtract(*model.predict_interval(GRID))) == pytest.approx(
        -2 * 1.645 * 0.05, rel=0.1
    )
