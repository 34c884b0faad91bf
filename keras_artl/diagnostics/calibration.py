"""Turns the scores of clean rows into conformal intervals."""

import math
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.diagnostics import panel
from keras_artl.diagnostics.judge import Judge, Readings

COVERAGE = 0.9
# About how many numbers are fitted to the same residuals: the noise's, and the choice of members.
_FITTED = 6
_BIN_RATIO, _SMALLEST_BIN = 1.02, 1e-3


@dataclass(frozen=True, eq=False)
class Calibration:
    """For each output, a judge, rising `bounds`, and how many clean scores are `within` each."""

    judges: list[Judge]
    bounds: list[Array]
    within: list[Array]

    @classmethod
    def of(cls, judges: list[Judge], rows: Rows, expected: Array, clean: Array) -> Calibration:
        """Takes the scores of the `clean` targets, in a sample of the rows."""
        some = rows.sample(np.random.default_rng(0))
        outputs = panel.readings(rows.take(some), expected[some])
        scores = [
            np.sort(judge.exact_scores(own.take(kept))) * _allowance(own.take(kept))
            for judge, (own, _), kept in zip(judges, outputs, clean[some].T, strict=True)
        ]
        return cls(judges, scores, [np.arange(1, len(s) + 1) for s in scores]).binned()

    @classmethod
    def on_unseen(cls, judges: list[Judge], rows: Rows, expected: Array) -> Calibration:
        """Takes the noise and the scores from rows that the networks did not see, dirty or not."""
        judges = panel.refit(judges, rows, expected)
        return cls.of(judges, rows, expected, panel.report(judges, rows, expected).clean)

    def binned(self) -> Calibration:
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

    def intervals(
        self, x: tf.Tensor, expected: tf.Tensor, doubts: tf.Tensor, multiples: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns the lower and the upper ends, at a score for each output, in y's units."""
        table = tf.cast(x, tf.float64)
        ends = [
            judge.interval(table, expected[:, k], doubts[:, k], multiples[k])
            for k, judge in enumerate(self.judges)
        ]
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

    def follow(self, rows: Rows, expected: Array) -> tuple[Evidence, Calibration]:
        """Returns a calibration for a model that now expects this of its training rows.

        No row is unseen any more, so the error on new rows is inferred. A rise in the training
        error carries over to them. A fall is taken as overfitting, which costs new rows as much
        as it saves on the old.
        """
        held_out = np.maximum(self.calibration.multiples(COVERAGE, strict=False), 0.1)
        scores = panel.report(self.calibration.judges, rows, expected).scores
        levels = zip(scores.T, COVERAGE * self.clean, strict=True)
        now = np.array([np.nanquantile(own, level) for own, level in levels])
        then = np.minimum(now, held_out) if self.fitted is None else self.fitted
        stretches = np.log1p(np.abs(now**2 - then**2) / held_out**2) / 2
        judges = [
            replace(judge, noise=replace(judge.noise, level=judge.noise.level + float(stretch)))
            for judge, stretch in zip(self.calibration.judges, stretches, strict=True)
        ]
        return replace(self, fitted=then), replace(self.calibration, judges=judges)


def _allowance(rows: Readings) -> float:
    """Widens the scores of rows that share their noise, since they show less of it."""
    return 1 + _FITTED * (rows.redundancy - 1) / max(len(rows.y), 1)


def _bound(bounds: Array, within: Array, coverage: float) -> float:
    rows = int(within.max(initial=0))
    return float(bounds[np.searchsorted(within, min(_rank(rows, coverage), rows))]) if rows else 0.0


def _rank(rows: int, coverage: float) -> int:
    return max(1, math.ceil((rows + 1) * coverage - 1e-9))
