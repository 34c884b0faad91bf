"""Networks for images, ids and text; the units that they expect; and fine-tuning."""

import logging
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import keras_artl as artl
from keras_artl.data.inputs import Inputs
from keras_artl.data.reading import read_training
from keras_artl.families import anatomy, units
from keras_artl.maths import trimming
from keras_artl.search.watch import Watch
from tests.helpers import GRID, curve_error, dirty_curve, fitted, fixed, mse, network, wave

pytestmark = pytest.mark.filterwarnings("ignore:The structure of `inputs`")


def shops(rows=800, seed=0):
    random = np.random.default_rng(seed)
    x = {
        "shop": random.integers(8, size=rows),
        "colour": random.choice(["rot", "grün"], rows),
        "price": random.normal(1e4, 50, (rows, 2)),
    }
    return x, x["shop"] % 3 + (x["colour"] == "grün") + (x["price"][:, 0] - 1e4) / 50


def shop_network(named=True):
    keras.utils.set_random_seed(0)
    inputs = {
        "shop": keras.Input((), dtype="int32", name="shop"),
        "colour": keras.Input((), dtype="string", name="colour"),
        "price": keras.Input((2,), name="price"),
    }
    colour = layers.StringLookup(vocabulary=["rot", "grün"])(inputs["colour"])
    parts = [layers.Embedding(8, 3)(inputs["shop"]), layers.Embedding(3, 2)(colour)]
    hidden = layers.Dense(16, "relu")(layers.Concatenate()([*parts, inputs["price"]]))
    return keras.Model(inputs if named else list(inputs.values()), layers.Dense(1)(hidden))


def replaced(y, share):
    random = np.random.default_rng(99)
    wrong = random.random(len(y)) < share
    return np.where(wrong, random.uniform(y.min(), y.max(), len(y)), y), wrong


def bars(rows=500, seed=0):
    """Pictures of bytes, whose label is the height of a bar."""
    random = np.random.default_rng(seed)
    height = random.uniform(1, 7, rows)
    pixels = 200 * np.clip(height[:, None, None] - np.arange(8)[:, None], 0, 1)
    return (pixels + random.integers(30, size=(rows, 8, 6))).astype(np.uint8)[..., None], height


def cnn(*first):
    keras.utils.set_random_seed(0)
    rest = [layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(1)]
    return keras.Sequential([keras.Input((8, 6, 1)), *first, *rest])


@pytest.fixture(scope="module")
def on_shops():
    x, truth = shops()
    y, wrong = replaced(truth + np.random.default_rng(1).normal(0, 0.05, 800), 0.3)
    return fitted(artl.ARTLModel(shop_network(), seed=0), x, y), y, truth, wrong


def test_ids_text_and_numbers_are_learned_from_wrong_labels_in_one_run(on_shops):
    model, y, truth, wrong = on_shops
    x, new = shops(2000, seed=1)
    assert mse(model.predict(x), new) < 0.05**2
    assert model.outliers().mask[np.abs(y - truth) > 0.4].all()
    assert model.outliers().mask[~wrong].mean() < 0.02
    assert model.selection.keep == pytest.approx(1 - wrong.mean(), abs=0.05)
    assert "chosen during training, on 80 held-out rows" in str(model.selection)
    lower, upper = map(np.ravel, model.predict_interval(x))
    noisy = new + np.random.default_rng(2).normal(0, 0.05, 2000)
    assert 0.8 < np.mean((lower <= noisy) & (noisy <= upper)) < 0.98


def test_several_inputs_are_saved_called_and_served(on_shops, tmp_path):
    model, (x, _) = on_shops[0], shops(7, seed=1)
    expected = model.predict(x)
    frame = pd.DataFrame({**x, "price": list(x["price"]), "unused": 0})
    np.testing.assert_array_equal(model.predict(frame), expected)
    model.save(tmp_path / "m.keras")
    loaded = artl.load_model(tmp_path / "m.keras")
    np.testing.assert_array_equal(loaded.predict_interval(x), model.predict_interval(x))
    given = {"shop": tf.constant(x["shop"], tf.int32), "price": tf.constant(x["price"])}
    given["colour"] = tf.constant(x["colour"].tolist())
    np.testing.assert_allclose(model(given), expected, atol=1e-5)
    model.export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    reply = served.signatures["serving_default"](**given)
    np.testing.assert_allclose(reply["prediction"], expected, atol=1e-5)


