"""The first weights of the built-in network, suited to a sample of the rows."""

import numpy as np

from keras_artl.arrays import Array
from keras_artl.families.perceptrons import Family, Sizes, shapes
from keras_artl.maths import additive

_FREQUENCIES = (1.0, 10.0)
# An input's gain is this power of its column's share in an additive fit. The least share leaves
# room for a column that acts only with others.
_GAIN_POWER, _LEAST_SHARE = 0.35, 0.02
_FEWEST_RAMPS, _MOST_RAMPS, _ROWS_A_RAMP = 3, 64, 8
# The sd of a feature's ramps together, beside its own.
_RAMP_HEIGHT = 0.7
_FOLLOWED = 3.0
# Few batches hold a given level, so it must move further in each.
_LEVEL_GAIN = 3.0


def initial_weights(
    family: Family,
    size: int,
    x: Array,
    y: Array,
    levels: tuple[int, ...],
    random: np.random.Generator,
) -> list[Array]:
    """Returns random `Perceptrons.variables` that output zero."""
    x = x.reshape(len(x), -1)
    sizes = Sizes(x.shape[1], y.shape[1], levels)
    x, codes = x[:, : sizes.numeric], x[:, sizes.numeric :].astype(int)
    w = {name: np.zeros((size, *shape)) for name, shape in shapes(family, sizes).items()}
    # A marker is mostly zero, so count the inputs by their mean square, not their number.
    reach = np.sqrt(max(np.square(x).sum() / len(x), 1))
    if family.ramps or levels:
        gains, code_gains = np.split(_gains(x, codes, y), [sizes.numeric])
    if family.ramps:
        features, ramps = family.inputs(sizes)
        taken = np.sort(np.argsort(-gains, kind="stable")[:features])
        gains = gains[taken] / max(
            1, np.sqrt(np.square(gains[taken]).sum() / (features + len(levels)))
        )
        lines = _ramps(x[:, taken], gains, ramps, _farthest(y))
        lines[0] = taken[lines[0].astype(int)]
        w["fixed_ramps"][:], reach = lines, 2 * np.sqrt(max(2 * np.square(gains).sum(), 1))
    if levels:
        counts = [np.bincount(c, minlength=n)[:n] for c, n in zip(codes.T, levels, strict=True)]
        shares = np.concatenate([own / max(int(own.sum()), 1) for own in counts])
        w["fixed_levels"][:] = np.column_stack(
            [_LEVEL_GAIN * np.repeat(code_gains, levels), shares]
        )
        # The vectors start at zero, which is where a level that no row holds must stay.
        mix = w["mix"][..., sizes.outputs :]
        mix[:] = random.normal(0, sizes.rank**-0.5, mix.shape)
    w["smooth"] = random.normal(0, 1 / reach, w["smooth"].shape)
    w["smooth_bias"] = random.normal(0, 0.5, w["smooth_bias"].shape)
    for name in (f"hidden{depth}" for depth in range(len(family.hidden))):
        w[name] = random.normal(0, w[name].shape[1] ** -0.5, w[name].shape)
    if family.waves:
        frequencies = np.geomspace(*_FREQUENCIES, family.waves)
        w["waves"] = random.normal(0, 1 / reach, w["waves"].shape) * frequencies
        w["wave_bias"] = random.uniform(-np.pi, np.pi, w["wave_bias"].shape)
    if family.steps:
        _place_steps(w["fixed_axes"], w["fixed_places"], x, y, random)
    return [w[name].astype(np.float32) for name in sorted(w, key=lambda n: n.startswith("fixed"))]


def _gains(x: Array, codes: Array, y: Array) -> Array:
    """Returns a factor for each column, by how much it matters. Their squares average 1."""
    rows = additive.spaced(len(y), x.shape[1] + codes.shape[1])
    table = np.column_stack([additive.binned(x[rows]), codes[rows]])
    effects, _, residuals = additive.variances(table, y[rows], np.ones(y[rows].shape, bool))
    # What chance alone would give a column must not set it apart.
    effects = (effects + 10 * residuals.var(axis=0) / len(rows)).mean(axis=1) + 1e-12
    gains = (effects / effects.mean() + _LEAST_SHARE) ** _GAIN_POWER
    return np.asarray(gains / np.sqrt(np.mean(gains**2)))


