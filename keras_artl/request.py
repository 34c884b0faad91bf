"""The arguments of `fit` that are not data, checked."""

from dataclasses import dataclass
from typing import Any

import keras

from keras_artl.limits import check_count


@dataclass
class Request:
    """How to train. Each field means what it means in `keras.Model.fit`."""

    batch_size: int | None = None
    epochs: int | None = None
    verbose: Any = "auto"
    callbacks: Any = None
    shuffle: bool = True
    initial_epoch: int = 0
    validation_batch_size: int | None = None
    validation_freq: Any = 1

    def __post_init__(self) -> None:
        self.callbacks = keras.tree.flatten(self.callbacks) if self.callbacks else []
        for name, least in (("batch_size", 1), ("validation_batch_size", 1), ("epochs", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name), least))
        self.initial_epoch = check_count("initial_epoch", self.initial_epoch, 0)
        if not isinstance(self.validation_freq, list):
            check_count("validation_freq", self.validation_freq, 1)

    def validates(self, epoch: int) -> bool:
        """Says whether validation follows this epoch, counted from zero."""
        if isinstance(self.validation_freq, list):
            return epoch + 1 in self.validation_freq
        return bool((epoch + 1) % self.validation_freq == 0)
