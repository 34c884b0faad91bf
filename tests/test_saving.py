import pickle

import keras
import numpy as np
import pytest

import keras_artl as artl
from keras_artl.saving import format
from tests.helpers import GRID, ROOT, dirty_curve, fitted, fixed, network, run_python

FIXTURES = ROOT / "tests" / "fixtures"


class CrashAt(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise InterruptedError


def outputs(model, x):
    report = model.outliers()
    return [
        model.predict(x),
        *model.predict_interval(x),
        report.score,
        report.mask,
        model.xi.numpy(),
    ]


def answers(model, x, y):
    report = model.outliers(x, y)
    return [model.predict(x), *model.predict_interval(x, 0.8), report.score, report.mask]


def test_files_checkpoints_and_backups_open_in_a_new_process(automatic, on_frame, curve, tmp_path):
    automatic.save(tmp_path / "automatic.keras")
    on_frame[0].save(tmp_path / "frame.keras")
    own = fixed(network(), trainable_xi=True, save_report=True)
    own.compile("adam", metrics=["mae", artl.TrimmedLoss(0.6)])
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "best.weights.h5", save_best_only=True, save_weights_only=True
        ),
        keras.callbacks.EarlyStopping(restore_best_weights=True, patience=9),
    ]
    own.fit(*curve[:2], epochs=4, validation_split=0.3, callbacks=callbacks, verbose=0)

    def resumable():
        return pickle.loads(pickle.dumps(automatic))

    unbroken = fitted(resumable(), *curve[:2], epochs=6)
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    last = keras.callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True)
    with pytest.raises(InterruptedError):
        fitted(resumable(), *curve[:2], epochs=6, callbacks=[backup, last, CrashAt(3)])
    with pytest.raises(ValueError, match="other rows"):
        fitted(artl.ARTLModel(), curve.x, curve.y + 1, callbacks=[backup])

    run_python(
        """
        import os, pickle, sys
        import keras
        import keras_artl as artl
        from keras_artl.search.rounds import Search
        from tests.helpers import GRID, dirty_curve, fixed, network, sensor_frame
        from tests.test_saving import answers, outputs

        os.chdir(sys.argv[1])
        Search.run = None  # Resuming must not search again.
        load, (x, y, _) = keras.saving.load_model, dirty_curve()
        best, weights = load("best.keras", safe_mode=True), fixed(network(), trainable_xi=True)
        weights.load_weights("best.weights.h5")
        backed_up, checkpointed = artl.ARTLModel(), artl.ARTLModel()
        backup = keras.callbacks.BackupAndRestore("backup")
        assert backed_up.fit(x, y, epochs=6, callbacks=[backup], verbose=0).epoch == [3, 4, 5]
        checkpointed.load_weights("last.weights.h5")
        checkpointed.fit(x, y, epochs=6, initial_epoch=3, verbose=0)
        found = [outputs(model, GRID) for model in (best, weights, backed_up, checkpointed)]
        found.append(answers(load("automatic.keras"), x, y))
        found.append(answers(load("frame.keras"), *sensor_frame()[:2]))
        with open("found.pickle", "wb") as file:
            pickle.dump(found, file)
        assert "mae" in best.fit(x, y, epochs=1, validation_split=0.3, verbose=0).history
        assert (type(best.optimizer), best.metrics[2].keep) == (keras.optimizers.Adam, 0.6)
        assert int(best.optimizer.iterations) > 2
    """,
        tmp_path,
    )
    expected = [outputs(model, GRID) for model in (own, own, unbroken, unbroken)]
    expected += [answers(automatic, *curve[:2]), answers(*on_frame[:3])]
    for found, wanted in zip(
        pickle.loads((tmp_path / "found.pickle").read_bytes()), expected, strict=True
    ):
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_a_model_saved_in_format_1_still_opens():
    model = keras.saving.load_model(FIXTURES / "format_1.keras")
    with np.load(FIXTURES / "format_1.npz") as saved:
        x = {name: saved[name] for name in ("time", "load", "site")}
        for number, values in enumerate(outputs(model, x)):
            np.testing.assert_allclose(values, saved[f"arr_{number}"], rtol=1e-4, atol=1e-5)
    explanation = model.explain(x)
    total = explanation.baseline + explanation.contributions.sum(axis=1)
    np.testing.assert_allclose(total, model.predict(x), rtol=1e-4, atol=1e-5)
    assert abs(explanation.baseline - total.mean()) < total.std()
    assert {block.family for block in model.selection.blocks} == {"smooth", "steps", "waves"}


