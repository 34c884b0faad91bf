"""What `fit` has to do for Keras's own callbacks."""

from typing import Any

import keras

from keras_artl.settings import FitOptions
from keras_artl.training import replicas

_WRITERS = (keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint)
_RATE_SETTERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")


def restore_backup(model: keras.Model, callbacks: list[Any]) -> int | None:
    """Lets `BackupAndRestore` act before the search, and returns the epoch to resume at, if any."""
    model._initial_epoch = None  # This private attribute is that callback's only word to `fit`.
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            callback.set_model(model)
            callback.on_train_begin()
    return model._initial_epoch


def for_fit(
    model: keras.Model, options: FitOptions, losses: list[str], epochs: int, steps: int | None
) -> keras.callbacks.CallbackList:
    """Returns the callbacks of a fit. Among several workers, only the chief writes files."""
    chief = replicas.is_chief(model.distribute_strategy)
    given = [c for c in options.callbacks if chief or not isinstance(c, _WRITERS)]
    for callback in given:
        # Keras cannot tell which way is better for a metric that is not its own.
        monitor = str(getattr(callback, "monitor", "")).removeprefix("val_")
        if monitor in losses and getattr(callback, "mode", None) == "auto":
            callback.mode = "min"
    verbose = 0 if options.verbose == "auto" else options.verbose
    params = {"verbose": verbose, "epochs": epochs, "steps": steps}
    return keras.callbacks.CallbackList(given, True, bool(verbose), model, **params)


def for_call(model: keras.Model, callbacks: Any, verbose: Any) -> keras.callbacks.CallbackList:
    """Returns the callbacks of an evaluation or a prediction, which they see as one batch."""
    params = {"verbose": verbose, "epochs": 1, "steps": 1}
    return keras.callbacks.CallbackList(callbacks, False, bool(verbose), model, **params)


def sets_learning_rate(callbacks: list[Any]) -> bool:
    """Says whether a callback takes charge of the learning rate."""
    return any(isinstance(callback, _RATE_SETTERS) for callback in callbacks)


def watches_batches(callback: Any) -> bool:
    """Says whether a callback must see every batch. Some have batch hooks that need not run."""
    kind = type(callback)
    if kind is keras.callbacks.ProgbarLogger or (
        kind in _WRITERS and callback.save_freq == "epoch"
    ):
        return False
    hooks = (
        (getattr(callback, name), getattr(keras.callbacks.Callback, name)) for name in _BATCH_HOOKS
    )
    return any(getattr(own, "__func__", own) is not inherited for own, inherited in hooks)
