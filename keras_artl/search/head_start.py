"""Finds where a fit with a fixed `keep` should start, since the trimmed loss has many optima."""

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.diagnostics import panel
from keras_artl.diagnostics.judge import Readings
from keras_artl.families.learner import Recipe
from keras_artl.maths import robust
from keras_artl.search.contenders import Contender
from keras_artl.search.problem import Problem
from keras_artl.search.trials import Stint, Task
from keras_artl.selection import Block

_STEPS = 600
# With nearly half the targets raised, some of the scout's random draws end between the two sides.
_LOOKS = 3
# Past this many features, hardly any of so many small subsets is free of mistakes.
_PLANE_FEATURES, _PLANE_STARTS, _PLANE_STEPS, _PLANE_ROWS = 12, 60, 6, 1000
# A plane is a rival while its trimmed loss is within this factor of the scout's.
_NEARLY_FLAT = 2.0
# In noise sd: no clean row lies this far from a plane that fits.
_OFF_PLANE = 4.0


def head_start(
    problem: Problem, sample: Rows, block: Block, weights: list[Array]
) -> list[Array] | None:
    """Returns weights trained on trusted rows, if a start among all the rows could go wrong.

    Where the mistakes lie on one side, trimming would settle between the clean and the wrong
    targets. Where they cluster far out in x, it would bend to them. That may be the optimum of a
    flexible network, so there both starts are trained, and the trimmed loss decides.
    """
    keep, counted = problem.settings.keep or 1.0, sample.source.counted
    looks = [problem.sightings(sample, curved=False)]
    if one_sided := any(seen.one_sided for seen in looks[0]):
        others = (problem._replace(seed=problem.seed + n) for n in range(1, _LOOKS))
        looks += [other.sightings(sample, curved=False) for other in others]
    trusted, off = counted.copy(), np.zeros_like(counted)
    for n, (every, rows) in enumerate(panel.readings(sample, sample.source.y)):
        own = every.take(rows)
        best = looks[np.argmin([_trimmed(own.y - look[n].expected, keep) for look in looks])][n]
        trusted[rows, n] = ~best.flagged
        off[rows, n] = _off_plane(own._replace(expected=best.expected), keep, problem.seed)
    clustered = (off & trusted).any()
    if not (one_sided or clustered):
        return None
    folds, learner = np.zeros(len(trusted), int), problem.learner
    whole, sure = (Task.of(sample, rows, folds, problem.sampler) for rows in (counted, trusted))
    recipe = Recipe(block.family, block.order, block.power, np.zeros(1), [0.0])
    member = Contender.of(learner, recipe, problem.settings, whole)
    first = weights or member.new_weights(1, sure, np.random.default_rng(problem.seed))
    spreads = [robust.centre_and_scale(y[w])[1] for y, w in zip(whole.y.T, trusted.T, strict=True)]
    stint = Stint(_STEPS, learner.rate, np.array(spreads) / 3, keep)
    alone = (np.array(block.strengths), np.array([-1]))
    starts = [member.trials.train(first, *alone, sure, stint) if one_sided else first]
    if not clustered:
        return starts[0]
    near = Task.of(sample, trusted & ~off, folds, problem.sampler)
    starts.append(member.trials.train(first, *alone, near, stint))
    trials = member.redesigned(whole, trims=True).trials
    ends = [trials.train(start, *alone, whole, stint) for start in starts]

    def loss(end: list[Array]) -> float:
        residuals = (whole.y - trials.predict(end, whole.x)[0]).T
        return sum(_trimmed(r[rows], keep) for r, rows in zip(residuals, counted.T, strict=True))

    return min(ends, key=loss)


def _off_plane(rows: Readings, keep: float, seed: int) -> Array:
    """Says which rows a plane would trim, if it suits the rest about as well as `expected` does.

    The plane is that of least trimmed squares, from small subsets (Rousseeuw and Van Driessen).
    """
    random, (count, width) = np.random.default_rng(seed), rows.x.shape
    if width > min(_PLANE_FEATURES, count * keep / 4):
        return np.zeros(count, bool)
    design = np.column_stack([np.ones(count), rows.x])
    some = random.permutation(count)[:_PLANE_ROWS]
    x, y = design[some], rows.y[some]
    subsets = random.random((_PLANE_STARTS, len(y))).argsort(1)[:, : width + 1]
    for _ in range(_PLANE_STEPS):
        planes = (np.linalg.pinv(x[subsets]) @ y[subsets, None])[..., 0]
        subsets = np.abs(y - planes @ x.T).argsort(1)[:, : int(keep * len(y))]
    best = min(planes, key=lambda plane: _trimmed(y - x @ plane, keep))
    sizes = np.abs(rows.y - design @ best)
    rival = _trimmed(sizes, keep) < _NEARLY_FLAT * _trimmed(rows.y - rows.expected, keep)
    reach = max(_OFF_PLANE * robust.MAD_TO_SD * np.median(sizes), np.quantile(sizes, keep))
    return np.asarray(rival & (sizes > reach))


def _trimmed(residuals: Array, keep: float) -> float:
    return float(np.square(np.sort(np.abs(residuals))[: int(keep * len(residuals))]).sum())
