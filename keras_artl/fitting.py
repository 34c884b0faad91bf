"""One call to `fit`, from the user's arguments to a trained model with a report."""

import copy
import io
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl import preparation, storage
from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.data.samples import Training
from keras_artl.diagnostics.calibration import Calibration
from keras_artl.fitted import Fitted
from keras_artl.progress import Progress
from keras_artl.request import Request
from keras_artl.state import State
from keras_artl.training import epochs as driver
from keras_artl.training import replicas, stacks, step
from keras_artl.training.loop import Layout
from keras_artl.training.sgsd import SGSD

_WRITERS = (keras.callbacks.BackupAndRestore, keras.callbacks.ModelCheckpoint)


class Fitting:
    """Prepares, trains and diagnoses. A failure before training leaves the model as it was."""

    def __init__(
        self,
        model: keras.Model,
        state: State,
        request: Request,
        data: Training,
        search: preparation.Searcher,
    ) -> None:
        self.model, self.state, self.request = model, state, request
        (self.samples, self.validation), self.search = data, search
        self.strategy = model.distribute_strategy
        self.chief = replicas.is_chief(self.strategy)
        self.progress = Progress(request.verbose == "auto" and self.chief)
        self.first_epoch = request.initial_epoch

    def run(self) -> keras.callbacks.History:
        """Returns the history of the final fit."""
        undo = self._checkpoint()
        hashes = self.samples.row_hashes()
        data = self._prepare(hashes) if self.chief else None
        if replicas.spans_workers(self.strategy):
            self._follow_chief()
        if data is None:
            self._align(hashes)
            record = self.state.require().record
            data = Rows.encode(self.samples, record.encoder, record.targets)
        try:
            return self._train(self.state.require(), data)
        except FloatingPointError:
            undo()
            raise

    def _checkpoint(self) -> Callable[[], None]:
        """Returns a function that puts the model back as it is now."""
        model, state = self.model, self.state
        fitted, optimizer, xi = state.fitted, model.optimizer, state.xi.state()
        record = fitted and copy.copy(fitted.current())
        was_built = state.given is not None and state.given.built
        variables = [
            *(state.network.variables if fitted or was_built else []),
            *optimizer.variables,
        ]
        values = [variable.numpy() for variable in variables]
        unused = not optimizer.built

        def undo() -> None:
            if state.given is not None and not was_built:
                stacks.assign(stacks.network_variables(state.given), self._initial)
            stacks.assign(variables, values)
            state.xi.restore(*xi)
            state.fitted = fitted
            if fitted is not None and record is not None:
                fitted.record, fitted.diagnose = record, None
            state.forget_traces()
            model.optimizer = optimizer
            if unused:
                renew_optimizer(model)

        return undo

    def _prepare(self, hashes: Array) -> Rows | None:
        """Starts afresh, unless these are the rows of the present fit or of a backup."""
        state, settings = self.state, self.state.settings
        restored = self._restore_backup()
        if self._align(hashes):
            return None
        if restored:
            raise ValueError(
                "The folder of `BackupAndRestore` holds an unfinished fit on other rows. Pass "
                "those rows, or delete the folder."
            )
        initial = state.fitted and state.fitted.record.initial
        problem = replicas.locally(lambda: self._pose(initial))
        report = self.progress.part(0.8 if settings.searches else 0)
        start = replicas.locally(
            lambda: preparation.start(problem, settings, hashes, self.search, report)
        )
        record = start.record
        data = Rows.encode(self.samples, record.encoder, record.targets, problem.packed)
        with self.strategy.scope():
            state.adopt(record)
            fitted = state.require()
            if start.weights is not None:
                fitted.start_from(start.weights)
            counted = self.samples.counted
            if record.set_aside is not None:
                counted = counted & ~record.set_aside
            residuals = tf.where(counted, data.y - fitted.member_outputs(data.x), 0.0)
            state.xi.start(step.by_row(residuals), np.tile(record.trimmed, len(residuals)))
        if start.weights is not None or settings.trainable_xi:
            renew_optimizer(self.model)
        if getattr(self.model.optimizer, "automatic", False) and self.model.optimizer.adaptive:
            self.model.optimizer.learning_rate = start.rate
        return data

    def _pose(self, initial: list[Array] | None) -> Any:
        with self.strategy.scope():
            problem = preparation.pose(self.samples, self.state.settings, self.state.given, initial)
        self._initial = problem.profile.initial if problem.profile else []
        return problem

    def _align(self, hashes: Array) -> bool:
        """Says whether the rows are those of the present fit. Undoes a dataset's reshuffling."""
        if self.state.fitted is None:
            return False
        record = self.state.fitted.record
        known = record.row_hashes
        if known is not None and self.samples.stream_batch and len(known) == len(hashes):
            order = np.empty(len(known), int)
            order[np.argsort(known)] = np.argsort(hashes)
            if np.array_equal(hashes[order], known):
                self.samples, hashes = self.samples.take(order), known
        return self.samples.fingerprint(hashes) == record.fingerprint

    def _restore_backup(self) -> bool:
        """Lets `BackupAndRestore` act before the search, whose outcome is part of the backup."""
        backups = [c for c in self.request.callbacks if isinstance(c, _WRITERS[0])]
        before = self.state.fitted and self.state.fitted.record
        for backup in backups:
            backup.set_model(self.model)
            backup.on_train_begin()
        self.first_epoch = _take_restored_epoch(self.model) or self.first_epoch
        return (self.state.fitted and self.state.fitted.record) is not before

    def _follow_chief(self) -> None:
        """Gives every worker the chief's selection, weights, ξ, optimizer and epoch."""
        model, buffer = self.model, io.BytesIO()
        if self.chief:
            build_optimizer(model)
            contents = {
                "record": self.state.require().record,
                "weights": model.get_weights(),
                "optimizer": [variable.numpy() for variable in model.optimizer.variables],
                "epoch": self.first_epoch,
            }
            np.savez(buffer, **storage.pack(contents))
        message = replicas.from_chief(self.strategy, buffer.getvalue())
        contents = storage.unpack(np.load(io.BytesIO(message)))
        with self.strategy.scope():
            self.state.adopt(contents["record"])
            model.set_weights(contents["weights"])
        renew_optimizer(model)
        build_optimizer(model)
        stacks.assign(model.optimizer.variables, contents["optimizer"])
        self.first_epoch = contents["epoch"]

    def _train(self, fitted: Fitted, data: Rows) -> keras.callbacks.History:
        model, request, samples, record = self.model, self.request, self.samples, fitted.record
        used = samples.used
        batch_size = request.batch_size or (request.epochs and samples.stream_batch)
        batch_size = batch_size or driver.default_batch_size(len(used))
        layout = Layout.of(
            len(samples.y), len(used), batch_size, self.strategy.num_replicas_in_sync
        )
        last = request.epochs
        if last is None:
            last = driver.default_epochs(layout, record.cross_validated)
        build_optimizer(model)
        callbacks = self._callbacks(last, layout.steps)
        set_aside = None if record.set_aside is None else tf.constant(record.set_aside)
        fitted.diagnose = lambda: self._diagnose(fitted, data)
        model.stop_training = False
        callbacks.on_train_begin()
        _take_restored_epoch(model)
        if isinstance(model.optimizer, SGSD) and model.optimizer.automatic:
            scheduled = any(
                isinstance(c, keras.callbacks.LearningRateScheduler) for c in request.callbacks
            )
            model.optimizer.anneal(
                0 if scheduled else last * layout.steps, self.first_epoch * layout.steps
            )
        epochs = driver.Epochs(
            *(model, self.state.loop(model, layout), layout, data, set_aside, used),
            *(record.seed if request.shuffle else None, callbacks),
            *(self._validator(fitted, callbacks), self.progress.part(1)),
        )
        epochs.run(self.first_epoch, last)
        if not all(np.isfinite(variable.numpy()).all() for variable in model.trainable_variables):
            raise driver.divergence("the last step left weights that are not finite")
        callbacks.on_train_end(epochs.logs)
        fitted.current()
        fitted.diagnose = None
        self.progress.finish(epochs.logs)
        history: keras.callbacks.History = model.history
        return history

    def _callbacks(self, epochs: int, steps: int) -> keras.callbacks.CallbackList:
        given = [c for c in self.request.callbacks if self.chief or not isinstance(c, _WRITERS)]
        for callback in given:
            # Keras cannot tell which way is better for a metric that is not its own.
            monitor = str(getattr(callback, "monitor", "")).removeprefix("val_")
            if monitor in (self.state.logs.trimmed.name, "variation") and callback.mode == "auto":
                callback.mode = "min"
        verbose = 0 if self.request.verbose == "auto" else self.request.verbose
        return keras.callbacks.CallbackList(
            given, True, bool(verbose), self.model, verbose=verbose, epochs=epochs, steps=steps
        )

    def _validator(
        self, fitted: Fitted, callbacks: keras.callbacks.CallbackList
    ) -> Callable[[int], dict[str, float]] | None:
        if self.validation is None:
            return None
        data = Rows.encode(self.validation, fitted.record.encoder, fitted.record.targets)
        evaluation = self.state.evaluation(self.model)

        def validate(epoch: int) -> dict[str, float]:
            if not self.request.validates(epoch):
                return {}
            logs = evaluation(data, self.request.validation_batch_size or fitted.chunk, callbacks)
            return {f"val_{name}": value for name, value in logs.items()}

        return validate

    def _diagnose(self, fitted: Fitted, data: Rows) -> None:
        """Judges the training rows by the present weights, unless the search has done better."""
        record = fitted.record
        if record.cross_validated:
            return
        training = fitted.expect(self.samples, data.x)
        held_out = training if self.validation is None else fitted.expect(self.validation)
        record.calibration = Calibration.fit(held_out)
        # A search that took a sample had so many rows that the fit cannot have memorised them.
        record.calibrated = self.validation is not None or bool(record.selection.candidates)
        record.report = record.calibration.report(training, out_of_sample=False)


def renew_optimizer(model: keras.Model) -> None:
    """Replaces an optimizer that was built for other variables by a new one like it."""
    if model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer = type(model.optimizer).from_config(model.optimizer.get_config())


def build_optimizer(model: keras.Model) -> None:
    """Creates the optimizer's variables, which cannot be done inside a traced loop."""
    if not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)


def _take_restored_epoch(model: keras.Model) -> int | None:
    # `BackupAndRestore` tells `fit` where to resume through this private attribute alone.
    epoch: int | None = getattr(model, "_initial_epoch", None)
    model._initial_epoch = None
    return epoch
