"""Cuts long work into calls that are short enough for Ctrl-C and a progress bar."""

import time
from collections.abc import Iterator

_SECONDS = 0.3


class Pacer:
    """Learns how many steps fit into a fraction of a second."""

    def __init__(self) -> None:
        self.steps = 4

    def record(self, steps: int, seconds: float) -> None:
        """Takes note of how long a call was."""
        self.steps = max(1, min(int(steps * _SECONDS / max(seconds, 1e-6)), 16 * self.steps))

    def slices(self, total: int) -> Iterator[tuple[int, int]]:
        """Yields the first and the last step, exclusive, of each call, and times the calls."""
        first = 0
        while first < total:
            last, start = min(first + self.steps, total), time.perf_counter()
            yield first, last
            self.record(last - first, time.perf_counter() - start)
            first = last
