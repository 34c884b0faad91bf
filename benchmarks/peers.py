"""The regressors that keras_artl is compared with. Each returns its test predictions."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from cleanlab.regression.learn import CleanLearning
from lightgbm import LGBMRegressor
from scipy.stats import median_abs_deviation
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import HuberRegressor
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.svm import SVR

from benchmarks.problems import Split
from keras_artl.arrays import Array


def _tuned(estimator: Any, grid: dict[str, list[Any]], x: Array, y: Array) -> Any:
    folds = KFold(5, shuffle=True, random_state=0)
    return GridSearchCV(estimator, grid, scoring="neg_mean_absolute_error", cv=folds).fit(x, y)


def _lightgbm(x: Array, y: Array) -> Any:
    trees = LGBMRegressor(objective="l1", learning_rate=0.05, verbose=-1, n_jobs=1)
    grid = {"num_leaves": [4, 12, 31], "min_child_samples": [5, 20], "n_estimators": [150, 800]}
    return _tuned(trees, grid, x, y)


def _svr(x: Array, y: Array) -> Any:
    widths = [factor / x.shape[1] for factor in (0.1, 0.5, 2.5, 12.0)]
    grid = {"C": [0.3, 3.0, 30.0], "gamma": widths, "epsilon": [0.02, 0.2]}
    return _tuned(SVR(), grid, x, y)


def _huber(x: Array, y: Array) -> Any:
    return HuberRegressor(max_iter=1000).fit(x, y)


def plain_network(features: int) -> keras.Model:
    """Returns two SiLU layers of 64, compiled with Adam and squared loss."""
    hidden = [keras.layers.Dense(64, "silu") for _ in range(2)]
    network = keras.Sequential([keras.Input((features,)), *hidden, keras.layers.Dense(1)])
    network.compile(keras.optimizers.Adam(3e-3), "mse", steps_per_execution=100)
    return network


def _keras(x: Array, y: Array) -> Any:
    keras.utils.set_random_seed(0)
    network = plain_network(x.shape[1])
    rows = np.random.default_rng(0).integers(len(x), size=3000 * 64)
    network.fit(x[rows], y[rows], batch_size=64, shuffle=False, verbose=0)
    return network


PEERS: dict[str, Callable[[Array, Array], Any]] = {
    "lightgbm": _lightgbm,
    "svr": _svr,
    "huber": _huber,
    "keras": _keras,
}


def predict(peer: str, split: Split) -> Array:
    """Fits a peer on standardised features and robustly scaled targets."""
    mean, sd = split.x.mean(0), split.x.std(0)
    median, mad = np.median(split.y), median_abs_deviation(split.y, scale="normal")
    fitted = PEERS[peer]((split.x - mean) / sd, (split.y - median) / mad)
    test = (split.test_x - mean) / sd
    return np.ravel(fitted(test) if peer == "keras" else fitted.predict(test)) * mad + median


def catboost(x: pd.DataFrame, y: Array, test: pd.DataFrame) -> Array:
    """CatBoost on one thread, at its defaults but for simpler handling of categories."""
    labels = list(x.select_dtypes("category"))
    x, test = (
        f.astype(dict.fromkeys(labels, object)).fillna(dict.fromkeys(labels, "?"))
        for f in (x, test)
    )
    options = {"max_ctr_complexity": 1, "one_hot_max_size": 16, "allow_writing_files": False}
    model = CatBoostRegressor(cat_features=labels, thread_count=1, verbose=0, **options)
    return model.fit(x, y).predict(test)


def filter_then_catboost(x: pd.DataFrame, y: Array, test: pd.DataFrame) -> Array:
    """CatBoost on the rows within five robust sd of LightGBM's out-of-fold median."""
    size = {"n_estimators": 400, "num_leaves": 16, "min_child_samples": 10}
    trees = LGBMRegressor(objective="l1", learning_rate=0.05, n_jobs=1, verbose=-1, **size)
    misses = np.abs(y - cross_val_predict(trees, x, y, cv=KFold(5, shuffle=True, random_state=0)))
    kept = misses <= 5 * 1.4826 * np.median(misses)
    return catboost(x[kept], y[kept], test)


def clean_learning(x: pd.DataFrame, y: Array, test: pd.DataFrame) -> Array:
    """cleanlab around scikit-learn's histogram boosting, with categories as their codes."""
    x, test = (
        f.assign(**{c: f[c].cat.codes for c in f.select_dtypes("category")}).to_numpy(float)
        for f in (x, test)
    )
    return CleanLearning(HistGradientBoostingRegressor(), seed=0).fit(x, y).predict(test)


ON_FRAMES = {f.__name__: f for f in (catboost, filter_then_catboost, clean_learning)}
