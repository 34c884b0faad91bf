"""Picks the rows on which a network is judged while it trains."""

from dataclasses import replace

import numpy as np

from keras_artl.arrays import Array, hashed
from keras_artl.data.source import Source

_SHARE, _SHARE_OF_FEW, _FEW, _MOST = 0.1, 0.25, 40, 2000
_MOST_BYTES, _PROBED, _SLACK = 2**25, 16, 1.25
# A target that this share of the rows hold does not tell one row from another.
_COMMON = 0.005
# A row with more copies than this is a kind of row. To withhold them all would leave it unlearned.
_TWINS = 2


class Holdout:
    """The rows whose keys are the smallest so far: a uniform sample, of a stream too.

    A key is a hash of the row or of its group, so a row is picked at every pass. In a stream it is
    of the target alone where that is rare, since augmentation leaves the target as it is.

    Attributes:
        by_target: Whether most keys follow from the target alone.
    """

    def __init__(self, first: Source) -> None:
        values, counts = np.unique(hashed([first.y]), return_counts=True)
        common = counts > max(2, _COMMON * len(first.y))
        self._common, self.by_target = values[common], counts[common].sum() < len(first.y) / 2
        self._streamed = first.stream is not None
        values, counts = np.unique(_fingerprints(first), return_counts=True)
        self._repeated = values[counts > _TWINS]
        size = sum(array[:1].nbytes for array in first.values)
        self._most = int(np.clip(_MOST_BYTES // size, 5 * _FEW, _MOST))
        keys = np.sort(self._keys(first)[first.used])
        wanted = max(_SHARE * len(keys), min(_FEW, _SHARE_OF_FEW * len(keys)))
        self._limit = keys[int(wanted) - 1]
        self._parts, self._held = [replace(first.take(slice(0)), stream=None)], keys[:0]
        self.admit(first)

    @property
    def source(self) -> Source:
        """The rows."""
        if len(self._parts) > 1:
            kept = self._lowest()
            self._parts, self._held = [Source.joined(self._parts).take(kept)], self._held[kept]
        return self._parts[0]

    def admit(self, source: Source) -> Array:
        """Takes in the rows that belong, and says which those are."""
        keys = self._keys(source)
        new = (keys <= self._limit) & source.counted.any(axis=1) & ~np.isin(keys, self._held)
        if new.any():
            # Rows may be large, so those that have been displaced are dropped only now and then.
            earlier = self._parts if len(self._held) < _SLACK * self._most else [self.source]
            self._parts = [*earlier, source.take(new)]
            self._held = np.concatenate([self._held, keys[new]])
            if len(self._held) >= self._most:
                self._limit = self._held[self._lowest()].max()
        return np.asarray(keys <= self._limit)

    def _lowest(self) -> Array:
        return np.sort(np.argsort(self._held, kind="stable")[: self._most])

    def _keys(self, source: Source) -> Array:
        if source.blocks is not None:
            return hashed([source.blocks + 1])
        keys, alone = _fingerprints(source), hashed([source.y])
        keys = np.where(np.isin(keys, self._repeated), hashed([np.arange(len(keys)), keys]), keys)
        return np.where(np.isin(alone, self._common) | (not self._streamed), keys, alone)


def _fingerprints(source: Source) -> Array:
    """Hashes the targets and some values of each input, as a row may be large."""
    flat = [array.reshape(len(array), -1) for array in source.values]
    return hashed([source.y, *(array[:, :: 1 + array.shape[1] // _PROBED] for array in flat)])