def _farthest(y: Array) -> float:
    """Returns how many sd out a feature is still followed: far only if the targets go far too.

    Otherwise a row that is extreme in several related features gets a wild prediction.
    """
    reach = np.max((y - np.median(y, axis=0)) / (y.std(axis=0) + 1e-30), initial=0)
    return float(max(_FOLLOWED, reach**2 / _FOLLOWED / 1.5))


def _ramps(x: Array, gains: Array, count: int, farthest: float) -> Array:
    """Returns the features and then the ramps, as `perceptrons._ramped` takes them."""
    features, ends = x.shape[1], gains * farthest * np.maximum(x.std(axis=0), 1)
    lines = list(zip(range(features), gains, -gains * x.mean(axis=0), -ends, ends, strict=True))
    ordered = np.sort(x, axis=0)
    gaps = (np.diff(ordered, axis=0) > 0).sum(axis=0)
    most = np.minimum(gaps, np.clip(len(x) // _ROWS_A_RAMP, _FEWEST_RAMPS, _MOST_RAMPS))
    # Each ramp goes to the feature whose gain is the largest for the ramps that it has.
    claims = gains[:, None] / np.maximum(np.arange(_MOST_RAMPS), _FEWEST_RAMPS - 1)
    claims *= (np.arange(_MOST_RAMPS) < most[:, None]) & (gaps > 1)[:, None]
    won = np.argsort(-claims, axis=None, kind="stable")[: min(count, np.count_nonzero(claims))]
    for n, own in zip(*np.unique(won // _MOST_RAMPS, return_counts=True), strict=True):
        knots = _knots(ordered[:, n], own)
        rises = np.clip((x[:, n, None] - knots[:-1]) / np.diff(knots), 0, 1)
        height = _RAMP_HEIGHT * gains[n] / np.sqrt(rises.var(axis=0).sum())
        slopes, lows = height / np.diff(knots), -height * rises.mean(axis=0)
        parts = zip(slopes, lows - slopes * knots[:-1], lows, lows + height, strict=True)
        lines += [(n, *part) for part in parts]
    return np.pad(np.array(lines).reshape(-1, 5), [(0, features + count - len(lines)), (0, 0)]).T


def _knots(ordered: Array, ramps: int) -> Array:
    """Spaces knots by the root of each value's rows, so that a pile does not take them all."""
    values, counts = np.unique(ordered.astype(np.float64), return_counts=True)
    if len(values) <= ramps + 1:
        return np.asarray(values)
    places = np.cumsum(np.sqrt(counts))
    return np.unique(values[np.searchsorted(places, np.linspace(0, places[-1], ramps + 1))])


def _place_steps(
    axes: Array, places: Array, x: Array, y: Array, random: np.random.Generator
) -> None:
    """Spreads the steps over the quantiles of the features, each as wide as the data around it."""
    size, _, count = axes.shape
    ordered = np.sort(x, axis=0)
    varied = np.flatnonzero((np.diff(ordered, axis=0) > 0).sum(0) > 1)
    if len(varied) == 0:
        return
    if len(varied) > count // 2:
        ranks = np.argsort(np.argsort(y, 0), 0) - len(y) / 2
        centred = x[:, varied] - x[:, varied].mean(0)
        shapes = np.stack([centred, np.abs(centred)])
        related = np.abs((shapes - shapes.mean(1, keepdims=True)).transpose(0, 2, 1) @ ranks)
        varied = varied[np.argsort(-related.max((0, 2)) / centred.std(0))[: count // 2]]
    units = np.arange(count)
    feature = varied[units % len(varied)]
    each = np.bincount(feature)[feature]
    level = (units // len(varied) + random.random((size, count))) / each

    def quantile(levels: Array) -> Array:
        return np.asarray(ordered[(np.clip(levels, 0, 1) * (len(x) - 1)).astype(int), feature])

    around = quantile(level + 0.1) - quantile(level - 0.1)
    around = np.where(around > 0, np.maximum(around, 1e-4), x.std(0)[feature])
    slope = 3.5 * random.lognormal(0, 0.7, level.shape) / around
    centre = quantile(level) + random.normal(0, 0.3, level.shape) / slope
    axes[:, feature, units] = slope
    places[:, 0] = -slope * centre
