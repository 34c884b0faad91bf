"""Everything that a fit learns, and the predictions that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, in_chunks
from keras_artl.data.features import Encoder
from keras_artl.data.identity import Identity
from keras_artl.data.rows import Rows
from keras_artl.data.source import Source, read_source
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics import panel
from keras_artl.diagnostics.calibration import COVERAGE, Calibration, Evidence
from keras_artl.diagnostics.judge import Judge
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.families.learner import Form, Learner
from keras_artl.families.stacks import Members
from keras_artl.maths import trimming
from keras_artl.search.choose import Choice
from keras_artl.search.problem import Problem
from keras_artl.selection import Selection
from keras_artl.settings import Settings
from keras_artl.training.epochs import divergence
from keras_artl.training.loop import Graph, Traces


@dataclass(frozen=True, eq=False)
class FitResult:
    """One fit. Only its network's weights ever change. Keras does not track this object.

    Attributes:
        encoder: How x is scaled.
        targets: How y is scaled.
        output_names: The outputs.
        selection: The settings.
        premises: `Settings.premises`, as they were.
        seed: Of the penalty's points and the shuffling.
        identity: Of the training rows, to recognise them in a later fit.
        set_aside: `Identity.places` of the flagged targets that trimming by size would miss.
        initial: `Learner.initial`, from which a later search starts.
        evidence: What cross-validation found, if the intervals rest on that.
        report: On the training rows; `None` once loaded from a file without it.
        calibration: The noise and the interval widths; `None` only while training.
        calibrated: Whether `calibration` holds for rows that the networks did not see.
        network: The network, once `assembled`.
        members: The same as stacks, with their penalties.
        traces: The graphs that have captured this fit.
    """

    encoder: Encoder
    targets: TargetScale
    output_names: list[str]
    selection: Selection
    premises: dict[str, Any]
    seed: int
    identity: Identity
    set_aside: Array | None
    initial: list[Array] | None
    evidence: Evidence | None
    report: OutlierReport | None
    calibration: Calibration | None = None
    calibrated: bool = False
    network: Any = None
    members: Members = Members((), ())  # noqa: RUF009, as it is immutable.
    traces: Traces = field(default_factory=Traces)

    @classmethod
    def starting(cls, choice: Choice, problem: Problem, identity: Identity) -> "FitResult":
        """Returns the fit at the start of its training, with the weights that were chosen."""
        rows, learner, settings, *_ = problem
        aside = None if choice.set_aside is None else identity.places(choice.set_aside)
        scaling = (rows.encoder, choice.targets, rows.source.output_names, choice.selection)
        found = (learner.initial, choice.evidence, choice.report)
        result = cls(*scaling, settings.premises, choice.seed, identity, aside, *found)
        result = result.assembled(learner)
        result.members.start_from(choice.weights)
        return result

    @property
    def strengths(self) -> tf.Tensor:
        """λ for each member."""
        return tf.constant([s for b in self.selection.blocks for s in b.strengths], tf.float32)

    @property
    def form(self) -> Form:
        """What decides the network's variables."""
        blocks = [[b.family, b.width, len(b.strengths)] for b in self.selection.blocks]
        decays = bool(self.selection.candidates)
        shape, levels = list(self.encoder.shape), list(self.encoder.levels)
        return Form(shape, len(self.output_names), blocks, decays, levels)

    @property
    def judges(self) -> list[Judge]:
        """Of each output."""
        return self.calibration.judges if self.calibration else []

    @property
    def has_intervals(self) -> bool:
        """Whether it can give intervals at the usual coverage."""
        return bool(self.calibrated and self.calibration and self.calibration.covers(COVERAGE))

    def assembled(self, learner: Learner, present: keras.Layer | None = None) -> "FitResult":
        """Returns the fit with a network: the `present` one if it will do."""
        network, stacks = learner.assemble(self.form, present)
        members = Members(stacks, [(b.order, b.power) for b in self.selection.blocks])
        return replace(self, network=network, members=members, traces=Traces())

    def continued(self, source: Source, settings: Settings) -> tuple["FitResult", Rows] | None:
        """Returns the fit, ready for more training, if these are its rows and its settings."""
        columns = [[(f.name, f.kind) for f in own.fields] for own in (source, self.encoder)]
        alike = self.selection.honours(settings) and self.premises == settings.premises
        found = self.identity.find(source) if alike and columns[0] == columns[1] else None
        if found is None:
            return None
        return replace(self, identity=found[1], report=None), self.rows(found[0])

    def same_as(self, other: "FitResult") -> bool:
        """Says whether both are stages of one fit."""
        ours, theirs = (
            (r.identity.digest, r.selection, r.seed, r.targets.scale.tolist())
            for r in (self, other)
        )
        return ours == theirs

    def training_tensors(self, rows: Rows) -> list[tf.Tensor]:
        """Returns `rows.tensors`, without the targets that are set aside."""
        places = self.set_aside
        return rows.tensors(places is not None and self.identity.mask(places, rows.source.y.shape))

    def trimming(self, rows: Rows, data: list[tf.Tensor]) -> tuple[tf.Tensor, Array]:
        """Returns the residuals as ξ is held, and how many to trim from each of their columns."""
        y, counted = (tensor[:, None] for tensor in (data[1], data[3]))
        residuals = self.targets.link().residuals(y, tf.constant(self.outputs(rows)))
        residuals = tf.reshape(tf.where(counted, residuals, 0.0), [len(y), -1])
        kept = trimming.kept_count(self.selection.keeps, rows.source.counted.sum(axis=0)).numpy()
        return residuals, np.tile(np.maximum(np.sum(data[3], axis=0) - kept, 0), self.members.size)

    def judged(self, rows: Rows, validation: Rows | None, settings: Settings) -> "FitResult":
        """Returns the fit with a calibration and a report that describe the present weights."""
        expected = self.expect(rows)
        if not np.isfinite(expected).all():
            raise divergence("the network's outputs are not finite")
        evidence, held_out = self.evidence, validation and validation.source.counted.any(0).all()
        if evidence is not None:
            evidence, calibration = evidence.follow(rows, expected)
            report = self.report or panel.report(calibration.judges, rows, expected)
        else:
            judges = panel.fit(rows, expected, settings)
            report = panel.report(judges, rows, expected)
            judges = panel.covering(judges, report, settings)
            calibration = Calibration.of(judges, rows, expected, report.clean)
            if validation and held_out:
                calibration = Calibration.on_unseen(judges, validation, self.expect(validation))
                report = panel.report(calibration.judges, rows, expected)
        # A search leaves no evidence only where there are too many rows to memorise.
        calibrated = bool(held_out or self.selection.candidates)
        return replace(self, evidence=evidence, report=report).with_noise(calibration, calibrated)

    def with_noise(self, calibration: Calibration, calibrated: bool) -> "FitResult":
        """Returns the fit with this calibration, and with its words in the selection."""
        warp, words = self.targets.warp, []
        for n, (name, judge) in enumerate(zip(self.output_names, calibration.judges, strict=True)):
            scale = "a logarithmic" if warp and warp.power[n] < 1 else "the plain"
            words.append(f"{name}: {judge.describe()}; fitted on {scale} scale.")
        selection = replace(self.selection, targets=words)
        return replace(self, selection=selection, calibration=calibration, calibrated=calibrated)

    def rows(self, source: Source) -> Rows:
        """Scales rows as the training rows were."""
        return Rows.of(source, self.encoder, self.targets)

    def read(self, x: Any, y: Any, sample_weight: Any = None) -> Rows:
        """Reads, checks and scales new rows."""
        known = (self.encoder.fields, self.output_names)
        return self.rows(read_source(x, y, sample_weight, None, *known))

    def serve(self, raw: Sequence[tf.Tensor], multiples: Any = None) -> list[tf.Tensor]:
        """Returns the prediction for raw tensors, and its interval at `Calibration.multiples`."""
        x = self.encoder(raw)
        expected = self.targets.decode(tf.cast(tf.reduce_mean(self.members.at(x), 0), tf.float64))
        served = [self.targets.bounded(expected)]
        if multiples is not None and self.calibration is not None:
            doubts = self.targets.doubts(self.encoder, raw, expected)
            served += self.calibration.intervals(self.encoder.table(x), expected, doubts, multiples)
        return served

    def predict(
        self, values: list[Array], multiples: Array | None = None, chunk: int | None = None
    ) -> list[Array]:
        """Returns what `serve` does, for any number of checked rows."""
        plain, size = multiples is None, chunk or self.encoder.chunk
        graph = self.traces.get(
            f"serve {plain}",
            lambda: Graph(lambda raw, fixed: self.serve(raw, *fixed)),
            plain or self.calibration,
        )
        tensors, fixed = self.encoder.tensors, [] if multiples is None else [tf.constant(multiples)]
        return in_chunks(lambda rows: graph(tensors(values, rows), fixed), len(values[0]), size)

    def outputs(self, rows: Rows) -> Array:
        """Returns standardised outputs, shaped (rows, members, outputs)."""

        def by_row(packed: tf.Tensor, _: object) -> list[tf.Tensor]:
            return [tf.transpose(self.members.at(self.encoder.unpack(packed)), [1, 0, 2])]

        graph = self.traces.get("outputs", lambda: Graph(by_row))
        return in_chunks(lambda c: graph(rows.packed[c]), len(rows.packed), self.encoder.chunk)[0]

    def expect(self, rows: Rows) -> Array:
        """Returns the members' mean output in y's units, not yet bounded."""
        return np.asarray(self.targets.decode(self.outputs(rows).mean(axis=1, dtype=np.float64)))
