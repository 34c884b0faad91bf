"""Times each interface against its yardstick, and prints one table.

    python -m benchmarks.speed TABLES_FOLDER [CASE ...] [--runs 3]

Both sides of a ratio are measured in the same process. Run it on an idle machine.
"""

import argparse
import functools
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import keras
import keras_tuner
import lightgbm
import numpy as np
import pandas as pd
import tensorflow as tf

import keras_artl as artl
from benchmarks import bare_loop, peers, problems
from benchmarks.tables import show
from keras_artl.search import trials
from keras_artl.sklearn import ARTLRegressor
from keras_artl.training import step


class Line(NamedTuple):
    """One run of a case. `units` has a word for each of our figures, or one for all."""

    case: str
    ours: Any
    theirs: float = np.nan
    units: str = "s"


type Lines = Iterator[Line]


def seconds(work: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def summary(runs: tuple[Line, ...]) -> list[str]:
    """Returns the medians, and the highest ratio or else our highest figures."""
    ours, theirs = np.reshape([r.ours for r in runs], (len(runs), -1)), [r.theirs for r in runs]

    def text(values: Any) -> str:
        pairs = zip(np.ravel(values), itertools.cycle(runs[0].units.split() or [""]))
        return "; ".join(f"{value:.3g} {unit}" for value, unit in pairs if not np.isnan(value))

    cells, ratios = [text(np.median(own, axis=0)) for own in (ours, theirs)], ours[:, 0] / theirs
    if np.isnan(ratios).all():
        return [runs[0].case, *cells, "", text(ours.max(axis=0))]
    return [runs[0].case, *cells, f"{np.median(ratios):.3g}", f"{ratios.max():.3g}"]


def perceptron(features: int, widths: list[int], activation: str) -> keras.Model:
    hidden = [keras.layers.Dense(width, activation) for width in widths]
    return keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(1)])


def stock(network: keras.Model, **options: Any) -> keras.Model:
    network.compile("adam", "mse", **options)
    return network


def smooth(rows: int, features: int = 20, seed: int = 0) -> tuple[Any, Any, Any]:
    """Returns float32 features, targets with 10% outliers, and the truth."""
    random = np.random.default_rng(seed)
    x = random.random((rows, features), np.float32)
    truth = np.sin(4 * x[:, 0] * x[:, 1]) + np.tanh(x[:, 2:8].sum(1) - 3) + (x[:, 8] - x[:, 9]) ** 2
    return x, artl.datasets.corrupt(truth + random.normal(0, 0.1, rows), seed=seed)[0], truth


def paper(_: Path) -> Lines:
    x, y, *_ = artl.datasets.paper_problem("checkered", seed=0)

    def network() -> keras.Model:
        return perceptron(2, [100] * 3, "sigmoid")

    model = artl.ARTLModel(network(), strength=0.01, keep=0.9, samples=20, standardize=False)
    model.fit(x, y, epochs=10, batch_size=100, verbose=0)
    pairs = [
        (
            seconds(model.fit, x, y, epochs=5000, batch_size=100, verbose=0) / 5,
            bare_loop.seconds_per_step(x, y) * 1e3,
        )
        for _ in range(5)
    ]
    yield Line("The paper's step through `fit` / the bare loop", *np.median(pairs, axis=0), "ms")

    def epoch(fitted: keras.Model, epochs: int) -> float:
        options = {"batch_size": 100, "validation_data": (x, y), "verbose": 0}
        fitted.fit(x, y, epochs=2, **options)
        stop = keras.callbacks.EarlyStopping(patience=epochs)
        return seconds(fitted.fit, x, y, epochs=epochs, callbacks=[stop], **options) / epochs * 1e3

    plain = stock(network())
    yield Line(
        "An epoch with `EarlyStopping` and validation / stock Keras",
        epoch(model, 1000),
        epoch(plain, 100),
        "ms",
    )


def tables(folder: Path) -> Lines:
    splits = [problems.table(folder, name, 101, 0.1) for name in problems.TABLES]
    ours = [seconds(artl.ARTLModel().fit, s.x, s.y, verbose=0) for s in splits]
    theirs = [sum(seconds(peers.predict, p, s) for p in ("lightgbm", "svr")) for s in splits]
    yield Line(
        "Default fit, mean of the eight tables / tuning both peers",
        np.mean(ours),
        np.mean(theirs),
        "s",
    )
    worst = np.argmax(np.divide(ours, theirs))
    yield Line(
        f"The same on its worst table, `{problems.TABLES[worst]}`", ours[worst], theirs[worst], "s"
    )
    with mock.patch.object(step, "descend", wraps=step.descend) as traced:
        artl.ARTLModel().fit(splits[-1].x, -splits[-1].y, verbose=0)
    yield Line("Steps traced by another default fit of that shape", traced.call_count, units="")


