"""Judges the rows of every output, and turns the scores of clean ones into conformal intervals."""

import math
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, in_chunks
from keras_artl.data.rows import Rows
from keras_artl.diagnostics import estimation
from keras_artl.diagnostics.judge import Judge, Readings, stuck_runs
from keras_artl.diagnostics.report import REASONS, OutlierReport, RowLabels
from keras_artl.settings import Settings

COVERAGE = 0.9
# Clean training rows push the cutoffs far out, but new rows may be dirtier.
_NEW_STRAYS = 0.01
_BIN_RATIO, _SMALLEST_BIN = 1.02, 1e-3


@dataclass(frozen=True, eq=False)
class Calibration:
    """For each output, a judge, rising `bounds`, and how many clean scores are `within` each."""

    judges: list[Judge]
    bounds: list[Array]
    within: list[Array]

    @classmethod
    def fit(cls, rows: Rows, expected: Array, settings: Settings) -> "Calibration":
        """Learns from rows that may be dirty. `expected` is in y's units, and not bounded."""
        numbers = rows.sample(np.random.default_rng(0))
        rows, expected = rows.take(numbers), expected[numbers]
        judges = []
        for output, (own, counted) in enumerate(readings(rows, expected)):
            if not counted.any():
                raise ValueError(f"Output {rows.source.output_names[output]!r} has no targets.")
            judges.append(
                estimation.judge_of(
                    own.take(counted & (stuck_runs(own.y[:, None])[:, 0] < 0)),
                    settings.bounds_of(output),
                )
            )
        return cls.of(judges, rows, expected)

    @classmethod
    def of(
        cls, judges: list[Judge], rows: Rows, expected: Array, flagged: Array | None = None
    ) -> "Calibration":
        """Takes the scores of a sample's clean rows. `flagged` replaces the judges' verdict."""
        if flagged is None:
            flagged = cls(judges, [], []).report(rows, expected, out_of_sample=False).flags
        outputs = zip(judges, readings(rows, expected), flagged.T, strict=True)
        scores = [np.sort(j.exact_scores(own.take(c & ~wrong))) for j, (own, c), wrong in outputs]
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

    def intervals(self, x: tf.Tensor, expected: tf.Tensor, multiples: tf.Tensor) -> list[tf.Tensor]:
        """Returns the lower and the upper ends, at a score for each output, in y's units."""
        table = tf.cast(tf.reshape(x, [-1, x.shape[1:].num_elements()]), tf.float64)
        ends = [j.interval(table, expected[:, k], multiples[k]) for k, j in enumerate(self.judges)]
        return [tf.stack(side, 1) for side in zip(*ends, strict=True)]

    def multiples(self, coverage: float, strict: bool = True) -> Array:
        """Returns the score, for each output, within which a clean reading lies that often."""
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

    def for_new_rows(self) -> "Calibration":
        """Returns judges that allow for mistakes where training showed none."""
        return replace(self, judges=[judge.wary(_NEW_STRAYS) for judge in self.judges])

    def report(
        self, rows: Rows, expected: Array, out_of_sample: bool, leeway: Array | None = None
    ) -> OutlierReport:
        """Scores and flags rows.

        `leeway`, shaped (rows, outputs, 2), gives the lowest and the highest expected values that
        are about as good as `expected`. A row is judged by whichever comes nearest.
        """

        def verdicts(chunk: slice) -> list[Array]:
            outputs = zip(self.judges, readings(rows.take(chunk), expected[chunk]), strict=True)
            found = [
                judge.verdict(own, None if leeway is None else leeway[chunk, output])
                for output, (judge, (own, _)) in enumerate(outputs)
            ]
            return [np.stack(part, axis=1) for part in zip(*found, strict=True)]

        source, size = rows.source, 20 * rows.encoder.chunk
        scores, probability, lower, upper, misses = in_chunks(verdicts, len(expected), size)
        runs = stuck_runs(np.where(source.counted, source.y, np.nan))
        stuck = np.stack([Judge.stuck(*pair) for pair in zip(runs.T, misses.T, strict=True)], 1)
        outside = [j.support.beyond(y) for j, y in zip(self.judges, source.y.T, strict=True)]
        wrong = probability > 0.5
        conditions = {"stuck": stuck, "out of bounds": wrong & np.stack(outside, 1)}
        conditions |= {"high": wrong & (scores > 0), "low": wrong}
        codes = [np.int8(REASONS.index(reason)) for reason in conditions]
        return OutlierReport(
            source.y,
            rows.targets.bounded(expected),
            np.abs(scores),
            np.where(stuck, 1, probability).astype(np.float32),
            np.select(list(conditions.values()), codes, np.int8(0)),
            lower,
            upper,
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


def readings(rows: Rows, expected: Array) -> list[tuple[Readings, Array]]:
    """Returns what a judge needs of each output, and which of its targets count."""
    source, x = rows.source, rows.x.reshape(len(expected), math.prod(rows.encoder.shape))
    weight = None if source.sample_weight is None else np.log(source.sample_weight + 1e-300)
    outputs = zip(source.y.T, source.counted.T, expected.T, strict=True)
    return [(Readings(x, np.where(c, y, np.nan), own, weight), c) for y, c, own in outputs]


def _bound(bounds: Array, within: Array, coverage: float) -> float:
    rows = int(within.max(initial=0))
    return float(bounds[np.searchsorted(within, min(_rank(rows, coverage), rows))]) if rows else 0.0


def _rank(rows: int, coverage: float) -> int:
    return max(1, math.ceil((rows + 1) * coverage - 1e-9))
