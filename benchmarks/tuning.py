"""Compares 20 Bayesian trials with the default model.

python -m benchmarks.tuning TABLES_FOLDER [NAME ...] [--seeds 411 412 413]
"""

import argparse
import tempfile
from pathlib import Path

import keras_tuner

import keras_artl as artl
from benchmarks import problems
from benchmarks.tables import cached, show

NAMES = ("auto_mpg", "real_estate", "concrete", "energy", "yacht", "airfoil")


def tuned(folder: Path, name: str, share: float, seed: int) -> dict[str, float]:
    split, default = problems.table(folder, name, seed, share), artl.ARTLModel(seed=0)
    default.fit(split.x, split.y, verbose=0)
    with tempfile.TemporaryDirectory() as directory:
        hypermodel = artl.ARTLHyperModel()
        tuner = keras_tuner.BayesianOptimization(
            hypermodel, hypermodel.objective, max_trials=20, seed=1, directory=directory
        )
        tuner.search(split.x, split.y, verbose=0)
        models = {"tuned": tuner.get_best_models(1)[0], "default": default}
    return {key: split.error(model.predict(split.test_x)) for key, model in models.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[411, 412, 413])
    given = parser.parse_args()

    def ratio(name: str, share: float) -> float:
        runs = [cached(tuned, given.tables, name, share, seed) for seed in given.seeds]
        return sum(run["tuned"] for run in runs) / sum(run["default"] for run in runs)

    rows = [(name, ratio(name, 0.0), ratio(name, 0.2)) for name in given.names]
    show(["20 Bayesian trials / the default", "clean", "20% raised"], rows)
