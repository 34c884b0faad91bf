"""One progress bar for the search and the final fit together."""

import datetime
import time
from typing import Any

import keras

_WIDTH, _INTERVAL = 20, 0.2
# The nominal pace counts for this many seconds of evidence.
_PRIOR = 1.0
# Roughly, in seconds on one core. The bar rescales them by the time that has really passed.
TRACING, JUDGING = 0.6, 0.2


def training_cost(steps: float, batch: int, weights: int) -> float:
    """Returns the nominal seconds that some steps take, on all the members' `weights`."""
    return steps * (3e-4 + (batch + 100) * weights * 8e-11)


class Progress:
    """Names the stage, and estimates the time left. Under `verbose=1` it shows only the search.

    Attributes:
        after: The nominal seconds of what follows the search.
    """

    def __init__(self, verbose: Any = 0) -> None:
        self.after, self._verbose = 0.0, verbose
        self._start = self._shown = time.perf_counter()
        self._name, self._done, self._cost, self._later = "", 0.0, 0.0, 0.0
        self._length, self._share = 0, 0.0
        self._first: tuple[float, float] | None = None

    def stage(self, name: str, cost: float, later: float = 0.0) -> None:
        """Begins a stage, given its nominal seconds and those of the search's later ones."""
        self._name, self._done = name, self._done + self._cost
        self._cost, self._later, self._shown = cost, later + self.after, -_INTERVAL
        self.advance(0.0)

    def advance(self, share: float) -> None:
        """Takes note of the share of the stage that is done."""
        elapsed, done = time.perf_counter() - self._start, self._done + share * self._cost
        left = (1 - share) * self._cost + self._later
        self._show(elapsed, left * (elapsed + _PRIOR) / (done + _PRIOR))

    def begin_training(self) -> None:
        """Ends the search."""
        cost, self.after = self.after, 0.0
        if self._verbose != "auto":
            self._verbose = 0
            self._write("\n" * bool(self._length))
        self.stage("final fit", cost)

    def training(self, share: float) -> None:
        """Takes note of the share of the final fit that is done. Its own pace is soon the guide."""
        elapsed = time.perf_counter() - self._start
        then, before = self._first = self._first or (elapsed, share)
        if elapsed - then < _PRIOR or share == before:
            self.advance(share)
        else:
            self._show(elapsed, (elapsed - then) * (1 - share) / (share - before))

    def finish(self, logs: dict[str, float]) -> None:
        """Ends the line with the last epoch's logs."""
        if self._verbose:
            values = "".join(f" - {name}: {value:.4g}" for name, value in logs.items())
            self._line(1.0, f"done in {_clock(time.perf_counter() - self._start)}{values}")
            self._write("\n")

    def _show(self, elapsed: float, left: float) -> None:
        now, drawn = time.perf_counter(), keras.config.is_interactive_logging_enabled()
        if self._verbose in ("auto", 1) and drawn and now - self._shown >= _INTERVAL:
            self._shown, self._share = now, max(self._share, elapsed / (elapsed + left + 1e-9))
            self._line(self._share, f"{self._name}, about {_clock(left)} left")

    def _line(self, share: float, words: str) -> None:
        if self._verbose in ("auto", 1):
            line = f"[{'=' * int(share * _WIDTH):<{_WIDTH}}] {words}"
            self._write("\r" + line.ljust(self._length))
            self._length = len(line)

    @staticmethod
    def _write(text: str) -> None:
        print(text, end="", flush=True)


def _clock(seconds: float) -> str:
    whole = max(1, round(seconds))
    return f"{whole} s" if whole < 120 else str(datetime.timedelta(seconds=whole))
