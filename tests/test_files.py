"""Writing a model harms no other file."""

import os

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import GRID, contents, dirty_curve, fitted, fixed


@pytest.fixture(scope="module")
def model():
    return fitted(fixed(), *dirty_curve(20)[:2], epochs=1)


def served(folder):
    loaded = tf.saved_model.load(str(folder))
    return loaded.signatures["serving_default"](x=tf.constant(GRID))["prediction"]


@pytest.mark.parametrize("relative", [False, True])
def test_an_export_touches_nothing_else_in_its_folder(model, tmp_path, monkeypatch, relative):
    for name in ("assets/logo.png", "variables/notes.txt", "assets.extra/warmup", "train.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to("train.py")
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        model.export("." if relative else tmp_path)
        assert before.items() <= contents(tmp_path).items()
    assert os.path.samefile(os.getcwd(), tmp_path)
    assert (tmp_path / "link").is_symlink()
    assert not list(tmp_path.glob(".saving*"))
    np.testing.assert_allclose(served(tmp_path), model.predict(GRID))


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.index", "variables"])
def test_an_export_refuses_to_replace_what_is_not_an_export(model, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises((FileExistsError, NotADirectoryError), match=name):
        model.export(tmp_path)
    assert contents(tmp_path) == before


def test_an_export_does_not_write_through_a_link_into_another_version(model, tmp_path):
    model.export(tmp_path / "1")
    (tmp_path / "2").mkdir()
    for name in ("saved_model.pb", "variables"):
        (tmp_path / "2" / name).symlink_to(tmp_path / "1" / name)
    with pytest.raises(FileExistsError, match="in the way"):
        model.export(tmp_path / "2")


@pytest.mark.parametrize("path", ["", "gs://bucket/m/1"])
def test_an_export_needs_a_local_path(model, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="local path"):
        model.export(path)
    assert not contents(tmp_path)


def test_a_read_only_file_is_not_replaced(model, tmp_path):
    (tmp_path / "m.keras").write_text("mine")
    (tmp_path / "m.keras").chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        model.save(tmp_path / "m.keras")
    assert (tmp_path / "m.keras").read_text() == "mine"
