"""Splits rows into folds so that related rows cannot vouch for each other."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from keras_artl.arrays import Array


def assign_folds(
    x: Array, runs: Array, groups: Array | None, count: int, random: np.random.Generator
) -> Array:
    """Returns each row's fold.

    Rows of one group share a fold. So do identical rows of `x`, and the rows of a stuck run, unless
    that would leave too few separate pieces to fill the folds.

    Args:
        x: What makes rows twins: their features and their targets.
        runs: What `stuck_runs` returned.
        groups: The user's labels, as whole numbers.
        count: How many folds to make, at most.
        random: Shuffles the pieces.
    """
    if groups is not None and len(np.unique(groups)) < 2:
        raise ValueError("`groups` must hold at least two different labels.")
    rows = np.ascontiguousarray(x.reshape(len(x), -1))
    twins = np.unique(rows.view(f"V{rows[0].nbytes}"), return_inverse=True)[1].reshape(-1)
    given = np.arange(len(x)) if groups is None else groups
    pieces = _joined([given, twins, *runs.T])
    if np.bincount(pieces).max() > max(len(x) / 2, int(np.bincount(given).max())):
        pieces = _joined([given])
    sizes = np.bincount(pieces)
    shuffled = random.permutation(len(sizes))
    fold_of, load = np.zeros(len(sizes), np.int32), [0] * count
    for piece in shuffled[np.argsort(-sizes[shuffled], kind="stable")].tolist():
        fold_of[piece] = lightest = load.index(min(load))
        load[lightest] += int(sizes[piece])
    return fold_of[pieces]


def _joined(labellings: list[Array]) -> Array:
    """Returns one label a row, equal for rows that any chain of equal labels links."""
    starts, ends = [], []
    for labels in labellings:
        rows = np.flatnonzero(labels >= 0)
        _, first, inverse = np.unique(labels[rows], return_index=True, return_inverse=True)
        starts.append(rows)
        ends.append(rows[first][inverse])
    edges = (np.concatenate(starts), np.concatenate(ends))
    size = len(labellings[0])
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(size, size))
    return np.asarray(connected_components(graph, directed=False)[1])
