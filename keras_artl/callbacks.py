"""What `fit` has to do for Keras's own callbacks."""

from typing import Any

import keras

_WRITERS = (keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint)
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")


def restore_backup(model: keras.Model, callbacks: list[Any]) -> int | None:
    """Lets `BackupAndRestore` act before the search, and returns the epoch to resume at, if any."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            callback.set_model(model)
            callback.on_train_begin()
    return take_restored_epoch(model)


def take_restored_epoch(model: keras.Model) -> int | None:
    """Reads and clears the private attribute that is `BackupAndRestore`'s only word to `fit`."""
    epoch: int | None = getattr(model, "_initial_epoch", None)
    model._initial_epoch = None
    return epoch


def assemble(
    model: keras.Model, callbacks: list[Any], chief: bool, **params: Any
) -> keras.callbacks.CallbackList:
    """Returns the callbacks of a fit. Among several workers, only the `chief` writes files."""
    given = [callback for callback in callbacks if chief or not isinstance(callback, _WRITERS)]
    ours = [metric.name for metric in model.metrics[:3]]
    for callback in given:
        # Keras cannot tell which way is better for a metric that is not its own.
        monitor = str(getattr(callback, "monitor", "")).removeprefix("val_")
        if monitor in ours and getattr(callback, "mode", None) == "auto":
            callback.mode = "min"
    return keras.callbacks.CallbackList(given, True, bool(params["verbose"]), model, **params)


def sets_learning_rate(callbacks: list[Any]) -> bool:
    """Says whether a callback dictates the learning rate of each epoch."""
    return any(isinstance(c, keras.callbacks.LearningRateScheduler) for c in callbacks)


def watches_batches(callback: Any) -> bool:
    """Says whether a callback must see every batch. Some have batch hooks that need not run."""
    kind = type(callback)
    if kind is keras.callbacks.ProgbarLogger or (
        kind in _WRITERS and callback.save_freq == "epoch"
    ):
        return False
    if kind is keras.callbacks.TensorBoard and callback.update_freq == "epoch":
        return False
    hooks = (
        (getattr(callback, name), getattr(keras.callbacks.Callback, name)) for name in _BATCH_HOOKS
    )
    return any(getattr(own, "__func__", own) is not inherited for own, inherited in hooks)