def million(_: Path) -> Lines:
    x, y, _ = smooth(1_000_000)
    for epochs in (1, 10):
        options = {"batch_size": 1024, "epochs": epochs, "verbose": 0}
        ours = artl.ARTLModel(perceptron(20, [64, 64], "silu"), strength=1e-4, keep=0.88)
        theirs = stock(perceptron(20, [64, 64], "silu"))
        times = [seconds(model.fit, x, y, **options) for model in (ours, theirs)]
        yield Line(
            f"Fixed λ and h, 1,000,000 × 20, {epochs} epoch(s), all in / stock Keras", *times, "s"
        )


def million_default(_: Path) -> Lines:
    (x, y, _), (test, _, truth) = smooth(1_000_000), smooth(20_000, seed=1)
    model = artl.ARTLModel()
    spent = seconds(model.fit, x, y, verbose=0)
    deadline = time.perf_counter() + spent

    def stop(progress: Any) -> None:
        if time.perf_counter() > deadline:
            raise lightgbm.callback.EarlyStopException(progress.iteration, [])

    settings = {"objective": "l1", "num_leaves": 127, "verbose": -1}
    trees = lightgbm.train(settings, lightgbm.Dataset(x, y), 100_000, callbacks=[stop])
    errors = [np.mean((m.predict(test).ravel() - truth) ** 2) for m in (model, trees)]
    yield Line("Default fit, 1,000,000 × 20", spent)
    yield Line("Its error / LightGBM L1 given the same time", *errors, "MSE")


def measure_size(rows: int, settings: dict[str, Any], options: dict[str, Any]) -> None:
    """Prints a fit's seconds, and its peak memory beyond TensorFlow and the data, over the data."""
    artl.ARTLModel(strength=1e-4, keep=0.88).fit(*smooth(1000)[:2], epochs=1, verbose=0)
    x, y = smooth(rows)[:2]
    before = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    spent = seconds(artl.ARTLModel(**settings).fit, x, y, verbose=0, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([spent, (peak - before) / (x.nbytes + y.nbytes)]))


def scaling(_: Path) -> Lines:
    def run(*arguments: Any) -> list[float]:
        code = f"from benchmarks.speed import measure_size; measure_size{arguments}"
        return json.loads(
            subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
        )

    fixed = ({"strength": 1e-4, "keep": 0.88}, {"epochs": 2, "batch_size": 1024})
    for name, how in (("Fixed λ and h, two epochs", fixed), ("Default fit", ({}, {}))):
        (small, _), (large, memory) = (run(rows, *how) for rows in (10**6, 10**7))
        yield Line(f"{name}: 10,000,000 rows / 1,000,000", large, small, "s")
        yield Line(f"{name}: extra memory at 10,000,000 rows / the float32 data", memory, units="×")


def features(_: Path) -> Lines:
    def per_step(model: keras.Model, width: int) -> float:
        x, y, _ = smooth(12_800, width)
        times = [seconds(model.fit, x, y, 128, epochs, verbose=0) for epochs in (1, 1, 41)]
        return (times[2] - times[1]) / 4

    def alone(width: int) -> float:
        """Squared loss and Adam in one graph loop, with no input pipeline to hide the cost."""
        network, optimizer = perceptron(width, [64, 64], "silu"), keras.optimizers.Adam()
        x, y = (tf.constant(array, tf.float32) for array in smooth(12_800, width)[:2])
        optimizer.build(network.trainable_variables)

        @tf.function
        def run() -> None:
            for _ in tf.range(4000):
                rows = tf.random.uniform([128], 0, len(x), tf.int32)
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(
                        (network(tf.gather(x, rows))[:, 0] - tf.gather(y, rows)) ** 2
                    )
                optimizer.apply(tape.gradient(loss, network.trainable_variables))

        return [seconds(run) for _ in range(2)][1] / 4

    def both(width: int) -> list[float]:
        own, plain = (perceptron(width, [64, 64], "silu") for _ in range(2))
        models = (
            artl.ARTLModel(own, strength=1e-4, keep=0.88),
            stock(plain, steps_per_execution=100),
        )
        return [*(per_step(model, width) for model in models), alone(width)]

    ours, keras_fit, graph = np.divide(both(500), both(10))
    yield Line("Growth of a step from 10 to 500 features / the network alone", ours, graph, "×")
    yield Line("The same / stock `fit`, input pipeline included", ours, keras_fit, "×")


