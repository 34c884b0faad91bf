"""Everything that a fit learns, and the predictions that follow from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.data.samples import Samples
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.calibration import Calibration, Predicted
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.selection.result import Selection
from keras_artl.training import stacks
from keras_artl.training.perceptrons import Ensemble, Family, Perceptrons
from keras_artl.training.step import Term

_CHUNK_VALUES = 1 << 19


@dataclass(eq=False)
class Record:
    """What is saved of a fit, beside the weights and ξ.

    Attributes:
        encoder: How x is scaled.
        targets: How y is scaled.
        output_names: The outputs.
        selection: The settings.
        seed: Of the sample points and the shuffling.
        fingerprint: Of the training rows, to recognise them in a later fit.
        row_hashes: Of each row of a dataset, to recognise them in another order.
        trimmed: n − h for each output.
        set_aside: Flagged targets that trimming by size would miss, or None.
        initial: A user's weights before any fit, from which a later search starts.
        report: On the training rows.
        calibration: The noise and the interval widths.
        calibrated: Whether `calibration` rests on rows that the networks did not see.
        cross_validated: Whether the report and the calibration came from the search.
    """

    encoder: Encoder
    targets: TargetScale
    output_names: list[str]
    selection: Selection
    seed: int
    fingerprint: str
    row_hashes: Array | None
    trimmed: Array
    set_aside: Array | None = None
    initial: list[Array] | None = None
    report: OutlierReport | None = None
    calibration: Calibration | None = None
    calibrated: bool = False
    cross_validated: bool = False


class Fitted:
    """A record and the network that goes with it. Keras does not track this object."""

    def __init__(self, record: Record, network: keras.Layer | None) -> None:
        self.record = record
        blocks, encoder = record.selection.blocks, record.encoder
        self.stacks: Sequence[stacks.Stack]
        if network is None:
            sizes = (math.prod(encoder.shape), len(record.output_names))
            decays = bool(record.selection.candidates)
            self.stacks = built = [
                Perceptrons(Family.named(b.family, b.width), len(b.strengths), *sizes, decays)
                for b in blocks
            ]
            self.network: keras.Layer = Ensemble(built)
            self._by_block = [block.ordered for block in built]
        else:
            network(tf.zeros([1, *encoder.shape]), training=False)
            self.network, self.stacks = network, [stacks.Single(network)]
            self._by_block = [stacks.network_variables(network)]
        self.chunk = int(np.clip(_CHUNK_VALUES // math.prod(encoder.shape), 32, 4096))
        self.diagnose: Callable[[], None] | None = None
        self._with_sd: tuple[Calibration | None, Any] | None = None

    @property
    def terms(self) -> list[Term]:
        """The stacks with their penalties."""
        pairs = zip(self.stacks, self.record.selection.blocks, strict=True)
        return [Term(s, tf.constant(b.strengths, tf.float32), b.order, b.power) for s, b in pairs]

    def start_from(self, weights: list[list[Array]]) -> None:
        """Takes weights that have a leading axis of members, one list a block."""
        for variables, values in zip(self._by_block, weights, strict=True):
            shaped = [a.reshape(v.shape) for v, a in zip(variables, values, strict=True)]
            stacks.assign(variables, shaped)

    def current(self) -> Record:
        """Returns the record, with a report that fits the weights even during training."""
        if self.diagnose is not None:
            self.diagnose()
        return self.record

    def members(self, x: tf.Tensor) -> tf.Tensor:
        """Returns every member's standardised outputs for encoded rows."""
        return tf.concat([stack.at(x[None]) for stack in self.stacks], 0)

    def serve(self, raw: Sequence[tf.Tensor], with_sd: bool = False) -> list[tf.Tensor]:
        """Returns the prediction for raw tensors, and the noise sd if asked, in y's units."""
        record = self.record
        x = record.encoder(raw)
        outputs = tf.reduce_mean(self.members(x), 0)
        served = [record.targets.decode(outputs)]
        if with_sd and record.calibration is not None:
            served.append(record.calibration.sd(x, outputs) * record.targets.scale)
        return served

    def predict(self, values: list[Array], chunk: int | None = None) -> Array:
        """Returns the prediction for each row of checked `values`."""
        return self._in_chunks(self._prediction, values, chunk)[0]

    def predict_with_sd(self, values: list[Array]) -> list[Array]:
        """Returns the prediction and the noise sd for each row."""
        if self._with_sd is None or self._with_sd[0] is not self.record.calibration:
            self._with_sd = self.record.calibration, self._traced(True)
        return self._in_chunks(self._with_sd[1], values, None)

    def member_outputs(self, packed: tf.Tensor) -> Array:
        """Returns standardised outputs, shaped (members, rows, outputs), for packed rows."""
        starts = range(0, len(packed), self.chunk)
        return np.concatenate([self._members(packed[i : i + self.chunk]) for i in starts], axis=1)

    def expect(self, samples: Samples, packed: tf.Tensor | None = None) -> Predicted:
        """Returns rows together with what the networks expect of them."""
        encoder = self.record.encoder
        packed = encoder.pack_all(samples.values) if packed is None else packed
        expected = self.member_outputs(packed).mean(axis=0, dtype=np.float64)
        return Predicted(samples, packed, expected, encoder, self.record.targets)

    @cached_property
    def _prediction(self) -> Any:
        return self._traced(False)

    @cached_property
    def _members(self) -> Any:
        unpack = self.record.encoder.unpack
        spec = tf.TensorSpec([None, *self.record.encoder.packed_shape])
        return tf.function(lambda packed: self.members(unpack(packed))).get_concrete_function(spec)

    def _traced(self, with_sd: bool) -> Any:
        function = tf.function(lambda *raw: self.serve(raw, with_sd))
        return function.get_concrete_function(*self.record.encoder.signature)

    def _in_chunks(self, function: Any, values: list[Array], chunk: int | None) -> list[Array]:
        size, tensors = chunk or self.chunk, self.record.encoder.tensors
        starts = range(0, max(len(values[0]), 1), size)
        parts = [function(*tensors(values, slice(first, first + size))) for first in starts]
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
