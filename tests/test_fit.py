"""`fit` and `evaluate` behave as Keras users expect."""

import gc
import signal
import time
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_artl as artl
from keras_artl.maths.variation import Domain, Sampler
from tests.helpers import (
    GRID,
    curve_error,
    dirty_curve,
    finish,
    fitted,
    fixed,
    network,
    read_line,
    start_python,
)


def trimmed(errors, kept):
    return np.sort(np.ravel(errors) ** 2)[:kept].sum() / np.size(errors)


def test_a_bare_fit_converges_under_one_progress_bar(curve, capsys):
    model = fixed()
    history = model.fit(curve.x, curve.y)
    assert curve_error(model) < 1e-3
    assert set(history.history) == {"loss", "variation", "trimmed_loss"}
    assert capsys.readouterr().out.count("\n") == 1


def test_logs_are_the_objective_and_the_metric_exactly(curve):
    model = fixed(network(), strength=0.3, keep=0.9, standardize=False)
    model.compile(keras.optimizers.SGD(0.0), metrics=["mae", artl.TrimmedLoss(0.5)])
    other = dirty_curve(70, seed=1)
    logs = model.fit(
        curve.x, curve.y, batch_size=33, epochs=1, validation_data=other[:2], verbose=0
    ).history
    errors, new = curve.y - model.predict(curve.x)[:, 0], other.y - model.predict(other.x)[:, 0]
    assert logs["trimmed_loss"] == pytest.approx([trimmed(errors, 100)], rel=1e-5)
    assert logs["mae"] == pytest.approx([np.abs(errors).mean()], rel=1e-5)
    assert logs["loss"] == pytest.approx(
        [trimmed(errors, 180) / 2 + 0.3 * logs["variation"][0]], rel=1e-3
    )
    expected = [trimmed(new, 63) / 2, trimmed(new, 35), np.abs(new).mean()]
    assert [logs[f"val_{name}"][0] for name in ("loss", "trimmed_loss", "mae")] == pytest.approx(
        expected, rel=1e-5
    )
    assert "val_variation" not in logs
    for size in (1, 16, None):
        assert model.evaluate(other.x, other.y, batch_size=size, verbose=0) == pytest.approx(
            expected, rel=1e-5
        )
    hand = artl.hovr(model.network, curve.x.min(0), curve.x.max(0), samples=20_000, seed=0)
    assert logs["variation"][0] == pytest.approx(float(hand), rel=0.25)


def test_epochs_batches_and_callbacks_mean_what_they_mean_in_keras(curve, capsys):
    seen = []
    spy = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: seen.append(f"e{epoch}"),
        on_train_batch_end=lambda batch, logs: seen.append(batch),
    )
    model = fixed(network())
    history = model.fit(curve.x, curve.y, 64, 4, 2, [spy], 0.25, initial_epoch=2, validation_freq=2)
    assert seen == ["e2", 0, 1, 2, "e3", 0, 1, 2]
    assert (history.epoch, len(history.history["val_loss"])) == ([2, 3], 1)
    assert (int(model.optimizer.iterations), model.xi.shape[0]) == (6, 150)
    assert "Epoch 4/4" in capsys.readouterr().out


@pytest.mark.parametrize("size", [200, 50, 3])
def test_watching_or_compiling_a_fit_does_not_change_it(curve, size):
    def predictions(callbacks=None, **options):
        model = fixed(network())
        model.compile(**options)
        return fitted(model, curve.x, curve.y, size, 3, callbacks=callbacks).predict(GRID)

    plain = predictions()
    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    np.testing.assert_allclose(predictions([watcher]), plain, atol=1e-5)
    if size > 3:
        mode = {"jit_compile": True} if size == 50 else {"run_eagerly": True}
        np.testing.assert_allclose(predictions(**mode), plain, atol=1e-4)


@pytest.mark.parametrize("monitor", ["val_loss", "val_trimmed_loss"])
def test_early_stopping_restores_the_best_weights_and_their_xi(curve, monitor):
    xis = []
    model = fixed(network())
    model.compile(keras.optimizers.Adam(0.1))
    callbacks = [
        keras.callbacks.EarlyStopping(monitor, patience=5, restore_best_weights=True),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: xis.append(model.xi.numpy())),
    ]
    other = dirty_curve(100, kind="sentinel", seed=1)
    scores = model.fit(
        *curve[:2], epochs=500, validation_data=other[:2], callbacks=callbacks, verbose=0
    ).history[monitor]
    assert len(scores) == np.argmin(scores) + 6
    assert model.evaluate(*other[:2], verbose=0, return_dict=True)[monitor[4:]] == pytest.approx(
        min(scores)
    )
    np.testing.assert_array_equal(model.xi.numpy(), xis[np.argmin(scores)])


def test_a_learning_rate_scheduler_is_obeyed_exactly(curve):
    model = fitted(fixed(network()), *curve[:2], epochs=0)
    before = model.network.get_weights()[-1]
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.125)
    model.fit(*curve[:2], 200, 1, 0, [scheduler])
    assert np.abs(model.network.get_weights()[-1] - before) == pytest.approx(0.125, rel=1e-4)


def test_weights_multiply_squares_and_zero_weights_count_nowhere(curve):
    constant = fixed(keep=1.0)
    constant.fit(np.zeros(4), [0.0, 0, 1, 1], sample_weight=[1, 1, 3, 3], epochs=300, verbose=0)
    assert constant.predict([0.0]).item() == pytest.approx(0.75, abs=1e-3)

    x, y = np.vstack([curve.x, curve.x + 3]), np.concatenate([curve.y, curve.y + 100])
    padded = fitted(fixed(network()), x, y, epochs=20, sample_weight=np.repeat([5.0, 0], 200))
    alone = fitted(fixed(network()), *curve[:2], epochs=20)
    np.testing.assert_allclose(padded.predict(GRID), alone.predict(GRID), atol=1e-5)
    assert not padded.outliers().mask[200:].any()


