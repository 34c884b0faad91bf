"""Without trimming or a penalty, the model trains as stock Keras does."""

import csv
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, optimizers

import keras_artl as artl
from tests.helpers import GRID, curve_error, dirty_curve, fitted, fixed, network, run_python

X, Y, _ = dirty_curve(48, share=0)
VALIDATION = dirty_curve(16, share=0, seed=1)[:2]


def half_squared(y, prediction):
    return keras.losses.mean_squared_error(y, prediction) / 2


def sparing_biases():
    optimizer = optimizers.AdamW(0.02, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def adam(**options):
    return lambda: optimizers.Adam(0.02, **options)


def nothing(_):
    return []


CASES = {
    "loss_scale_factor": (lambda: optimizers.SGD(0.1, loss_scale_factor=1024.0), nothing),
    "LossScaleOptimizer": (lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1)), nothing),
    "ema": (adam(use_ema=True, ema_momentum=0.8, ema_overwrite_frequency=5), nothing),
    "accumulation": (adam(gradient_accumulation_steps=4, clipvalue=0.05), nothing),
    "weight_decay": (sparing_biases, nothing),
    "schedule": (
        lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.2, 12), 0.5, global_clipnorm=0.1),
        nothing,
    ),
    "sgsd": (
        lambda: artl.SGSD(0.02, weight_decay=0.2, clipnorm=0.1, loss_scale_factor=8.0),
        lambda _: [callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8)],
    ),
    "swapped_ema": (adam(use_ema=True), lambda _: [callbacks.SwapEMAWeights(swap_on_epoch=True)]),
    "stopping": (
        adam(),
        lambda _: [
            callbacks.ReduceLROnPlateau(patience=1, min_delta=9.0),
            callbacks.EarlyStopping(patience=2, min_delta=9.0, restore_best_weights=True),
            callbacks.TerminateOnNaN(),
        ],
    ),
    "files": (
        adam(),
        lambda folder: [
            callbacks.ModelCheckpoint(folder / "{epoch}-{batch}-{mae:.2f}.keras", save_freq=2),
            callbacks.ModelCheckpoint(
                folder / "{epoch}-{val_loss:.3f}.weights.h5", "val_mae", 0, True, True
            ),
            callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False),
            callbacks.CSVLogger(folder / "log.csv"),
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_logs_and_files_match_stock_keras(case, tmp_path):
    make_optimizer, make_callbacks = CASES[case]
    stock, own = network(), network()
    stock.compile(make_optimizer(), half_squared, metrics=["mae"])
    ours = artl.ARTLModel(own, strength=0, keep=1, standardize=False)
    ours.compile(make_optimizer(), metrics=["mae"])
    logs, folders = [], [tmp_path / "stock", tmp_path / "ours"]
    for model, folder in zip((stock, ours), folders, strict=True):
        folder.mkdir()
        options = {"validation_data": VALIDATION, "shuffle": False}
        logs.append(model.fit(X, Y, 16, 4, 0, make_callbacks(folder), **options).history)

    for a, b in zip(own.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)
    assert set(logs[1]) - set(logs[0]) == {"variation", "trimmed_loss", "val_trimmed_loss"}
    for name, values in logs[0].items():
        np.testing.assert_allclose(logs[1][name], values, rtol=2e-4)
    assert int(ours.optimizer.iterations) == int(stock.optimizer.iterations)
    files = [sorted(file.relative_to(folder) for file in folder.rglob("*")) for folder in folders]
    assert files[0] == files[1]
    if case == "files":
        rows = [list(csv.DictReader((f / "log.csv").read_text().splitlines())) for f in folders]
        for theirs, mine in zip(*rows, strict=True):
            assert [float(mine[k]) for k in theirs] == pytest.approx(
                [*map(float, theirs.values())], rel=2e-4
            )
        name = next(file for file in files[0] if file.suffix == ".keras")
        saved = [keras.saving.load_model(folder / name, compile=False)(GRID) for folder in folders]
        np.testing.assert_allclose(*saved, atol=2e-5)
        notes = [json.loads((f / "backup/training_metadata.json").read_text()) for f in folders]
        assert notes[0] == notes[1]


def test_tensorboard_sees_every_batch_so_that_it_can_profile(tmp_path):
    board = callbacks.TensorBoard(tmp_path, profile_batch=(2, 4), histogram_freq=1)
    fitted(fixed(), X, Y, 8, 2, callbacks=[board], validation_data=VALIDATION)
    assert list(tmp_path.rglob("*.xplane.pb"))
    events = tf.data.TFRecordDataset([*map(str, tmp_path.glob("train/events*"))])
    written = b"".join(events.as_numpy_iterator())
    assert all(tag in written for tag in (b"epoch_trimmed_loss", b"learning_rate", b"histogram"))


def rates(model, *data, **options):
    seen = []
    spy = callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: seen.append(float(model.optimizer.learning_rate))
    )
    model.fit(*data, verbose=0, callbacks=[spy, *options.pop("callbacks", [])], **options)
    return np.array(seen)


