"""Rows in the network's units: a sample for the search and the judge, batches for training."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest
from keras_artl.data.doubt import Doubt
from keras_artl.data.features import Encoder
from keras_artl.data.inputs import Inputs
from keras_artl.data.source import Source
from keras_artl.data.targets import TargetScale

MOST_SAMPLED = 20_000
_VALUES_AN_OUTPUT = 20

type AnyEncoder = Encoder | Inputs


class Batch(NamedTuple):
    """What `train_step` and `test_step` receive, in the network's units.

    Attributes:
        x: The features.
        y: The targets, shaped (rows, outputs).
        weights: Shaped like `y`; zero where a target counts nowhere.
        counted: Which targets are in the data term.
        rows: Each row's number, which is its place in ξ; `None` for all the rows in order.
        step: The number of this step, which seeds the penalty's points.
        mean_size: Rows a batch over the epoch, so that a short last batch does not count for more.
        guide: While λ and h are chosen in training, a `training.guide.Guide`.
    """

    x: Nest
    y: tf.Tensor
    weights: tf.Tensor
    counted: tf.Tensor
    rows: tf.Tensor | None = None
    step: tf.Tensor | int = 0
    mean_size: float = 1.0
    guide: Any = None


@dataclass(frozen=True, eq=False)
class Rows:
    """A source with its scaling. The features are held packed, and unpacked a part at a time."""

    source: Source
    encoder: AnyEncoder
    targets: TargetScale
    packed: Nest

    @classmethod
    def of(cls, source: Source, encoder: AnyEncoder, targets: TargetScale) -> Rows:
        """Encodes the features of every row."""
        return cls(source, encoder, targets, encoder.pack_all(source.values))

    @property
    def x(self) -> Array:
        """What the network receives. Ask it of a sample: categories can make it wide."""
        return np.asarray(self.encoder.unpack(self.packed))

    @property
    def raw(self) -> list[tf.Tensor]:
        """What the encoder receives."""
        return self.encoder.tensors(self.source.values, slice(None))

    def doubting(self, trusted: Array) -> Rows:
        """Returns the rows with the `Doubt` that their `trusted` targets give."""
        if isinstance(self.encoder, Inputs):
            return self
        z = self.y * self.targets.scale
        doubt = Doubt.fit(self.encoder, self.packed.numpy(), z, trusted)
        return replace(self, targets=replace(self.targets, doubt=doubt))

    @property
    def y(self) -> Array:
        """The targets; zero where they count nowhere."""
        return np.where(self.source.counted, self.targets.encode(self.source.y), 0)

    @property
    def weights(self) -> Array:
        """Each target's weight in the data term."""
        weights = self.source.relative_weights()
        weights *= self.targets.emphasis
        return weights

    def take(self, numbers: Array | slice) -> Rows:
        """Returns some of the rows."""
        packed = tf.nest.map_structure(
            lambda part: part[numbers] if isinstance(numbers, slice) else tf.gather(part, numbers),
            self.packed,
        )
        return replace(self, source=self.source.take(numbers), packed=packed)

    def sample(self, random: np.random.Generator, most: int | None = None) -> Array:
        """Returns the numbers of the used rows, or of as many as are worth working on at once."""
        counted, used = self.source.counted, self.source.used
        # Every candidate holds a prediction for each output, so outputs weigh like many features.
        width = max(np.prod(self.encoder.shape), _VALUES_AN_OUTPUT * counted.shape[1])
        most = min(most or MOST_SAMPLED, max(2000, 20_000_000 // int(width)))
        if len(used) <= most:
            return used
        # Each output first gets rows of its own, in case it is rarely measured.
        own = [random.permutation(np.flatnonzero(column))[:50] for column in counted.T]
        return np.union1d(random.choice(used, most, replace=False), np.concatenate(own))

    def tensors(self, set_aside: Array | bool = False) -> list[Nest]:
        """Returns what batches are drawn from: the first four parts of a `Batch`, x packed."""
        counted = self.source.counted & np.logical_not(set_aside)
        parts = (self.y.astype(np.float32), self.weights, counted)
        return [self.packed, *map(tf.constant, parts)]
