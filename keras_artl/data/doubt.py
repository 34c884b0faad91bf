"""How wrong a prediction may be for what the training rows did not show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.features import Encoder
from keras_artl.maths import additive

# The effect's own variance counts for this many rows with a gap.
_PRIOR_ROWS = 3
# The levels' sd over that of an unseen one, for which their mean and their spread are only guesses.
_UNSEEN = 0.85


@dataclass(frozen=True, eq=False)
class Doubt:
    """The variance of each column's effect on each output, on the warped scale.

    Attributes:
        beyond: For each numeric channel, with a share of what no single column explains.
        missing: What a gap in that channel adds to the residuals.
        levels: For each column of categories.
    """

    beyond: Array
    missing: Array
    levels: Array

    @classmethod
    def fit(cls, encoder: Encoder, packed: Array, z: Array, counted: Array) -> Doubt:
        """Measures the effects on warped targets `z`, of which some may be wrong."""
        rows = additive.spaced(len(z), packed[0].size)
        rows = np.union1d(rows, counted.argmax(axis=0))
        packed, z, counted = packed[rows], z[rows], counted[rows]
        # A channel of an image or a sequence acts through its mean, as far as this can see.
        packed = packed.reshape(len(z), -1, packed.shape[-1]).mean(axis=1)
        channels, numeric = len(encoder.centre), encoder.numeric
        codes = np.column_stack([additive.binned(packed[:, :channels]), packed[:, numeric:]])
        effects, by_level, residuals = additive.variances(codes.astype(int), z, counted)
        rest = np.sum(residuals**2, axis=0) / counted.sum(axis=0)
        beyond = effects[:channels] + rest / len(effects)
        missing, gaps = beyond.copy(), packed[:, numeric - len(encoder.marked) : numeric].T
        excess = gaps @ (residuals**2 - rest * counted) + _PRIOR_ROWS * beyond[encoder.marked]
        missing[encoder.marked] = np.maximum(excess, 0) / (gaps @ counted + _PRIOR_ROWS)
        missing[encoder.empty] = 0
        return cls(beyond, np.minimum(missing, beyond), np.maximum(effects, by_level)[channels:])

    def sd(self, encoder: Encoder, raw: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the sd that adds to the noise, shaped (rows, outputs)."""
        distances, missing, counts = encoder.novelty(raw)
        # A line over one span has a twelfth of its squared rise for variance. A random walk, which
        # a level may be through time, has a sixth of its squared step.
        growth = 12 * tf.square(distances) + 6 * distances * encoder.drifts
        # Cross-validation may see none of a level's two rows, and either may be wrong.
        rarity = 1 / tf.square(tf.maximum(counts - 1, _UNSEEN))
        shares = tf.concat([growth, missing, rarity], 1)
        return tf.sqrt(shares @ np.concatenate([self.beyond, self.missing, self.levels]))
