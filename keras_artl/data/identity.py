"""Recognises the rows of an earlier fit, without keeping them."""

import hashlib
from dataclasses import dataclass

import numpy as np

from keras_artl.arrays import Array, hashed
from keras_artl.data.source import Source


@dataclass(frozen=True, eq=False)
class Identity:
    """A name for a set of rows.

    Attributes:
        digest: Of all the rows together, and of their groups.
        shuffled: Whether they came from a dataset, which may yield them in any order. The digest
            is then of the rows sorted by their hashes.
        salt: Where each row's hash starts.
        ranks: Each row's place in that sorted order; `None` if not `shuffled`, or not known.
    """

    digest: str
    shuffled: bool
    salt: int
    ranks: Array | None

    @classmethod
    def of(cls, source: Source, like: Identity | None = None) -> Identity:
        """Names the rows, in the way of `like` if the two are to be compared."""
        shuffled, salt = (like.shuffled, like.salt) if like else (bool(source.stream_batch), 0)
        arrays = [a for a in (*source.values, source.y, source.sample_weight) if a is not None]
        hashes = hashed(arrays, salt)
        return cls.of_hashes(hashes, source.groups, shuffled, salt)

    @classmethod
    def of_hashes(cls, hashes: Array, groups: Array | None, shuffled: bool, salt: int) -> Identity:
        """Names the rows that have these hashes."""
        ranks = np.argsort(np.argsort(hashes, kind="stable")) if shuffled else None
        digest = hashlib.sha256((np.sort(hashes) if shuffled else hashes).data)
        digest.update(b"" if groups is None else groups.tobytes())
        return cls(digest.hexdigest(), shuffled, salt, ranks)

    def find(self, source: Source) -> tuple[Source, Identity] | None:
        """If these are the rows, returns them as they were first ordered, and their identity."""
        found = Identity.of(source, self)
        if found.digest != self.digest:
            return None
        if self.ranks is None or found.ranks is None or np.array_equal(self.ranks, found.ranks):
            return source, found
        # Arrays in another order are other rows: their report must follow that order.
        order = np.argsort(found.ranks)[self.ranks]
        return (source.take(order), self) if source.stream_batch else None

    def places(self, mask: Array) -> Array:
        """Returns the marked targets as (row, output) pairs that any reading agrees on."""
        return np.argwhere(mask if self.ranks is None else mask[np.argsort(self.ranks)])

    def mask(self, places: Array, shape: tuple[int, ...]) -> Array:
        """Undoes `places`."""
        mask = np.zeros(shape, bool)
        mask[tuple(places.T)] = True
        return mask if self.ranks is None else mask[self.ranks]