def test_a_second_fit_continues_on_the_same_rows_and_restarts_on_others(curve):
    model = fixed()
    first = model.fit(*curve[:2], epochs=100, verbose=0).history["loss"]
    second = model.fit(curve.x.tolist(), curve.y.tolist(), epochs=100, verbose=0).history["loss"]
    assert second[0] < first[0] / 5
    assert int(model.optimizer.iterations) == 400
    other = dirty_curve(seed=1)
    model.fit(other.x, 1000 + other.y, verbose=0)
    fresh = fitted(fixed(), other.x, 1000 + other.y)
    np.testing.assert_allclose(model.predict(GRID), fresh.predict(GRID), atol=1e-5)
    np.testing.assert_allclose(model.xi.numpy(), fresh.xi.numpy(), atol=1e-5)


def test_a_seed_fixes_the_fit_and_each_step_draws_new_points(curve):
    a, b, c = (fitted(fixed(seed=seed), *curve[:2], epochs=5).predict(GRID) for seed in (1, 1, 2))
    np.testing.assert_array_equal(a, b)
    assert not np.allclose(a, c)
    sampler = Sampler.over(
        Domain(np.array([2.0, 0]), np.array([3.0, 0]), np.array([True, False])), 0
    )
    (points, directions, *_), (later, *_) = (
        sampler.draw(500, t, tf.fill([5, 2], 7.0)) for t in (0, 1)
    )
    assert not np.allclose(points, later)
    np.testing.assert_allclose(np.quantile(points[:, 0], [0, 0.5, 1]), [2, 2.5, 3], atol=0.05)
    assert np.all(points[:, 1] == 7)
    assert np.all(directions == [1, 0])


def test_domain_sets_where_the_penalty_is_measured(curve):
    model = fixed(network(), domain=([5.0], [6.0]), order=1, standardize=False, samples=4000)
    model.compile(keras.optimizers.SGD(0.0))
    measured = model.fit(*curve[:2], epochs=1, verbose=0).history["variation"][0]
    x = np.linspace(5, 6, 200)
    assert measured == pytest.approx(np.mean(np.gradient(model.predict(x)[:, 0], x) ** 2), rel=0.05)


def test_a_subclass_can_extend_train_step(curve):
    class Counting(artl.ARTLModel):
        def train_step(self, data):
            return {**super().train_step(data), "rows": tf.size(data.y)}

    history = Counting(strength=0.1, keep=0.9).fit(*curve[:2], 50, 2, 0)
    assert history.history["rows"] == [50, 50]


def test_divergence_is_an_error_that_leaves_the_model_as_it_was(curve):
    model = fitted(fixed(network(activation="silu")), *curve[:2], epochs=5)
    before = model.predict(GRID)
    model.compile(keras.optimizers.SGD(1e6))
    with pytest.raises(FloatingPointError, match="diverged"):
        model.fit(curve.x[:99], curve.y[:99], epochs=50, verbose=0)
    np.testing.assert_array_equal(model.predict(GRID), before)
    assert len(model.outliers().mask) == model.xi.shape[0] == 200


@pytest.mark.parametrize(
    "make",
    [fixed, artl.ARTLModel, lambda: artl.ARTLModel(network(), strength=0.1, order=1, power=2)],
)
@pytest.mark.usefixtures("brief_search")
def test_a_dropped_model_frees_its_graphs_and_variables(curve, make):
    def live():
        gc.collect()
        return sum(isinstance(item, tf.Graph | keras.Variable) for item in gc.get_objects())

    counts, kept = [], fixed()
    for rows in (20, 25, 30):
        dropped = weakref.ref(fitted(make(), curve.x[:rows], curve.y[:rows], epochs=1))
        kept.fit(curve.x[:rows], curve.y[:rows], epochs=1, verbose=0)
        counts.append(live())
        assert dropped() is None
    assert counts[2] <= counts[1]


def test_ctrl_c_answers_at_once_and_the_model_fits_again():
    process = start_python(
        """
        import keras_artl as artl
        from tests.helpers import curve_error, dirty_curve, fixed
        for model, rows, epochs in ((artl.ARTLModel(), 20_000, None), (fixed(), 200, 10**7)):
            x, y, _ = dirty_curve(rows)
            try:
                print("fitting", flush=True)
                model.fit(x, y, epochs=epochs, verbose=0)
            except KeyboardInterrupt:
                print("stopped", flush=True)
        model.fit(x, y, epochs=300, verbose=0)
        assert curve_error(model) < 2e-3
    """,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    for _ in range(2):
        assert read_line(process, 90) == "fitting\n"
        time.sleep(4)
        process.send_signal(signal.SIGINT)
        assert read_line(process, 10) == "stopped\n"
    finish(process)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("keep", 0.4),
        ("keep", 90),
        ("strength", -1),
        ("strength", "big"),
        ("order", 1.5),
        ("order", 9),
        ("power", np.nan),
        ("samples", 0),
        ("domain", (1, 0)),
        ("standardize", "no"),
        ("max_keep", 2),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}`"):
        artl.ARTLModel(**{name: value})


def test_what_would_be_ignored_is_refused(curve):
    with pytest.raises(ValueError, match="loss"):
        fixed().compile("adam", loss="mse")
    with pytest.raises(ValueError, match="steps_per_epoch"):
        fixed().fit(*curve[:2], steps_per_epoch=3)
    with pytest.raises(RuntimeError, match="not been fitted"):
        fixed().predict(GRID)
