"""The paper's nine methods, as its authors run them. Each returns a function that predicts."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from sklearn.linear_model import HuberRegressor, RANSACRegressor
from sklearn.svm import SVR

import keras_artl as artl

type Predict = Callable[[np.ndarray], Any]


class Plan(NamedTuple):
    quick: bool
    output: Path
    tables: Path | None

    @property
    def steps(self) -> int:
        return 50 if self.quick else 5000

    @property
    def trials(self) -> range:
        return range(1 if self.quick else 5)


class Trial(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    seed: int
    steps: int
    keep: float = 0.9


def network(trial: Trial, decay: float = 0.0) -> keras.Model:
    """The network of the authors' notebooks, with PyTorch's default weights."""
    ridge = keras.regularizers.L2(decay) if decay else None
    stages = [(100, "sigmoid")] * 4 + [(1, None)]
    layers = [keras.layers.Dense(*stage, kernel_regularizer=ridge) for stage in stages]
    model = keras.Sequential([keras.Input(trial.x.shape[1:]), *layers])
    random = np.random.default_rng(trial.seed)
    for layer in layers:
        bound = layer.kernel.shape[0] ** -0.5
        layer.set_weights([random.uniform(-bound, bound, weight.shape) for weight in layer.weights])
    return model


def adam() -> keras.optimizers.Optimizer:
    return keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.01, 1000, 0.5, True))


def under_loss(loss: Any, trial: Trial, decay: float = 0.0) -> keras.Model:
    model = network(trial, decay)
    model.compile(adam(), loss, steps_per_execution=10)
    return train(model, trial)


def train(model: keras.Model, trial: Trial) -> keras.Model:
    batch = trial.x.astype("float32"), trial.y[:, None].astype("float32")
    model.fit(tf.data.Dataset.from_tensors(batch).repeat(trial.steps), shuffle=False, verbose=0)
    return model


def tukey(y: tf.Tensor, prediction: tf.Tensor) -> tf.Tensor:
    c = 4.685
    return c**2 / 6 * (1 - tf.nn.relu(1 - ((y - prediction) / c) ** 2) ** 3)


def label_noise(trial: Trial) -> Predict:
    return under_loss("mse", trial._replace(y=0.9 * trial.y + 0.1 * trial.y.mean()))


def network_ransac(trial: Trial, broadcast: bool = False) -> tuple[Predict, np.ndarray]:
    """Also returns the kept rows. To `broadcast` is to compare each output with every target."""
    model = under_loss("mse", trial._replace(steps=trial.steps // 5))
    best = np.argsort(np.abs(trial.y - np.ravel(model(trial.x))))[: len(trial.y) * 9 // 10]
    # The mean square over all pairs has the gradient of the distance from the mean target.
    y = np.full(len(best), trial.y[best].mean()) if broadcast else trial.y[best]
    return train(model, trial._replace(x=trial.x[best], y=y)), best


def published_artl(trial: Trial, zero_xi: bool = True, **changes: Any) -> artl.ARTLModel:
    """Ten points a step along each of two axes are twenty of ours, which take one axis each."""
    settings = {"strength": 0.01, "keep": trial.keep, "order": 2, "samples": 20, **changes}
    model = artl.ARTLModel(
        network(trial), standardize=False, trainable_xi=True, seed=trial.seed, **settings
    )
    model.compile(adam())
    if zero_xi:  # As the authors start it. `fit` would start it at its minimiser.
        model.fit(trial.x, trial.y, batch_size=len(trial.y), epochs=0, verbose=0)
        model.xi.assign(np.zeros(model.xi.shape))
    model.fit(trial.x, trial.y, batch_size=len(trial.y), epochs=trial.steps, verbose=0)
    return model


def default(trial: Trial) -> Predict:
    model = artl.ARTLModel(seed=trial.seed)
    model.fit(trial.x, trial.y, verbose=0)
    return model


METHODS: dict[str, Callable[[Trial], Predict]] = {
    "Linear, Huber": lambda t: HuberRegressor(max_iter=1000).fit(t.x, t.y).predict,
    "Linear, RANSAC": lambda t: RANSACRegressor(random_state=t.seed).fit(t.x, t.y).predict,
    "SVR, RBF": lambda t: SVR().fit(t.x, t.y).predict,
    "Network, Huber": partial(under_loss, keras.losses.Huber(1.0)),
    "Network, Tukey": partial(under_loss, tukey),
    "Network, label noise": label_noise,
    "Network, RANSAC": lambda t: network_ransac(t)[0],
    "ARTL, k = 1": partial(published_artl, order=1),
    "ARTL, k = 2": published_artl,
    "keras_artl default": default,
}


def error(predict: Predict, x: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean((np.ravel(predict(x)) - truth) ** 2))


def show(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(cells), "|")
    print(flush=True)
