"""The sizes past which input is refused, and the checks on numeric arguments."""

import math
from numbers import Integral, Real

MAX_FEATURES = 20_000
MAX_CATEGORIES = 5_000
MAX_OUTPUTS = 1_000
MAX_ORDER = 6
# A dataset past either of these is streamed.
MAX_HELD_BATCHES, MAX_HELD_BYTES = 50_000, 2**27
MIN_ROWS = 2
MIN_SEARCH_ROWS = 10


def check_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """Returns `value` as a float, if it is a finite number from `low` to `high`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number <= high:
            return number
    raise ValueError(f"`{name}` must be a number {_span(low, high)}. Received: {value!r}.")


def check_count(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Returns `value` as an int, if it is a whole number from `low` to `high`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    raise ValueError(f"`{name}` must be a whole number {_span(low, high)}. Received: {value!r}.")


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
