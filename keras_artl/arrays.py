"""The NumPy array type that the package's annotations use."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
