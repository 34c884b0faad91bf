"""From a month of dirty sensor readings to a served check: fit, report, explain, export, query."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import tensorflow as tf

import keras_artl as artl

output = Path("output/sensors")
output.mkdir(parents=True, exist_ok=True)

# The bearing temperature of three pumps, each read once an hour.
random = np.random.default_rng(0)
hours = pd.date_range("2026-05-01", periods=30 * 24, freq="h", tz="UTC")
pumps = {"north": 0.0, "south": 4.0, "well": -3.0}
log = pd.MultiIndex.from_product([pumps, hours], names=["pump", "time"]).to_frame(index=False)
log["load"] = random.uniform(0.2, 1.0, len(log))
daily = 3 * np.sin(2 * np.pi * (log["time"].dt.hour - 9) / 24)
truth = 40 + 25 * log["load"] ** 2 + daily + log["pump"].map(pumps)
log["temperature"] = truth + random.normal(0, 0.8 * log["load"])

# What goes wrong: stuck readings, a logger's code for "no reading", and gaps.
log["temperature"], stuck = artl.datasets.corrupt(log["temperature"], 0.04, "stuck", seed=1)
log["temperature"], coded = artl.datasets.corrupt(log["temperature"], 0.03, "sentinel", seed=2)
log.loc[random.random(len(log)) < 0.02, "temperature"] = np.nan
log.loc[random.random(len(log)) < 0.03, "load"] = np.nan

x, y = log[["time", "pump", "load"]], log["temperature"]
model = artl.ARTLModel(seed=0)
model.fit(x, y)
print(model.selection)

report = model.outliers()
print(report)
log.join(report.to_frame()).query("outlier").to_csv(output / "flagged.csv", index=False)
wrong = (stuck | coded) & y.notna()
print(f"Found {report.mask[wrong].mean():.0%} of the wrong readings, ", end="")
print(f"and flagged {report.mask[~wrong].mean():.1%} of the good ones.")

print(model.explain(x))

figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
artl.plots.fit(model, x, y, features="load", ax=axes[0, 0])
artl.plots.residuals(model, ax=axes[0, 1])
artl.plots.strength_curve(model, ax=axes[0, 2])
artl.plots.effects(model, x, ax=axes[1])
figure.savefig(output / "diagnostics.png", dpi=85)

model.save(output / "pumps.keras")
model.export(output / "serving" / "1")

# The export takes raw columns, with dates as seconds since 1970.
request = {"time": [hours[-12].timestamp()], "pump": ["south"], "load": [0.7]}
request["observed"] = [[64.0]]
served = tf.saved_model.load(str(output / "serving" / "1"))
reply = served.signatures["check"](
    **{name: tf.constant(np.array(values)) for name, values in request.items()}
)
print(json.dumps({"signature_name": "check", "inputs": request}))
print(json.dumps({"outputs": {name: value.numpy().tolist() for name, value in reply.items()}}))
