"""A judge for each output: fitting them to rows, and their joint report."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest, in_chunks
from keras_artl.data.rows import Rows
from keras_artl.diagnostics import estimation
from keras_artl.diagnostics.judge import Judge, Readings, stuck_runs
from keras_artl.diagnostics.labels import RowLabels
from keras_artl.diagnostics.report import REASONS, OutlierReport
from keras_artl.maths.either import clip, where
from keras_artl.maths.mixture import LIKELY_STRAYS
from keras_artl.settings import Settings

_FLAGGED, _LARGEST = 0.5, 1e290


def readings(rows: Rows, expected: Array) -> list[tuple[Readings, Array]]:
    """Returns what a judge needs of each output, and which of its targets count."""
    source, x = rows.source, np.asarray(rows.encoder.table(rows.packed))
    weight = None if source.sample_weight is None else np.log(source.sample_weight + 1e-300)
    doubts = np.asarray(rows.targets.doubts(rows.encoder, rows.raw, tf.constant(expected)))
    outputs = zip(source.y.T, source.counted.T, expected.T, doubts.T, strict=True)
    trends = tuple(np.flatnonzero(rows.encoder.drifts).tolist())
    return [
        (
            Readings(x, np.where(counted, y, np.nan), own, weight, doubt, trends, source.blocks),
            counted,
        )
        for y, counted, own, doubt in outputs
    ]


def fit(rows: Rows, expected: Array, settings: Settings) -> list[Judge]:
    """Learns from training rows, which may be dirty. `expected` is in y's units, not bounded."""
    outputs = enumerate(_evidence(rows, expected))
    keep = settings.keep or 1.0
    return [
        estimation.judge_of(_among_kept(own, keep), settings.bounds_of(n)) for n, own in outputs
    ]


def refit(judges: list[Judge], rows: Rows, expected: Array) -> list[Judge]:
    """Learns from other residuals. The steps, bounds and swaps stay those of the training rows."""
    refitted = []
    for judge, own in zip(judges, _evidence(rows, expected), strict=True):
        warps, swaps = estimation.scales(own.y, judge.support), judge.mixture.swaps
        found, _ = estimation.estimate(own, judge.support, warps, swaps=swaps)
        refitted.append(estimation.lenient(found, own))
    return refitted


def with_swaps(judges: list[Judge], rows: Rows, expected: Array) -> list[Judge]:
    """Returns judges from which `refit` takes the share of these rows that look replaced."""
    return [
        replace(judge, mixture=replace(judge.mixture, swaps=estimation.swapped_share(own)))
        for judge, own in zip(judges, _evidence(rows, expected), strict=True)
    ]


def covering(judges: list[Judge], found: OutlierReport, settings: Settings) -> list[Judge]:
    """Returns the judges without any bound that a sample suggested and the clean rows refute."""
    outputs = enumerate(zip(judges, found.observed.T, found.clean.T, strict=True))
    return [
        replace(judge, support=judge.support.covering(y[clean], settings.bounds_of(n)))
        for n, (judge, y, clean) in outputs
    ]


def report_new(judges: list[Judge], rows: Rows, expected: Array) -> OutlierReport:
    """Reports on unseen rows, allowing for mistakes where training showed none."""
    return report([judge.wary(LIKELY_STRAYS) for judge in judges], rows, expected, True)


def check(
    judges: list[Judge], x: Nest, y: Nest, expected: Nest, doubts: Nest
) -> dict[str, tf.Tensor]:
    """Returns, in a graph, what `report_new` says of each row when it is given that row alone."""
    missing, x = tf.math.is_nan(y), tf.cast(x, tf.float64)
    # A graph cannot refuse infinity as `fit` does, so it becomes a value that is surely flagged.
    y = clip(tf.where(missing, expected, y), -_LARGEST, _LARGEST)
    found = [
        judge.wary(LIKELY_STRAYS).check(Readings(x, y[:, k], expected[:, k], None, doubts[:, k]))
        for k, judge in enumerate(judges)
    ]
    scores, probability = (
        where(missing, np.nan, tf.stack(part, 1)) for part in zip(*found, strict=True)
    )
    return {"score": tf.abs(scores), "probability": probability, "flag": probability > _FLAGGED}


def report(
    judges: list[Judge],
    rows: Rows,
    expected: Array,
    out_of_sample: bool = False,
    leeway: Array | None = None,
) -> OutlierReport:
    """Scores and flags rows.

    `leeway`, shaped (rows, outputs, 2), gives the lowest and the highest expected values that
    are about as good as `expected`. A row is judged by whichever comes nearest.
    """

    def verdicts(chunk: slice) -> list[Array]:
        some = rows.take(chunk)
        outputs = zip(judges, readings(some, expected[chunk]), strict=True)
        found = [
            judge.verdict(own, None if leeway is None else leeway[chunk, output])
            for output, (judge, (own, _)) in enumerate(outputs)
        ]
        tables = [np.stack(part, axis=1) for part in zip(*found, strict=True)]
        return [*tables, np.asarray(rows.encoder.unfamiliar(some.raw))]

    source, size = rows.source, 20 * rows.encoder.chunk
    scores, probability, lower, upper, misses, strange = in_chunks(verdicts, len(expected), size)
    runs = stuck_runs(np.where(source.counted, source.y, np.nan))
    stuck = np.stack([Judge.stuck(*pair) for pair in zip(runs.T, misses.T, strict=True)], 1)
    outside = [j.support.beyond(y) for j, y in zip(judges, source.y.T, strict=True)]
    wrong = probability > _FLAGGED
    conditions = {"stuck": stuck, "out of bounds": wrong & np.stack(outside, 1)}
    conditions |= {"high": wrong & (scores > 0), "low": wrong}
    codes = [np.int8(REASONS.index(reason)) for reason in conditions]
    return OutlierReport(
        source.y,
        rows.targets.bounded(expected),
        scores,
        np.where(stuck, 1, probability).astype(np.float32),
        np.select(list(conditions.values()), codes, np.int8(0)),
        lower,
        upper,
        strange,
        source.output_names,
        out_of_sample,
        RowLabels.of(source.index),
    )


def _among_kept(rows: Readings, keep: float) -> Readings:
    """Leaves out the levels at which every row is trimmed, which would pass for noisy ones."""
    sizes = np.abs(rows.y - rows.expected)
    kept = rows.expected[sizes <= np.quantile(sizes, keep)]
    return rows.take((rows.expected >= kept.min()) & (rows.expected <= kept.max()))


def _evidence(rows: Rows, expected: Array) -> list[Readings]:
    """Returns a sample of each output's targets, without the runs that may be stuck."""
    numbers = rows.sample(np.random.default_rng(0))
    rows.source.require(1, "Calibration")
    return [
        own.take(counted & (stuck_runs(own.y[:, None])[:, 0] < 0))
        for own, counted in readings(rows.take(numbers), expected[numbers])
    ]
