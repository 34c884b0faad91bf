import gc
import os

# The networks here are tiny, and the tests already run in two processes.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")

import hypothesis
import pytest

import keras_artl as artl
from tests.helpers import dirty_curve, sensor_frame

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _spare_the_collector():
    """Every full collection would otherwise walk the graphs that earlier tests have kept."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def brief_search(monkeypatch):
    """Every round of a search runs, for a few steps. For tests that need no close fit."""
    monkeypatch.setattr("keras_artl.search.rounds.effort_for", lambda _: 0.05)


@pytest.fixture(scope="session")
def curve():
    return dirty_curve()


@pytest.fixture(scope="session")
def automatic(curve):
    """A default fit. Tests must not change it."""
    model = artl.ARTLModel(seed=0)
    model.fit(curve.x, curve.y, verbose=0)
    return model


@pytest.fixture(scope="session")
def on_frame():
    """A default fit on a frame of every kind of column. Tests must not change it."""
    frame, y, truth = sensor_frame()
    model = artl.ARTLModel(seed=0)
    model.fit(frame, y, verbose=0)
    return model, frame, y, truth


QUICK = ("trimming", "variation", "sgsd", "files", "noise_model", "inputs", "columns")


def pytest_collection_modifyitems(items):
    """Marks the subset to run while working: mathematics, inputs and the basics of a fit."""
    for item in items:
        searches = {"automatic", "on_frame"} & set(getattr(item, "fixturenames", ()))
        listed = item.path.stem.removeprefix("test_") in QUICK or "match_stock_keras" in item.name
        if listed and not searches:
            item.add_marker(pytest.mark.quick)
