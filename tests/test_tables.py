"""Default fits on tables: many levels, time, and rows unlike the training rows."""

import re
import time

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

import keras_artl as artl
from keras_artl.data.reading import read_source
from keras_artl.families.perceptrons import Family, Perceptrons, Sizes, shapes
from keras_artl.maths import additive
from keras_artl.training.progress import Progress
from tests.helpers import fitted, fixed, mse


def default(x, y):
    return fitted(artl.ARTLModel(seed=0), x, y)


def covered(model, x, y):
    lower, upper = map(np.ravel, model.predict_interval(x))
    return np.mean((lower <= y) & (y <= upper))


def shop(random, brands):
    """Sales of numbered brands, each with an effect of its own."""
    x = pd.DataFrame(random.uniform(size=(len(brands), 4)), columns=list("abcd"))
    effects = np.random.default_rng(1).normal(size=1000)
    y = 2 * x["a"] + np.sin(3 * x["b"]) + effects[brands] + random.normal(0, 0.15, len(brands))
    return x.assign(brand=[f"b{n}" for n in brands]), y.to_numpy()


@pytest.fixture(scope="module")
def brands():
    random, sizes = np.random.default_rng(0), 1 / np.arange(1, 151)
    numbers = random.choice(150, 800, p=sizes / sizes.sum())
    return default(*shop(random, numbers)), numbers


def test_rare_and_unseen_brands_get_wide_intervals_and_few_flags(brands):
    (model, numbers), random = brands, np.random.default_rng(2)
    counts, report = np.bincount(numbers), model.outliers()
    np.testing.assert_array_equal(report.unfamiliar, counts[numbers] == 1)
    assert report.mask[counts[numbers] < 3].mean() < 0.03
    for group in (np.flatnonzero(counts == 1), np.flatnonzero(counts == 2), np.arange(200, 1000)):
        assert covered(model, *shop(random, np.resize(group, 800))) > 0.8
    x, y = shop(random, np.resize(np.flatnonzero(counts > 10), 800))
    assert mse(model.predict(x), y) < 1.6 * 0.15**2
    assert np.mean(np.diff(model.predict_interval(x), axis=0)) < 0.9
    assert model.outliers(x, y + 2).mask.mean() > 0.95


@pytest.mark.parametrize("value", [-9999, 1000, np.nan, 1e300])
def test_a_wild_feature_gives_a_sane_value_a_wide_interval_and_a_mark(brands, value):
    model, (x, y) = brands[0], shop(np.random.default_rng(3), np.zeros(200, int))
    wild = x.assign(a=value)
    assert np.abs(model.predict(wild)[:, 0] - y).max() < 3
    assert covered(model, wild, y) > 0.8 > covered(model, x, y + 0.4)
    assert model.outliers(wild, y).to_frame()["unfamiliar"].all()
    assert not model.outliers(x, y).unfamiliar.any()


