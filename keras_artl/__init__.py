"""Outlier-robust neural regression for Keras: a trimmed loss, HOVR and SGSD."""

import importlib
from typing import TYPE_CHECKING, Any

from keras_artl import datasets
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.maths.variation import hovr
from keras_artl.model import ARTLModel
from keras_artl.selection.result import Selection
from keras_artl.training.sgsd import SGSD
from keras_artl.training.trimmed_loss import TrimmedLoss

if TYPE_CHECKING:
    from keras_artl.tuner import ARTLHyperModel

__version__ = "0.1.0"
__all__ = [
    "SGSD",
    "ARTLHyperModel",
    "ARTLModel",
    "OutlierReport",
    "Selection",
    "TrimmedLoss",
    "datasets",
    "hovr",
]


def __getattr__(name: str) -> Any:
    """Imports the front ends on first use: their libraries are slow to load, or optional."""
    if name == "ARTLHyperModel":
        return importlib.import_module("keras_artl.tuner").ARTLHyperModel
    if name in ("plots", "sklearn"):
        return importlib.import_module(f"keras_artl.{name}")
    raise AttributeError(f"module 'keras_artl' has no attribute {name!r}")
