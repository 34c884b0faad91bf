"""Compares 20 Bayesian trials with the default model, and with what another seed alone changes.

python -m benchmarks.tuning TABLES_FOLDER [NAME ...] [--seeds 411 412 413]
"""

import argparse
import tempfile
from pathlib import Path

import keras_tuner
import numpy as np

import keras_artl as artl
from benchmarks import problems
from benchmarks.tables import cached, show

NAMES = ("auto_mpg", "real_estate", "concrete", "energy", "yacht", "airfoil")


def tuned(folder: Path, name: str, share: float, seed: int) -> dict[str, float]:
    split = problems.table(folder, name, seed, share)
    models = {"default": artl.ARTLModel(seed=0), "reseeded": artl.ARTLModel(seed=1)}
    for model in models.values():
        model.fit(split.x, split.y, verbose=0)
    with tempfile.TemporaryDirectory() as directory:
        hypermodel = artl.ARTLHyperModel()
        tuner = keras_tuner.BayesianOptimization(
            hypermodel, hypermodel.objective, max_trials=20, seed=1, directory=directory
        )
        tuner.search(split.x, split.y, verbose=0)
        models["tuned"] = tuner.get_best_models(1)[0]
    return {key: split.error(model.predict(split.test_x)) for key, model in models.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[411, 412, 413])
    given = parser.parse_args()

    def ratio(name: str, share: float, key: str) -> float:
        runs = [cached(tuned, given.tables, name, share, seed) for seed in given.seeds]
        return sum(run[key] for run in runs) / sum(run["default"] for run in runs)

    columns = [(share, key) for share in (0.0, 0.2) for key in ("tuned", "reseeded")]
    ratios = np.array([[ratio(name, *column) for column in columns] for name in given.names])
    lines = [*ratios, np.median(ratios, axis=0), ratios.max(axis=0)]
    show(
        ["MSE / the default's", *(f"{share:.0%} raised, {key}" for share, key in columns)],
        [
            (name, *line)
            for name, line in zip([*given.names, "median", "worst"], lines, strict=True)
        ],
    )
