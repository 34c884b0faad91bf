"""Measures training on streams: memory and speed on a large one, and quality on two workers.

python -m benchmarks.streams large [--gigabytes 20] [--seeds 421 422 423]
python -m benchmarks.streams workers [--seeds 421 422 423]
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_artl as artl
from benchmarks import networks
from benchmarks.tables import show

BATCH, SHAPE = 128, (32, 32, 3)


def generated(gigabytes: float) -> tf.data.Dataset:
    """Noise whose label is its brightness. A fifth of the labels are replaced."""

    def batch(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        level, coin, draw = tf.unstack(tf.random.stateless_uniform([3, BATCH], [number, 0]))
        pixels = tf.random.stateless_uniform([BATCH, *SHAPE], [number, 1])
        return pixels + level[:, None, None, None], tf.where(coin < 0.2, draw, level)

    return tf.data.Dataset.range(int(gigabytes * 1e9 / (4 * BATCH * np.prod(SHAPE)))).map(batch)


def one_pass(kind: str, gigabytes: str, seed: str) -> list[float]:
    """Returns rows a second, the MB added after a quarter and at the end, and the test RMSE."""
    keras.utils.set_random_seed(int(seed))
    data, peaks = generated(float(gigabytes)), []
    stages = [layers.Conv2D(8, 4, 4, activation="relu"), layers.Flatten(), layers.Dense(1)]
    model = keras.Sequential([keras.Input(SHAPE), *stages])
    if kind == "stock":
        model.compile("adam", "mae")
    else:
        model = artl.ARTLModel(model)

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before, start, quarter = peak(), time.perf_counter(), len(data) // 4

    def note(number: tf.Tensor, batch: Any) -> Any:
        tf.cond(
            number == quarter,
            lambda: tf.numpy_function(lambda: peaks.append(peak()), [], []),
            tf.no_op,
        )
        return batch

    model.fit(data.enumerate().map(note), epochs=1, verbose=0)
    speed, levels = len(data) * BATCH / (time.perf_counter() - start), np.linspace(0, 1, 200)
    x = np.random.default_rng(0).random((200, *SHAPE)) + levels[:, None, None, None]
    error = np.sqrt(np.mean((model.predict(x, verbose=0)[:, 0] - levels) ** 2))
    return [speed, peaks[0] - before, peak() - before, error]


def shards(number: str, seed: str) -> list[float]:
    """Returns the test MSE. Worker 0's half is 60% wrong, and `number` "all" reads both halves."""
    strategy = tf.distribute.get_strategy()
    if number != "all":
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        data = networks.split("ids", 0.6, int(seed))
        model = artl.ARTLModel(data.network, seed=0)
    place = np.arange(len(data.y))
    y = np.where(place % 2 == 0, data.y, data.truth)
    own = place if number == "all" else place[int(number) :: 2]
    rows = tf.data.Dataset.from_tensor_slices((networks.rows(data.x, own), y[own]))
    size = 32 // strategy.num_replicas_in_sync
    stream = rows.shuffle(len(own)).repeat().batch(size)
    model.fit(stream, epochs=25, steps_per_epoch=len(own) // size, verbose=0)
    return [np.mean((model.predict(data.test_x)[:, 0] - data.test_y) ** 2)]


def run(*calls: tuple[Any, ...]) -> list[list[float]]:
    """Runs each call in a process of its own. Several form a cluster on 127.0.0.1."""
    ports = [socket.create_server(("127.0.0.1", 0)) for _ in calls]
    cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]}
    processes = []
    for number, (port, call) in enumerate(zip(ports, calls, strict=True)):
        port.close()
        task = {"cluster": cluster, "task": {"type": "worker", "index": number}}
        env = {**os.environ, "TF_CONFIG": json.dumps(task), "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "benchmarks.streams", *map(str, call)]
        processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
    return [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["large", "workers", "one_pass", "shards"])
    parser.add_argument("arguments", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--gigabytes", type=float, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[421, 422, 423])
    given = parser.parse_args()
    if given.case == "large":
        lines = [
            (kind, *run(("one_pass", kind, given.gigabytes, seed))[0])
            for seed in given.seeds
            for kind in ("stock", "keras_artl")
        ]
        show(["", "Rows a second", "MB added after a quarter", "At the end", "Test RMSE"], lines)
    elif given.case == "workers":
        errors = [
            (s, *run(("shards", "all", s))[0], *run(("shards", 0, s), ("shards", 1, s))[0])
            for s in given.seeds
        ]
        show(["Seed", "Test MSE, one process", "Two workers"], errors)
    else:
        print(json.dumps(globals()[given.case](*given.arguments), default=float))
