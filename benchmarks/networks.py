"""Trains four kinds of Keras network on wrong labels, in stock Keras and in `ARTLModel`.

python -m benchmarks.networks [NAME ...] [--seeds 421 422 423]
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
from keras import layers
from sklearn.datasets import load_digits

import keras_artl as artl
from benchmarks.tables import cached, show

LOSSES, SHARES = ("mse", "mae", "huber"), (0.0, 0.2, 0.4)


class Problem(NamedTuple):
    """The first `training` rows are for training. `y` holds the right labels."""

    x: Any
    y: np.ndarray
    training: int
    network: Callable[[], keras.Model]


def rows(x: Any, which: Any) -> Any:
    return keras.tree.map_structure(lambda part: part[which], x)


def digits(random: np.random.Generator) -> Problem:
    """The value of a handwritten digit."""
    data, order = load_digits(), random.permutation(1797)

    def network() -> keras.Model:
        stages = [layers.Conv2D(n, 3, activation="relu", padding="same") for n in (16, 32)]
        head = [layers.MaxPooling2D(), layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(1)]
        return keras.Sequential([keras.Input((8, 8, 1)), layers.Rescaling(1 / 16), *stages, *head])

    images = data.images[order, ..., None].astype(np.uint8)
    return Problem(images, data.target[order].astype(float), 1400, network)


def ellipses(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns noisy 24 × 24 pictures, with each ellipse's centre, two radii and brightness."""
    facts = random.uniform([9, 9, 3, 3, 120], [15, 15, 8, 8, 220], (count, 5))
    u, v, a, b, light = facts.T[..., None, None]
    across, down = np.meshgrid(np.arange(24), np.arange(24))
    inside = 1 / (1 + np.exp(np.minimum(8 * (np.hypot((across - u) / a, (down - v) / b) - 1), 30)))
    pixels = 20 + light * inside + random.normal(0, 15, inside.shape)
    return np.clip(pixels, 0, 255).astype(np.uint8)[..., None], facts


@functools.cache
def trained_base() -> keras.Model:
    """Returns a frozen network that has learned to describe other ellipses."""
    keras.utils.set_random_seed(0)
    stages = [layers.Conv2D(n, 3, 2, activation="relu") for n in (8, 16)]
    top = [layers.Flatten(), layers.Dense(64, "relu")]
    base = keras.Sequential([keras.Input((24, 24, 1)), layers.Rescaling(1 / 255), *stages, *top])
    images, facts = ellipses(np.random.default_rng(0), 6000)
    whole = keras.Sequential([base, layers.Dense(5)])
    whole.compile("adam", "mse")
    whole.fit(images, (facts - facts.mean(0)) / facts.std(0), epochs=8, verbose=0)
    base.trainable = False
    return base


def frozen_base(random: np.random.Generator) -> Problem:
    """An ellipse's area, by a new head on a frozen base."""
    (images, facts), base = ellipses(random, 4000), trained_base()
    area = np.pi * facts[:, 2] * facts[:, 3] + random.normal(0, 3, 4000)

    def network() -> keras.Model:
        return keras.Sequential([base, layers.Dense(32, "relu"), layers.Dense(1)])

    return Problem(images, area, 3000, network)


def sequences(random: np.random.Generator) -> Problem:
    """The frequency of a damped, noisy wave."""
    frequency, phase, decay = random.uniform([0.3, 0, 0], [1.5, 6.3, 0.1], (3000, 3)).T[..., None]
    steps = np.arange(16)
    waves = np.exp(-decay * steps) * np.sin(frequency * steps + phase)
    x = (waves + random.normal(0, 0.15, waves.shape))[..., None].astype(np.float32)

    def network() -> keras.Model:
        return keras.Sequential([keras.Input((16, 1)), layers.GRU(24), layers.Dense(1)])

    return Problem(x, 100 * frequency[:, 0], 2000, network)


def ids(random: np.random.Generator) -> Problem:
    """A shop's sales, from its id and five numbers."""
    shop, numbers = random.integers(150, size=6000), random.normal(size=(6000, 5))
    level, slope = random.normal(size=(2, 150))
    y = level[shop] + 0.5 * slope[shop] * numbers[:, 0] + np.sin(2 * numbers[:, 1]) + numbers[:, 2]

    def network() -> keras.Model:
        inputs = {
            "shop": keras.Input((), dtype="int32", name="shop"),
            "numbers": keras.Input((5,), name="numbers"),
        }
        hidden = layers.Concatenate()([layers.Embedding(150, 8)(inputs["shop"]), inputs["numbers"]])
        for _ in range(2):
            hidden = layers.Dense(64, "relu")(hidden)
        return keras.Model(inputs, layers.Dense(1)(hidden))

    x = {"shop": shop, "numbers": numbers.astype(np.float32)}
    return Problem(x, 50 + 10 * (y + random.normal(0, 0.2, 6000)), 4500, network)


