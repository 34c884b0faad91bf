import os

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf

import keras_artl as artl
from keras_artl.search import study
from tests.helpers import (
    GRID,
    ROOT,
    contents,
    curve_error,
    dirty_curve,
    fixed,
    mse,
    network,
    run_python,
)
from tests.test_any_network import shop_network, shops


@pytest.fixture(scope="module")
def hypermodel():
    return artl.ARTLHyperModel()


@pytest.fixture
def brief_trials(monkeypatch):
    """Leaves the pilot whole, since other tests share it."""
    for name in ("_STEPS", "_CATCH_UP_STEPS"):
        monkeypatch.setattr(study, name, 20)


def tuner(kind, hypermodel, folder, **options):
    return kind(
        hypermodel, objective=artl.ARTLHyperModel.objective, directory=folder, seed=1, **options
    )


def statuses(search):
    return [trial.status for trial in search.oracle.trials.values()]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (keras_tuner.BayesianOptimization, {"max_trials": 3, "num_initial_points": 2}),
        (keras_tuner.GridSearch, {"max_trials": 2}),
        (keras_tuner.Hyperband, {"max_epochs": 2, "factor": 2}),
    ],
)
def test_the_stock_tuners_give_a_whole_model(hypermodel, curve, tmp_path, kind, options):
    search = tuner(kind, hypermodel, tmp_path, **options)
    search.search(curve.x, curve.y, verbose=0)
    assert set(statuses(search)) == {"COMPLETED"}
    best = search.get_best_models(1)[0]
    assert curve_error(best) < 3e-3
    assert best.outliers().mask[curve.planted].all()
    best.save(tmp_path / "best.keras")
    loaded = keras.saving.load_model(tmp_path / "best.keras")
    np.testing.assert_array_equal(loaded.predict_interval(GRID), best.predict_interval(GRID))


@pytest.mark.usefixtures("brief_trials")
def test_the_score_is_the_trimmed_out_of_fold_loss_at_one_share_for_all(hypermodel, curve):
    def trial(keep, **options):
        hp = keras_tuner.HyperParameters()
        hp.Fixed("keep", keep)
        model = hypermodel.build(hp)
        return model, hypermodel.fit(hp, model, *curve[:2], epochs=1, **options)["val_trimmed_loss"]

    for keep, used in ((1.0, 0.9), (0.7, 0.7)):
        model, score = trial(keep)
        squares = np.sort((curve.y - model.outliers().expected[:, 0]) ** 2)
        assert score == pytest.approx(squares[:180].sum() / 200, rel=1e-4)
        assert model.selection.keep == pytest.approx(used)
    x, y, _ = dirty_curve(100, 0.2, "sentinel", seed=1)
    model, score = trial(1.0, validation_data=(x, y))
    assert score == pytest.approx(np.sort((y - model.predict(x)[:, 0]) ** 2)[:80].sum() / 100)


@pytest.mark.usefixtures("brief_trials")
def test_a_search_resumes_but_never_on_other_data(hypermodel, curve, tmp_path, monkeypatch):
    trial, calls = study.Study.trial, []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return trial(*arguments)

    monkeypatch.setattr(study.Study, "trial", interrupted)

    def search(y, trials=2):
        made = tuner(keras_tuner.RandomSearch, hypermodel, tmp_path, max_trials=trials)
        made.search(curve.x, y, epochs=1, verbose=0)
        return made

    with pytest.raises(KeyboardInterrupt):
        search(curve.y)
    assert statuses(search(curve.y)) == ["COMPLETED"] * 2
    assert len(calls) == 3
    with pytest.raises(ValueError, match="other data"):
        search(curve.y + 1, trials=3)


def test_a_users_network_is_searched_and_a_diverging_trial_fails_alone(curve, tmp_path):
    def build_network(hp):
        own = network(activation="relu")
        if hp.Boolean("broken"):
            own.set_weights([1e30 * weight for weight in own.get_weights()])
        return own

    hp = keras_tuner.HyperParameters()
    for name, value in {"strength": 1e-5, "keep": 1.0, "order": 2}.items():
        hp.Fixed(name, value)
    search = tuner(
        keras_tuner.GridSearch, artl.ARTLHyperModel(build_network), tmp_path, hyperparameters=hp
    )
    search.search(*curve[:2], verbose=0)
    assert sorted(statuses(search)) == ["COMPLETED", "FAILED"]
    assert curve_error(search.get_best_models(1)[0]) < 3e-3


def test_a_plain_build_model_works(curve, tmp_path):
    def build_model(hp):
        return fixed(strength=hp.Choice("strength", [1e-4, 100.0]))

    search = tuner(keras_tuner.GridSearch, build_model, tmp_path)
    search.search(*curve[:2], epochs=60, batch_size=20, validation_split=0.25, verbose=0)
    assert search.get_best_hyperparameters()[0]["strength"] == 1e-4
    assert curve_error(search.get_best_models(1)[0]) < 0.01


def test_a_chief_and_two_workers_share_a_search(tmp_path):
    output = run_python(
        "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')",
        *(ROOT / "examples" / "parallel_search.py", "--trials", 3, "--directory", tmp_path),
        env={**os.environ, "no_proxy": "127.0.0.1"},
    )
    assert "3 trials completed" in output


