"""Compares 20 Bayesian trials with the default model.

python -m benchmarks.tuning TABLES_FOLDER
"""

import argparse
import tempfile
from pathlib import Path

import keras_tuner

import keras_artl as artl
from benchmarks import problems
from benchmarks.tables import show


def errors(split: problems.Split) -> tuple[float, float, float]:
    default = artl.ARTLModel(seed=0)
    default.fit(split.x, split.y, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        hypermodel = artl.ARTLHyperModel()
        tuner = keras_tuner.BayesianOptimization(
            hypermodel, hypermodel.objective, max_trials=20, seed=1, directory=folder
        )
        tuner.search(split.x, split.y, verbose=0)
        models = tuner.get_best_models(1)[0], default
    tuned, untuned = (split.error(model.predict(split.test_x)) for model in models)
    return tuned, untuned, tuned / untuned


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--seed", type=int, default=101)
    parser.add_argument("--only", default="", help="run the problems whose names hold this text")
    arguments = parser.parse_args()
    splits = {
        f"surface {name}": problems.surface(name, arguments.seed) for name in problems.PAPER_BEST
    }
    for name in ("concrete", "yacht"):
        for share in (0, 0.1):
            splits[f"{name}, {share:.0%} raised"] = problems.table(
                arguments.tables, name, arguments.seed, share
            )
    rows = [(name, *errors(split)) for name, split in splits.items() if arguments.only in name]
    show(["problem", "20 Bayesian trials", "default", "ratio"], rows)