def test_a_list_a_dict_and_a_dataset_give_one_fit():
    x, y = shops(64)
    forms = [(x, y), (list(x.values()), y), (tf.data.Dataset.from_tensor_slices((x, y)).batch(16),)]
    options = {"epochs": 2, "batch_size": 16}
    fits = [fitted(fixed(shop_network(named=False)), *form, **options) for form in forms]
    for model in fits[1:]:
        np.testing.assert_allclose(model.predict(x), fits[0].predict(x), atol=1e-6)


def test_a_network_that_reads_text_is_saved_and_opened(tmp_path):
    x, y = np.array(["good day", "größe", "bad day"] * 10), np.tile([1.0, 2, 3], 10)
    words = layers.TextVectorization(output_sequence_length=2)
    words.adapt(x)
    stages = [words, layers.Embedding(6, 2), layers.Flatten(), layers.Dense(1)]
    own = keras.Sequential([keras.Input((), dtype="string"), *stages])
    fitted(fixed(own, keep=1.0), x, y, epochs=200).save(tmp_path / "m.keras")
    assert mse(artl.load_model(tmp_path / "m.keras").predict(pd.Series(x)), y) < 1e-3


def test_no_id_goes_unlearned_because_all_its_rows_are_alike():
    x = np.random.default_rng(5).integers(9, size=300)
    own = keras.Sequential([layers.Embedding(9, 2), layers.Flatten(), layers.Dense(1)])
    assert mse(fitted(artl.ARTLModel(own, seed=0), x, x % 3).predict(x), x % 3) < 1e-3


def test_totals_add_up_on_a_clean_target_with_a_long_tail():
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 4, 2))
    y = random.lognormal(3 + 0.6 * x[:, -1, 0], 0.8)
    keras.utils.set_random_seed(0)
    own = keras.Sequential([layers.Flatten(), layers.Dense(16, "relu"), layers.Dense(1)])
    model = fitted(artl.ARTLModel(own, seed=0), x, y)
    assert model.predict(x).sum() == pytest.approx(y.sum(), rel=0.05)
    assert model.outliers().mask.mean() < 0.01


def test_a_fit_that_blows_up_goes_back_to_its_best_weights():
    (x, y), own = bars(), cnn(layers.Rescaling(1 / 255))

    def wreck(epoch, _):
        if epoch == 80:
            own.set_weights([0 * weight for weight in own.get_weights()])

    wrecker = keras.callbacks.LambdaCallback(on_epoch_end=wreck)
    assert mse(fitted(artl.ARTLModel(own, seed=0), x, y, callbacks=[wrecker]).predict(x), y) < 0.02


class Towers(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.out = layers.Embedding(8, 2), layers.Dense(1)

    def call(self, x):
        return self.out(keras.ops.concatenate([self.table(x["shop"]), x["price"]], 1))


def test_a_fixed_keep_is_not_trapped_by_sequences_of_which_nearly_half_are_raised():
    random = np.random.default_rng(1)
    x = random.normal(size=(600, 6, 1))
    truth = 2 * x[:, -1, 0] + np.sin(x[:, 0, 0])
    y = truth + random.normal(0, 0.1, 600) + (random.random(600) < 0.45) * random.uniform(2, 3, 600)
    keras.utils.set_random_seed(1)
    stages = [keras.layers.Flatten(), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)]
    model = fixed(keras.Sequential([keras.Input((6, 1)), *stages]), keep=0.53, seed=1)
    assert mse(fitted(model, x, y, epochs=60).predict(x), truth) < 0.2**2


