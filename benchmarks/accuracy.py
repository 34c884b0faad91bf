"""Test errors of the default model and its peers on tables, functions and the paper's surfaces.

python -m benchmarks.accuracy TABLES_FOLDER [GROUP ...] [--seeds 401 402 403] [--peers ...]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

import keras_artl as artl
from benchmarks import peers, problems
from benchmarks.problems import FUNCTIONS, PAPER_BEST, TABLES, Split
from benchmarks.tables import cached, show

SHARES = {"clean": 0.0, "10%": 0.1, "30%": 0.3}
GROUPS = {
    **dict.fromkeys([*SHARES, "two_sided", "sentinel", "stuck", "decimal"], TABLES),
    "function": FUNCTIONS,
    "surface": PAPER_BEST,
    "special": ("near_misses", "growing_noise"),
}
# A hundred rows make a single draw of a surface very noisy.
SURFACE_DRAWS = 10


def load(folder: Path, group: str, name: str, seed: int) -> Split:
    """Returns the data of one fit."""
    if group == "special":
        return getattr(problems, name)(seed)
    if group in ("function", "surface"):
        return getattr(problems, group)(name, seed)
    spoiled = (SHARES[group],) if group in SHARES else (0.1, group)
    return problems.table(folder, name, seed, *spoiled)


def ours(folder: Path, group: str, name: str, seed: int) -> dict[str, float]:
    split, model = load(folder, group, name, seed), artl.ARTLModel(seed=0)
    model.fit(split.x, split.y, verbose=0)
    flagged, (lower, upper) = model.outliers().mask, model.predict_interval(split.test_x)
    return {
        "ours": split.error(model.predict(split.test_x)),
        "found": flagged[split.planted].mean() if split.planted.any() else np.nan,
        "good rows flagged": flagged[~split.planted].mean(),
        "covered": np.mean((lower[:, 0] <= split.test_y) & (split.test_y <= upper[:, 0])),
    }


def theirs(peer: str, folder: Path, group: str, name: str, seed: int) -> dict[str, float]:
    split = load(folder, group, name, seed)
    return {peer: split.error(peers.predict(peer, split))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[401, 402, 403])
    parser.add_argument("--peers", nargs="*", choices=list(peers.PEERS), default=list(peers.PEERS))
    given = parser.parse_args()
    errors = ["ours", *given.peers]
    for group in given.groups:
        first, lines = given.seeds[0], {}
        seeds = range(first, first + SURFACE_DRAWS) if group == "surface" else given.seeds
        for name in GROUPS[group]:
            runs = []
            for case in ((given.tables, group, name, seed) for seed in seeds):
                runs.append(cached(ours, *case))
                for peer in given.peers:
                    runs[-1] |= cached(theirs, peer, *case)
            lines[name] = pd.DataFrame(runs).mean()
        means = pd.DataFrame(lines).T
        means = means[[*errors, *means.columns.drop(errors)]]
        summary = {"geometric mean": means.apply(gmean), "median": means.median()}
        summary |= {"highest": means.max()}
        show([group, *means], pd.concat([means, pd.DataFrame(summary).T]).itertuples())
