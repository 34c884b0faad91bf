"""Data as users hold it reaches the network as clean data would, or is refused by name."""

import datetime
import decimal

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_artl as artl
from keras_artl.data.reading import read_source
from keras_artl.data.rows import Rows
from keras_artl.data.targets import TargetScale
from keras_artl.families import learner_for
from keras_artl.maths import robust
from keras_artl.settings import Settings
from tests.helpers import GRID, fitted, fixed, mse, network, run_python, sensor_frame, wave

X = np.random.default_rng(0).integers(0, 30, (40, 2)).astype(float)
Y = X[:, 0] - X[:, 1]


def pose(x, y=None, own=None):
    source = read_source(x, y)
    encoder = learner_for(own).suit(source, Settings(), None, None).encoder
    return Rows.of(source, encoder, TargetScale.of(source, standardize=True))


def encoded(x, y=None):
    """Returns all that training sees of the data."""
    rows = pose(x, y)
    return np.column_stack([rows.x, *rows.tensors()[1:]])


def read_only(array):
    array = np.repeat(array, 2, axis=0)[::2]
    array.flags.writeable = False
    return array


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, number):
        return X[10 * number :][:10], Y[10 * number :][:10]


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        tf.constant,
        pd.DataFrame,
        pl.DataFrame,
        read_only,
        np.asfortranarray,
        np.ma.array,
        lambda a: a.astype(int),
        lambda a: a.astype("f2"),
        lambda a: a.astype(object),
        lambda a: pd.DataFrame(a).astype("Int64"),
        lambda a: pl.DataFrame(a).lazy(),
        lambda a: pd.DataFrame(a).map(decimal.Decimal),
        lambda a: a.reshape(len(a), -1),
    ],
)
def test_every_container_and_dtype_gives_the_same_rows(form):
    x, y = X.copy(), Y.copy()
    np.testing.assert_array_equal(encoded(form(x), form(y)), encoded(X, Y))
    np.testing.assert_array_equal(np.column_stack([x, y]), np.column_stack([X, Y]))


@pytest.mark.parametrize("form", [pd.Series, pl.Series, list, np.array])
def test_one_feature_may_be_flat_or_boolean(form):
    flag = X[:, 0] > 9
    np.testing.assert_array_equal(encoded(form(flag), form(Y)), encoded(1.0 * flag[:, None], Y))


@pytest.mark.parametrize(
    "stream",
    [
        Batches,
        lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(7),
        lambda: tf.data.Dataset.from_tensor_slices(({"a": X[:, 0], "b": X[:, 1]}, Y)).batch(7),
        lambda: ((X[i : i + 8], Y[i : i + 8]) for i in range(0, 40, 8)),
    ],
)
def test_streams_give_the_same_rows(stream):
    np.testing.assert_array_equal(encoded(stream()), encoded(X, Y))


def test_a_shuffled_dataset_keeps_xi_with_its_rows_from_fit_to_fit(curve):
    ordered = tf.data.Dataset.from_tensor_slices((curve.x, curve.y))
    shuffled = ordered.shuffle(200, seed=0).batch(32)
    model = fitted(fixed(keep=0.9), shuffled)
    before, steps = model.outliers().observed, int(model.optimizer.iterations)
    model.fit(shuffled, epochs=2, verbose=0)
    assert int(model.optimizer.iterations) == steps + 14
    np.testing.assert_array_equal(model.outliers().observed, before)
    np.testing.assert_array_equal(
        model.xi.numpy()[:, 0] > 0.5, np.isin(before[:, 0], curve.y[curve.planted])
    )
    assert mse(model.predict(ordered.batch(9)), wave(curve.x)) < 1e-3
    assert model.evaluate(shuffled, verbose=0) == pytest.approx(
        model.evaluate(*curve[:2], verbose=0)
    )
    np.testing.assert_array_equal(model.outliers(ordered.batch(9)).mask, curve.planted)