def test_a_subclassed_network_gets_its_dict():
    x, _ = shops(200)
    x.pop("colour")
    y = x["shop"] % 3 + (x["price"][:, 0] - 1e4) / 50
    assert mse(fitted(fixed(Towers(), keep=1.0), x, y, epochs=60).predict(x), y) < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"shop": x["shop"]}, r"inputs \[.*'price'.*Received the names \['shop'\]"),
        (lambda x: list(x.values()), "must be a dict or a frame"),
        (lambda x: {**x, "shop": x["shop"] + 0.5}, "'shop' takes int32, but row 0 holds"),
        (lambda x: {**x, "shop": x["colour"]}, "'shop' takes int32, but `x` gives it text"),
        (lambda x: {**x, "price": x["price"][:, 0]}, r"'price' takes rows of shape \(2,\)"),
        (lambda x: {**x, "price": x["price"][:5]}, "has 5 rows"),
    ],
)
def test_inputs_that_do_not_fit_are_named(change, message):
    x, y = shops(20)
    with pytest.raises(ValueError, match=message):
        fixed(shop_network()).fit(change(x), y)


def test_the_penalty_is_the_mean_slope_in_standard_deviations_and_skips_ids():
    ids, numbers = keras.Input((), dtype="int32"), keras.Input((3, 2))
    line = layers.Dense(1, kernel_initializer=keras.initializers.Constant(np.arange(6.0)[:, None]))
    own = keras.Model([ids, numbers], layers.Embedding(4, 1)(ids) + line(layers.Flatten()(numbers)))
    x = [np.arange(400) % 4, np.random.default_rng(0).uniform(-1, 1, (400, 3, 2)) * [1, 10]]
    model = fixed(own, standardize=False)
    model.compile(keras.optimizers.SGD(0.0))
    variation = model.fit(x, np.arange(400.0), epochs=1, verbose=0).history["variation"][0]
    slopes = np.arange(6.0).reshape(3, 2) * x[1].std(axis=(0, 1))
    assert variation == pytest.approx(np.mean(slopes**2), rel=0.02)


def test_a_cnn_gets_raw_bytes_and_fits_in_silence(caplog):
    (x, truth), own = bars(), cnn(layers.Rescaling(1 / 255))
    y, wrong = replaced(truth, 0.4)
    with caplog.at_level(logging.WARNING, "tensorflow"):
        model = fitted(artl.ARTLModel(own, seed=0), x, y)
    assert not caplog.records
    assert model._result.read(x, y).packed[0].dtype == tf.uint8
    new, heights = bars(seed=1)
    assert mse(model.predict(new), heights) < 0.15**2
    np.testing.assert_allclose(model.predict(new.astype(float)), model.predict(new))
    assert np.corrcoef(np.ravel(own(new)), model.predict(new)[:, 0])[0, 1] > 0.9999
    assert model.outliers().mask[np.abs(y - truth) > 0.8].all()
    assert model.outliers().mask[~wrong].mean() < 0.02


def test_a_network_that_cannot_be_stacked_fits_in_silence(curve, caplog):
    own = network(layers.Dense(8), layers.Reshape((8, 1)), layers.Conv1D(2, 3), layers.Flatten())
    with caplog.at_level(logging.WARNING, "tensorflow"):
        assert fitted(artl.ARTLModel(own), *curve[:2], epochs=1).selection.rows == 40
    assert not caplog.records


def moved(layer):
    layer.build((None, 8, 6, 1))
    layer.bias.assign(0.1 + layer.bias)
    return layer


def adapted():
    layer = layers.Normalization()
    layer.adapt(bars()[0].astype("float32"))
    return layer


@pytest.mark.parametrize(
    ("first", "raw"),
    [
        (lambda: [], False),
        (lambda: [layers.RandomFlip(), layers.BatchNormalization()], False),
        (lambda: [layers.Conv2D(1, 1), layers.Rescaling(2.0)], False),
        (lambda: [layers.RandomFlip(), layers.Rescaling(1 / 255)], True),
        (lambda: [layers.RandomBrightness(0.1)], True),
        (lambda: [adapted()], True),
        (lambda: [layers.Conv2D(1, 1, trainable=False)], True),
        (lambda: [keras.Sequential([moved(layers.Conv2D(1, 1))])], True),
    ],
)
def test_a_network_that_prepares_its_input_gets_it_raw(first, raw):
    own, (x, y) = cnn(*first()), bars(40)
    for setting, expected in [("auto", raw), ("targets", True)]:
        model = artl.ARTLModel(own, strength=0, keep=1, standardize=setting)
        source, _ = read_training(x, y, expect=lambda x, _: (units.declared(own, x, True), None))
        encoder = model._learner.suit(source, model._settings, None, None).encoder
        assert isinstance(encoder, Inputs)
        assert np.array_equal(encoder.unpack(encoder.pack_all([x])), x) == expected


