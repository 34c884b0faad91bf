import itertools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_artl as artl
from keras_artl.data import usual
from keras_artl.data.inputs import Inputs
from keras_artl.data.reading import read_source
from keras_artl.diagnostics.explanation import Explainer
from keras_artl.maths import either
from tests.helpers import fitted, fixed, network


def assert_adds_up(model, x):
    explanation = model.explain(x)
    total = explanation.baseline + explanation.contributions.sum(axis=1)
    np.testing.assert_allclose(total, model.predict(x), rtol=1e-5, atol=1e-5)
    return explanation


def shapley(function, row, typical):
    """The mean gain of each column over every order."""
    orders = list(itertools.permutations(range(len(row))))
    gains = np.zeros(len(row))
    for order in orders:
        point = typical.copy()
        for column in order:
            before, point[column] = function(point), row[column]
            gains[column] += function(point) - before
    return gains / len(orders)


@given(st.integers(0, 1000), st.integers(1, 5))
def test_contributions_are_shapley_values_where_few_columns_act_together(seed, columns):
    random = np.random.default_rng(seed)
    x, pairs = random.normal(size=(50, columns)), random.normal(size=(columns, columns))
    source = read_source(x, x[:, 0])
    values = usual.values(source)
    typical = usual.rows(source.fields, values)[0][-1].copy()
    x[0, 0] = typical[0]

    def function(points):
        points = np.asarray(points)
        together = points.prod(-1) * (columns <= 3)
        return np.sum(np.sin(points) @ pairs * points, -1) + together

    def predict(packed):
        return tf.numpy_function(function, packed, tf.float64)[:, None]

    _, found = Explainer(Inputs.fit(source, [False]), values, predict)([[x[:3]]])
    exact = np.array([shapley(function, row, typical) for row in x[:3]])
    np.testing.assert_allclose(np.diff(found[..., 0], axis=0), np.diff(exact, axis=0), atol=1e-9)


def test_an_additive_function_gives_back_its_terms():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.uniform(-2, 2, (1500, 6)), columns=[*"abcdef"])
    x["site"] = random.choice(["north", "south", "west"], 1500)
    site = x["site"].map({"north": -1.0, "south": 0.0, "west": 1.5})
    terms = pd.DataFrame({"a": np.sin(2 * x["a"]), "b": x["b"] ** 2, "c": -x["c"], "site": site})
    y, _ = artl.datasets.corrupt(terms.sum(axis=1) + random.normal(0, 0.1, 1500), seed=0)
    explanation = assert_adds_up(fitted(artl.ARTLModel(seed=0), x, y), x)
    errors = explanation.to_frame()[list(terms)] - (terms - terms.mean())
    assert (errors.std() < 0.05 * terms.std()).all()
    assert (errors.mean().abs() < 0.1 * terms.std()).all()
    assert explanation.importance.sum() == pytest.approx(1)
    assert explanation.importance[3:6].sum() < 0.02


def test_a_date_or_a_category_is_one_column_and_no_other_row_is_needed(on_frame, tmp_path):
    model, frame, *_ = on_frame
    table = assert_adds_up(model, frame).to_frame()
    assert list(table) == list(frame)
    assert table.index.equals(frame.index)
    gaps = table["a/b"][frame["a/b"].isna()].mean() - table["a/b"][frame["a/b"].notna()].mean()
    assert gaps == pytest.approx(2, abs=0.1)
    model.save(tmp_path / "model.keras")
    alone = artl.load_model(tmp_path / "model.keras").explain(frame[7:8][frame.columns[::-1]])
    np.testing.assert_allclose(alone.to_frame(), table[7:8], atol=1e-5)
    assert_adds_up(model, frame[:5].assign(größe="unseen"))
    assert model.explain(frame[:0]).contributions.shape == (0, 6, 1)


def test_each_output_of_a_users_network_is_explained_and_a_dataset_too():
    x = np.random.default_rng(0).uniform(size=(300, 3))
    y = pd.DataFrame({"low": x[:, 0], "high": 1000 * x[:, 2]})
    model = fitted(fixed(network(features=3, outputs=2), keep=1), x, y, epochs=200)
    explanation = assert_adds_up(model, x)
    np.testing.assert_allclose(explanation.importance, [0.5, 0, 0.5], atol=0.03)
    assert np.std(explanation.to_frame()["high", "x2"] - y["high"]) < 15
    streamed = model.explain(tf.data.Dataset.from_tensor_slices(x).batch(64))
    np.testing.assert_array_equal(streamed.contributions, explanation.contributions)
    assert repr(explanation).splitlines()[-1].endswith("x1")


def test_ids_text_sequences_and_images_are_columns_of_a_network_with_several_inputs(tmp_path):
    random = np.random.default_rng(0)
    x = {
        "shop": random.integers(3, size=200),
        "note": np.array(["calm", "busy"] * 99 + ["Ada's secret", "calm"], object),
        "week": random.normal(size=(200, 4, 2)),
        "photo": random.integers(256, size=(200, 2, 2, 3), dtype=np.uint8),
    }
    keras.utils.set_random_seed(0)
    kinds = {"shop": "int32", "note": "string", "week": "float32", "photo": "float32"}
    inputs = {k: keras.Input(x[k].shape[1:], dtype=kind, name=k) for k, kind in kinds.items()}
    note = keras.layers.StringLookup(vocabulary=["calm", "busy"])(inputs["note"])
    parts = [keras.layers.Embedding(3, 2)(part) for part in (inputs["shop"], note)]
    parts += [keras.layers.Flatten()(inputs[name]) for name in ("week", "photo")]
    own = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(parts)))
    terms = {"shop": x["shop"], "note": x["note"] == "busy", "week[1]": x["week"][..., 1].sum(1)}
    model = fitted(fixed(own, keep=1), x, sum(terms.values()), epochs=150)
    table = assert_adds_up(model, x).to_frame()
    assert set(table) == {*terms, "week[0]", "photo"}
    for name in table:
        assert np.std(table[name] - terms.get(name, 0)) < 0.06
    model.save_weights(tmp_path / "model.weights.h5")
    assert b"secret" not in (tmp_path / "model.weights.h5").read_bytes()
    assert {ax.get_xlabel() for ax in artl.plots.effects(model, x)} == {"shop", "note"}


@given(st.integers(0, 1000), st.integers(2, 40))
def test_tensors_are_interpolated_and_accumulated_as_arrays_are(seed, count):
    random = np.random.default_rng(seed)
    knots, values, at = np.sort(random.normal(size=count)), *random.normal(0, 2, (2, count))
    for own in (knots, None):
        found = either.interpolate(tf.constant(at), own, values)
        np.testing.assert_allclose(found, either.interpolate(at, own, values), atol=1e-9)
    highest = either.running_maximum(tf.constant(values))
    np.testing.assert_array_equal(highest, [values[: n + 1].max() for n in range(count)])
