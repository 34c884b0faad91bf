"""Fits a CSV table, and compares the result with the same network under squared loss.

    python examples/own_table.py TABLE.csv --target COLUMN

It holds 30% of the rows out for testing. To show the difference, it raises a share of the training
targets by 3 to 8 standard deviations; pass `--corrupt 0` to leave your data as it is.
"""

import argparse

import keras
import numpy as np
import pandas as pd

import keras_artl as artl


def network() -> keras.Model:
    hidden = [keras.layers.Dense(32, "silu") for _ in range(2)]
    return keras.Sequential([*hidden, keras.layers.Dense(1)])


def compare(table: pd.DataFrame, target: str, share: float, seed: int) -> None:
    if target not in table:
        raise ValueError(
            f"There is no column {target!r} among {list(table)}. The first line must be the "
            "header; if commas do not separate the columns, pass `--sep`."
        )
    if table.empty:
        raise ValueError("The table has no rows.")
    if not pd.api.types.is_numeric_dtype(table[target]):
        text = table[target][pd.to_numeric(table[target], errors="coerce").isna()].dropna()
        raise ValueError(f"Column {target!r} must hold numbers, not {text[:3].tolist()}.")
    keras.utils.set_random_seed(seed)
    table = table.dropna(subset=target)
    table = table.sample(frac=1, random_state=seed)
    train, test = table[: len(table) * 7 // 10], table[len(table) * 7 // 10 :]
    y, _ = artl.datasets.corrupt(train[target], share, seed=seed)
    models = {
        "keras_artl, nothing set": artl.ARTLModel(),
        "keras_artl, a 2 x 32 network": artl.ARTLModel(network()),
        "the same network, squared loss": artl.ARTLModel(network(), strength=0, keep=1),
    }
    for model in models.values():
        model.fit(train.drop(columns=target), y, verbose=0)
    print(models["keras_artl, nothing set"].outliers())
    print(f"\nTest MSE on standardised {target}, with {share:.0%} of the training targets raised:")
    for name, model in models.items():
        errors = (model.predict(test)[:, 0] - test[target]) / train[target].std()
        print(f"  {name:<32}{np.mean(errors**2):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--target", required=True, help="the column to predict")
    parser.add_argument("--corrupt", type=float, default=0.1, help="the share of targets to raise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sep", default=",", help="what separates the columns")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--dates", nargs="*", default=[], help="columns of ISO 8601 dates")
    given = parser.parse_args()
    try:
        read = pd.read_csv(
            given.table,
            sep=given.sep,
            decimal=given.decimal,
            encoding=given.encoding,
            parse_dates=given.dates,
            date_format="ISO8601",
            index_col=False,
            skipinitialspace=True,
        )
        compare(read, given.target, given.corrupt, given.seed)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{given.table}: {error}\n")
