"""A failure at any stage leaves the model and the folder as they were."""

import importlib
import itertools
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_artl as artl
from tests.helpers import GRID, contents, dirty_curve, fitted, fixed, network, run_python

X, Y, _ = dirty_curve(60)
OTHER = dirty_curve(40, seed=1)


class Injected(Exception):
    pass


def fail_after(monkeypatch, module, name, calls=1, error=Injected):
    """Lets a function do its work, and then raises on the given call."""
    *path, last = name.split(".")
    owner = importlib.import_module(module)
    for part in path:
        owner = getattr(owner, part)
    work, count = getattr(owner, last), itertools.count(1)

    def broken(*arguments, **options):
        done = work(*arguments, **options)
        if next(count) == calls:
            raise error
        return done

    monkeypatch.setattr(owner, last, broken)


def everything(model):
    report = model.outliers()
    state = [*model.get_weights(), *(variable.numpy() for variable in model.optimizer.variables)]
    answers = [model.predict(GRID), model(GRID), *model.predict_interval(GRID), report.score]
    return [*state, *answers, repr(model.selection), repr(model.optimizer.get_config())]


def assert_same(a, b):
    for first, second in zip(a, b, strict=True):
        np.testing.assert_array_equal(first, second)


def make(own):
    model = fixed(network(), trainable_xi=True) if own else fixed()
    return fitted(model, X, Y, epochs=3, validation_data=(X, Y))


@pytest.fixture(scope="module", params=[False, True], ids=["built-in", "own"])
def model(request):
    return make(request.param)


@pytest.fixture(scope="module")
def other(model):
    """A model of the same kind, with other settings and on other rows."""
    own = network() if model.selection.family == "network" else None
    return fitted(fixed(own, keep=0.7), OTHER.x, 500 + OTHER.y, epochs=1)


AFRESH = [
    ("keras_artl.data.features", "Encoder.fit"),
    ("keras_artl.model", "_agreed"),
    ("keras_artl.result", "FitResult.starting"),
    ("keras_artl.training.xi", "Xi.start"),
]
ALWAYS = [
    ("keras_artl.model", "read_training"),
    ("keras_artl.training.optimizers", "built_for"),
    ("keras.callbacks", "History.on_train_begin"),
    ("keras_artl.training.epochs", "Evaluation.__call__"),
    ("keras.callbacks", "History.on_train_end"),
    ("keras_artl.result", "FitResult.judged"),
]


@pytest.mark.parametrize(
    ("stage", "kind"),
    [
        *((stage, "afresh") for stage in AFRESH + ALWAYS),
        *((stage, "fine-tuning") for stage in AFRESH[-1:] + ALWAYS),
        *((stage, "same rows") for stage in ALWAYS),
    ],
)
def test_fit(model, monkeypatch, stage, kind):
    new = {"fine-tuning": OTHER.x, "afresh": {"another column": OTHER.x[:, 0]}}
    x, y = (new[kind], 9 * OTHER.y) if kind in new else (X, Y)
    before = everything(model)
    fail_after(monkeypatch, *stage)
    with pytest.raises(Injected):
        fitted(model, x, y, epochs=2, validation_data=(x, y))
    assert_same(everything(model), before)


@pytest.mark.parametrize("own", [False, True])
def test_training_goes_on_after_a_failure_as_if_there_had_been_none(own, monkeypatch):
    failed, unbroken = make(own), make(own)
    with monkeypatch.context() as patch:
        fail_after(patch, "keras_artl.result", "FitResult.judged")
        with pytest.raises(Injected):
            fitted(failed, *OTHER[:2], epochs=2)
    assert_same(*(fitted(m, X, Y, epochs=2).get_weights() for m in (failed, unbroken)))


@pytest.mark.usefixtures("brief_search")
def test_a_failed_first_fit_or_search_leaves_the_network_untrained(monkeypatch):
    own = network()
    before, model = own.get_weights(), artl.ARTLModel(own, strength=0.1, order=1, power=2)
    for stage in ("search.rounds", "Search._train"), ("result", "FitResult.judged"):
        with monkeypatch.context() as patch:
            fail_after(patch, f"keras_artl.{stage[0]}", stage[1])
            with pytest.raises(Injected):
                fitted(model, X, Y, epochs=2)
        assert_same(own.get_weights(), before)
        assert int(model.optimizer.iterations) == 0
        with pytest.raises(RuntimeError, match="not been fitted"):
            model.predict(GRID)


def test_a_callback_without_its_brackets_is_named(model):
    before = everything(model)
    with pytest.raises(TypeError, match="brackets"):
        model.fit(*OTHER[:2], callbacks=[keras.callbacks.EarlyStopping])
    assert_same(everything(model), before)


