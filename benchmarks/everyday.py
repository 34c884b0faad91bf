"""Errors, flags, totals, intervals and times on everyday tables, beside CatBoost and cleanlab.

python -m benchmarks.everyday TABLES_FOLDER [NAME ...] [--seeds 401 402 403] [--times]

The folder holds `everyday/`, with one CSV a table and the target last.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean

import keras_artl as artl
from benchmarks.peers import ON_FRAMES
from benchmarks.tables import cached, show
from keras_artl.search import trials


def split(file: str, share: float, seed: int) -> tuple[Any, ...]:
    """Returns x, dirty y, which rows are wrong, and clean test rows.

    A quarter each of the mistakes are ten times too large, a tenth, another row's value, and −999.
    """
    random, table = (
        np.random.default_rng(seed),
        pd.read_csv(file, keep_default_na=False, na_values=[""]),
    )
    table = table.iloc[random.permutation(len(table))].reset_index(drop=True)
    x, y = table.iloc[:, :-1], table.iloc[:, -1].to_numpy(float)
    x = x.astype({c: "category" for c in x if not pd.api.types.is_numeric_dtype(x[c])})
    n = min(int(0.7 * len(y)), 2000)
    dirty = y[:n].copy()
    large, small, swapped, coded = np.array_split(
        random.choice(n, int(share * n), replace=False), 4
    )
    dirty[large] *= 10
    dirty[small] /= 10
    dirty[swapped], dirty[coded] = random.choice(y[:n], len(swapped)), -999
    return x[:n], dirty, dirty != y[:n], x[n:], y[n:]


def peer(name: str, file: str, share: float, seed: int) -> dict[str, float]:
    """CatBoost alone is told which rows are wrong."""
    x, y, wrong, test, truth = split(file, share, seed)
    rows = ~wrong | (name != "catboost")
    predictions = ON_FRAMES[name](x[rows], y[rows], test)
    return {"total": predictions.sum(), "mse": np.mean((predictions - truth) ** 2)}


def table(file: str, share: float, seed: int) -> dict[str, float]:
    x, y, wrong, test, truth = split(file, share, seed)
    model = artl.ARTLModel(seed=seed)
    model.fit(x, y, verbose=0)
    report, predictions = model.outliers(), model.predict(test)[:, 0]
    lower, upper = map(np.ravel, model.predict_interval(test))
    sure = report.probability > 0.9
    return {
        "total": predictions.sum(),
        "mse": np.mean((predictions - truth) ** 2),
        "good rows flagged": report.mask[~wrong].mean(),
        "covered": np.mean((lower <= truth) & (truth <= upper)),
        "width / sd": np.mean(upper - lower) / truth.std(),
        "wrong among the sure": wrong[sure].mean() if sure.any() else np.nan,
    }


def figures(file: str, share: float, seeds: list[int]) -> pd.Series:
    """Returns the means over the seeds, with errors and totals as ratios of such means."""

    def mean(*arguments: Any) -> pd.Series:
        return pd.DataFrame([cached(*arguments, file, share, seed) for seed in seeds]).mean()

    ours, names = mean(table), ON_FRAMES if share else ["catboost"]
    ratios = {f"MSE / {name}": ours["mse"] / mean(peer, name)["mse"] for name in names}
    ratios["total / catboost"] = ours["total"] / mean(peer, "catboost")["total"]
    return pd.concat([pd.Series(ratios), ours.drop(["mse", "total"])])


def seconds(file: str, seeds: list[int]) -> pd.Series:
    """Returns the CPU time of a fit and a prediction with 10% mistakes, tracing included."""

    def ours(x: pd.DataFrame, y: np.ndarray, test: pd.DataFrame) -> None:
        trials._shared.cache_clear()
        model = artl.ARTLModel()
        model.fit(x, y, verbose=0)
        model.predict(test)

    methods, spent = {"ours": ours, **ON_FRAMES}, []
    for seed in seeds:
        x, y, _, test, _ = split(file, 0.1, seed)
        spent.append({})
        for name, method in methods.items():
            start = time.process_time()
            method(x, y, test)
            spent[-1][name] = time.process_time() - start
    return pd.DataFrame(spent).mean()


def summarise(title: str, lines: dict[str, pd.Series]) -> None:
    means = pd.DataFrame(lines).T.dropna(axis=1, how="all")
    summary = {
        "geometric mean": means.apply(gmean),
        "median": means.median(),
        "highest": means.max(),
    }
    show([title, *means], pd.concat([means, pd.DataFrame(summary).T]).itertuples())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[401, 402, 403])
    parser.add_argument("--times", action="store_true", help="measure times, which are not cached")
    given = parser.parse_args()
    found = sorted(given.tables.glob("everyday/*.csv"))
    files = {file.stem: str(file) for file in found if file.stem in (given.names or [file.stem])}
    if given.times:
        summarise("CPU seconds", {name: seconds(file, given.seeds) for name, file in files.items()})
    for share in () if given.times else (0.0, 0.1):
        lines = {name: figures(file, share, given.seeds) for name, file in files.items()}
        summarise(f"{share:.0%} wrong", lines)
