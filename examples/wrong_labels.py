"""Finds the wrong labels among handwritten digits, and draws the worst as `wrong_labels.png`."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import keras_artl as artl

keras.utils.set_random_seed(0)
digits, random = load_digits(), np.random.default_rng(0)
images = digits.images[..., None].astype(np.uint8)
# The real labels are nearly all right, so a fifth are redrawn to give the model something to find.
redrawn = random.random(len(images)) < 0.2
labels = np.where(redrawn, random.integers(10, size=len(images)), digits.target)

network = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Rescaling(1 / 16),
        layers.Conv2D(16, 3, activation="relu"),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Flatten(),
        layers.Dense(64, "relu"),
        layers.Dense(1),
    ]
)
model = artl.ARTLModel(network)
model.fit(images, labels)
report = model.outliers()
print(report)

far, right = np.abs(labels - digits.target) > 2, labels == digits.target
print(
    f"Found {report.mask[far].mean():.0%} of the labels that are off by more than 2, "
    f"and flagged {report.mask[right].mean():.1%} of the right ones."
)

figure, axes = plt.subplots(3, 8, figsize=(10, 4.6), layout="constrained")
for ax, row in zip(axes.flat, np.argsort(-report.score), strict=False):
    ax.imshow(images[row, ..., 0], cmap="gray_r")
    ax.set_title(f"label {labels[row]}\nexpected {report.expected[row, 0]:.1f}", fontsize=9)
    ax.set(xticks=[], yticks=[])
figure.savefig("wrong_labels.png", dpi=80)
