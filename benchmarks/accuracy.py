"""Measures the default model against its peers, and prints each target with its figure.

    python -m benchmarks.accuracy TABLES_FOLDER --seeds 101

Each fit's result is kept under `--results`, so a run can be stopped and resumed, or shared among
processes with `--part`. Delete `ours*.jsonl` there after changing the package.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import gmean

import keras_artl as artl
from benchmarks import peers, problems
from benchmarks.problems import FUNCTIONS, PAPER_BEST, TABLES, Split
from benchmarks.tables import show

KINDS = ("two_sided", "sentinel", "stuck", "decimal")
SHARES = {"clean": 0.0, "10%": 0.1, "30%": 0.3}
CLEAN_TABLES = (*TABLES, "liver_disorders")
Case = tuple[str, str, int]


def cases(seeds: list[int]) -> Iterator[Case]:
    """Yields each group, problem and seed."""
    for seed in seeds:
        for group in (*SHARES, *KINDS):
            yield from ((group, n, seed) for n in (CLEAN_TABLES if group == "clean" else TABLES))
        yield from (("function", name, seed) for name in FUNCTIONS)
        yield from (("special", name, seed) for name in ("near_misses", "growing_noise"))
    yield from (("surface", n, seeds[0] + 100 + more) for n in PAPER_BEST for more in range(10))


def load(case: Case, folder: Path) -> Split:
    """Returns the data of a case."""
    group, name, seed = case
    if group in SHARES:
        return problems.table(folder, name, seed, SHARES[group])
    if group in KINDS:
        return problems.table(folder, name, seed, 0.1, group)
    if group == "special":
        return getattr(problems, name)(seed)
    return (problems.function if group == "function" else problems.surface)(name, seed)


def ours(split: Split) -> dict[str, Any]:
    """Fits the default model, and measures its error, flags and intervals."""
    start = time.perf_counter()
    model = artl.ARTLModel(seed=0)
    model.fit(split.x, split.y, verbose=0)
    seconds = time.perf_counter() - start
    flagged = model.outliers().mask
    lower, upper = (bound[:, 0] for bound in model.predict_interval(split.test_x))
    inside = (lower <= split.test_y) & (split.test_y <= upper)
    far = split.planted & (False if split.moved is None else split.moved > 6)
    return {
        "ours": split.error(model.predict(split.test_x)),
        "seconds": seconds,
        "flagged": flagged.mean(),
        "far": int(far.sum()),
        "found": int(flagged[far].sum()),
        "covered": inside.mean(),
        "thirds": [part.mean() for part in np.array_split(inside[split.test_x[:, 0].argsort()], 3)],
    }


def theirs(split: Split) -> dict[str, Any]:
    """Fits every peer."""
    return {peer: split.error(peers.predict(peer, split)) for peer in peers.PEERS}


def read(folder: Path, who: str = "") -> dict[Case, dict[str, Any]]:
    """Returns the results so far."""
    results: dict[Case, dict[str, Any]] = {}
    for file in folder.glob(f"{who}*.jsonl"):
        for case, figures in map(json.loads, file.read_text().splitlines()):
            results.setdefault(tuple(case), {}).update(figures)
    return results


def summarise(results: dict[Case, dict[str, Any]]) -> None:
    """Prints the errors of each group, and then the targets."""

    def values(key: str, groups: Any, name: str | None = None) -> list[Any]:
        return [r[key] for (g, n, _), r in results.items() if g in groups and name in (None, n)]

    def errors(key: str, group: str, names: Any) -> np.ndarray:
        mean = np.mean if group == "surface" else gmean
        return np.array([mean(values(key, [group], name)) for name in names])

    targets = []
    groups = {"surface": PAPER_BEST, "10%": TABLES, "30%": TABLES, "clean": CLEAN_TABLES}
    for group, names in (groups | {"function": FUNCTIONS}).items():
        own = errors("ours", group, names)
        others = np.array([errors(peer, group, names) for peer in peers.PEERS])
        behind = own / others.min(axis=0)
        rows = [*zip(names, own, *others, behind, strict=True)]
        rows.append(("geometric mean", gmean(own), *gmean(others, axis=1), gmean(behind)))
        show([group, "ours", *peers.PEERS, "ours / best peer"], rows)
        if group == "surface":
            gains = np.array([*PAPER_BEST.values()]) / own
            targets.append(("surfaces: times below the paper", gmean(gains)))
            targets.append(("surfaces: the least of those", gains.min()))
        else:
            targets.append(
                (f"{group}: times below the better peer", gmean(others, axis=1).min() / gmean(own))
            )
            targets.append((f"{group}: worst ratio to a problem's best peer", behind.max()))
    clean = errors("ours", "clean", TABLES)
    ratios = [errors("ours", kind, TABLES) / clean for kind in KINDS]
    show(["error over that on clean data", *KINDS], [*zip(TABLES, *ratios, strict=True)])
    targets += [
        (f"{k}: over the clean error", gmean(r)) for k, r in zip(KINDS, ratios, strict=True)
    ]
    made, tables = ("surface", "function", "special"), (*SHARES, *KINDS)
    thirds = np.mean(values("thirds", ["special"], "growing_noise"), axis=0)
    targets += [
        ("clean: most rows flagged, %", 100 * max(values("flagged", ["clean"]))),
        (
            "outliers beyond 6 sd found, %",
            100 * sum(values("found", made)) / sum(values("far", made)),
        ),
        ("90% intervals on the tables, % covered", 100 * np.mean(values("covered", tables))),
        *((f"growing noise, third {n}, % covered", 100 * c) for n, c in enumerate(thirds, 1)),
    ]
    show(["figure", "measured"], targets)


def main() -> None:
    """Runs what is missing, and summarises once nothing is."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101])
    parser.add_argument("--results", type=Path, default=Path("output/accuracy"))
    parser.add_argument("--part", type=int, nargs=2, default=[0, 1], metavar=("NUMBER", "OF"))
    parser.add_argument("--only", choices=["ours", "theirs"])
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    every, (number, parts) = list(cases(arguments.seeds)), arguments.part
    work = {ours: every, theirs: [c for c in every if c[0] not in (*KINDS, "special")]}
    for fit, wanted in work.items():
        for case in wanted[number::parts] if arguments.only in (None, fit.__name__) else []:
            if case not in read(arguments.results, fit.__name__):
                line = json.dumps([case, fit(load(case, arguments.tables))])
                with (arguments.results / f"{fit.__name__}{number}.jsonl").open("a") as file:
                    print(line, file=file)
    if all(set(wanted) <= set(read(arguments.results, f.__name__)) for f, wanted in work.items()):
        summarise({case: r for case, r in read(arguments.results).items() if case in every})


if __name__ == "__main__":
    main()