@given(
    st.sampled_from([0, 1.7e9, -1e12]),
    st.sampled_from([1, 100, 1e6]),
    st.sampled_from([1e-9, 1, 1e20]),
)
def test_units_do_not_reach_the_network(offset, stretch, unit):
    moved = encoded(offset + stretch * X, (Y + offset) * unit)
    np.testing.assert_allclose(moved, encoded(X, Y), atol=1e-4)


@pytest.mark.parametrize(("rows", "value"), [(1, 1e6), (40, -9999), (40, -999)])
def test_a_wild_feature_value_stretches_nothing_and_is_no_gap(rows, value):
    x = np.random.default_rng(0).uniform(0, 500, 200)
    wild, missing = (encoded(np.where(np.arange(200) < rows, v, x), x) for v in (value, np.nan))
    np.testing.assert_array_equal(wild[rows:], missing[rows:])
    span = np.ptp(wild[rows:, 0])
    edge = wild[rows:, 0].max() if value > 0 else wild[rows:, 0].min()
    assert wild[:rows, 0] == pytest.approx(edge + np.sign(value) * span / 2, rel=1e-5)
    corners = pose(np.where(np.arange(200) < rows, value, x), x).encoder.domain()[:2]
    assert np.ptp([corner[0] for corner in corners]) == pytest.approx(span)


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).lognormal(0, 1.5, 2000),
        np.repeat([0.0, 1, 10, 100, 1000], 9),
        np.r_[np.arange(80), 1e4 + np.arange(20)],
    ],
)
def test_long_tails_and_real_clusters_are_not_wild(values):
    assert robust.fences(np.sort(values)) == (-np.inf, np.inf)


def test_pandas_and_polars_frames_of_every_kind_agree():
    frame, y, _ = sensor_frame(60)
    other = pl.DataFrame(
        {
            "time": pl.Series(frame["time"].dt.tz_convert("UTC").dt.to_pydatetime().tolist()),
            "a/b": [None if np.isnan(v) else v for v in frame["a/b"]],
            "größe": frame["größe"].tolist(),
            "=1+1": frame["=1+1"].tolist(),
            "$x$": [None if v is pd.NA else v for v in frame["$x$"]],
            "Grade": pl.Series(frame["Grade"].astype(str).tolist(), dtype=pl.Categorical),
        }
    )
    np.testing.assert_array_equal(encoded(other, y.to_numpy()), encoded(frame, y))
    problem = pose(frame, y)
    smooth = {
        n
        for n, c in zip(problem.encoder.names, problem.encoder.domain().continuous, strict=False)
        if c
    }
    waves = {f"time: {kind} {cycle}" for kind in ("sin", "cos") for cycle in ("day", "week")}
    assert smooth == {"time", "a/b", "$x$"} | waves
    assert {"a/b is missing", "größe=$x$", "Grade=2"} < set(problem.encoder.names)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, pd.NaT])
@pytest.mark.parametrize(
    "cell", [lambda n: n, lambda n: n > 3, lambda n: datetime.date(2026, 1, 1 + n)]
)
def test_every_kind_of_gap_is_marked(gap, cell):
    column = pd.Series([gap, *map(cell, range(9))], dtype=object)
    problem = pose(column.to_frame("v"), np.arange(10))
    assert problem.encoder.names[-1] == "v is missing"
    assert problem.packed.numpy()[:, -1].tolist() == [1] + [0] * 9


def test_a_network_of_the_raw_width_sees_missing_values_below_the_range():
    x = np.where(np.arange(40)[:, None] < 5, np.nan, X)
    packed = pose(x, Y, network(features=2)).packed.numpy()
    assert packed[:5].max() < packed[5:].min()
    assert pose(x, Y, network(features=4)).encoder.shape == (4,)