def test_ctrl_c_keeps_the_training_so_far_but_never_costs_another_fit(monkeypatch):
    model = fixed()
    spy = keras.callbacks.LambdaCallback()
    for rows, steps in (
        ((X, Y), 3),
        ((X, Y), 6),
        (({"another column": OTHER.x[:, 0]}, OTHER.y), 6),
    ):
        with monkeypatch.context() as patch:
            fail_after(patch, "keras.callbacks", "History.on_epoch_end", 3, KeyboardInterrupt)
            with pytest.raises(KeyboardInterrupt):
                fitted(model, *rows, epochs=9, callbacks=[spy])
        assert int(model.optimizer.iterations) == steps
        np.testing.assert_allclose(model.outliers().expected, model.predict(X), atol=1e-6)


@pytest.mark.parametrize(
    "stage",
    [
        ("keras_artl.saving.format", "unpack"),
        ("keras_artl.result", "FitResult.assembled"),
        ("keras_artl.training.xi", "Xi.restore"),
        ("keras_artl.training.optimizers", "restore"),
        ("keras", "Model.load_weights"),
    ],
)
def test_load_weights(model, other, monkeypatch, tmp_path, stage):
    other.save_weights(tmp_path / "m.weights.h5")
    before = everything(model)
    fail_after(monkeypatch, *stage)
    with pytest.raises((Injected, ValueError)):
        model.load_weights(tmp_path / "m.weights.h5")
    assert_same(everything(model), before)


def test_weights_of_another_network_change_nothing(model, tmp_path):
    wider = fixed(network(keras.layers.Dense(16, "tanh"), keras.layers.Dense(17, "tanh")))
    fitted(wider, OTHER.x, 500 + OTHER.y, epochs=1).save_weights(tmp_path / "m.weights.h5")
    before = everything(model)
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(tmp_path / "m.weights.h5")
    assert_same(everything(model), before)


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize(
    ("method", "name", "stages"),
    [
        ("save", "m.keras", [("keras_artl.saving.format", "pack"), ("keras", "Model.save")]),
        (
            "save_weights",
            "m.weights.h5",
            [("keras_artl.saving.format", "pack"), ("keras_artl.saving.archives", "_seal")],
        ),
        ("export", "1", [("tensorflow", "saved_model.save")]),
    ],
)
def test_writing(model, other, tmp_path, monkeypatch, method, name, stages, existing):
    place = tmp_path / "new" / name
    if existing:
        getattr(other, method)(place)
    before, state = contents(tmp_path), everything(model)
    for stage in stages:
        with monkeypatch.context() as patch:
            fail_after(patch, *stage, error=KeyboardInterrupt)
            with pytest.raises(KeyboardInterrupt):
                getattr(model, method)(place)
        assert contents(tmp_path) == before
    assert_same(everything(model), state)


def test_each_move_of_an_export_can_fail(model, tmp_path, monkeypatch):
    model.export(tmp_path)
    for name in ("variables/variables.index", "fingerprint.pb"):
        (tmp_path / name).write_text("the earlier one")
    before, move = contents(tmp_path), Path.replace

    def break_move(failing):
        count = itertools.count()

        def broken(old, new):
            if next(count) == failing:
                raise OSError("No room")
            return move(old, new)

        monkeypatch.setattr(Path, "replace", broken)
        return count

    # Four files go out, and three come in.
    for failing in range(7):
        break_move(failing)
        with pytest.raises(OSError, match="No room"):
            model.export(tmp_path)
        assert contents(tmp_path) == before
    count = break_move(None)
    model.export(tmp_path)
    assert next(count) == 7
    assert not (tmp_path / "fingerprint.pb").exists()


def test_a_full_disk_is_an_os_error(tmp_path):
    output = run_python(
        """
        import pathlib, resource, signal, sys
        from tests.helpers import contents, dirty_curve, fitted, fixed
        folder, model = pathlib.Path(sys.argv[1]), fitted(fixed(), *dirty_curve()[:2], epochs=1)
        writes = [
            lambda: model.save_weights(folder / "m.weights.h5"),
            lambda: model.save(folder / "m.keras"),
            lambda: model.save(folder / "unzipped", zipped=False),
            lambda: model.export(folder / "1"),
        ]
        for write in writes:
            write()
        before = contents(folder)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        for write in writes:
            try:
                write()
            except OSError:
                print(contents(folder) == before)
    """,
        tmp_path,
    )
    assert output.split() == ["True"] * 4


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.parametrize("start", [0, 0.3, 0.6, 0.9, None])
def test_a_damaged_file_is_named(model, tmp_path, name, start):
    file = tmp_path / name
    (model.save if name == "m.keras" else model.save_weights)(file)
    data, before = bytearray(file.read_bytes()), everything(model)
    if start is None:
        del data[len(data) // 2 :]
    else:
        first = int(start * len(data))
        data[first : first + len(data) // 12] = bytes(len(data) // 12)
    file.write_bytes(data)
    for load in (model.load_weights, artl.load_model):
        with pytest.raises(OSError, match="damaged"):
            load(file)
    assert_same(everything(model), before)
