"""Fits a curve of which 15% of the targets are wrong, beside a network under squared loss."""

import keras
import matplotlib.pyplot as plt
import numpy as np

import keras_artl as artl

keras.utils.set_random_seed(0)
random = np.random.default_rng(0)


def truth(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * x[:, 0]) + x[:, 0] / 3


x = random.uniform(-3, 3, (300, 1))
y, _ = artl.datasets.corrupt(truth(x) + random.normal(0, 0.15, 300), 0.15, seed=0)

model = artl.ARTLModel()
model.fit(x, y)
print(model.outliers())

hidden = [keras.layers.Dense(32, "silu") for _ in range(3)]
plain = keras.Sequential([*hidden, keras.layers.Dense(1)])
plain.compile(keras.optimizers.Adam(0.003), "mse")
plain.fit(np.tile(x, (1000, 1)), np.tile(y, 1000), batch_size=100, verbose=0)

grid = np.linspace(-3, 3, 400)[:, None]
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
left.scatter(x, y, s=12, color="0.35", alpha=0.6, linewidths=0)
left.plot(grid, plain.predict(grid, verbose=0), linewidth=2)
artl.plots.fit(model, x, y, ax=right)
for ax, name, fitted in ((left, "Squared loss", plain), (right, "keras_artl", model)):
    error = np.mean((fitted.predict(grid, verbose=0)[:, 0] - truth(grid)) ** 2)
    ax.plot(grid, truth(grid), "k--", linewidth=1, label="truth", zorder=4)
    ax.set(title=f"{name}: error {error:.4f}", xlabel="x", ylabel="y")
    ax.legend(fontsize="small")
    print(ax.get_title())
figure.savefig("quickstart.png", dpi=110)
print("Wrote quickstart.png")
