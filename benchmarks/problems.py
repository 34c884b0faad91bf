"""The problems on which accuracy is measured."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_artl import datasets
from keras_artl.arrays import Array

TABLES = (
    "auto_mpg",
    "real_estate",
    "concrete",
    "energy",
    "yacht",
    "airfoil",
    "kin8nm",
    "power_plant",
)
# The paper's best row (k = 2, scored on the diagonal).
PAPER_BEST = {"checkered": 0.061, "volcano": 0.040, "stripe": 0.119, "plane": 0.007}


class Split(NamedTuple):
    """Training rows, test rows, and how far each training target was moved, in noise sd."""

    x: Array
    y: Array
    test_x: Array
    test_y: Array
    unit: float
    planted: Array
    moved: Array | None = None

    def error(self, predictions: Array) -> float:
        """Returns the test MSE, in `unit`s squared."""
        return float(np.mean((np.ravel(predictions) - self.test_y) ** 2) / self.unit**2)


def surface(name: str, seed: int) -> Split:
    """One of the paper's surfaces, scored against the truth on the whole square."""
    x, y, planted, truth = datasets.paper_problem(name, seed=seed)
    square = datasets.grid(50)
    return Split(x, y, square, truth(square), 1.0, planted, np.abs(y - truth(x)) / 0.2)


def table(
    folder: Path, name: str, seed: int, share: float, kind: datasets.Corruption = "raised"
) -> Split:
    """70% of a table (1,500 rows at most) with spoiled targets; the rest, clean, is the test."""
    data = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
    data = np.random.default_rng(seed).permutation(data)
    train, test = np.split(data, [min(1500, round(0.7 * len(data)))])
    y, planted = datasets.corrupt(train[:, -1], share, kind, seed=seed)
    return Split(train[:, :-1], y, test[:, :-1], test[:, -1], train[:, -1].std(), planted)


class Function(NamedTuple):
    """A function on the unit cube, unless `skewed`, with noise as a share of its spread."""

    rows: int
    features: int
    noise: float
    truth: Callable[[Array], Array]
    skewed: bool = False


def _friedman(x: Array) -> Array:
    return 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]


def _distance(x: Array) -> Array:
    return np.hypot(x[0] - 0.4, x[1] - 0.55)


FUNCTIONS = {
    "fine_detail": Function(1000, 1, 0.05, lambda x: np.sin(15 * x[0]) + np.sin(70 * x[0]) / 3),
    "chirp": Function(1500, 1, 0.1, lambda x: np.sin(45 * x[0] ** 2)),
    "ripples": Function(5000, 2, 0.03, lambda x: np.cos(25 * _distance(x)) / (1 + _distance(x))),
    "jump": Function(500, 1, 0.1, lambda x: np.sin(5 * x[0]) + 2 * (x[0] > 0.6)),
    "terraces": Function(1200, 3, 0.1, lambda x: (x[0] > 0.3) + 2 * (x[1] > 0.7) * x[2]),
    "narrow_peak": Function(
        800, 1, 0.08, lambda x: x[0] + 2 * np.exp(-(((x[0] - 0.4) / 0.015) ** 2))
    ),
    "exponential": Function(600, 2, 0.02, lambda x: np.exp(6 * x[0] + 2 * x[1])),
    "mostly_noise": Function(400, 6, 2.0, lambda x: x[0] - 0.6 * x[1] + 0.3 * x[2]),
    "friedman": Function(500, 10, 0.1, _friedman),
    "three_of_fifty": Function(1500, 50, 0.1, lambda x: np.sin(5 * x[0]) + 3 * x[1] * x[2]),
    "fifty_rows": Function(50, 1, 0.15, lambda x: np.sin(6 * x[0]) + x[0]),
    "ridge": Function(2500, 20, 0.1, lambda x: np.tanh(x.sum(0) - 10) + (x[0] - x[1]) ** 2),
    "skewed": Function(800, 4, 0.1, lambda x: np.log(x[0]) + np.sqrt(x[1]) / (1 + x[2]), True),
    "kinks": Function(700, 4, 0.05, lambda x: np.abs(x[0] - x[1]) + np.maximum(x[2], 0.6)),
}


def function(name: str, seed: int) -> Split:
    """A function with 20% of its targets raised by 3–8 sd, scored against the truth."""
    rows, features, noise, truth, skewed = FUNCTIONS[name]
    random = np.random.default_rng(seed)
    shape = (rows + 4000, features)
    x = random.lognormal(0, 1.3, shape) if skewed else random.uniform(size=shape)
    exact = truth(x.T)
    sd = noise * exact.std()
    y, planted = datasets.corrupt(exact[:rows] + random.normal(0, sd, rows), 0.2, seed=seed)
    moved = np.abs(y - exact[:rows]) / sd
    return Split(x[:rows], y, x[rows:], exact[rows:], exact.std(), planted, moved)


def near_misses(seed: int) -> Split:
    """A wide range of y with little noise; 10% of the targets are off by only 6–30 noise sd."""
    random = np.random.default_rng(seed)
    x = random.uniform(size=(3000, 2))
    exact = 100 * x[:, 0] + 20 * np.sin(4 * x[:, 1])
    planted = random.random(1000) < 0.1
    errors = np.where(planted, random.uniform(6, 30, 1000), random.normal(size=1000))
    y = exact[:1000] + 0.3 * errors
    return Split(x[:1000], y, x[1000:], exact[1000:], exact.std(), planted, np.abs(errors))


def growing_noise(seed: int) -> Split:
    """Noise that grows tenfold along x, with 10% outliers. The test targets are noisy too."""
    random = np.random.default_rng(seed)
    x = random.uniform(size=(7000, 1))
    clean = np.sin(6 * x[:, 0]) + random.normal(0, 0.05 + 0.45 * x[:, 0])
    y, planted = datasets.corrupt(clean[:1000], 0.1, seed=seed)
    return Split(x[:1000], y, x[1000:], clean[1000:], clean.std(), planted)
