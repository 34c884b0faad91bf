"""Ordinary kinds of noise, with and without wrong targets, whose right answers are known.

python -m benchmarks.noise [--seeds 411 412 413] [NAME ...]
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import keras_artl as artl
from benchmarks.tables import cached, show
from keras_artl.arrays import Array

Random = np.random.Generator
type Draw = Callable[[Array, Random], Array]
# `bias` and `error` are in noise sd. `interval` is the interval score over the true interval's.
LIMITS = {
    "found": (0.95, 1),
    "false": (0, 0.01),
    "bias": (-0.15, 0.15),
    "error": (0, 0.6),
    "covered": (0.86, 1),
    "interval": (0, 1.35),
}


class Case(NamedTuple):
    """`draw` gives clean targets at x, and `spoil` gives wrong values for a `share` of them."""

    draw: Draw
    spoil: Draw | None = None
    share: float = 0.0
    rows: int = 800
    features: int = 3


def wave(x: Array) -> Array:
    return np.sin(2 * x[:, 0]) + x[:, 1]


def saddle(x: Array) -> Array:
    return x[:, 0] * x[:, 1] / 2 + np.tanh(2 * x[:, 2])


def bump(x: Array) -> Array:
    return 2 * np.exp(-(x[:, 0] ** 2)) - x[:, 1] / 2


def normal(x: Array, r: Random) -> Array:
    return wave(x) + r.normal(0, 0.1, len(x))


def lognormal(x: Array, r: Random) -> Array:
    return np.exp(3 + 0.4 * wave(x) + r.normal(0, 1, len(x)))


def claims(x: Array, r: Random) -> Array:
    happened = r.random(len(x)) < 1 / (1 + np.exp(1.4 - 0.7 * x[:, 0]))
    return happened * r.gamma(2, 20 * np.exp(0.3 * x[:, 1]))


def solar(x: Array, r: Random) -> Array:
    sun = np.maximum(np.cos(1.7 * x[:, 0]), 0) * (900 + 60 * x[:, 1])
    return np.minimum(sun * (1 + r.normal(0, 0.04, len(x))), 850)


def costs(x: Array, r: Random) -> Array:
    return (r.random(len(x)) < 0.65) * np.round(np.exp(6 + 0.5 * bump(x) + r.normal(0, 1, len(x))))


def raised(low: float, high: float) -> Draw:
    return lambda y, r: y + r.uniform(low, high, len(y))


def slipped(y: Array, r: Random) -> Array:
    return y * r.choice([0.1, 10], len(y))


def coded(*codes: float) -> Draw:
    return lambda y, r: r.choice(codes, len(y))


def noisy(
    signal: Callable[[Array], Array], sd: float, then: Callable[[Array], Array] = abs
) -> Draw:
    return lambda x, r: then(signal(x) + r.normal(0, sd, len(x)))


CASES = {
    "normal": Case(normal),
    "raised_30": Case(normal, raised(0.8, 1.2), 0.3, 330),
    "raised_45": Case(normal, raised(0.8, 1.2), 0.45),
    "raised_far_45": Case(normal, raised(2.5, 3.5), 0.45, 330),
    "two_sided_40": Case(
        normal, lambda y, r: y + r.choice([-1, 1], len(y)) * r.uniform(0.7, 4, len(y)), 0.4
    ),
    "heavy_tails": Case(lambda x, r: wave(x) + 0.1 * r.standard_t(4, len(x)), raised(4, 8), 0.05),
    "growing_noise": Case(
        lambda x, r: wave(x) + r.normal(0, 0.1 * 10 ** (x[:, 0] / 4)), raised(2.5, 5), 0.1
    ),
    "lognormal": Case(lognormal),
    "lognormal_sentinels": Case(lognormal, coded(-999.0, 999_999.0), 0.1),
    "four_decades": Case(noisy(lambda x: 2 + 0.7 * wave(x), 0.02, lambda z: 10**z), slipped, 0.05),
    "low_counts": Case(lambda x, r: r.poisson(0.35 * np.exp(0.4 * wave(x))), raised(20, 99), 0.02),
    "spread_counts": Case(lambda x, r: r.poisson(r.gamma(1.5, 3 * np.exp(0.3 * wave(x))))),
    "mostly_zero": Case(claims),
    "mostly_zero_typos": Case(claims, raised(3000, 9000), 0.03),
    "floor": Case(noisy(lambda x: 0.8 + 0.5 * wave(x), 0.4, lambda z: np.clip(z, 1, 5))),
    "ratings": Case(
        noisy(lambda x: 4.4 + 0.5 * wave(x), 0.7, lambda z: np.clip(np.round(z), 1, 5))
    ),
    "coarse_steps": Case(
        noisy(lambda x: 40 + 0.2 * wave(x), 0.25, lambda z: np.round(z) / 2), raised(4, 9), 0.02
    ),
    "night_zeros": Case(solar, raised(400, 800), 0.03),
    "shares": Case(
        lambda x, r: r.beta(1 + 0 * x[:, 0], 8 * np.exp(-0.5 * wave(x))),
        lambda y, r: 100 * y + 3,
        0.03,
    ),
    "lowered_40": Case(noisy(lambda x: 9 + saddle(x), 0.1), raised(-1.6, -0.9), 0.4, 1500, 5),
    "dropouts": Case(noisy(lambda x: 50 + 8 * bump(x), 1.5), coded(0.0), 0.25, 400, 2),
    "costs": Case(costs, rows=2000, features=6),
    "delays": Case(
        lambda x, r: 3 * saddle(x) + r.exponential(1, len(x)), raised(20, 60), 0.05, 1200, 4
    ),
    "yields": Case(
        lambda x, r: 100 - r.gamma(2, np.exp(0.5 * bump(x))), lambda y, r: y / 10, 0.05, 600
    ),
    "yes_or_no": Case(
        lambda x, r: r.random(len(x)) < 1 / (1 + np.exp(1.5 - saddle(x))), coded(9.0), 0.03
    ),
    "busy_counts": Case(lambda x, r: r.poisson(60 * np.exp(bump(x))), slipped, 0.08, 500, 4),
    "profits": Case(noisy(saddle, 0.5, lambda z: 100 * np.sinh(1.3 * z)), rows=1500, features=4),
    "detection_limit": Case(
        noisy(bump, 0.3, lambda z: np.maximum(np.exp(z), 1.5)), coded(9999.0), 0.1, 200, 2
    ),
    "successes": Case(
        lambda x, r: r.binomial(20, 1 / (1 + np.exp(-2 * saddle(x)))) / 20,
        raised(3, 90),
        0.04,
        3000,
    ),
}


def measure(name: str, seed: int) -> dict[str, float]:
    """Fits the default model to one draw of a case."""
    case, r = CASES[name], np.random.default_rng(seed)
    x, test = (r.uniform(-2, 2, (rows, case.features)) for rows in (case.rows, 2000))
    y, wrong = case.draw(x, r).astype(float), r.permutation(case.rows) < case.share * case.rows
    if case.spoil:
        y[wrong] = case.spoil(y[wrong], r)
    draws = np.array([case.draw(test, r) for _ in range(400)], float)
    model = artl.ARTLModel(seed=seed)
    model.fit(x, y, verbose=0)
    errors = (model.predict(test)[:, 0] - draws.mean(0)) / np.sqrt(draws.var(0).mean())
    flagged, (lower, upper) = model.outliers().mask, map(np.ravel, model.predict_interval(test))

    def interval_score(low: Array, high: Array) -> float:
        return np.mean(high - low + 20 * (np.maximum(low - draws, 0) + np.maximum(draws - high, 0)))

    return {
        "found": flagged[wrong].mean() if wrong.any() else 1.0,
        "false": flagged[~wrong].mean(),
        "bias": errors.mean(),
        "error": np.sqrt(np.mean(errors**2)),
        "covered": np.mean((lower <= draws) & (draws <= upper)),
        "interval": interval_score(lower, upper)
        / interval_score(*np.quantile(draws, [0.05, 0.95], 0)),
    }


def ten_rows(seed: int) -> dict[str, float]:
    """Returns how often the 90% interval covers after a fit on ten rows; NaN if it is refused."""
    r = np.random.default_rng(seed)
    x, model = r.uniform(-2, 2, (1010, 2)), artl.ARTLModel(seed=seed)
    y = normal(x, r)
    model.fit(x[:10], y[:10], verbose=0)
    if model.outliers().mask.sum() > 1:
        return {"covered": np.nan}
    lower, upper = map(np.ravel, model.predict_interval(x[10:]))
    return {"covered": np.mean((lower <= y[10:]) & (y[10:] <= upper))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[411, 412, 413])
    arguments = parser.parse_args()
    lines = []
    for name in arguments.names:
        runs = [cached(measure, name, seed) for seed in arguments.seeds]
        means = {key: np.mean([run[key] for run in runs]) for key in LIMITS}
        missed = [key for key, (low, high) in LIMITS.items() if not low <= means[key] <= high]
        lines.append((name, *means.values(), ", ".join(missed)))
    show(["case", *LIMITS, "outside its limit"], lines)
    draws = np.array([cached(ten_rows, arguments.seeds[0] + n)["covered"] for n in range(12)])
    show(["ten rows, covered", "refused"], [(np.nanmean(draws), np.isnan(draws).mean())])
