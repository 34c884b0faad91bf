"""Everything that a fit learns, and the predictions that follow from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest, in_chunks
from keras_artl.data import usual
from keras_artl.data.identity import Identity
from keras_artl.data.reading import read_source, scan, scan_features
from keras_artl.data.rows import AnyEncoder, Rows
from keras_artl.data.source import Source
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics import panel
from keras_artl.diagnostics.calibration import COVERAGE, Calibration, Evidence
from keras_artl.diagnostics.explanation import Explainer, Explanation
from keras_artl.diagnostics.judge import Judge
from keras_artl.diagnostics.labels import RowLabels
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.families.learner import Form, Learner, Plan
from keras_artl.families.stacks import Members
from keras_artl.maths import trimming
from keras_artl.maths.mixture import LIKELY_STRAYS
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
        plan: How it treats the network.
        evidence: What cross-validation found, if the intervals rest on that.
        report: On the training rows; `None` once loaded from a file without it.
        usual: `usual.values` of the training rows, from which explanations start.
        calibration: The noise and the interval widths; `None` only while training.
        calibrated: Whether `calibration` holds for rows that the networks did not see.
        network: The network, once `assembled`.
        members: The same as stacks, with their penalties.
        traces: The graphs that have captured this fit.
    """

    encoder: AnyEncoder
    targets: TargetScale
    output_names: list[str]
    selection: Selection
    premises: dict[str, Any]
    seed: int
    identity: Identity
    set_aside: Array | None
    initial: list[Array] | None
    plan: Plan
    evidence: Evidence | None
    report: OutlierReport | None
    usual: list[Array]
    calibration: Calibration | None = None
    calibrated: bool = False
    network: Any = None
    members: Members = Members((), ())  # noqa: RUF009, as it is immutable.
    traces: Traces = field(default_factory=Traces)

    @classmethod
    def starting(
        cls, choice: Choice, problem: Problem, identity: Identity, settings: Settings
    ) -> FitResult:
        """Returns the fit at the start of its training, with the weights that were chosen."""
        rows, learner, *_ = problem
        aside = None if choice.set_aside is None else identity.places(choice.set_aside)
        scaling = (rows.encoder, choice.targets, rows.source.output_names, choice.selection)
        plan = replace(problem.plan, ahead=choice.ahead)
        found = (learner.initial, plan, choice.evidence, choice.report)
        result = cls(
            *scaling,
            settings.premises,
            choice.seed,
            identity,
            aside,
            *found,
            usual.values(rows.source),
        )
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

    def assembled(self, learner: Learner, present: keras.Layer | None = None) -> FitResult:
        """Returns the fit with a network: the `present` one if it will do."""
        network, stacks = learner.assemble(self.form, present)
        if not (network.built and network.weights):
            blank = [
                tf.zeros([1, *f.shape], s.dtype).numpy()
                for f, s in zip(self.encoder.fields, self.encoder.signature, strict=True)
            ]
            network(self.encoder.unpack(self.encoder.pack_all(blank)), training=False)
        members = Members(stacks, [(b.order, b.power) for b in self.selection.blocks])
        return replace(self, network=network, members=members, traces=Traces())

    def accepts(self, settings: Settings) -> bool:
        """Says whether it can go on under these settings."""
        return self.selection.honours(settings) and settings.accepts(self.premises)

    def continued(self, source: Source, resumed: bool) -> tuple[FitResult, Rows] | None:
        """Returns the fit, ready for more training, if these are its rows.

        A stream cannot be recognised, so it counts only if a backup has `resumed` this fit.
        """
        names = [[f.name for f in own.fields] for own in (source, self.encoder)]
        found = (source, self.identity) if resumed else None
        if not source.stream:
            found = self.identity.find(source)
        if not found or names[0] != names[1]:
            return None
        return replace(self, identity=found[1], report=None), self.rows(found[0])

    def tuned(self, source: Source) -> tuple[FitResult, Rows] | None:
        """Returns the fit, ready for other rows, if they were read with its columns."""
        if source.fields is not self.encoder.fields or source.y.shape[1] != len(self.output_names):
            return None
        source = source.with_outputs(self.output_names)
        result = replace(self.fine_tuning(), identity=Identity.of(source), set_aside=None)
        return result, self.rows(source)

    def fine_tuning(self) -> FitResult:
        """Returns the fit with its selection fixed. Its intervals follow the error from now on."""
        known = self.calibration if self.calibrated else None
        evidence = Evidence(known, np.array(self.selection.keeps), None) if known else None
        return replace(self, plan=replace(self.plan, tuned=True), evidence=evidence, report=None)

    def same_as(self, other: FitResult) -> bool:
        """Says whether both are stages of one fit."""
        ours, theirs = (
            (r.identity.digest, r.form, r.seed, r.targets.scale.tolist()) for r in (self, other)
        )
        return ours == theirs

    def training_tensors(self, rows: Rows) -> list[Nest]:
        """Returns `rows.tensors`, without the targets that are set aside."""
        places = self.set_aside
        return rows.tensors(places is not None and self.identity.mask(places, rows.source.y.shape))

    def trimming(self, rows: Rows, data: list[Nest]) -> tuple[tf.Tensor, Array]:
        """Returns the residuals as ξ is held, and how many to trim from each of their columns."""
        y, counted = (tensor[:, None] for tensor in (data[1], data[3]))
        residuals = self.targets.link().residuals(y, tf.constant(self.outputs(rows)))
        residuals = tf.reshape(tf.where(counted, residuals, 0.0), [len(y), -1])
        kept = trimming.kept_count(self.selection.keeps, rows.source.counted.sum(axis=0)).numpy()
        return residuals, np.tile(np.maximum(np.sum(data[3], axis=0) - kept, 0), self.members.size)

    def judged(self, rows: Rows, unseen: Rows | None, settings: Settings) -> FitResult:
        """Returns the fit with a calibration and a report that describe the present weights."""
        expected = self.expect(rows)
        if not np.isfinite(expected).all():
            raise divergence("the network's outputs are not finite")
        evidence, tuned = self.evidence, self.plan.tuned
        held_out = unseen if unseen and unseen.source.counted.any(0).all() else None
        if evidence is not None and not (tuned and held_out):
            if tuned and evidence.fitted is None:
                found = panel.report_new(evidence.calibration.judges, rows, expected)
                evidence = replace(evidence, clean=np.maximum(rows.source.share(found.clean), 0.5))
            evidence, calibration = evidence.follow(rows, expected)
            judges = [judge.wary(LIKELY_STRAYS * tuned) for judge in calibration.judges]
            report = self.report or panel.report(judges, rows, expected)
        else:
            judges = panel.fit(rows, expected, settings)
            report = panel.report(judges, rows, expected)
            judges = panel.covering(judges, report, settings)
            calibration = Calibration.of(judges, rows, expected, report.clean)
            if held_out:
                judges = panel.with_swaps(judges, rows, expected) if self.plan.once else judges
                calibration = Calibration.on_unseen(judges, held_out, self.expect(held_out))
                report = panel.report(calibration.judges, rows, expected)
        # A search leaves no evidence only where there are too many rows to memorise.
        calibrated = bool(held_out or evidence or (self.selection.candidates and not tuned))
        result = replace(self, evidence=evidence, report=None if rows.source.stream else report)
        return result.with_noise(calibration, calibrated)

    def with_noise(self, calibration: Calibration, calibrated: bool) -> FitResult:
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
        """Reads, checks and scales new rows. Of a large dataset it takes a sample."""
        known = (self.encoder.fields, self.output_names)
        source = read_source(x, y, sample_weight, None, lambda *_: known)
        if source.stream:
            source = read_source(*source.stream.survey().data, None, lambda *_: known)
        return self.rows(source)

    def scan(self, x: Any, y: Any, sample_weight: Any, steps: int | None = None) -> Iterator[Rows]:
        """Reads, checks and scales new rows: a dataset's part by part."""
        return map(
            self.rows, scan(x, y, sample_weight, self.encoder.fields, self.output_names, steps)
        )

    def serve(self, raw: Sequence[tf.Tensor], multiples: Any = None) -> list[tf.Tensor]:
        """Returns the prediction for raw tensors, and its interval at `Calibration.multiples`."""
        expected = self._mean(packed := self.encoder.pack(raw))
        served = [self.targets.bounded(expected)]
        if multiples is not None and self.calibration is not None:
            doubts = self.targets.doubts(self.encoder, raw, expected)
            served += self.calibration.intervals(
                self.encoder.table(packed), expected, doubts, multiples
            )
        return served

    def check(self, raw: Sequence[tf.Tensor], observed: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the prediction for raw tensors, and the verdict on each row by itself."""
        encoder = self.encoder
        expected = self._mean(packed := encoder.pack(raw))
        doubts = self.targets.doubts(encoder, raw, expected)
        found = panel.check(self.judges, encoder.table(packed), observed, expected, doubts)
        prediction = self.targets.bounded(expected)
        return {"prediction": prediction, **found, "unfamiliar": encoder.unfamiliar(raw)}

    def explain(self, parts: Iterable[list[Array]], index: Any = None) -> Explanation:
        """Shares each prediction out among the columns, for some parts of checked rows."""
        explainer = self.traces.get(
            "explain",
            lambda: Explainer(
                self.encoder, self.usual, lambda p: self.targets.bounded(self._mean(p))
            ),
        )
        names = explainer.columns, self.output_names
        return Explanation(*explainer(parts), *names, RowLabels.of(index))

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

    def predict_on(
        self, x: Any, multiples: Array | None, chunk: int | None = None, steps: int | None = None
    ) -> list[Array]:
        """Reads `x`, which may be a dataset, and returns what `predict` does."""
        parts = [
            self.predict(v, multiples, chunk) for v in scan_features(x, self.encoder.fields, steps)
        ]
        return (
            parts[0]
            if len(parts) == 1
            else [np.concatenate(own) for own in zip(*parts, strict=True)]
        )

    def outputs(self, rows: Rows) -> Array:
        """Returns standardised outputs, shaped (rows, members, outputs)."""

        def by_row(packed: Nest, _: object) -> list[tf.Tensor]:
            return [tf.transpose(self.members.at(self.encoder.unpack(packed)), [1, 0, 2])]

        graph = self.traces.get("outputs", lambda: Graph(by_row))
        return in_chunks(
            lambda c: graph(rows.take(c).packed), len(rows.source.y), self.encoder.chunk
        )[0]

    def expect(self, rows: Rows) -> Array:
        """Returns the members' mean output in y's units, not yet bounded."""
        return np.asarray(self.targets.decode(self.outputs(rows).mean(axis=1, dtype=np.float64)))

    def _mean(self, packed: Nest) -> tf.Tensor:
        """Returns what `expect` does, in a graph."""
        outputs = self.members.at(self.encoder.unpack(packed))
        return self.targets.decode(tf.cast(tf.reduce_mean(outputs, 0), tf.float64))
