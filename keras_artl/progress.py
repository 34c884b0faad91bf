"""One progress bar for the search and the final fit together."""

from collections.abc import Callable

import keras

_WHOLE = 100


class Progress:
    """A bar in per cent, filled by consecutive parts of the work."""

    def __init__(self, shown: bool) -> None:
        self._bar = keras.utils.Progbar(_WHOLE, unit_name="%", interval=0.2) if shown else None
        self._reached = 0

    def part(self, share: float) -> Callable[[float], None]:
        """Returns a function that fills a `share` of what is left, as its argument goes to 1."""
        start = self._reached

        def advance(done: float) -> None:
            reached = min(int(start + (_WHOLE - start) * share * done), _WHOLE - 1)
            if self._bar is not None and reached > self._reached:
                self._bar.update(reached)
            self._reached = reached

        return advance

    def finish(self, logs: dict[str, float]) -> None:
        """Ends the line with the last epoch's logs."""
        if self._bar is not None:
            self._bar.update(_WHOLE, list(logs.items()), finalize=True)
