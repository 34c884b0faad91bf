"""One progress bar for the search and the final fit together."""

from typing import Any

import keras

_WHOLE, _SEARCH = 100, 80


class Progress:
    """A bar in per cent. Under `verbose=1` it shows the search, and Keras's bars follow."""

    def __init__(self, verbose: Any) -> None:
        self._bar = keras.utils.Progbar(_WHOLE, unit_name="%", interval=0.2)
        self._verbose, self._searched, self._reached = verbose, 0, 0

    def searching(self, done: float) -> None:
        """Takes note of the share of the search that is done."""
        self._searched = _SEARCH if self._verbose == "auto" else _WHOLE
        if self._verbose in ("auto", 1):
            self._show(int(done * self._searched))

    def training(self, done: float) -> None:
        """Takes note of the share of the final fit that is done."""
        if self._verbose == "auto":
            self._show(min(int(self._searched + (_WHOLE - self._searched) * done), _WHOLE - 1))

    def finish(self, logs: dict[str, float]) -> None:
        """Ends the line with the last epoch's logs."""
        if self._verbose == "auto":
            self._bar.update(_WHOLE, list(logs.items()), finalize=True)

    def _show(self, reached: int) -> None:
        if reached > self._reached:
            self._bar.update(reached)
            self._reached = reached