def test_the_export_looks_levels_up_as_predict_does(brands, tmp_path):
    model, (x, _) = brands[0], shop(np.random.default_rng(4), np.arange(0, 300, 7))
    x.loc[:5, "a"] = [np.nan, -9999, 3, 0.5, 0.5, 1.2]
    model.export(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    reply = loaded.signatures["serving_default"](**{c: tf.constant(x[c].to_numpy()) for c in x})
    found = [reply[name] for name in ("prediction", "lower", "upper")]
    np.testing.assert_allclose(found, [model.predict(x), *model.predict_interval(x)], atol=1e-4)


@pytest.mark.parametrize("levels", [(3, 2), (3, 90)])
def test_looking_up_equals_multiplying_by_one_hot_rows(levels):
    random, sizes = np.random.default_rng(0), Sizes(3, 1, levels)
    network = Perceptrons(Family.named("smooth", 4), 2, sizes, decays=False)
    vectors = random.normal(size=(2, sum(levels), sizes.rank))
    mix, shares = (
        random.normal(size=(2, sizes.rank, 5)),
        [random.dirichlet([1] * n) for n in levels],
    )
    constants = np.column_stack([np.ones(sum(levels)), np.concatenate(shares)])
    for name, value in {"levels": vectors, "mix": mix, "fixed_levels": [constants] * 2}.items():
        network.by_name[name].assign(np.array(value))
    codes = np.array([[0, 1], [2, 0], [3, 1], [1, levels[1]]])
    pairs = zip(shares, codes.T, strict=True)
    hot = np.hstack([np.vstack([np.eye(len(own)), own])[column] - own for own, column in pairs])
    outputs = network(tf.constant(np.column_stack([np.zeros(4), codes]), tf.float32))
    np.testing.assert_allclose(outputs, hot @ vectors @ mix[..., :1], atol=1e-4)


def test_cost_follows_the_columns_and_not_the_levels():
    def weights(levels):
        own = shapes(Family.named("table", 32), Sizes(11, 1, (levels,)))
        return sum(np.prod(shape) for name, shape in own.items() if not name.startswith("fixed"))

    assert weights(3000) < 1.4 * weights(300)
    random = np.random.default_rng(0)
    x = pd.DataFrame({c: pd.Categorical(random.integers(5000, size=20_000)) for c in "abcd"})
    model = fitted(fixed(), x, random.normal(size=20_000), epochs=1)
    assert model._result.read(x, np.zeros(20_000)).x.shape == (20_000, 4)
    assert model.outliers().mask.mean() < 0.01


@given(st.integers(0, 99))
def test_an_additive_fit_finds_each_variance_despite_wrong_targets(seed):
    random = np.random.default_rng(seed)
    codes = np.column_stack([random.integers(n, size=3000) for n in (5, 300, 300)])
    parts = [
        random.normal(0, sd, 300)[column] for sd, column in zip((1, 0.7, 0), codes.T, strict=True)
    ]
    y = sum(parts) + random.normal(0, 0.3, 3000) - 999 * (random.random(3000) < 0.05)
    found = additive.variances(codes, y[:, None], np.ones((3000, 1), bool))[0][:, 0]
    assert found == pytest.approx(np.var(parts, axis=1), rel=0.2, abs=0.02)


def test_far_values_that_the_target_follows_are_learned():
    random = np.random.default_rng(0)
    line = np.r_[random.uniform(0, 10, 396), 60, 100, 150, 200]
    model = default(line, line + random.normal(0, 0.1, 400))
    assert not model.outliers().mask[-4:].any()
    assert np.all(np.abs(np.diff(model.predict(np.arange(10.0, 60))[:, 0]) - 1) < 2)
    assert mse(model.predict(line[:-4]), line[:-4]) < 0.01
    groups = random.uniform(size=400) + 6 * (np.arange(400) < 32)
    model = default(groups, np.sin(3 * groups) + random.normal(0, 0.05, 400))
    assert mse(model.predict(groups[:32]), np.sin(3 * groups[:32])) < 3e-3
    assert model.outliers().mask.sum() < 3


def test_time_is_held_out_in_blocks_and_forecasts_hold_their_level():
    random, hours = np.random.default_rng(0), np.arange(24 * 64)
    x = pd.DataFrame({"load": random.uniform(size=len(hours))})
    x["time"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(hours, "h")
    noise = lfilter([0.2], [1, -0.9], random.normal(size=len(hours)))
    y = 2 * x["load"].to_numpy() + np.sin(2 * np.pi * hours / 24) + hours / 1000 + noise
    fault, seen = (hours >= 480) & (hours < 490), hours // 24 % 2 == 0
    model = default(x[seen], (y - 6 * fault)[seen])
    assert model.outliers().mask[fault[seen]].all()
    assert covered(model, x[~seen], y[~seen]) > 0.85
    weeks = [x[:168].assign(time=x["time"] + pd.Timedelta(weeks=n)) for n in (0, 10, 20, 110)]
    np.testing.assert_allclose(*map(model.predict, weeks[2:]), atol=1e-3)
    assert np.ptp(model.predict(weeks[3].assign(load=0.5))) > 1.5
    widths = [np.mean(np.diff(model.predict_interval(week), axis=0)) for week in weeks]
    assert widths == sorted(widths)


def test_blocks_follow_the_date_that_orders_the_rows_unless_there_are_groups():
    days = pd.Series(pd.date_range("2026-01-01", periods=300)).repeat(2).to_numpy()
    x = pd.DataFrame({"born": np.random.default_rng(0).permutation(days), "sold": days})
    blocks = read_source(x, np.zeros(600)).blocks
    np.testing.assert_array_equal(blocks, np.arange(600) // 20)
    assert read_source(x, np.zeros(600), groups=np.arange(600) % 2).blocks.max() == 1
    assert read_source(x.clip(upper=days[20]), np.zeros(600)).blocks is None


def test_a_column_without_values_adds_no_doubt():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2))).assign(empty=np.nan)
    result = fitted(fixed(), x, x[0] * x[1], epochs=0)._result
    raw = result.read(x, x[0]).raw
    assert np.max(result.targets.doubt.sd(result.encoder, raw)) == 0
    assert not result.report.unfamiliar.any()


def test_the_bar_names_its_stage_and_learns_the_pace(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    progress = Progress("auto")
    progress.after = 100
    progress.stage("comparing", 200, 100)
    clock[0] = 300
    progress.advance(0.5)
    assert re.search(r"comparing, about 0:14:5\d left", capsys.readouterr().out)
    progress.begin_training()
    for clock[0], share in ((400, 0.1), (410, 0.3)):
        progress.training(share)
    assert "final fit, about 35 s left" in capsys.readouterr().out
