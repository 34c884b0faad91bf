"""Which values a target can take: its step, its floor and its ceiling."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_artl.arrays import Array
from keras_artl.maths import robust

# A value is a pile when this many rows, and this share of them, hold it.
_PILE_ROWS, _PILE_SHARE = 4, 0.01
# This share of the rows may lie this share of the range beyond a pile, as a meter's −0.5 does.
_STRAGGLERS = 0.01
_ON_LATTICE, _OFF_LATTICE = 0.55, 0.12
# Values crowd at a bound when the outermost twentieth span this share of the middle half.
_CROWDED = 0.01


@dataclass(frozen=True)
class Support:
    """The values of one output.

    Attributes:
        step: The distance between values, or 0 if they are continuous.
        offset: One value, from which the steps are counted.
        floor: A reading at the floor stands for anything at or below it; likewise the `ceiling`.
        stated: Whether the user gave the floor, and the ceiling. A target beyond those is wrong.
        piled: Whether many readings lie at the floor, and at the ceiling.
    """

    step: float = 0.0
    offset: float = 0.0
    floor: float = -np.inf
    ceiling: float = np.inf
    stated: tuple[bool, bool] = (False, False)
    piled: tuple[bool, bool] = (False, False)

    @classmethod
    def find(cls, y: Array, bounds: tuple[float, float] | None, clean: bool = True) -> Support:
        """Measures targets. Unless they are `clean`, almost half may lie beyond the bounds."""
        values, counts = np.unique(y, return_counts=True)
        step, offset = _lattice(values, counts)
        floor, ceiling = bounds or cls._bounds(y, values, counts, step, clean)
        stated = (bool(bounds and floor > -np.inf), bool(bounds and ceiling < np.inf))
        low, high = (bool(np.sum(y == end) >= _smallest_pile(len(y))) for end in (floor, ceiling))
        return cls(step, offset, floor, ceiling, stated, (low, high))

    @staticmethod
    def _bounds(
        y: Array, values: Array, counts: Array, step: float, clean: bool
    ) -> tuple[float, float]:
        floor = _floor(values, counts, step, clean)
        ceiling = -_floor(-values[::-1], counts[::-1], step, clean)
        # An amount that is never negative is taken to stay so. One value below may be a code.
        codes = 0 if clean else counts[values < 0].max(initial=0)
        if floor < 0 and np.sum(y < 0) <= codes and values[-1] > 0:
            floor = 0.0
        if clean:
            floor = floor if floor > -np.inf else _crowded_floor(y)
            ceiling = ceiling if ceiling < np.inf else -_crowded_floor(-y)
        return (floor, ceiling) if floor < ceiling else (-np.inf, np.inf)

    def covering(self, y: Array, bounds: tuple[float, float] | None) -> Support:
        """Returns itself, unless more targets than it was found from reach past its bounds."""
        return self.find(y, bounds) if self.beyond(y).any() else self

    def beyond(self, y: Any, stated: bool = False) -> Any:
        """Says which targets lie outside the bounds, or only outside those that were `stated`."""
        low, high = self.stated if stated else (True, True)
        return ((y < self.floor) & low) | ((y > self.ceiling) & high)

    def describe(self) -> str:
        """Returns words such as "whole numbers from 0"."""
        whole = self.step == 1 and self.offset % 1 == 0
        kind = "whole numbers" if whole else f"steps of {self.step:.6g}" if self.step else "numbers"
        floor = f" from {self.floor:.6g}" * bool(np.isfinite(self.floor))
        return kind + floor + f" up to {self.ceiling:.6g}" * bool(np.isfinite(self.ceiling))


def _smallest_pile(rows: int) -> float:
    return max(_PILE_ROWS, _PILE_SHARE * rows)


def _lattice(values: Array, counts: Array) -> tuple[float, float]:
    """Returns the step and one value of the lattice that most rows lie on, or zeros."""
    commonest = float(values[counts.argmax()])
    gaps, others = np.diff(values[counts > 1]), values != commonest
    steps = [1.0]
    # Two values alone, such as a constant and a sentinel, make no lattice.
    if len(gaps) > 1:
        found = np.ptp(values[np.argsort(counts)[-2:]]), np.quantile(gaps, 0.25, method="lower")
        steps += [float(f"{step:.6g}") for step in found]
    places = (values[others] - commonest) / np.array(steps)[:, None]
    on = (np.abs(places - np.round(places)) < 1e-3) & (np.abs(places) < 1e9)
    # On a true lattice, different values take different places.
    on &= np.diff(np.where(on, np.round(places), 0.5), prepend=0.5) != 0
    shares = on @ counts[others] / max(counts[others].sum(), 1)
    # A finer lattice always holds a few more rows, but those are likely to be mistakes.
    step = max(
        np.compress(shares > max(_ON_LATTICE, shares.max() - _OFF_LATTICE), steps), default=0
    )
    return float(step), float(commonest % step) if step else 0.0


def _floor(values: Array, counts: Array, step: float, clean: bool) -> float:
    """Returns the highest pile that has neighbours above it but none below."""
    total, below = counts.sum(), np.cumsum(counts) - counts
    piles = (counts >= _smallest_pile(total)) & (below < total * (_STRAGGLERS if clean else 0.45))
    for pile in np.flatnonzero(piles[:-1])[::-1]:
        above = np.cumsum(counts[pile + 1 :])
        places = np.searchsorted(above, np.array([0.02, 0.2, 0.25, 0.75]) * above[-1])
        gap, near, first, third = values[pile + 1 + places] - values[pile]
        if not clean and gap > 3 * max(third - first, step):
            continue  # So far from the rest, it is more likely a code.
        near = max(near, 3 * step)
        beside = counts[(values < values[pile]) & (values >= values[pile] - near)].sum()
        # On a lattice the lowest value is only the end of a tail, unless it outnumbers the next.
        piled = counts[pile] > counts[pile + 1] / 2
        hugging = not clean or values[pile] - values[0] <= _STRAGGLERS * (values[-1] - values[pile])
        if piled and hugging and beside <= counts[pile] / 4:
            return float(values[pile])
    return -np.inf


def _crowded_floor(y: Array) -> float:
    """Returns the lowest value, if many come very near it."""
    lowest, edge, first, third = np.quantile(y, [0, 0.05, 0.25, 0.75])
    crowded = len(y) > 100 and edge - lowest < _CROWDED * (third - first)
    return robust.rounded_out(lowest, third - first, up=False) if crowded else -np.inf
