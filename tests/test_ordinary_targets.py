"""The model of noise and mistakes, through `ARTLModel`."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_artl as artl
from benchmarks.noise import wave
from keras_artl.data.rows import Rows
from tests.helpers import fitted, fixed, mse, network
from tests.test_noise_model import drawn


@pytest.fixture(scope="module")
def mixed():
    """One default fit of three kinds of target, each with its own mistakes."""
    names = ("low_counts", "mostly_zero_typos", "four_decades")
    x, y, wrong, clean = zip(*map(drawn, names), strict=True)
    y = pd.DataFrame(dict(zip(names, y, strict=True)))
    return fitted(artl.ARTLModel(seed=0), x[0], y), x[0], np.stack(wrong, 1), np.stack(clean, 2)


def test_each_output_gets_its_own_scale_bounds_and_words(mixed):
    model, x, wrong, clean = mixed
    assert np.mean(model.outliers().flags != wrong) < 0.004
    np.testing.assert_allclose(model.predict(x).sum(0), clean.mean(0).sum(0), rtol=0.15)
    assert np.median(np.abs(model.predict(x)[:, 2] / clean.mean(0)[:, 2] - 1)) < 0.03
    text = str(model.selection)
    assert "low_counts: whole numbers from 0, noise grows with the level" in text
    assert text.count("logarithmic") == 1


def test_intervals_are_lopsided_and_inside_the_bounds_also_when_saved(mixed, tmp_path):
    model, x, _, clean = mixed
    prediction, (lower, upper) = model.predict(x), model.predict_interval(x)
    assert lower.min() == 0
    assert model.predict(9 * x).min() >= 0
    assert np.all(upper[:, 0] % 1 == 0)
    assert np.median((upper - prediction)[:, 1]) > 2 * np.median((prediction - lower)[:, 1])
    assert np.all(np.mean((lower <= clean) & (clean <= upper), (0, 1)) > 0.86)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_interval(x), (lower, upper)
    )
    model.export(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    reply = loaded.signatures["serving_default"](x=tf.constant(x))
    found = [reply[name] for name in ("prediction", "lower", "upper")]
    np.testing.assert_allclose(found, [prediction, lower, upper], rtol=1e-4, atol=1e-4)


def test_the_report_says_how_sure_it_is_and_why(mixed):
    model, x, _, clean = mixed
    y = clean[0, :3].copy()
    y[0, 0], y[1, 2] = -999, y[1, 2] / 10
    report = model.outliers(x[:3], y)
    assert report.reason.tolist() == ["out of bounds", "low", ""]
    assert (report.probability > 0.9).tolist() == [True, True, False]
    np.testing.assert_array_equal(report.flags, (y < report.lower) | (y > report.upper))
    table = report.to_frame()
    assert table["reason_four_decades"].tolist() == ["", "low", ""]
    np.testing.assert_array_equal(table["upper_low_counts"], report.upper[:, 0])


@pytest.mark.parametrize(("draw", "seed"), [(0, 0), (1, 3)])
@pytest.mark.parametrize(("own", "large"), [(False, False), (True, False), (True, True)])
def test_a_fixed_keep_reaches_the_trimmed_optimum_with_nearly_half_raised(
    own, large, draw, seed, monkeypatch
):
    if large:
        monkeypatch.setattr("keras_artl.families.inspection._MOST_STACKED_WEIGHTS", 0)
    x, y, wrong, _ = drawn("raised_45", draw)
    model = fixed(network(features=3) if own else None, keep=0.52, strength=1e-3, seed=seed)
    model.fit(x, y, verbose=0)
    assert mse(model.predict(x), wave(x)) < 0.1**2
    assert np.mean(model.outliers().mask != wrong) < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_a_line_escapes_a_cluster_of_wrong_rows_far_out_in_x(seed):
    random = np.random.default_rng(seed)
    x = np.r_[random.normal(0, 1, 44), random.normal(-12, 0.1, 6)]
    y = np.r_[x[:44], np.full(6, 2.0)] + random.normal(0, 0.6, 50)
    line = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    model = fitted(fixed(line, strength=0, keep=0.7), x, y)
    assert np.ptp(model.predict([0.0, 1.0])) == pytest.approx(1, abs=0.3)
    assert model.outliers().mask[44:].all()
    assert model.outliers().mask[:44].sum() <= 2


def test_stated_bounds_hold_and_a_target_outside_them_is_wrong():
    x = np.linspace(0, 1, 100)
    y = np.clip(2 * x - 0.5 + np.random.default_rng(0).normal(0, 0.05, 100), 0, None)
    y[[3, 40]] = -0.01, -9
    model = fitted(fixed(keep=1.0, bounds=(0, None)), x, y, epochs=400)
    assert np.flatnonzero(model.outliers().reason == "out of bounds").tolist() == [3, 40]
    assert model.predict(np.linspace(-3, 1)).min() == 0
    assert mse(model.predict(x), np.maximum(2 * x - 0.5, 0)) < 1e-3
    assert artl.ARTLModel.from_config(model.get_config()).get_config()["bounds"] == [0, None]
    with pytest.raises(ValueError, match="must suit 1 output"):
        fixed(bounds=([0, None], None)).fit(x, y)


@pytest.mark.parametrize("bounds", [None, (1, 0), "positive", (0, 1, 2), (np.inf, None)])
def test_bad_bounds_are_named(bounds):
    with pytest.raises(ValueError, match="`bounds`"):
        artl.ARTLModel(bounds=bounds)


def test_expected_zeros_beside_an_outage_are_not_flagged_and_the_pile_is_named():
    random = np.random.default_rng(0)
    wind = 6 + 5 * np.sin(np.arange(600) / 15)
    y = np.maximum(wind - 3, 0) * (1 + random.normal(0, 0.03, 600))
    y[110:175], y[5] = 0, -0.01
    report = fitted(fixed(keep=0.88), wind, y).outliers()
    assert report.mask[110:175][wind[110:175] > 4].all()
    assert not report.mask[wind < 2.9].any()
    assert "hold exactly y = 0," in str(report)


def test_half_of_one_category_raised_by_scattered_amounts_is_found():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"load": random.random(400), "site": random.choice(list("abcd"), 400)})
    truth = np.sin(4 * x["load"]) + (x["site"] == "b")
    wrong = ((x["site"] == "a") & (np.arange(400) % 2 == 0)).to_numpy()
    y = truth + 0.05 * np.where(wrong, random.uniform(20, 80, 400), random.normal(size=400))
    model = fitted(artl.ARTLModel(seed=0), x, y)
    assert np.sum(model.outliers().mask != wrong) <= 2
    assert mse(model.predict(x), truth) < 0.05**2


def test_a_fit_does_not_go_on_under_other_bounds(tmp_path):
    x = np.linspace(0, 1, 50)
    fitted(fixed(bounds=(None, 0.5)), x, x, epochs=20).save_weights(tmp_path / "a.weights.h5")
    model = fixed(bounds=(None, 0.9))
    model.load_weights(tmp_path / "a.weights.h5")
    assert fitted(model, x, x, epochs=200).predict([0.7]) == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize("keep", [1.0, "auto"])
def test_rare_negative_targets_outside_the_sample_lift_the_floor(monkeypatch, keep):
    x = np.linspace(0, 1, 300)
    y = x - 0.03 + np.random.default_rng(0).normal(0, 0.005, 300)
    monkeypatch.setattr(Rows, "sample", lambda rows, _: np.flatnonzero(rows.source.y[:, 0] > 0))
    model = fitted(fixed(network(keras.layers.Identity()), keep=keep), x, y)
    model.calibrate(x[20:], y[20:])
    assert model.predict([0.0]) == pytest.approx(-0.03, abs=0.01)
    assert model.predict_interval([0.0])[1] < 0


def test_means_of_few_readings_are_not_flagged_when_their_counts_are_the_weights():
    random = np.random.default_rng(0)
    x, counts = random.uniform(-2, 2, (600, 2)), np.geomspace(1, 400, 600).round()
    y = wave(x) + random.normal(size=600) / np.sqrt(counts)
    y[-3:] += 1
    flagged = fitted(artl.ARTLModel(seed=0), x, y, sample_weight=counts).outliers().mask
    assert flagged[-3:].all()
    assert flagged[:-3].mean() < 0.01
