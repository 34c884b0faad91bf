"""Outlier-robust neural regression for Keras: a trimmed loss, HOVR and SGSD."""

import importlib
from typing import TYPE_CHECKING, Any

import keras

from keras_artl import datasets
from keras_artl.diagnostics.explanation import Explanation
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.maths.variation import hovr
from keras_artl.metrics import TrimmedLoss
from keras_artl.model import ARTLModel
from keras_artl.optimizer import SGSD
from keras_artl.saving.archives import load_model
from keras_artl.selection import Selection

if TYPE_CHECKING:
    from keras_artl.tuner import ARTLHyperModel

__version__ = "0.2.0"
__all__ = [
    "SGSD",
    "ARTLHyperModel",
    "ARTLModel",
    "Explanation",
    "OutlierReport",
    "Selection",
    "TrimmedLoss",
    "datasets",
    "hovr",
    "load_model",
]

if keras.config.backend() != "tensorflow":
    raise ImportError(
        f"keras_artl needs Keras's TensorFlow backend, but Keras is on {keras.config.backend()!r}. "
        "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
    )


def __getattr__(name: str) -> Any:
    """Imports the front ends on first use: their libraries are slow to load, or optional."""
    if name == "ARTLHyperModel":
        return importlib.import_module("keras_artl.tuner").ARTLHyperModel
    if name in ("plots", "sklearn"):
        return importlib.import_module(f"keras_artl.{name}")
    raise AttributeError(f"module 'keras_artl' has no attribute {name!r}")
