"""Shows the limit on clusters of bad rows, on three classic tables from R's robustbase.

python -m benchmarks.clusters TABLES_FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_artl as artl
from benchmarks.tables import show

# The rows that the literature names as wrong, counted from zero.
BAD_ROWS = {"telef": range(14, 20), "stars_cyg": [10, 19, 29, 33], "hbk": range(10)}


def verdicts(folder: Path, name: str) -> list[str]:
    table = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
    bad = np.isin(np.arange(len(table)), BAD_ROWS[name])
    line = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    cells = []
    for model in (artl.ARTLModel(seed=0), artl.ARTLModel(line, strength=0, keep=0.7, seed=0)):
        model.fit(table[:, :-1], table[:, -1], verbose=0)
        flagged = model.outliers().mask
        cells.append(f"{flagged[bad].sum()} of {bad.sum()}, and {flagged[~bad].sum()} others")
    return cells


if __name__ == "__main__":
    rows = [(name, *verdicts(Path(sys.argv[1]), name)) for name in BAD_ROWS]
    show(["table", "the default flags", "a linear network with `keep=0.7` flags"], rows)