@pytest.mark.parametrize(
    "make",
    [
        artl.SGSD,
        lambda: artl.SGSD(gradient_accumulation_steps=4),
        lambda: optimizers.LossScaleOptimizer(artl.SGSD()),
    ],
)
def test_the_automatic_rate_is_a_schedule_that_keras_can_see(make):
    model = fixed()
    model.compile(make())
    seen = rates(model, X, Y, 12, 100)
    shares = np.arange(100) / 100
    expected = 0.03 * np.minimum(shares / 0.05, np.cos(np.pi / 2 * shares) ** 2)
    np.testing.assert_allclose(seen[6:], expected[6:], atol=3e-4)
    assert seen[0] < 0.004


def test_weight_decay_is_annealed_with_the_rate(curve):
    model = fixed(network())
    model.compile(artl.SGSD(weight_decay=0.1))
    assert curve_error(fitted(model, *curve[:2])) < 0.01


def test_a_fit_on_new_rows_gets_the_optimizer_as_it_was_given(tmp_path):
    model = fixed(network())
    model.compile(sparing_biases())
    plateau = callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9.0)
    assert rates(model, X, Y, epochs=4, callbacks=[plateau])[-1] == pytest.approx(2e-4)
    assert rates(model, X, Y, epochs=1) == pytest.approx([2e-5])
    model.save(tmp_path / "m.keras")
    assert rates(keras.saving.load_model(tmp_path / "m.keras"), X, -Y, epochs=1) == pytest.approx(
        [0.02]
    )
    assert rates(model, X, -Y, epochs=1) == pytest.approx([0.02])
    before = model.network.get_weights()
    model.optimizer.apply([tf.zeros(v.shape) for v in model.trainable_variables])
    model.network.set_weights(before)
    model.fit(X, Y, epochs=0, verbose=0)
    model.optimizer.apply([tf.zeros(v.shape) for v in model.trainable_variables])
    kernel, bias = model.network.get_weights()[:2]
    np.testing.assert_allclose(kernel, 0.99 * before[0], rtol=1e-5)
    np.testing.assert_array_equal(bias, before[1])


def test_a_plateau_does_not_end_the_automatic_rate_of_later_fits():
    model = fixed()
    plateau = callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9.0)
    assert rates(model, X, Y, epochs=4, callbacks=[plateau]) == pytest.approx(
        [0.03, 0.03, 3e-3, 3e-4]
    )
    # Fine-tuning peaks at three tenths of the rate of a fresh fit.
    assert rates(model, X, -Y, epochs=40).max() == pytest.approx(0.009, rel=0.02)


def test_a_rate_set_by_hand_is_kept(tmp_path):
    model = fitted(fixed(), X, Y, epochs=2)
    model.save_weights(tmp_path / "m.weights.h5")
    model.optimizer.learning_rate = 1e-5
    model.load_weights(tmp_path / "m.weights.h5")
    for y in (Y, -Y):
        assert rates(model, X, y, epochs=3) == pytest.approx([1e-5] * 3)


