"""Lets Keras list, copy, save and load a model whose variables change from fit to fit."""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import keras

from keras_artl import storage
from keras_artl.arrays import Array
from keras_artl.saving import files
from keras_artl.settings import Settings
from keras_artl.state import State
from keras_artl.training import optimizers, stacks
from keras_artl.training.sgsd import SGSD


class StatefulModel(keras.Model):
    """The base of `ARTLModel`. It answers for its weights from a `State`, not from its layers."""

    def __init__(self, settings: Settings, network: keras.Layer | None, name: str | None) -> None:
        # float32 even under a mixed-precision policy; `autocast` would round raw float64 inputs.
        super().__init__(name=name, dtype="float32", autocast=False)
        self._state = State(settings, network)
        # Tracked, so that `model.trainable` reaches it.
        self._given_network = network
        # The data shapes the model, so `fit` and `load_weights` both have to work before that.
        self.built = True

    @property
    def network(self) -> keras.Layer | None:
        """The network, which works in standardised units. The built-in one exists after `fit`."""
        return self._state.network

    @property
    def xi(self) -> Any:
        """ξ: a variable shaped (training rows, members × outputs), in standardised units."""
        return self._state.xi.values

    @property  # type: ignore[misc]
    def layers(self) -> list[keras.Layer]:
        """The network."""
        return [] if self.network is None else [self.network]

    @property
    def variables(self) -> list[keras.Variable]:
        """The network's variables, and ξ if it is trainable."""
        return self._of_network("variables") + self._trained_xi()

    @property
    def weights(self) -> list[keras.Variable]:
        """The network's weights, and ξ if it is trainable."""
        return self._of_network("weights") + self._trained_xi()

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: Any = None, **kwargs: Any
    ) -> None:
        """Saves a `.keras` file. If that fails, the previous file stays whole."""
        if str(filepath).endswith((".h5", ".hdf5")):
            raise ValueError(f"`filepath` must end in `.keras`. Received: {str(filepath)!r}.")
        self._write(super().save, filepath, overwrite, zipped=zipped, **kwargs)

    def save_weights(self, filepath: Any, overwrite: bool = True, **kwargs: Any) -> None:
        """Saves the whole fit but for the constructor's arguments, as safely as `save`."""
        self._write(super().save_weights, filepath, overwrite, **kwargs)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        """Stores the record of the fit and ξ. Keras stores the network and the optimizer."""
        fitted = self._state.fitted
        optimizer = self.optimizer if self.compiled else None
        contents = {
            "record": fitted and fitted.current(),
            "xi": self._state.xi.state(),
            "default_optimizer": isinstance(optimizer, SGSD) and optimizer.automatic,
        }
        for name, array in storage.pack(contents).items():
            store[name] = array

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """Rebuilds the saved fit, so that Keras finds a network and an optimizer to load into."""
        contents, state = storage.unpack(store), self._state
        if contents["record"] is None:
            return
        with self.distribute_strategy.scope():
            changed = state.restore(contents["record"], contents["xi"])
        if contents["default_optimizer"]:
            self._compile_if_needed()
        if self.compiled:
            if changed:
                optimizers.renew(self)
            optimizers.build(self)

    def get_weights(self) -> list[Array]:
        """Returns the network's weights, followed by three arrays that hold ξ."""
        weights = [variable.numpy() for variable in self._of_network("weights")]
        return weights + self._state.xi.state()

    def set_weights(self, weights: list[Array]) -> None:
        """Sets what `get_weights` returned."""
        variables = self._of_network("weights")
        if len(weights) != len(variables) + 3:
            raise ValueError(
                f"`weights` must be the {len(variables) + 3} arrays of `get_weights`. Received: "
                f"{len(weights)}. To move a fit to another model, use `save_weights`."
            )
        stacks.assign(variables, weights[:-3])
        self._state.xi.restore(*weights[-3:])

    def _of_network(self, kind: str) -> list[keras.Variable]:
        return [] if self.network is None else list(getattr(self.network, kind))

    def _trained_xi(self) -> list[keras.Variable]:
        return [self.xi] if self.xi.trainable else []

    def _compile_if_needed(self) -> None:
        if not self.compiled:
            self.compile()

    def _write(self, write: Any, filepath: Any, overwrite: bool, **kwargs: Any) -> None:
        if "://" in str(filepath) or (not overwrite and Path(filepath).exists()):
            write(filepath, overwrite=overwrite, **kwargs)
            return
        with files.staged(filepath) as path:
            write(str(path), **kwargs)
