"""The paper's four problems, and ways to corrupt a target."""

from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from keras_artl.arrays import Array

SURFACES: dict[str, Callable[[Array], Array]] = {
    "checkered": lambda x: np.sin(2 * x[:, 0]) * np.cos(2 * x[:, 1]),
    "volcano": lambda x: np.exp(-((np.linalg.norm(x - np.pi, axis=1) - np.pi / 2) ** 2)),
    "stripe": lambda x: np.sin(2 * (x[:, 0] + x[:, 1])),
    "plane": lambda x: x[:, 0] - x[:, 1],
}
Corruption = Literal["raised", "two_sided", "sentinel", "stuck", "decimal"]
_STUCK_RUN = 25


class Problem(NamedTuple):
    """Training rows, which of them are outliers, and the function behind the others."""

    x: Array
    y: Array
    outliers: Array
    truth: Callable[[Array], Array]


def grid(side: int) -> Array:
    """Returns `side`² evenly spaced points on the paper's square, [0, 2π]²."""
    axis = np.linspace(0, 2 * np.pi, side)
    return np.stack(np.meshgrid(axis, axis, indexing="ij"), axis=-1).reshape(-1, 2)


def paper_problem(
    name: str, *, side: int = 10, noise: float = 0.2, outliers: int = 3, seed: int | None = None
) -> Problem:
    """Returns a surface of Okuno and Yagishita on a grid, with some targets replaced by 5 ± 0.1.

    Args:
        name: "checkered", "volcano", "stripe" or "plane".
        side: Grid points along each axis.
        noise: Standard deviation of the normal noise on the other rows.
        outliers: How many targets to replace.
        seed: Fixes the noise and the choice of rows.
    """
    if name not in SURFACES:
        raise ValueError(f"`name` must be one of {list(SURFACES)}. Received: {name!r}.")
    random = np.random.default_rng(seed)
    x = grid(side)
    y = SURFACES[name](x) + random.normal(0, noise, len(x))
    replaced = random.permutation(len(x)) < outliers
    y[replaced] = random.uniform(4.9, 5.1, replaced.sum())
    return Problem(x, y, replaced, SURFACES[name])


def corrupt(
    y: ArrayLike,
    share: float = 0.1,
    kind: Corruption = "raised",
    *,
    size: tuple[float, float] = (3.0, 8.0),
    sentinel: float = -9999.0,
    seed: int | None = None,
) -> tuple[Array, Array]:
    """Returns a copy of one target with a share of its rows made wrong, and a mask of those rows.

    Args:
        y: The clean target, one value a row.
        share: The share of rows to spoil.
        kind: "raised" adds `size` standard deviations; "two_sided" adds or subtracts them;
            "sentinel" writes `sentinel`; "stuck" repeats the last good reading through runs of
            up to 25 rows; "decimal" multiplies or divides by ten.
        size: The range of a shift, in standard deviations of `y`.
        sentinel: The value that stands for "no reading".
        seed: Fixes the choice of rows and shifts.
    """
    dirty = np.array(y, dtype=np.float64)
    if dirty.ndim != 1:
        raise ValueError(f"`y` must have one value a row. Received shape {dirty.shape}.")
    if not 0 <= share < 1:
        raise ValueError(f"`share` must be at least 0 and below 1. Received: {share!r}.")
    if kind not in get_args(Corruption):
        raise ValueError(f"`kind` must be one of {get_args(Corruption)}. Received: {kind!r}.")
    random = np.random.default_rng(seed)
    rows, count = len(dirty), round(share * len(dirty))
    if kind == "stuck":
        mask = _runs(rows, count, random)
        return dirty[np.maximum.accumulate(np.where(mask, 0, np.arange(rows)))], mask
    mask = random.permutation(rows) < count
    signs = random.choice([-1.0, 1.0], count)
    if kind == "sentinel":
        dirty[mask] = sentinel
    elif kind == "decimal":
        dirty[mask] *= 10**signs
    else:
        shifts = random.uniform(*size, count) * dirty.std()
        dirty[mask] += shifts * signs if kind == "two_sided" else shifts
    return dirty, mask


def _runs(rows: int, count: int, random: np.random.Generator) -> Array:
    """Marks `count` rows in runs, each of which follows a row that is left good."""
    mask = np.zeros(rows, bool)
    lengths = np.diff([*range(0, count, _STUCK_RUN), count])
    good_before = np.sort(random.choice(rows - count, len(lengths), replace=False)) + 1
    for end, length in zip(good_before + np.cumsum(lengths), lengths, strict=True):
        mask[end - length : end] = True
    return mask
