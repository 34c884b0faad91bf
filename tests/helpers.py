import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd

import keras_artl as artl

ROOT = Path(__file__).parent.parent
GRID = np.linspace(0.02, 0.98, 200)[:, None]


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    planted: np.ndarray


def wave(x):
    return np.sin(6 * x[:, 0])


def dirty_curve(rows=200, share=0.1, kind="raised", seed=0, noise=0.05):
    random = np.random.default_rng(seed)
    x = random.uniform(size=(rows, 1))
    y, planted = artl.datasets.corrupt(
        wave(x) + random.normal(0, noise, rows), share, kind, seed=seed
    )
    return Curve(x, y, planted)


def mse(predictions, truth):
    return float(np.mean((np.ravel(predictions) - np.ravel(truth)) ** 2))


def curve_error(model):
    return mse(model.predict(GRID), wave(GRID))


def assert_flags(model, planted):
    flagged = model.outliers().mask
    assert flagged[planted].all()
    assert flagged[~planted].mean() < 0.01


def sensor_frame(rows=400, seed=0):
    random = np.random.default_rng(seed)
    hours = np.sort(random.choice(24 * 20, rows, replace=False))
    load, site = random.uniform(size=rows), random.choice(["=1+1", "größe", "$x$"], rows)
    open_, count = random.random(rows) < 0.3, random.integers(0, 9, rows)
    gap = random.random(rows) < 0.15
    truth = np.sin(2 * np.pi * hours / 24) + np.where(gap, 3, 2 * load) + (site == "größe") + open_
    frame = pd.DataFrame(
        {
            "time": pd.Timestamp("2026-03-01", tz="Europe/Berlin") + pd.to_timedelta(hours, "h"),
            "a/b": np.where(gap, np.nan, load),
            "größe": site,
            "=1+1": open_,
            "$x$": pd.array([None if c == 0 else c for c in count], dtype="Int64"),
            "Grade": pd.Categorical(random.integers(1, 4, rows)),
        },
        index=pd.Index([f"r{n}" for n in range(rows)], name="reading"),
    )
    y, _ = artl.datasets.corrupt(truth + random.normal(0, 0.05, rows), 0.1, "sentinel", seed=seed)
    return frame, pd.Series(y, frame.index), truth


def network(*layers, features=1, outputs=1, activation="tanh"):
    keras.utils.set_random_seed(0)
    hidden = layers or [keras.layers.Dense(16, activation), keras.layers.Dense(16, activation)]
    return keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(outputs)])


def fixed(*args, **kwargs):
    return artl.ARTLModel(*args, **{"strength": 1e-4, "keep": 0.88, "seed": 0, **kwargs})


def fitted(model, *args, **kwargs):
    model.fit(*args, **{"verbose": 0, **kwargs})
    return model


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **{"cwd": ROOT, **pipes, **options})


def finish(process, seconds=150):
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == 0, errors[-4000:]
    return output


def read_line(process, seconds):
    timer = threading.Timer(seconds, process.kill)
    timer.start()
    try:
        return process.stdout.readline()
    finally:
        timer.cancel()


def run_python(code, *arguments, **options):
    return finish(start_python(code, *arguments, **options))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def contents(folder):
    return {entry: entry.is_file() and entry.read_bytes() for entry in folder.rglob("*")}
