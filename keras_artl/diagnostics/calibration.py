"""Judges rows, and turns the residuals of the clean ones into conformal intervals."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.samples import Samples
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.judge import Judge, stuck_runs
from keras_artl.diagnostics.report import OutlierReport, RowLabels

MOST_ROWS = 20_000
# Clean training rows push the cutoffs far out, but new rows may be dirtier.
NEW_ROW_CUTOFF = 6.0


class Predicted(NamedTuple):
    """Rows, and what a model expects of them in its own standardised units."""

    samples: Samples
    packed: tf.Tensor
    expected: Array
    encoder: Encoder
    targets: TargetScale

    def take(self, rows: Array) -> "Predicted":
        """Returns some of the rows."""
        packed = tf.gather(self.packed, rows)
        return self._replace(
            samples=self.samples.take(rows), packed=packed, expected=self.expected[rows]
        )


@dataclass(frozen=True, eq=False)
class Calibration:
    """For each output, a judge and the sorted scores of clean rows."""

    judges: list[Judge]
    scores: list[Array]

    @classmethod
    def fit(cls, rows: Predicted, flagged: Array | None = None) -> "Calibration":
        """Learns from rows that may be dirty. `flagged` replaces its own verdict on them."""
        used = rows.samples.used
        most = sample_size(rows.encoder.shape)
        if len(used) > most:
            used = np.sort(np.random.default_rng(0).choice(used, most, replace=False))
        rows = rows.take(used)
        x, y = rows.encoder.unpack(rows.packed).numpy(), rows.targets.encode(rows.samples.y)
        judges = []
        for output, counted in enumerate(rows.samples.counted.T):
            if not counted.any():
                raise ValueError(f"Output {rows.samples.output_names[output]!r} has no targets.")
            judges.append(Judge.fit(x[counted], y[counted, output], rows.expected[counted, output]))
        report = cls(judges, []).report(rows, out_of_sample=False)
        clean = rows.samples.counted & ~(report.flags if flagged is None else flagged[used])
        return cls(judges, [np.sort(s[c]) for s, c in zip(report.scores.T, clean.T, strict=True)])

    def sd(self, x: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the noise sd, shaped like the network's `outputs` and in their units."""
        return tf.stack([judge.noise(x, outputs[:, k]) for k, judge in enumerate(self.judges)], 1)

    def multiples(self, coverage: float) -> Array:
        """Returns how many noise sd, for each output, cover a clean observation that often."""
        if not self.covers(coverage):
            raise ValueError(
                f"`coverage={coverage}` needs {math.ceil(coverage / (1 - coverage) - 1e-6)} clean "
                f"calibration rows, but there are {min(map(len, self.scores))}. Ask for less, or "
                "pass more rows to `calibrate(x, y)`."
            )
        return np.array([scores[_rank(len(scores), coverage) - 1] for scores in self.scores])

    def covers(self, coverage: float) -> bool:
        """Says whether there are enough clean rows for this coverage."""
        return all(_rank(len(scores), coverage) <= len(scores) for scores in self.scores)

    def report(self, rows: Predicted, out_of_sample: bool, cap: float = np.inf) -> OutlierReport:
        """Scores and flags rows. Nothing beyond `cap` sd is left unflagged."""
        samples, size = rows.samples, sample_size(rows.encoder.shape) * 10
        sd = np.concatenate(
            [
                self.sd(
                    rows.encoder.unpack(rows.packed[first : first + size]),
                    tf.constant(rows.expected[first : first + size]),
                )
                for first in range(0, len(samples.y), size)
            ]
        )
        y = np.where(samples.counted, samples.y, np.nan)
        residuals = rows.targets.encode(y) - rows.expected
        columns = zip(self.judges, stuck_runs(y).T, residuals.T, sd.T, strict=True)
        flags = [j.flags(r, s, cap) | j.stuck(runs, r, s) for j, runs, r, s in columns]
        return OutlierReport(
            samples.y,
            rows.targets.decode(tf.constant(rows.expected)).numpy(),
            np.abs(residuals) / sd,
            np.stack(flags, axis=1),
            samples.output_names,
            out_of_sample,
            RowLabels.of(samples.index),
        )


def sample_size(shape: tuple[int, ...]) -> int:
    """Returns how many rows of this shape to work on at once, where a sample will do."""
    return max(2000, min(MOST_ROWS, 20_000_000 // math.prod(shape)))


def _rank(rows: int, coverage: float) -> int:
    return max(1, math.ceil((rows + 1) * coverage - 1e-9))