PROBLEMS = {make.__name__: make for make in (digits, frozen_base, sequences, ids)}


class Split(NamedTuple):
    x: Any
    y: np.ndarray
    truth: np.ndarray
    test_x: Any
    test_y: np.ndarray
    network: keras.Model


def split(name: str, share: float, seed: int) -> Split:
    """Replaces a `share` of the training labels by uniform draws from the labels' range."""
    random = np.random.default_rng(seed)
    x, y, count, network = PROBLEMS[name](random)
    dirty = np.where(random.random(len(y)) < share, random.uniform(y.min(), y.max(), len(y)), y)
    keras.utils.set_random_seed(seed)
    first, rest = slice(count), slice(count, None)
    return Split(rows(x, first), dirty[first], y[first], rows(x, rest), y[rest], network())


def stock(name: str, share: float, seed: int, loss: str, informed: bool) -> dict[str, float]:
    """Adam on standardised labels, stopped early. An `informed` fit gets the good rows alone."""
    data = split(name, share, seed)
    kept = (data.y == data.truth) | (not informed)
    centre, scale, start = data.y[kept].mean(), data.y[kept].std(), time.process_time()
    data.network.compile("adam", loss)
    stop = keras.callbacks.EarlyStopping(patience=10, restore_best_weights=True)
    options = {"epochs": 200, "validation_split": 0.1, "callbacks": [stop], "verbose": 0}
    data.network.fit(rows(data.x, kept), (data.y[kept] - centre) / scale, **options)
    seconds = time.process_time() - start
    predictions = centre + scale * data.network.predict(data.test_x, verbose=0)[:, 0]
    return {"mse": np.mean((predictions - data.test_y) ** 2), "seconds": seconds}


def wrapped(name: str, share: float, seed: int) -> dict[str, float]:
    data, start = split(name, share, seed), time.process_time()
    model = artl.ARTLModel(data.network, seed=seed)
    model.fit(data.x, data.y, verbose=0)
    seconds, flagged = time.process_time() - start, model.outliers().mask

    def error(which: slice) -> float:
        return np.mean((model.predict(rows(data.test_x, which))[:, 0] - data.test_y[which]) ** 2)

    mse, (lower, upper) = error(slice(None)), map(np.ravel, model.predict_interval(data.test_x))
    far = np.abs(data.y - data.truth) > 5 * np.sqrt(mse)
    # Half the test rows are a new month, with as many wrong labels.
    new, rest, random = slice(0, None, 2), slice(1, None, 2), np.random.default_rng(seed)
    labels, before = data.test_y[new], error(rest)
    draws = random.uniform(labels.min(), labels.max(), len(labels))
    model.optimizer.learning_rate = 1e-5
    dirty = np.where(random.random(len(labels)) < share, draws, labels)
    model.fit(rows(data.test_x, new), dirty, epochs=2, verbose=0)
    return {
        "mse": mse,
        "seconds": seconds,
        "found": flagged[far].mean() if far.any() else np.nan,
        "good rows flagged": flagged[data.y == data.truth].mean(),
        "covered": np.mean((lower <= data.test_y) & (data.test_y <= upper)),
        "moved": abs(error(rest) / before - 1),
    }


def line(name: str, share: float, seeds: list[int]) -> tuple[Any, ...]:
    def mean(function: Any, *arguments: Any) -> pd.Series:
        return pd.DataFrame([cached(function, name, share, s, *arguments) for s in seeds]).mean()

    ours, peers = mean(wrapped), {loss: mean(stock, loss, False) for loss in LOSSES}
    best = min(peers, key=lambda loss: peers[loss]["mse"])
    informed = mean(stock, "mse", True) if share else peers["mse"]
    errors = ours["mse"] / peers[best]["mse"], best, ours["mse"] / informed["mse"]
    flags = ours[["found", "good rows flagged", "covered"]]
    slower = ours["seconds"] / peers[best]["seconds"]
    return name, f"{share:.0%}", *errors, *flags, slower, ours["moved"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[421, 422, 423])
    given = parser.parse_args()
    head = ["Problem", "Wrong", "MSE / best peer", "That peer", "MSE / good rows alone"]
    head += ["Far labels found", "Good rows flagged", "90% interval covers", "Time / that peer"]
    lines = [line(name, share, given.seeds) for name in given.names for share in SHARES]
    show([*head, "Fine-tuning moves MSE by"], lines)
