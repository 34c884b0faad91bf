"""Moves targets between the user's units and the network's."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array
from keras_artl.data.doubt import Doubt
from keras_artl.data.features import Encoder
from keras_artl.data.inputs import Inputs
from keras_artl.data.source import Source
from keras_artl.data.support import Support
from keras_artl.maths import robust
from keras_artl.maths.either import clip
from keras_artl.maths.warp import Warp
from keras_artl.settings import Settings

# A target this far out is trimmed whatever its size, and sums of its square still fit in float32.
_FARTHEST = 1e15


class Link(NamedTuple):
    """What a training step needs of a `TargetScale`, as tensors.

    Attributes:
        ends: The floor and the ceiling in the network's units; empty if there are none.
        curve: The centre, the scale and the warp's fields; empty on the plain scale.
    """

    ends: tuple[tf.Tensor, ...]
    curve: tuple[tf.Tensor, ...]

    def residuals(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns y less the predicted mean, in the network's units at that mean.

        On a curved scale the difference of the outputs would lead to a median, and totals would
        fall short. An output past a bound stands for the bound, so that a plateau can be exact.
        """
        if self.ends:
            outputs = clip(outputs, tf.minimum(self.ends[0], y), tf.maximum(self.ends[1], y))
        if not self.curve:
            return y - outputs
        centre, scale, *fields = self.curve
        warp = Warp(*fields)
        seen, mean = (warp.inverse(centre + scale * tf.cast(z, tf.float64)) for z in (y, outputs))
        residuals = (seen - mean) * warp.slope(mean) / scale
        return tf.cast(clip(residuals, -_FARTHEST, _FARTHEST), tf.float32)


@dataclass(frozen=True, eq=False)
class TargetScale:
    """The network predicts (g(y) − centre)/scale. Each array has one float64 for each output.

    Attributes:
        centre: On the warped scale, like `scale`.
        warp: g, or `None` if every output is on the plain scale.
        bounds: The floors and the ceilings of the predictions, in y's units; or `None`.
        emphasis: Each output's weight in the data term. They share λ, which would else flatten an
            exact output as much as a noisy one needs.
        doubt: About rows unlike the training rows, once that is measured.
    """

    centre: Array
    scale: Array
    warp: Warp | None = None
    bounds: Array | None = None
    emphasis: Array | float = 1.0
    doubt: Doubt | None = None

    @classmethod
    def of(cls, source: Source, standardize: bool, warp: Warp | None = None) -> TargetScale:
        """Uses the middle of the counted targets, and their median absolute deviation."""
        outputs = source.y.shape[1]
        if not standardize:
            return cls(np.zeros(outputs), np.ones(outputs))
        columns = zip((warp(source.y) if warp else source.y).T, source.counted.T, strict=True)
        centre, scale = np.array([robust.middle_and_scale(z[rows]) for z, rows in columns]).T
        return cls(centre, scale, warp)

    def within(self, supports: list[Support], settings: Settings) -> TargetScale:
        """Returns the scale with these bounds. Unless it scales y, only stated ones apply."""
        if not settings.standardize and settings.bounds is None:
            return self
        bounds = np.array([[support.floor, support.ceiling] for support in supports]).T
        return replace(self, bounds=bounds if np.isfinite(bounds).any() else None)

    def encode(self, y: Array) -> Array:
        """Returns targets in the network's units."""
        with np.errstate(over="ignore"):
            z = self.warp(y) if self.warp else y
            return np.asarray(np.clip((z - self.centre) / self.scale, -_FARTHEST, _FARTHEST))

    def decode(self, outputs: Any) -> Any:
        """Returns float64 outputs, as an array or a tensor, in y's units and not yet `bounded`."""
        z = outputs * self.scale + self.centre
        return self.warp.inverse(z) if self.warp else z

    def bounded(self, values: Any) -> Any:
        """Brings values in y's units within the bounds."""
        return values if self.bounds is None else clip(values, *self.bounds)

    def slope(self, y: Array) -> Array:
        """Returns the network's units for each of y's, at y."""
        return np.asarray((self.warp.slope(y) if self.warp else 1) / self.scale)

    def doubts(
        self, encoder: Encoder | Inputs, raw: Sequence[tf.Tensor], expected: tf.Tensor
    ) -> tf.Tensor:
        """Returns the sd that unfamiliar features add to each `expected` value, in y's units."""
        if self.doubt is None or isinstance(encoder, Inputs):
            return tf.zeros_like(expected)
        return self.doubt.sd(encoder, raw) / (self.warp.slope(expected) if self.warp else 1.0)

    def link(self) -> Link:
        """Returns what a training step needs."""
        ends = () if self.bounds is None else self.encode(np.clip(self.bounds, -1e290, 1e290))
        curve = (self.centre, self.scale, *astuple(self.warp)) if self.warp else ()
        return Link(
            tuple(tf.constant(end, tf.float32) for end in ends), tuple(map(tf.constant, curve))
        )

    def general_link(self, curved: bool) -> Link:
        """Returns a link that has ends, and a curve if `curved`, so that one trace serves all."""
        ones = np.ones(len(self.scale))
        bounds = np.outer([-np.inf, np.inf], ones) if self.bounds is None else self.bounds
        ends, curve = replace(self, bounds=bounds).link()
        straight = np.outer([0, 1, 0, 1, 1, -np.inf, np.inf], ones)
        return Link(ends, curve or tuple(map(tf.constant, straight if curved else ())))