@pytest.mark.parametrize(
    ("name", "options"),
    [("network", {}), ("trainable_xi", {"validation_split": 0.3}), ("built_in", {})],
)
def test_every_kind_of_format_1_file_opens_and_resumes(name, options):
    if name == "built_in":
        model = artl.ARTLModel(seed=0)
        model.load_weights(FIXTURES / "format_1_built_in.weights.h5")
    else:
        model = keras.saving.load_model(FIXTURES / f"format_1_{name}.keras")
    with np.load(FIXTURES / f"format_1_{name}.npz") as saved:
        for number, values in enumerate(outputs(model, GRID)):
            np.testing.assert_allclose(values, saved[f"arr_{number}"], rtol=1e-4, atol=1e-5)
        assert int(model.optimizer.iterations) == saved["iterations"]
        model.fit(*dirty_curve(60)[:2], epochs=3, verbose=0, **options)
        np.testing.assert_allclose(model.predict(GRID), saved["resumed"], atol=1e-4)


def test_loaded_weights_do_not_override_the_settings_of_the_next_fit(curve, tmp_path):
    fitted(fixed(network()), *curve[:2], epochs=0).save_weights(tmp_path / "m.weights.h5")
    model = fixed(network(), strength=0.5)
    model.load_weights(tmp_path / "m.weights.h5")
    assert fitted(model, *curve[:2], epochs=0).selection.strength == 0.5


def test_a_newer_format_is_refused(automatic, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(format, "VERSION", 99)
        automatic.save(tmp_path / "m.keras")
    with pytest.raises(ValueError, match="Upgrade keras_artl"):
        keras.saving.load_model(tmp_path / "m.keras")


def test_an_unfitted_model_keeps_its_settings(tmp_path):
    model = artl.ARTLModel(order=3, domain=(0, [1, 2]), max_keep=0.9, seed=4)
    model.save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras").get_config() == model.get_config()


@pytest.mark.usefixtures("brief_search")
def test_a_lower_max_keep_is_honoured_after_loading(automatic, curve, tmp_path):
    automatic.save_weights(tmp_path / "m.weights.h5")
    model = artl.ARTLModel(max_keep=0.7, seed=0)
    model.load_weights(tmp_path / "m.weights.h5")
    assert fitted(model, *curve[:2], epochs=0).selection.keep == pytest.approx(0.7)


def test_loading_another_scaling_of_the_same_rows_replaces_every_graph(curve, tmp_path):
    x, y = 9 * curve.x, 50 + 20 * curve.y
    raw, scaled = (fitted(fixed(standardize=s), x, y, epochs=5) for s in (False, True))
    raw.save_weights(tmp_path / "m.weights.h5")
    scaled.predict(x), scaled.evaluate(x, y, verbose=0)
    scaled.load_weights(tmp_path / "m.weights.h5")
    for found in (scaled.predict(x), scaled(x)):
        np.testing.assert_allclose(found, raw.predict(x), atol=1e-5)
    assert scaled.evaluate(x, y, verbose=0) == raw.evaluate(x, y, verbose=0)


def test_a_callback_can_load_a_checkpoint_of_the_running_fit(curve, tmp_path):
    model, file, seen = fixed(), tmp_path / "m.weights.h5", []

    def rewind(epoch, logs):
        (model.load_weights if epoch == 2 else model.save_weights)(file)
        seen.append(model.predict(GRID))

    fitted(model, *curve[:2], epochs=4, callbacks=[keras.callbacks.LambdaCallback(None, rewind)])
    np.testing.assert_array_equal(seen[2], seen[1])
    assert not np.array_equal(seen[3], seen[2])
