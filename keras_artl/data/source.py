"""Checked data in the user's units: what `fit`, `evaluate` and the tuner start from."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import streams
from keras_artl.data.fields import Field
from keras_artl.limits import check_number

# Six blocks a fold, so that few lie at an end of time. A handful of dates acts as a category.
_BLOCKS, _FEWEST_DATES = 30, 10


@dataclass(frozen=True, eq=False)
class Source:
    """Features by field, and targets shaped (rows, outputs), NaN where they count nowhere.

    If there is a `stream`, these rows are only a sample of it.
    """

    fields: list[Field]
    values: list[Array]
    y: Array
    sample_weight: Array | None
    groups: Array | None
    index: Any
    output_names: list[str]
    stream_batch: int | None = None
    stream: streams.Stream | None = None
    usual_weight: float | None = None

    @property
    def weight(self) -> float:
        """The mean `sample_weight`, unless a `usual_weight` stands for that."""
        weights = self.sample_weight
        return self.usual_weight or (1.0 if weights is None else float(weights[self.used].mean()))

    @cached_property
    def used(self) -> Array:
        """The numbers of the rows that have a target and a weight."""
        return np.flatnonzero(self.counted.any(axis=1)).astype(np.int32)

    @cached_property
    def counted(self) -> Array:
        """Which targets are present and have a weight, shaped like `y`."""
        present: Array = ~np.isnan(self.y)
        weights = self.sample_weight
        return present if weights is None else present & (weights[:, None] > 0)

    @cached_property
    def blocks(self) -> Array | None:
        """The `groups`, or else blocks of time: rows close in time share their noise.

        Of several dates, the one that the rows' order follows most closely is taken for their time.
        """
        dates = [
            values
            for f, values in zip(self.fields, self.values, strict=True)
            if f.kind == "date" and len(np.unique(values)) >= _FEWEST_DATES
        ]
        if self.groups is not None or not dates:
            return self.groups
        time = max(dates, key=lambda values: abs(np.nansum(np.sign(np.diff(values)))))
        known = ~np.isnan(time)
        edges = np.quantile(time[known], np.arange(1, _BLOCKS) / _BLOCKS, method="lower")
        blocks = np.where(known, np.searchsorted(edges, time), _BLOCKS + np.arange(len(time)))
        # A date that most rows hold is a default, and would make one fold of them all.
        return blocks if np.bincount(blocks).max() <= len(blocks) / 2 else None

    def take(self, rows: slice | Array) -> Source:
        """Returns some of the rows."""
        return replace(
            self,
            values=[array[rows] for array in self.values],
            y=self.y[rows],
            sample_weight=None if self.sample_weight is None else self.sample_weight[rows],
            groups=None if self.groups is None else self.groups[rows],
            index=None if self.index is None else self.index[rows],
        )

    @staticmethod
    def joined(parts: list[Source]) -> Source:
        """Returns the rows of all the parts, without their labels."""
        every = zip(*((p.y, p.sample_weight, p.groups, *p.values) for p in parts), strict=True)
        whole: list[Any] = [
            None if any(array is None for array in own) else np.concatenate(own) for own in every
        ]
        y, weights, groups, *values = whole
        return replace(
            parts[0], values=values, y=y, sample_weight=weights, groups=groups, index=None
        )

    def with_outputs(self, names: list[str]) -> Source:
        """Returns the outputs in the order of these names if they have them, and else renamed."""
        own = self.output_names
        order = [own.index(name) for name in names] if set(own) == set(names) else slice(None)
        return replace(self, y=self.y[:, order], output_names=names)

    def without(self, rows: Array) -> Source:
        """Returns the same rows, of which the marked ones count nowhere."""
        return replace(self, y=np.where(rows[:, None], np.nan, self.y))

    def split(self, share: float) -> tuple[Source, Source]:
        """Sets the last rows aside for validation, as Keras does."""
        cut = math.floor(len(self.y) * (1 - check_number("validation_split", share, 0, 1)))
        first, last = self.take(slice(cut)), self.take(slice(cut, None))
        if not (first.counted.any() and last.counted.any()):
            raise ValueError(
                f"`validation_split={share}` leaves no usable rows on one side of {len(self.y)}."
            )
        return first, last

    def relative_weights(self) -> Array:
        """Returns a weight for each target. They average 1, so λ does not depend on their unit."""
        weights = self.counted.astype(np.float32)
        if self.sample_weight is not None:
            weights *= (self.sample_weight / self.weight)[:, None]
        return weights

    def share(self, targets: Array) -> Array:
        """Returns how many `targets` are marked in each output, over how many count."""
        return np.asarray(targets.sum(axis=0) / np.maximum(self.counted.sum(axis=0), 1))

    def require(self, least: int, purpose: str, advice: str = "") -> None:
        """Refuses an output that has too few usable targets."""
        for name, count in zip(self.output_names, self.counted.sum(axis=0), strict=True):
            if count < least:
                raise ValueError(
                    f"{purpose} needs at least {least} rows with a target, but {name!r} has "
                    f"{count} sample(s).{advice}"
                )
