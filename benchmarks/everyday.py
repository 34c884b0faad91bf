"""Flags, totals and intervals on everyday tables and on a wind turbine's readings.

python -m benchmarks.everyday TABLES_FOLDER [--seeds 401 402 403] [NAME ...]

The folder holds `turbine.csv`, and `everyday/` with one CSV a table, the target last.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import keras_artl as artl
from benchmarks.tables import cached, show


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


def catboost(file: str, seed: int) -> dict[str, float]:
    """CatBoost on the clean table, at its defaults but for simpler handling of categories."""
    from catboost import CatBoostRegressor

    x, y, _, test, truth = split(file, 0, seed)
    labels = list(x.select_dtypes("category"))
    x, test = (
        f.astype(dict.fromkeys(labels, object)).fillna(dict.fromkeys(labels, "?"))
        for f in (x, test)
    )
    options = {"max_ctr_complexity": 1, "one_hot_max_size": 16, "allow_writing_files": False}
    model = CatBoostRegressor(cat_features=labels, thread_count=1, verbose=0, **options)
    predictions = model.fit(x, y).predict(test)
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


def turbine(file: str, seed: int) -> dict[str, float]:
    """Trains on 8,000 readings, and judges the rest against model-labelled faults."""
    data = pd.read_csv(file).sample(frac=1, random_state=seed)
    model, columns, rest = artl.ARTLModel(seed=seed), ["speed", "direction"], data[8000:]
    model.fit(data[:8000][columns], data[:8000]["power"], verbose=0)
    flagged = model.outliers(rest[columns], rest["power"]).mask
    down = (rest["speed"] > 4.5) & (rest["power"] <= 5)
    curtailed = ~down & (rest["speed"] > 6) & (rest["power"] < 0.6 * rest["theory"])
    kinds = {
        "down": down,
        "curtailed": curtailed,
        "calm": (rest["speed"] < 3) & (rest["power"] <= 5),
    }
    gale = model.predict({"speed": [24.0] * 4, "direction": [30, 60, 190, 210]})
    flags = {f"{kind} rows flagged": flagged[rows].mean() for kind, rows in kinds.items()}
    december = rest[rest["time"] >= "2018-12"]
    shuffled, ordered = (
        model.outliers(rows[columns], rows["power"]).to_frame()["outlier"].sort_index()
        for rows in (december, december.sort_index())
    )
    flags["December's flags that depend on the order"] = (shuffled != ordered).mean()
    return flags | {"all rows flagged": flagged.mean(), "kW at 24 m/s": gale.max()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[401, 402, 403])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.0, 0.1])
    given = parser.parse_args()
    files = [
        f
        for f in sorted(given.tables.glob("everyday/*.csv"))
        if f.stem in (given.names or [f.stem])
    ]
    for share in given.shares if files else []:
        lines = {}
        for file in map(str, files):
            ours = pd.DataFrame([cached(table, file, share, seed) for seed in given.seeds])
            ours[["total", "mse"]] /= pd.DataFrame([cached(catboost, file, s) for s in given.seeds])
            lines[Path(file).stem] = ours.mean().rename(
                {k: f"{k} / CatBoost's" for k in ("total", "mse")}
            )
        means = pd.DataFrame(lines).T
        show([f"{share:.0%} wrong", *means], means.itertuples())
    if "turbine" in (given.names or ["turbine"]):
        runs = [cached(turbine, str(given.tables / "turbine.csv"), seed) for seed in given.seeds]
        show(["turbine", "mean"], pd.DataFrame(runs).mean().items())
