"""Shares each prediction out among the user's columns."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_artl.arrays import Array, Nest, in_chunks
from keras_artl.data import usual
from keras_artl.data.rows import AnyEncoder
from keras_artl.diagnostics.labels import RowLabels
from keras_artl.training.loop import Graph

# Few columns get more orders, for up to about this many predictions a row.
_PREDICTIONS_A_ROW = 64
_STEPS_AT_ONCE, _PRINTED = 200_000, 10


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Why the model predicts what it does: `baseline + contributions.sum(axis=1)` is `predict`.

    Attributes:
        baseline: About the mean prediction, shaped (outputs,).
        contributions: In y's units, shaped (rows, columns, outputs).
        columns: Their names.
        output_names: The outputs.
        labels: The user's index, if the data had one.
    """

    baseline: Array
    contributions: Array
    columns: list[str]
    output_names: list[str]
    labels: RowLabels | None

    @property
    def importance(self) -> Array:
        """Each column's share of the sizes of these contributions, averaged over the outputs."""
        sizes = np.abs(self.contributions).sum(axis=0)
        shares = sizes / np.maximum(sizes.sum(axis=0), np.finfo(float).tiny)
        return np.asarray(shares.sum(axis=1) / max(np.count_nonzero(sizes.any(axis=0)), 1))

    def to_frame(self) -> Any:
        """Returns the contributions as a pandas DataFrame with the user's index.

        With several outputs, its columns are (output, column) pairs.
        """
        import pandas as pd

        names: Any = self.columns
        if len(self.output_names) > 1:
            names = pd.MultiIndex.from_product([self.output_names, names])
        table = self.contributions.swapaxes(1, 2).reshape(-1, len(names))
        return pd.DataFrame(table, self.labels and self.labels.to_index(), names)

    def __repr__(self) -> str:
        importance, baseline = self.importance, ", ".join(f"{b:.6g}" for b in self.baseline)
        lines = [f"{len(self.contributions):,} row(s), from a baseline of {baseline}. Importance:"]
        lines += [
            f"  {importance[n]:6.1%}  {self.columns[n]}" for n in np.argsort(-importance)[:_PRINTED]
        ]
        return "\n".join(lines)


class Explainer:
    """Estimates Shapley values: a typical row turns into the user's, one column at a time.

    The columns stand in a ring, which is walked both ways from a few starts. That is exact where
    no more than two columns act together. Each column's mean effect is then moved to the baseline.
    """

    def __init__(
        self, encoder: AnyEncoder, values: list[Array], predict: Callable[[Nest], tf.Tensor]
    ) -> None:
        """`values` are `usual.values`, and `predict` takes packed rows."""
        self.columns = usual.names(encoder.fields)
        self._encoder, self._usual = encoder, usual.rows(encoder.fields, values)
        self._predict, self._graph = predict, Graph(self._mixed)
        self._typical = self._packed([array[-1:] for array in self._usual], slice(None))

    def __call__(self, parts: Iterable[list[Array]]) -> tuple[Array, Array]:
        """Returns the baseline, and the contributions for all the parts' rows."""
        count, spread = len(self.columns), self._packed(self._usual, slice(-1))
        origin = self._at(spread, np.zeros((1, 3), int))[0]
        rows, columns = np.nonzero(self._differs(spread))
        moved = self._at(spread, np.column_stack([rows, columns, np.ones_like(rows)])) - origin
        means = np.zeros((count, len(origin)))
        np.add.at(means, columns, moved / len(usual.SHARES))
        size = min(
            max(_STEPS_AT_ONCE // max(2 * count, _PREDICTIONS_A_ROW), 1), self._encoder.chunk
        )
        found = [
            in_chunks(partial(self._shares, values, origin), len(values[0]), size)[0]
            for values in parts
        ]
        return origin + means.sum(axis=0), np.concatenate(found) - means

    def _shares(self, values: list[Array], origin: Array, chunk: slice) -> list[Array]:
        """Returns how far each column moves the prediction from the typical row's, `origin`."""
        packed, count = self._packed(values, chunk), len(self.columns)
        differs = self._differs(packed)
        starts = np.clip(_PREDICTIONS_A_ROW // (2 * count), 1, count)
        totals = np.zeros((*differs.shape, len(origin)))
        for start in np.arange(starts) * count // starts:
            for way in (1, -1):
                order = (start + way * np.arange(count) - (way < 0)) % count
                # A column that has its typical value changes nothing, and costs nothing.
                rows, steps = np.nonzero(differs[:, order])
                firsts = np.full(len(rows), start) if way > 0 else order[steps]
                after = self._at(packed, np.column_stack([rows, firsts, steps + 1]))
                begins = np.diff(rows, prepend=-1) > 0
                before = np.where(begins[:, None], origin, np.roll(after, 1, axis=0))
                totals[rows, order[steps]] += after - before
        return [totals / (2 * starts)]

    def _packed(self, values: list[Array], rows: slice) -> Nest:
        return self._encoder.pack(self._encoder.tensors(values, rows))

    def _differs(self, packed: Nest) -> Array:
        """Says, for each row and column, whether the value is not the typical one."""
        parts = [tf.nest.flatten(nest) for nest in (packed, self._typical, self._encoder.owners)]
        differs = np.zeros((len(self.columns), len(parts[0][0])), bool)
        for part, typical, owners in zip(*parts, strict=True):
            shape = (len(part), np.prod(part.shape[1:], dtype=int) // len(owners), len(owners))
            np.logical_or.at(differs, owners, np.reshape(part != typical, shape).any(axis=1).T)
        return differs.T

    def _at(self, packed: Nest, runs: Array) -> Array:
        """Predicts for each of the `runs`: a row, the first column taken from it, and how many."""

        def some(chunk: slice) -> list[tf.Tensor]:
            return [self._graph((packed, tf.constant(runs[chunk], tf.int32)))]

        return in_chunks(some, len(runs), self._encoder.chunk)[0]

    def _mixed(self, given: tuple[Nest, tf.Tensor], _: object) -> tf.Tensor:
        packed, runs = given
        rows, firsts, lengths = tf.split(runs, 3, axis=1)

        def mix(part: tf.Tensor, typical: tf.Tensor, owners: Array) -> tf.Tensor:
            places = owners - firsts
            used = tf.where(places < 0, places + len(self.columns), places) < lengths
            shape = [-1, *[1] * (part.shape.rank - 2), len(owners)][: part.shape.rank]
            return tf.where(tf.reshape(used, shape), tf.gather(part, rows[:, 0]), typical)

        return self._predict(
            tf.nest.map_structure(mix, packed, self._typical, self._encoder.owners)
        )
