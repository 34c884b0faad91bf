"""Flags and forecasts on a year of a wind turbine's readings, against model-labelled faults.

python -m benchmarks.turbine TABLES_FOLDER [--seeds 411 412 413]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import keras_artl as artl
from benchmarks import peers
from benchmarks.tables import cached, show

WIND, DATED, ROWS = ["speed", "direction"], ["time", "speed", "direction"], 8000


def readings(file: str, seed: int) -> pd.DataFrame:
    """Returns the rows shuffled, with labels that follow from the maker's curve."""
    data = pd.read_csv(file, parse_dates=["time"]).sample(frac=1, random_state=seed)
    speed, power, theory = data["speed"], data["power"], data["theory"]
    down, calm = (speed > 4.5) & (power <= 5), (speed < 3) & (power <= 5)
    working = np.where(speed <= 13, power >= 0.7 * theory, power > 3400) & (speed >= 3)
    curtailed = ~down & (speed > 6) & (power < 0.6 * theory)
    healthy = calm | speed.between(3, 4.5) | working
    return data.assign(down=down, calm=calm, curtailed=curtailed, healthy=healthy)


def fitted(rows: pd.DataFrame, columns: list[str], seed: int) -> artl.ARTLModel:
    model = artl.ARTLModel(seed=seed)
    model.fit(rows[columns], rows["power"], verbose=0)
    return model


def healthy_error(predictions: np.ndarray, rows: pd.DataFrame) -> float:
    return np.sqrt(np.mean((np.ravel(predictions) - rows["power"])[rows["healthy"]] ** 2))


def year(file: str, dated: bool, seed: int) -> dict[str, float]:
    """Trains on random readings, and judges the rest."""
    data = readings(file, seed)
    model, rest = fitted(data[:ROWS], DATED if dated else WIND, seed), data[ROWS:]
    flagged = model.outliers(rest, rest["power"]).mask
    kinds = ("down", "curtailed", "calm", "healthy")
    gale = rest[:50].assign(speed=24.0)
    december = rest[rest["time"] >= "2018-12"]
    shuffled, ordered = (
        model.outliers(rows, rows["power"]).to_frame()["outlier"].sort_index()
        for rows in (december, december.sort_index())
    )
    return {f"{kind} rows flagged": flagged[rest[kind]].mean() for kind in kinds} | {
        "RMSE on healthy rows, kW": healthy_error(model.predict(rest), rest),
        "highest at 24 m/s, kW": model.predict(gale).max(),
        "December's flags that depend on the order": (shuffled != ordered).mean(),
    }


def forecast(file: str, seed: int) -> dict[str, float]:
    """Trains on January to September, and judges December's healthy rows."""
    data = readings(file, seed)
    model = fitted(data[data["time"] < "2018-10"][:ROWS], DATED, seed)
    rows = data[(data["time"] >= "2018-12") & data["healthy"]]
    lower, upper = map(np.ravel, model.predict_interval(rows))
    later = model.predict(rows.assign(time=rows["time"] + pd.Timedelta(days=730)))
    return {
        "covered": np.mean((lower <= rows["power"]) & (rows["power"] <= upper)),
        "flagged": model.outliers(rows, rows["power"]).mask.mean(),
        "mean width, kW": np.mean(upper - lower),
        "RMSE, kW": healthy_error(model.predict(rows), rows),
        "highest two years on, kW": later.max(),
        "highest target, kW": data["power"].max(),
    }


def peer(name: str, file: str, seed: int) -> dict[str, float]:
    data = readings(file, seed)
    x = data[DATED].assign(time=data["time"].astype("int64") * 1.0)
    predictions = peers.ON_FRAMES[name](x[:ROWS], data["power"][:ROWS].to_numpy(), x[ROWS:])
    return {name: healthy_error(predictions, data[ROWS:])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[411, 412, 413])
    given = parser.parse_args()
    file = str(given.tables / "turbine.csv")

    def mean(*arguments: object) -> pd.Series:
        return pd.DataFrame([cached(*arguments, seed) for seed in given.seeds]).mean()

    both = pd.concat([mean(year, file, dated) for dated in (False, True)], axis=1)
    show(["the year", "without the date", "with it"], both.itertuples())
    show(["December", "mean"], mean(forecast, file).items())
    errors = pd.concat([mean(peer, name, file) for name in peers.ON_FRAMES])
    show(["peer, with the date", "RMSE on healthy rows, kW"], errors.items())