def test_a_frame_is_learned_and_matched_by_name(on_frame):
    model, frame, y, truth = on_frame
    expected = model.predict(frame)
    assert mse(expected, truth) < 5e-3
    np.testing.assert_array_equal(model.predict(frame.iloc[:, ::-1].assign(extra="z")), expected)
    np.testing.assert_array_equal(
        model.predict(frame.assign(Grade=frame["Grade"].astype(float))), expected
    )
    with pytest.raises(ValueError, match="a/b"):
        model.predict(frame.drop(columns="a/b"))
    with pytest.raises(ValueError, match=r"'a/b'.*row 0.*'12 kg'"):
        model.predict(frame.assign(**{"a/b": "12 kg"}))
    low, unseen, high = (
        model.predict(frame.assign(**{"größe": s})).mean() for s in ("$x$", "new", "größe")
    )
    assert low < unseen < high
    assert np.isfinite(model.predict(frame[:1].assign(**{"größe": None, "time": None}))).all()
    # Most rows hold False, so that is what a gap is filled with.
    off, on, *gaps = (
        model.predict(frame.assign(**{"=1+1": v})) for v in (False, True, None, pd.NA)
    )
    assert np.mean(on - off) == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(gaps, [off, off])
    table = model.outliers().to_frame()
    pd.testing.assert_series_equal(table["outlier"], y == -9999, check_names=False)


def spoiled(array, value):
    array = array.copy()
    array[3] = value
    return array


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (spoiled(X, np.inf), Y, "`x` holds inf in row 3"),
        (X, spoiled(Y, -np.inf), "`y` holds -inf in row 3"),
        (pd.DataFrame({"t": spoiled(Y, np.inf)}), Y, "'t' of `x` holds inf in row 3"),
        (X, Y * np.nan, "no usable target"),
        (X, Y[1:], "40 rows, but `y` has 39"),
        (X[:0], Y[:0], "no rows"),
        (X[:9], Y[:9], "at least 10 rows"),
        (X, None, "`y` is required"),
        (X, ["a"] * 40, "`y` must hold numbers"),
        (pd.DataFrame({"mass": ["1,5", "2,25"] * 20}), Y, "'mass' holds numbers or dates as text"),
        (
            pd.DataFrame({"mass": ["12 kg", "3 kg"] * 20}),
            Y,
            "'mass' holds numbers or dates as text",
        ),
        (
            pd.DataFrame({"day": ["2026-01-02", "2026-01-03"] * 20}),
            Y,
            "'day' holds numbers or dates",
        ),
        (pd.DataFrame({"mass": ["1.5", "2", "3", "#DIV/0!"] * 10}), Y, "row 3 holds '#DIV/0!'"),
        (pd.DataFrame({"mass": [1.5, "n/a"] * 20}), Y, "'mass' mixes text.*row 1"),
        (pd.DataFrame({"id": [f"unit-{n}" for n in range(40)]}), Y, "'id' has 40 different values"),
        (
            pd.DataFrame({"c": [f"c{n}" for n in range(5001)] * 3}),
            np.zeros(15003),
            "limit is 5,000",
        ),
        (np.zeros((10, 20_001)), Y[:10], "limit is 20,000"),
        (pd.DataFrame(X), pd.Series(Y)[::-1], "different orders"),
        (tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).repeat(), None, "endless"),
        (tf.data.Dataset.from_tensor_slices((X, Y)), None, r"\.batch"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(automatic, x, y, message):
    before = automatic.predict(GRID)
    with pytest.raises(ValueError, match=message):
        automatic.fit(x, y, verbose=0)
    np.testing.assert_array_equal(automatic.predict(GRID), before)


def test_an_endless_generator_is_refused():
    with pytest.raises(ValueError, match="endless"):
        artl.ARTLModel().fit(iter(lambda: (X, Y), None))


def test_another_width_is_refused_and_no_rows_give_no_predictions(automatic):
    with pytest.raises(ValueError, match=r"\(rows, 1\).*\(40, 2\)"):
        automatic.predict(X)
    assert automatic.predict(GRID[:0]).shape == (0, 1)


def test_the_package_needs_neither_pandas_nor_polars_nor_matplotlib():
    output = run_python("""
        import sys
        sys.modules.update(pandas=None, polars=None, matplotlib=None)
        import keras_artl as artl
        model = artl.ARTLModel(strength=0.1, keep=0.9)
        model.fit([1, 2, 3], [1, 2, 3], epochs=1, verbose=0)
        print(model.outliers())
    """)
    assert "of 3 rows flagged" in output