def test_hyperband_never_trains_a_fold_on_its_held_out_rows(tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(40, 8)), random.normal(size=40)
    hp = keras_tuner.HyperParameters()
    for name, value in {"keep": 1.0, "order": 1}.items():
        hp.Fixed(name, value)
    hp.Float("strength", 1e-7, 2e-7)
    hypermodel = artl.ARTLHyperModel(lambda _: network(features=8))
    options = {"max_epochs": 2, "factor": 2, "hyperparameters": hp}
    search = tuner(keras_tuner.Hyperband, hypermodel, tmp_path, **options)
    search.search(x, y, verbose=0)
    trials = search.oracle.trials.values()
    assert any("tuner/trial_id" in trial.hyperparameters.values for trial in trials)
    assert min(trial.score for trial in trials) > 0.5 * y.var()


def test_a_trial_that_trims_still_learns_the_rows_that_its_fold_held_out():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(40, 8)), random.normal(size=40)
    hp, hypermodel = (
        keras_tuner.HyperParameters(),
        artl.ARTLHyperModel(lambda _: network(features=8)),
    )
    for name, value in {"keep": 0.8, "order": 1, "strength": 1e-7}.items():
        hp.Fixed(name, value)
    model = hypermodel.build(hp)
    hypermodel.fit(hp, model, x, y)
    assert mse(model.predict(x), y) < 0.1 * y.var()


@pytest.mark.usefixtures("brief_search")
def test_flags_follow_their_rows_when_a_dataset_is_reshuffled(curve):
    dataset = tf.data.Dataset.from_tensor_slices(curve[:2]).shuffle(200, seed=0).batch(50)
    hypermodel, hp = artl.ARTLHyperModel(), keras_tuner.HyperParameters()
    for _ in range(2):
        model = hypermodel.build(hp)
        hypermodel.fit(hp, model, dataset, epochs=1)
        report = model.outliers()
        assert set(report.observed[report.mask, 0]) == set(curve.y[curve.planted])


@pytest.mark.usefixtures("brief_trials")
def test_nothing_is_patched_and_a_generator_lasts_a_whole_search(hypermodel, curve, tmp_path):
    class Own(keras_tuner.RandomSearch):
        def run_trial(self, trial, x, y):
            return super().run_trial(trial, x, y, epochs=1)

    assert keras_tuner.Tuner.search.__code__.co_filename.endswith("base_tuner.py")
    own = tuner(Own, hypermodel, tmp_path / "own", max_trials=1)
    own.search(curve.x, curve.y)
    streamed = tuner(keras_tuner.RandomSearch, hypermodel, tmp_path, max_trials=2)
    streamed.search(iter([curve[:2]]), epochs=1, verbose=0)
    assert statuses(own) + statuses(streamed) == ["COMPLETED"] * 3
    written = b"".join(filter(None, contents(tmp_path).values()))
    assert not any(value.tobytes() in written for value in curve.y)


@pytest.mark.parametrize("override", [{"optimizer": "adam"}, {"metrics": ["mae"]}])
@pytest.mark.usefixtures("brief_trials")
def test_the_tuners_compile_arguments_reach_the_model(hypermodel, curve, tmp_path, override):
    def build_model(hp):
        model = fixed(strength=hp.Choice("strength", [1e-4]))
        model.compile(metrics=["mse", artl.TrimmedLoss(0.6)])
        return model

    for name, made in (("ours", hypermodel), ("plain", build_model)):
        search = tuner(keras_tuner.RandomSearch, made, tmp_path / name, max_trials=1, **override)
        search.search(*curve[:2], epochs=1, validation_data=curve[:2], verbose=0)
        best, (trial,) = search.get_best_models(1)[0], search.oracle.trials.values()
        assert isinstance(best.optimizer, keras.optimizers.Adam) == ("optimizer" in override)
        assert trial.metrics.exists("val_mae") == ("metrics" in override)
    assert trial.metrics.exists("val_mse") == ("optimizer" in override)


def test_a_stiff_trial_keeps_the_pilots_flags_and_gets_its_own_intervals(hypermodel, curve):
    models = []
    for strength in (1e-4, 1.0):
        hp = keras_tuner.HyperParameters()
        hp.Fixed("strength", strength)
        models.append(hypermodel.build(hp))
        hypermodel.fit(hp, models[-1], *curve[:2])
        np.testing.assert_array_equal(models[-1].outliers().mask, curve.planted)
    x, y, _ = dirty_curve(500, 0, seed=1)
    supple, stiff = (np.hstack(model.predict_interval(x)) for model in models)
    assert np.diff(stiff).mean() > 2 * np.diff(supple).mean()
    assert np.mean((stiff[:, 0] < y) & (y < stiff[:, 1])) > 0.8


def test_a_network_of_several_inputs_is_searched_on_held_out_rows(tmp_path):
    x, truth = shops(300)
    y = np.where(np.arange(300) % 5 == 0, -9999, truth)

    def build_network(hp):
        own = shop_network()
        for layer in own.layers[:-1]:
            layer.trainable = hp.Boolean("learns") or not layer.name.startswith("embedding")
        return own

    hypermodel, hp = artl.ARTLHyperModel(build_network), keras_tuner.HyperParameters()
    for name, value in (("strength", 1e-5), ("keep", 1.0), ("order", 1)):
        hp.Fixed(name, value)
    tuner = keras_tuner.GridSearch(
        hypermodel, hypermodel.objective, hyperparameters=hp, directory=tmp_path
    )
    tuner.search(x, y, epochs=100, verbose=0)
    assert tuner.get_best_hyperparameters()[0]["learns"]
    assert mse(tuner.get_best_models()[0].predict(x), truth) < 0.02
