"""Judges rows, and turns the residuals of the clean ones into conformal intervals."""

import math
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, in_chunks
from keras_artl.data.rows import Rows
from keras_artl.diagnostics.judge import Judge, stuck_runs
from keras_artl.diagnostics.report import OutlierReport, RowLabels

COVERAGE = 0.9
# Clean training rows push the cutoffs far out, but new rows may be dirtier.
NEW_ROW_CUTOFF = 6.0
_BIN_RATIO, _SMALLEST_BIN = 1.02, 1e-3


@dataclass(frozen=True, eq=False)
class Calibration:
    """For each output, a judge, rising `bounds`, and how many clean scores are `within` each."""

    judges: list[Judge]
    bounds: list[Array]
    within: list[Array]

    @classmethod
    def fit(cls, rows: Rows, expected: Array, flagged: Array | None = None) -> "Calibration":
        """Learns from rows that may be dirty. `flagged` replaces its own verdict on them."""
        numbers = rows.sample(np.random.default_rng(0))
        rows, expected = rows.take(numbers), expected[numbers]
        x, y, judges = rows.x, rows.y, []
        for output, counted in enumerate(rows.source.counted.T):
            if not counted.any():
                raise ValueError(f"Output {rows.source.output_names[output]!r} has no targets.")
            judges.append(Judge.fit(x[counted], y[counted, output], expected[counted, output]))
        report = cls(judges, [], []).report(rows, expected, out_of_sample=False)
        clean = rows.source.counted & ~(report.flags if flagged is None else flagged[numbers])
        scores = [np.sort(s[c]) for s, c in zip(report.scores.T, clean.T, strict=True)]
        return cls(judges, scores, [np.arange(1, len(s) + 1) for s in scores]).binned()

    def binned(self) -> "Calibration":
        """Rounds the bounds up to a grid, so that they are no longer the rows' own residuals.

        The grid passes through the bound of the usual coverage, which thus stays as it is.
        """
        bounds, within = [], []
        for own, counts in zip(self.bounds, self.within, strict=True):
            anchor = max(_bound(own, counts, COVERAGE), 1e-12)
            steps = np.log(np.maximum(own / anchor, _SMALLEST_BIN)) / np.log(_BIN_RATIO)
            bins = np.ceil(steps - 1e-6)
            last = np.diff(bins, append=np.inf) > 0
            bounds.append(anchor * _BIN_RATIO ** bins[last])
            within.append(counts[last])
        return Calibration(self.judges, bounds, within)

    def sd(self, x: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the noise sd, shaped like the network's `outputs` and in their units."""
        return tf.stack([judge.noise(x, outputs[:, k]) for k, judge in enumerate(self.judges)], 1)

    def multiples(self, coverage: float, strict: bool = True) -> Array:
        """Returns how many noise sd, for each output, cover a clean observation that often."""
        if strict and not self.covers(coverage):
            raise ValueError(
                f"`coverage={coverage}` needs {math.ceil(coverage / (1 - coverage) - 1e-6)} clean "
                f"calibration rows, but there are {self._rows}. Ask for less, or pass more rows "
                "to `calibrate(x, y)`."
            )
        return np.array([_bound(*p, coverage) for p in zip(self.bounds, self.within, strict=True)])

    def covers(self, coverage: float) -> bool:
        """Says whether there are enough clean rows for this coverage."""
        return _rank(self._rows, coverage) <= self._rows

    def report(
        self, rows: Rows, expected: Array, out_of_sample: bool, cap: float = np.inf
    ) -> OutlierReport:
        """Scores and flags rows. Nothing beyond `cap` sd is left unflagged."""
        source = rows.source
        (sd,) = in_chunks(
            lambda c: [self.sd(rows.encoder.unpack(rows.packed[c]), tf.constant(expected[c]))],
            len(expected),
            50 * rows.encoder.chunk,
        )
        y = np.where(source.counted, source.y, np.nan)
        residuals = rows.targets.encode(y) - expected
        columns = zip(self.judges, stuck_runs(y).T, residuals.T, sd.T, strict=True)
        flags = [j.flags(r, s, cap) | j.stuck(runs, r, s) for j, runs, r, s in columns]
        return OutlierReport(
            source.y,
            rows.targets.decode(expected).numpy(),
            np.abs(residuals) / sd,
            np.stack(flags, axis=1),
            source.output_names,
            out_of_sample,
            RowLabels.of(source.index),
        )

    @property
    def _rows(self) -> int:
        return min(int(counts.max(initial=0)) for counts in self.within)


@dataclass(frozen=True, eq=False)
class Evidence:
    """What cross-validation found, which later training can only depart from.

    Attributes:
        calibration: From out-of-fold residuals.
        clean: The share of each output's targets that were not flagged.
        fitted: The in-sample bound of the model that the search led to, once that is trained.
    """

    calibration: Calibration
    clean: Array
    fitted: Array | None

    def follow(self, rows: Rows, expected: Array) -> tuple["Evidence", Calibration]:
        """Returns a calibration for a model that now expects this of its training rows.

        No row is unseen any more, so the error on new rows is inferred. A rise in the training
        error carries over to them. A fall is taken as overfitting, which costs new rows as much
        as it saves on the old.
        """
        held_out = np.maximum(self.calibration.multiples(COVERAGE, strict=False), 0.1)
        scores = self.calibration.report(rows, expected, out_of_sample=False).scores
        levels = zip(scores.T, COVERAGE * self.clean, strict=True)
        now = np.array([np.nanquantile(own, level) for own, level in levels])
        then = np.minimum(now, held_out) if self.fitted is None else self.fitted
        stretches = np.log1p(np.abs(now**2 - then**2) / held_out**2) / 2
        judges = [
            replace(judge, noise=replace(judge.noise, level=judge.noise.level + float(stretch)))
            for judge, stretch in zip(self.calibration.judges, stretches, strict=True)
        ]
        return replace(self, fitted=then), replace(self.calibration, judges=judges)


def _bound(bounds: Array, within: Array, coverage: float) -> float:
    rows = int(within.max(initial=0))
    return float(bounds[np.searchsorted(within, min(_rank(rows, coverage), rows))]) if rows else 0.0


def _rank(rows: int, coverage: float) -> int:
    return max(1, math.ceil((rows + 1) * coverage - 1e-9))
