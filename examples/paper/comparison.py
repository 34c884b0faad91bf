"""The table of methods on the four surfaces, its figure, the ablation, and the real data."""

from collections import defaultdict
from functools import partial
from itertools import product

import matplotlib.pyplot as plt
import numpy as np

import keras_artl as artl
from paper.methods import (
    METHODS,
    Plan,
    Trial,
    error,
    network_ransac,
    published_artl,
    show,
    under_loss,
)

# Mean (sd) of the test MSE on the diagonal, from the authors' slides.
PUBLISHED = {
    "Linear, Huber": ["0.124 (0.004)", "0.130 (0.003)", "0.498 (0.016)", "0.001 (0.001)"],
    "Linear, RANSAC": ["0.140 (0.013)", "0.186 (0.058)", "0.871 (0.277)", "0.001 (0.001)"],
    "SVR, RBF": ["0.127 (0.008)", "0.113 (0.020)", "0.508 (0.031)", "0.006 (0.002)"],
    "Network, Huber": ["0.634 (0.608)", "1.031 (0.861)", "0.488 (0.475)", "0.043 (0.025)"],
    "Network, Tukey": ["0.458 (0.655)", "0.413 (0.630)", "0.304 (0.395)", "0.017 (0.009)"],
    "Network, label noise": ["1.155 (1.068)", "0.872 (0.659)", "0.561 (0.498)", "0.756 (0.945)"],
    "Network, RANSAC": ["0.160 (0.036)", "0.142 (0.009)", "0.527 (0.018)", "0.011 (0.016)"],
    "ARTL, k = 1": ["0.088 (0.090)", "0.082 (0.076)", "0.223 (0.238)", "0.010 (0.004)"],
    "ARTL, k = 2": ["0.061 (0.016)", "0.040 (0.029)", "0.119 (0.047)", "0.007 (0.001)"],
}
ABLATIONS = {
    "Neither (squared loss)": partial(under_loss, "mse"),
    "Trimming alone": partial(published_artl, strength=0.0),
    "HOVR alone": partial(published_artl, keep=1.0),
}
PICTURED = ("Neither (squared loss)", "Network, Huber", "ARTL, k = 2", "keras_artl default")
SIDE = 50
PLACES = {
    "diagonal": np.linspace([0, 0], [2 * np.pi] * 2, 100),
    "whole square": artl.datasets.grid(SIDE),
}


def spread(values: list[float]) -> str:
    return f"{np.mean(values):.3f} ({np.std(values):.3f})"


def surfaces(plan: Plan) -> None:
    names = list(artl.datasets.SURFACES)[: 1 if plan.quick else None]
    square = PLACES["whole square"]
    errors = defaultdict(list)
    figure, axes = plt.subplots(
        len(names), 5, figsize=(12, 2.4 * len(names)), squeeze=False, layout="constrained"
    )
    for name, row in zip(names, axes, strict=True):
        for seed in plan.trials:
            x, y, outliers, truth = artl.datasets.paper_problem(name, seed=seed)
            fits = {
                m: fit(Trial(x, y, seed, plan.steps)) for m, fit in (METHODS | ABLATIONS).items()
            }
            for method, predict in fits.items():
                for place, points in PLACES.items():
                    errors[method, place, name].append(error(predict, points, truth(points)))
        shown = {"Truth": truth, **{method: fits[method] for method in PICTURED}}
        reach = 1.3 * np.abs(truth(square)).max()
        for ax, (title, predict) in zip(row, shown.items(), strict=True):
            heights = np.reshape(predict(square), (SIDE, SIDE)).T
            ax.imshow(
                heights,
                "RdBu_r",
                vmin=-reach,
                vmax=reach,
                origin="lower",
                extent=[0, 2 * np.pi] * 2,
            )
            ax.scatter(*x[outliers].T, color="black", marker="x", clip_on=False)
            ax.set(title=title.replace("Neither (s", "S").rstrip(")"), xticks=[], yticks=[])
        row[0].set_ylabel(name)
    figure.savefig(plan.output / "surfaces.png", dpi=75)

    def cells(method: str, place: str) -> list[str]:
        return [spread(errors[method, place, name]) for name in names]

    rows = []
    for method in METHODS:
        rows += (
            [[method, "published", *PUBLISHED[method][: len(names)]]] if method in PUBLISHED else []
        )
        rows.append([method, "measured", *cells(method, "diagonal")])
    show(["on the diagonal", "", *names], rows)
    everything = METHODS | ABLATIONS
    show(["on the whole square", *names], [[m, *cells(m, "whole square")] for m in everything])


def ransac(plan: Plan) -> None:
    """How many outliers the network's RANSAC drops, and its error under the notebook's loss."""
    names, line = list(artl.datasets.SURFACES)[: 1 if plan.quick else None], PLACES["diagonal"]
    dropped, errors = defaultdict(list), defaultdict(list)
    for name, seed in product(names, plan.trials):
        x, y, outliers, truth = artl.datasets.paper_problem(name, seed=seed)
        model, kept = network_ransac(Trial(x, y, seed, plan.steps), broadcast=True)
        dropped[name].append(outliers.sum() - outliers[kept].sum())
        errors[name].append(error(model, line, truth(line)))
    rows = [
        ["Outliers dropped, of three", *(f"{np.mean(dropped[name]):.1f}" for name in names)],
        ["Error with the broadcast", *(spread(errors[name]) for name in names)],
    ]
    show(["the network's RANSAC", *names], rows)


def real_data(plan: Plan) -> None:
    if plan.tables is None:
        print("The real-data experiment was left out: it needs `--tables`.\n")
        return
    names = ["auto_mpg", "liver_disorders", "real_estate"][: 1 if plan.quick else None]
    errors = defaultdict(list)
    for name in names:
        table = np.loadtxt(plan.tables / f"{name}.csv", delimiter=",", skiprows=1)
        for seed in plan.trials[:3]:
            train, test = np.split(
                np.random.default_rng(seed).permutation(table), [len(table) * 7 // 10]
            )
            train, test = ((part - train.mean(0)) / train.std(0) for part in (train, test))
            y, _ = artl.datasets.corrupt(train[:, -1], 0.05, size=(2, 2), seed=seed)
            for method, fit in METHODS.items():
                predict = fit(Trial(train[:, :-1], y, seed, plan.steps, keep=0.95))
                errors[method, name].append(error(predict, test[:, :-1], test[:, -1]))
    show(["method", *names], [[m, *(spread(errors[m, name]) for name in names)] for m in METHODS])
