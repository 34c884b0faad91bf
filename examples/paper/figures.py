"""The figures that explain the penalty and its choice."""

import keras_tuner
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf

import keras_artl as artl
from paper.methods import Plan, Trial, error, network, published_artl, under_loss

LINE = np.linspace(0, 2 * np.pi, 400)[:, None]


def penalties(plan: Plan) -> None:
    """Weight decay against HOVR, each at three strengths, on noisy points without outliers."""
    random = np.random.default_rng(0)
    x = random.uniform(0, 2 * np.pi, (40, 1))
    trial = Trial(x, np.sin(2 * x[:, 0]) + random.normal(0, 0.3, 40), 0, plan.steps, keep=1.0)
    kinds = {
        "Weight decay": ((1e-6, 1e-4, 1e-3), lambda s: under_loss("mse", trial, s)),
        "HOVR, k = 2": ((1e-6, 1e-3, 1e-1), lambda s: published_artl(trial, strength=s)),
    }
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
    for ax, (title, (strengths, fit)) in zip(axes, kinds.items(), strict=True):
        ax.scatter(x, trial.y, s=14, color="0.35")
        ax.plot(LINE, np.sin(2 * LINE), "k--", linewidth=1)
        for strength in strengths[: 1 if plan.quick else None]:
            model = fit(strength)
            mse = error(model, LINE, np.sin(2 * LINE[:, 0]))
            ax.plot(LINE, model(LINE), label=f"λ = {strength:g}: error {mse:.3f}")
        ax.set(title=title, ylim=(-2.6, 2))
        ax.legend(fontsize="small", loc="lower left")
    figure.savefig(plan.output / "penalties.png", dpi=85)


def variation(plan: Plan) -> None:
    """A smooth and a wiggly function, with their estimated and exact C_{2,2}."""
    figure, axes = plt.subplots(1, 2, figsize=(10, 2.8), sharey=True, layout="constrained")
    for ax, ripple in zip(axes, (0.0, 0.2), strict=True):

        def function(x: tf.Tensor, ripple: float = ripple) -> tf.Tensor:
            return tf.sin(x) + ripple * tf.sin(10 * x)

        estimate = artl.hovr(function, [0], [2 * np.pi], samples=100_000, seed=0)
        ax.plot(LINE, function(LINE))
        ax.set_title(f"$C_{{2,2}}$ ≈ {estimate:.4g} (exactly {(1 + (100 * ripple) ** 2) / 2:g})")
    figure.savefig(plan.output / "variation.png", dpi=85)


def cross_validation(plan: Plan) -> None:
    """The robust cross-validation score against λ, beside the true error."""
    x, y, _, truth = artl.datasets.paper_problem("checkered", seed=0)
    hypermodel = artl.ARTLHyperModel(lambda _: network(Trial(x, y, 0, plan.steps)))
    strengths, square = np.geomspace(1e-7, 1e-1, 1 if plan.quick else 7), artl.datasets.grid(50)
    scores, errors = [], []
    for strength in strengths:
        hp = keras_tuner.HyperParameters()
        hp.Fixed("strength", float(strength))
        model = hypermodel.build(hp)
        scores.append(hypermodel.fit(hp, model, x, y)["val_trimmed_loss"])
        errors.append(error(model, square, truth(square)))
    figure, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    ax.loglog(strengths, scores, "o-", label="trimmed loss, out of fold")
    ax.loglog(strengths, errors, "s--", label="true error of the final fit")
    ax.set(xlabel="λ, in standardised units")
    ax.legend()
    figure.savefig(plan.output / "validation.png", dpi=85)
