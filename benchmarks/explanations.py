"""How near explanations come to known terms, and how long they take beside a fit.

python -m benchmarks.explanations TABLES_FOLDER [--seeds 441 442 443]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import keras_artl as artl
from benchmarks import everyday
from benchmarks.tables import show


def additive(seed: int) -> dict[str, float]:
    """Five terms among ten columns, with a tenth of the targets raised."""
    random, rows = np.random.default_rng(seed), 3000
    x = pd.DataFrame(random.uniform(-2, 2, (rows, 8))).add_prefix("x")
    x["site"], hours = random.choice([*"abcd"], rows), random.uniform(0, 24 * 60, rows)
    x["time"] = pd.Timestamp("2026-01-01") + pd.to_timedelta(hours, "h")
    terms = pd.DataFrame({"x0": np.sin(2 * x["x0"]), "x1": x["x1"] ** 2, "x2": np.exp(x["x2"]) / 2})
    terms["site"] = x["site"].map({"a": -1, "b": 0, "c": 0.5, "d": 2})
    terms["time"] = np.cos(2 * np.pi * hours / 24)
    y, _ = artl.datasets.corrupt(terms.sum(axis=1) + random.normal(0, 0.2, rows), seed=seed)
    model = artl.ARTLModel(seed=seed)
    model.fit(x[:2000], y[:2000], verbose=0)
    explanation, terms = model.explain(x[2000:]), terms[2000:]
    errors = (explanation.to_frame()[list(terms)] - terms).std() / terms.std()
    return {
        "The worst term's error, in its sd": errors.max(),
        "Importance of the five irrelevant columns": explanation.importance[3:8].sum(),
    }


def ames(folder: Path, seed: int) -> dict[str, float]:
    x, y, *_ = everyday.split(str(folder / "everyday" / "ames.csv"), 0.1, seed)
    model, start = artl.ARTLModel(seed=seed), time.process_time()
    model.fit(x, y, verbose=0)
    fitted = time.process_time()
    model.explain(x[:1000])
    spent = time.process_time() - fitted
    return {"Seconds for 1,000 rows of `ames`": spent, "That / its fit": spent / (fitted - start)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[441, 442, 443])
    given = parser.parse_args()
    runs = pd.DataFrame([additive(seed) | ames(given.tables, seed) for seed in given.seeds])
    show(["Measure", "Median", "Worst"], runs.agg(["median", "max"]).T.itertuples())