def test_each_input_is_left_raw_only_if_its_own_branch_prepares_it():
    image, numbers = keras.Input((32, 32, 3), name="image"), keras.Input((2,), name="numbers")
    base = keras.applications.MobileNet((32, 32, 3), 0.25, include_top=False, weights=None)
    pooled = layers.GlobalAveragePooling2D()(base(image / 127.5 - 1))
    own = keras.Model([image, numbers], layers.Dense(1)(layers.Concatenate()([pooled, numbers])))
    known = units.declared(own, [np.zeros((2, 32, 32, 3)), np.zeros((2, 2))], True)
    assert units.prepared(own, known) == [True, False]


def test_a_network_trained_in_stock_keras_keeps_its_units():
    x = np.random.default_rng(0).uniform(10, 20, (100, 1))
    own = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    own.set_weights([np.array([[3.0]]), np.array([7.5])])
    model = fitted(fixed(own), x, 3 * x + 7.5, epochs=0)
    np.testing.assert_allclose(model.predict(x), 3 * x + 7.5, rtol=1e-5)


@pytest.mark.parametrize(
    ("last", "target"),
    [
        ("softplus", lambda f: 3e5 * (1.2 + f)),
        ("softplus", lambda f: f - 7),
        ("sigmoid", lambda f: 0.5 + 0.4 * f),
        ("sigmoid", lambda f: 50 + 40 * f),
    ],
)
def test_a_bounded_last_layer_gets_targets_in_its_range(last, target):
    x = np.random.default_rng(0).uniform(size=(200, 1))
    own = keras.Sequential([network(), layers.Activation(last)])
    y = np.where(np.arange(200) % 10 == 0, -9999, target(wave(x)))
    model = fitted(fixed(own, strength=1e-7), x, y)
    assert mse(model.predict(GRID), target(wave(GRID))) < 0.01 * target(wave(GRID)).var()


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_and_predicts_in_float32(curve, policy):
    expected = fitted(fixed(), *curve[:2], epochs=5).predict(GRID)
    keras.mixed_precision.set_global_policy(policy)
    try:
        own = network()
        model = fitted(fixed(own, strength=1e-5), *curve[:2], epochs=300)
        np.testing.assert_array_equal(fitted(fixed(), *curve[:2], epochs=5).predict(GRID), expected)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert curve_error(model) < 3e-3
    assert len(np.unique(model.predict(np.linspace(0.5, 0.501, 50)))) == 50
    assert {layer.dtype_policy.name for layer in own.layers} == {policy}
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer) == ("_f" in policy)


def test_a_recurrent_network_trains_under_xla_and_is_served_without_cudnn(monkeypatch, tmp_path):
    x = np.random.default_rng(0).normal(size=(32, 4, 2))
    own = keras.Sequential(
        [layers.SimpleRNN(2, return_sequences=True), layers.GRU(2), layers.Dense(1)]
    )
    model, allowed = fixed(own), []
    loop = layers.GRU.inner_loop

    def noting(self, sequences, initial_state, mask, training=False):
        allowed.append((training, self.use_cudnn))
        return loop(self, sequences, initial_state, mask, training)

    fitted(model, x, x[:, -1, 0], epochs=0)
    monkeypatch.setattr(layers.GRU, "inner_loop", noting)
    model.compile(jit_compile=True)
    assert np.isfinite(model.fit(x, x[:, -1, 0], epochs=1, verbose=0).history["variation"][0])
    model.export(tmp_path / "served")
    assert set(allowed) == {(True, "auto"), (False, False)}