def interfaces(_: Path) -> Lines:
    x, y, _ = smooth(1000, 10)
    many, many_y, _ = smooth(1_000_000, 10)
    estimator = ARTLRegressor().fit(pd.DataFrame(x).add_prefix("x"), y)
    model, plain = estimator.model_, perceptron(10, [32] * 3, "silu")
    frame = pd.DataFrame(many).add_prefix("x")

    def each(work: Callable[[], Any], repeats: int) -> float:
        work()
        return float(np.median([seconds(work) for _ in range(repeats)]) * 1e3)

    one = each(lambda: plain.predict(x[:1], verbose=0), 30)
    yield Line(
        "`predict`, one row / stock `predict`", each(lambda: model.predict(x[:1]), 200), one, "ms"
    )
    with tempfile.TemporaryDirectory() as folder:
        yield Line("`save`", seconds(model.save, f"{folder}/m.keras"))
        yield Line("`export`", seconds(model.export, f"{folder}/1"))
        loaded = tf.saved_model.load(f"{folder}/1")
    columns = {name: tf.constant(frame[name], tf.float64) for name in frame}
    calls = {
        "`predict` on a frame": lambda n: model.predict(frame[:n]),
        "`predict_interval`": lambda n: model.predict_interval(many[:n]),
        "`outliers(x, y)`": lambda n: model.outliers(many[:n], many_y[:n]),
        "`evaluate`": lambda n: model.evaluate(many[:n], many_y[:n], verbose=0),
        "`ARTLRegressor.predict`": lambda n: estimator.predict(frame[:n]),
    }
    for name, call in calls.items():
        small, large = each(lambda call=call: call(1), 20), seconds(call, len(many))
        yield Line(f"{name}: one row; 1,000,000 rows", (small, large), units="ms s")
    times = [each(lambda n=n: model.explain(many[:n]), 3) for n in (1, 10_000)]
    yield Line("`explain`: one row; 10,000 rows", times, units="ms")
    observed = {"observed": tf.constant(many_y[:, None])}
    for name, inputs in (("serving_default", columns), ("check", columns | observed)):
        requests = [{key: column[:n] for key, column in inputs.items()} for n in (1, 1000)]
        times = [each(functools.partial(loaded.signatures[name], **r), 20) for r in requests]
        yield Line(f"The export's `{name}`: one row; 1,000 rows", times, units="ms")


def trial(folder: Path) -> Lines:
    split = problems.table(folder, "concrete", 101, 0.1)
    for name, build in (("built-in", None), ("user's", lambda _: perceptron(8, [32, 32], "silu"))):
        hypermodel, hp = artl.ARTLHyperModel(build), keras_tuner.HyperParameters()
        times = [
            seconds(hypermodel.fit, hp, hypermodel.build(hp), split.x, split.y) for _ in range(3)
        ]
        separate = 0.0
        for fold in range(5):
            rows = np.arange(len(split.y)) % 5 != fold
            model = artl.ARTLModel(build and build(hp), strength=1e-4, keep=0.9)
            separate += seconds(model.fit, split.x[rows], split.y[rows], verbose=0)
        yield Line(
            f"A five-fold trial with its final fit, {name} network / five fits",
            np.mean(times[1:]),
            separate,
            "s",
        )


def sizes(_: Path) -> Lines:
    def frame(rows: int, columns: int, levels: int = 0) -> tuple[pd.DataFrame, Any]:
        x, y, _ = smooth(rows, max(columns, 10))
        table, random = pd.DataFrame(x[:, :columns]).add_prefix("x"), np.random.default_rng(0)
        if not levels:
            return table, y
        codes = random.integers(levels, size=rows)
        return table.assign(c=pd.Categorical(codes)), y + random.normal(0, 0.3, levels)[codes]

    def tune(x: pd.DataFrame, y: Any, verbose: int) -> None:
        hypermodel, hp = artl.ARTLHyperModel(), keras_tuner.HyperParameters()
        hypermodel.fit(hp, hypermodel.build(hp), x, y)

    def cold(fit: Callable[..., Any], *data: Any, **options: Any) -> float:
        trials._shared.cache_clear()
        return seconds(fit, *data, **options)

    for rows, columns in ((100, 2), (1000, 20), (10_000, 200), (100_000, 20), (2000, 2000)):
        data = frame(rows, columns)
        times = [cold(artl.ARTLModel().fit, *data, verbose=0), cold(ARTLRegressor().fit, *data)]
        times.append(cold(tune, *data, verbose=0))
        yield Line(f"{rows:,} × {columns:,}: `ARTLModel`; `ARTLRegressor`; a first trial", times)
    times = [cold(artl.ARTLModel().fit, *frame(20_000, 10, n), verbose=0) for n in (3000, 300)]
    yield Line("Default fit, 20,000 rows: a column of 3,000 levels / of 300", *times, "s")


CASES = {
    f.__name__: f
    for f in (paper, tables, sizes, million, million_default, scaling, features, interfaces, trial)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {list(CASES)}")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    runs = [
        [line for case in arguments.cases for line in CASES[case](arguments.tables)]
        for _ in range(arguments.runs)
    ]
    head = ["Case", "keras_artl", "Yardstick", "Ratio", "Worst run"]
    show(head, map(summary, zip(*runs, strict=True)))
