"""The breakdown point and the rate of convergence, measured."""

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import keras_artl as artl
from keras_artl.maths import trimming
from paper.methods import Plan, Trial, error, published_artl, show

SQUARE = ([0, 0], [2 * np.pi] * 2)


def breakdown(plan: Plan) -> None:
    """C and the error as more targets move to 1,000, with n − h = 10."""
    counts, square, results = (
        [10] if plan.quick else [0, 3, 6, 9, 10, 11, 13, 20],
        artl.datasets.grid(50),
        [],
    )
    for count in counts:
        x, y, outliers, truth = artl.datasets.paper_problem("volcano", outliers=count, seed=0)
        # The theorem is of the global minimum. From zero, ξ could not travel this far.
        model = published_artl(Trial(x, np.where(outliers, 1e3, y), 0, plan.steps), zero_xi=False)
        penalty = float(artl.hovr(model.network, *SQUARE, samples=20_000, seed=0))
        results.append((penalty, error(model, square, truth(square))))
    show(
        ["outliers", "C", "error"],
        [[str(n), f"{c:.3g}", f"{e:.3g}"] for n, (c, e) in zip(counts, results, strict=True)],
    )
    figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    ax.semilogy(counts, results, "o-", label=["$C_{2,2}$ of the fit", "test MSE"])
    ax.axvline(10.5, color="0.5", linestyle=":", label="past n − h")
    ax.set(xlabel="targets moved to 1,000", xticks=counts)
    ax.legend()
    figure.savefig(plan.output / "breakdown.png", dpi=85)


def stationarity(plan: Plan) -> None:
    """The squared distance of ∇U from (0, ∂V) at a time drawn in proportion to ω_t."""
    x, y, *_ = artl.datasets.paper_problem("volcano", seed=0)
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.layers.Dense(32, "sigmoid"), keras.layers.Dense(1)])
    model = artl.ARTLModel(network, strength=0.01, keep=0.9, order=2, standardize=False, seed=0)
    model.compile(artl.SGSD(0.2, adaptive=False))
    horizons, draws = ([10, 100], 2) if plan.quick else (10 ** np.arange(2, 6), 40)
    random, times = np.random.default_rng(0), {}
    for horizon in horizons:
        cumulative = np.cumsum((1.0 + np.arange(horizon)) ** -0.5)
        strata = (np.arange(draws) + random.random(draws)) / draws
        times[horizon] = np.searchsorted(cumulative, strata * cumulative[-1])
    distance, done = {}, 0
    for time in np.unique([*times.values()]):
        model.fit(x, y, batch_size=100, epochs=time - done, verbose=0)
        distance[time], done = squared_distance(model, x, y), time
    means = np.array([np.mean([distance[time] for time in times[horizon]]) for horizon in horizons])
    rate = np.power(horizons, -0.25) * np.sqrt(np.log(horizons))
    rate *= means[0] / rate[0]
    rows = [
        [f"{t:,}", f"{m:.3g}", f"{r:.3g}"] for t, m, r in zip(horizons, means, rate, strict=True)
    ]
    show(["T", "measured", "the theorem's rate, matched at the first T"], rows)
    figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    ax.loglog(horizons, means, "o-", label="measured")
    ax.loglog(horizons, rate, "--", label=r"$T^{-1/4}\,(\log T)^{1/2}$")
    ax.set(xlabel="T", ylabel="expected squared distance")
    ax.legend()
    figure.savefig(plan.output / "stationarity.png", dpi=85)


def squared_distance(model: artl.ARTLModel, x: np.ndarray, y: np.ndarray) -> float:
    xi = tf.constant(model.xi.numpy()[:, 0])
    with tf.GradientTape() as tape:
        tape.watch(xi)
        smooth = trimming.smooth_part(y - model.network(x)[:, 0], xi)
        smooth += 0.01 * artl.hovr(model.network, *SQUARE, samples=4000, seed=0)
    in_xi, *in_theta = tape.gradient(smooth, [xi, *model.network.trainable_variables])
    parts = [in_xi - trimming.convex_subgradient(xi, 90), *in_theta]
    return float(tf.linalg.global_norm(parts) ** 2)