def test_tf32_is_off_during_a_fit_and_ranking_needs_no_cpu_op_beside_a_gpu(curve, monkeypatch):
    enabled, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    look = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(enabled()))
    fitted(fixed(), *curve[:2], epochs=1, callbacks=[look])
    assert (seen, enabled()) == ([False], True)
    values = np.random.default_rng(0).normal(size=(2, 9))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["a GPU"])
    monkeypatch.delattr(tf.raw_ops, "NthElement")
    ranked = trimming.kth_smallest(tf.constant(values), tf.constant([2, 7]))
    np.testing.assert_array_equal(ranked[:, 0], np.sort(values)[[0, 1], [1, 6]])


def test_layers_are_found_inside_attention():
    layer = layers.MultiHeadAttention(1, 2)
    layer(tf.zeros([1, 2, 2]), tf.zeros([1, 2, 2]))
    assert sum(isinstance(p, layers.EinsumDense) for p in anatomy.layers_in(layer)) == 4


@pytest.fixture
def loaded(automatic, tmp_path):
    automatic.save(tmp_path / "m.keras")
    return artl.load_model(tmp_path / "m.keras")


def test_a_gentle_fit_on_new_rows_keeps_the_model_and_reports_on_them(loaded, automatic):
    x, y, planted = dirty_curve(100, 0.3, seed=1)
    loaded.optimizer.learning_rate = 1e-5
    loaded.fit(x / 2, np.where(planted, y, wave(x / 2)), epochs=2, verbose=0)
    assert loaded.selection == automatic.selection
    assert 0 < np.abs(loaded.predict(GRID) - automatic.predict(GRID)).max() < 0.01
    np.testing.assert_array_equal(loaded.outliers().mask, planted)
    np.testing.assert_allclose(
        loaded.predict_interval(GRID), automatic.predict_interval(GRID), atol=0.03
    )


def test_fine_tuning_follows_a_drift_and_trims_more_than_the_first_rows_needed(loaded):
    x, y, planted = dirty_curve(300, 0.3, seed=1)
    loaded.fit(x, y + 0.5, epochs=150, verbose=0)
    assert mse(loaded.predict(GRID), wave(GRID) + 0.5) < 2e-3
    np.testing.assert_array_equal(loaded.outliers().mask, planted)


def test_rows_that_were_trained_on_are_never_held_out_later():
    x, y = bars(100)
    model = fitted(artl.ARTLModel(cnn(), seed=0), x, y, epochs=1, validation_data=bars(60, seed=1))
    fitted(model, x, y, epochs=1)
    assert model.selection.rows == 60
    # Four batches an epoch: all the rows, both times.
    assert int(model.optimizer.iterations) == 8


def test_other_columns_start_afresh_even_with_epochs(curve):
    model = fitted(fixed(), pd.DataFrame({"a": curve.x[:, 0]}), curve.y, epochs=1)
    model.fit(pd.DataFrame({"b": curve.x[:, 0]}), curve.y + 100, epochs=1, verbose=0)
    assert model.feature_names == ["b"]


def test_a_base_is_frozen_and_then_thawed_between_fits():
    (x, y), base = bars(200), keras.Sequential([moved(layers.Conv2D(2, 1))])
    base.trainable = False
    own, before = cnn(layers.Rescaling(1 / 255), base), base.get_weights()[0]
    model = fitted(artl.ARTLModel(own, seed=0), x, y, epochs=30)
    np.testing.assert_array_equal(base.get_weights()[0], before)
    earlier, base.trainable = model.predict(x), True
    model.compile(keras.optimizers.Adam(1e-5))
    model.fit(x, y, epochs=2, verbose=0)
    assert 0 < np.abs(base.get_weights()[0] - before).max() < 1e-3
    assert mse(model.predict(x), earlier) < 1e-3


@pytest.mark.parametrize(
    ("gain", "swing", "lasts"), [(0.012, 0, False), (0.03, 0, True), (0.05, 0.03, True)]
)
def test_a_fit_outlasts_a_noisy_score_but_not_a_creeping_one(gain, swing, lasts):
    class Scripted(Watch):
        reviews = 0

        def _review(self, step):
            self.reviews += 1
            self._due, self._score = 1.3 * step, gain * self.reviews + swing * (-1) ** self.reviews

    fit = mock.Mock(**{"cool.return_value": 300})
    watch = Scripted(fit, None, None, True, np.inf, False)
    assert all(watch.goes_on(step) for step in range(0, 20_000, 20)) == lasts
