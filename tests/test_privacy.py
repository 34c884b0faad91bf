"""By default, nothing that is written holds a training row."""

import io
import json
import pickle
import zipfile

import h5py
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import keras_artl as artl
from keras_artl.search.rounds import Search
from keras_artl.sklearn import ARTLRegressor
from tests.helpers import GRID, ROOT, contents, dirty_curve, fitted, fixed, network


def written(model, folder):
    model.save(folder / "m.keras")
    model.save_weights(folder / "m.weights.h5")
    model.export(folder / "1")
    return b"".join([pickle.dumps(model), *filter(None, contents(folder).values())])


def arrays(file):
    found = {}
    with h5py.File(file) as opened:
        opened.visititems(lambda name, item: found.update({name: np.array(item)}))
    return found


def traces(data, values):
    """Counts the values that the bytes hold, as float64 or as text."""
    return sum(v.tobytes() in data or repr(float(v)).encode() in data for v in np.ravel(values))


def test_a_searched_model_is_saved_without_its_rows(on_frame, tmp_path):
    model, _, y, _ = on_frame
    data, report = written(model, tmp_path), model.outliers()
    assert traces(data, y[y != -9999]) == traces(data, report.expected) == 0
    assert traces(data, report.scores) <= 1  # The 90% bound.
    assert b"r399" not in data
    assert not any(400 in array.shape for array in arrays(tmp_path / "m.weights.h5").values())
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    with pytest.raises(RuntimeError, match=r"outliers\(x, y\)"):
        loaded.outliers()


@pytest.mark.parametrize("size", [173, 50])
def test_neither_a_trained_xi_nor_its_moments_nor_a_datasets_order_is_saved(tmp_path, size):
    x, y, _ = dirty_curve(173)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(173).batch(size)
    model = fitted(fixed(network(), trainable_xi=True), dataset, epochs=3)
    model.save_weights(tmp_path / "m.weights.h5")
    saved = arrays(tmp_path / "m.weights.h5").values()
    assert not any(173 in array.shape for array in saved)
    resumed = fitted(pickle.loads(pickle.dumps(model)), dataset, epochs=1)
    assert int(resumed.optimizer.iterations) == 4 * -(-173 // size)
    assert np.abs(resumed.xi.numpy()).min() > 0


def test_save_report_keeps_the_report_and_xi(tmp_path):
    x, y, _ = dirty_curve(50)
    y = pd.Series(y, [f"r{n}" for n in range(50)])
    model = fitted(fixed(save_report=True), x, y, epochs=3)
    assert traces(written(model, tmp_path), y) == 50
    for loaded in (
        keras.saving.load_model(tmp_path / "m.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        pd.testing.assert_frame_equal(loaded.outliers().to_frame(), model.outliers().to_frame())
        np.testing.assert_array_equal(loaded.xi.numpy(), model.xi.numpy())


@pytest.mark.parametrize("save_report", [False, True])
def test_an_estimators_pickle_follows_save_report(save_report):
    x, y, _ = dirty_curve(50)
    estimator = ARTLRegressor(strength=0.1, keep=0.9, epochs=1, save_report=save_report).fit(x, y)
    assert traces(pickle.dumps(estimator), y) == 50 * save_report


def test_a_format_1_model_is_saved_again_without_its_rows(tmp_path):
    model = artl.ARTLModel()
    model.load_weights(ROOT / "tests/fixtures/format_1_built_in.weights.h5")
    report, data = model.outliers(), written(model, tmp_path)
    # Its centre was the median, and predictions depend on it.
    assert max(traces(data, report.observed), traces(data, report.scores)) <= 1
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_allclose(loaded.predict_interval(GRID), model.predict_interval(GRID))


def test_a_reshuffled_dataset_resumes_without_a_search_and_sets_the_same_rows_aside(monkeypatch):
    random = np.random.default_rng(0)
    x = random.uniform(size=(300, 1))
    y = random.normal(0, 0.02 + x[:, 0] ** 2)
    quiet = np.flatnonzero(x[:, 0] < 0.15)[:6]
    y[quiet] += 1.5
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(300, seed=0).batch(100)
    model = fitted(artl.ARTLModel(seed=0), dataset, epochs=1)
    monkeypatch.setattr(Search, "run", None)
    resumed = fitted(pickle.loads(pickle.dumps(model)), dataset, epochs=1)
    first, second = (m.outliers().observed[:, 0] for m in (model, resumed))
    assert not np.array_equal(first, second)
    aside = [set(o[~m.xi.numpy().any(axis=1)]) for o, m in ((first, model), (second, resumed))]
    assert aside[0] == aside[1] >= set(y[quiet])


def test_only_levels_learned_from_several_rows_are_written(tmp_path):
    names = ["north", "south"] * 20 + ["only-once"] + ["no-weight"] * 3 + ["no-target"] * 3
    x = pd.DataFrame({"name": names + ["validation"] * 3, "load": np.arange(50.0)})
    y, weights = np.where(x["name"] == "no-target", np.nan, x["load"]), x["name"] != "no-weight"
    model = fitted(fixed(), x, y, epochs=1, sample_weight=weights, validation_split=0.06)
    data = written(model, tmp_path)
    assert {name for name in x["name"] if name.encode() in data} == {"north", "south"}
    rare, unseen = (model.predict(x.assign(name=name)) for name in ("only-once", "new"))
    np.testing.assert_array_equal(rare, unseen)


def test_a_column_with_no_level_worth_learning_is_harmless():
    x = pd.DataFrame({"name": list("abcdef"), "load": np.arange(6.0)})
    model = fitted(fixed(keep=1.0), x, x["load"], epochs=300)
    np.testing.assert_allclose(model.predict(x)[:, 0], x["load"], atol=0.1)


def test_the_format_names_no_class_of_this_package(automatic, tmp_path):
    automatic.save(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        saved = arrays(io.BytesIO(archive.read("model.weights.h5")))
    manifest = saved["vars/manifest"].tobytes().decode()
    assert json.loads(manifest)["version"] == 2
    assert all(name.startswith("vars") for name in saved)
    assert not any(
        word in manifest + str(list(saved)) for word in ("class", "Encoder", "erceptron")
    )