def test_an_unregistered_schedule_survives_a_fit_on_new_rows():
    class Halving(optimizers.schedules.ExponentialDecay):
        pass

    model = fixed()
    model.compile(optimizers.SGD(Halving(0.1, 1, 0.5)))
    for y in (Y, -Y):
        assert rates(model, X, y, epochs=2) == pytest.approx([0.1, 0.05])


@pytest.mark.parametrize("adaptive", [True, False])
def test_update_step_can_be_called_directly_and_uses_its_rate(adaptive):
    weight, optimizer = keras.Variable(1.0), artl.SGSD(0.5, adaptive=adaptive)
    optimizer.build([weight])
    optimizer.update_step(tf.constant(1.0), weight, 0.125)
    assert float(weight) == pytest.approx(0.875)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
def test_a_model_inside_another_obeys_trainable_and_loads(own, trainable, tmp_path):
    inner = fitted(fixed(network() if own else None), X, Y, epochs=5)
    before, inner.trainable = inner.predict(X), trainable
    inputs = keras.Input((1,))
    outer = keras.Model(inputs, keras.layers.Dense(1)(inner(inputs)))
    outer.compile(optimizers.Adam(0.1), "mse")
    outer.fit(X, Y + 9, epochs=2, verbose=0)
    outer.save(tmp_path / "outer.keras")
    loaded = keras.saving.load_model(tmp_path / "outer.keras")
    np.testing.assert_allclose(loaded(X), outer(X), rtol=1e-6)
    for model in (outer, loaded):
        model.fit(X, Y + 9, epochs=1, shuffle=False, verbose=0)
        assert np.array_equal(model.layers[1].predict(X), before) != trainable
    np.testing.assert_allclose(loaded(X), outer(X), rtol=1e-4)


def test_a_layer_frozen_after_a_search_stays_where_it_was():
    own = network(keras.layers.Dense(8, "tanh"), keras.layers.Dense(8, "tanh"))
    model = fitted(artl.ARTLModel(own, strength=1e-4, order=1, power=2, seed=0), X, Y)
    own.layers[0].trainable = False
    frozen = own.layers[0].get_weights()
    for rows in (slice(None), slice(40)):
        last = own.layers[-1].get_weights()[0]
        model.fit(X[rows], Y[rows], epochs=50, verbose=0)
        np.testing.assert_array_equal(own.layers[0].get_weights()[0], frozen[0])
        assert not np.array_equal(own.layers[-1].get_weights()[0], last)
    assert curve_error(model) < 0.01


@pytest.mark.parametrize("size", [48, 16])
def test_metrics_are_named_reset_and_current_as_in_keras(size):
    class Counting(artl.ARTLModel):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.rows = keras.metrics.Sum(name="rows")

        def train_step(self, data):
            self.rows.update_state(tf.size(data.y))
            return super().train_step(data)

    model = Counting(strength=0.1, keep=0.9)
    model.compile(metrics=["mae", "mse"])
    logs = model.fit(X, Y, size, 3, 0).history
    assert logs["rows"] == [48] * 3
    current = model.get_metrics_result()
    assert {k: float(v) for k, v in current.items()} == pytest.approx(
        {k: v[-1] for k, v in logs.items()}
    )
    named = dict(zip(model.metrics_names, model.evaluate(X, Y, verbose=0), strict=True))
    assert named == model.evaluate(X, Y, verbose=0, return_dict=True)
    assert named["mae"] == pytest.approx(np.abs(model.predict(X)[:, 0] - Y).mean(), rel=1e-5)


def test_another_backend_is_refused_by_name():
    output = run_python("""
        import keras
        keras.config.backend = lambda: "jax"
        try:
            import keras_artl
        except ImportError as error:
            print(error)
    """)
    assert "KERAS_BACKEND=tensorflow" in output
