"""One call to `fit`, from checked rows to a trained model with a report."""

import io
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_artl import callbacks, preparation, storage
from keras_artl.data.rows import Rows
from keras_artl.data.samples import Training
from keras_artl.diagnostics.calibration import Calibration
from keras_artl.fitted import Fitted
from keras_artl.preparation import Start
from keras_artl.progress import Progress
from keras_artl.request import Request
from keras_artl.selection.choose import Problem
from keras_artl.state import State
from keras_artl.training import epochs, optimizers, replicas, step
from keras_artl.training.loop import Layout
from keras_artl.training.sgsd import SGSD

_SEARCH_SHARE = 0.8


class Fitting:
    """Prepares, trains and diagnoses. Bad input and divergence leave the model as it was."""

    def __init__(
        self,
        model: keras.Model,
        state: State,
        request: Request,
        data: Training,
        search: preparation.Searcher,
    ) -> None:
        self.model, self.state, self.request, self.search = model, state, request, search
        self.samples, self.validation = data
        self.hashes = self.samples.row_hashes()
        self.strategy = model.distribute_strategy
        self.chief = replicas.is_chief(self.strategy)
        self.progress = Progress(request.verbose == "auto" and self.chief)

    def run(self) -> keras.callbacks.History:
        """Continues the present fit, or a backup, on the same rows, and else starts afresh."""
        state = self.state
        resumed = callbacks.restore_backup(self.model, self.request.callbacks)
        problem = None
        if not (self._recognise() and state.require().record.selection.honours(state.settings)):
            if resumed is not None:
                raise ValueError(
                    "The folder of `BackupAndRestore` holds an unfinished fit on other rows, or "
                    "with other settings. Pass the same again, or delete the folder."
                )
            initial = state.fitted.record.initial if state.fitted else None
            with self.strategy.scope():
                problem = preparation.pose(self.samples, state.settings, state.given, initial)
        undo = state.checkpoint(self.model)
        if problem is None:
            record = state.require().record
            data = Rows.encode(self.samples, record.encoder, record.targets)
        else:
            data = self._begin(problem, self._agreed_start(problem))
        try:
            return self._train(state.require(), data, resumed or self.request.initial_epoch)
        except FloatingPointError:
            undo()
            raise

    def _recognise(self) -> bool:
        """Says whether the rows are those of the present fit. Undoes a dataset's reshuffling."""
        if self.state.fitted is None:
            return False
        record = self.state.fitted.record
        known = record.row_hashes
        if known is not None and self.samples.stream_batch and len(known) == len(self.hashes):
            order = np.empty(len(known), int)
            order[np.argsort(known)] = np.argsort(self.hashes)
            if np.array_equal(self.hashes[order], known):
                self.samples, self.hashes = self.samples.take(order), known
        return self.samples.fingerprint(self.hashes) == record.fingerprint

    def _agreed_start(self, problem: Problem) -> Start:
        """Lets the chief choose the settings, and hands its choice to any other workers."""
        settings, message = self.state.settings, io.BytesIO()
        if self.chief:
            # Keras's own bars start with the first epoch, so the search then has one to itself.
            own = Progress(True) if settings.searches and self.request.verbose == 1 else None
            report = own.part(1) if own else self.progress.part(_SEARCH_SHARE * settings.searches)
            start = replicas.locally(
                lambda: preparation.start(problem, settings, self.hashes, self.search, report)
            )
            if own:
                own.finish({})
            if not replicas.spans_workers(self.strategy):
                return start
            np.savez(message, allow_pickle=False, **storage.pack(start._asdict()))
        received = replicas.from_chief(self.strategy, message.getvalue())
        return Start(**storage.unpack(np.load(io.BytesIO(received))))

    def _begin(self, problem: Problem, start: Start) -> Rows:
        """Gives the model new weights, ξ at its minimiser, and an unused optimizer."""
        state, record = self.state, start.record
        with self.strategy.scope():
            state.adopt(record)
            if not self._recognise():
                raise ValueError("Every worker must pass the same rows to `fit`.")
            packed = problem.packed if self.samples is problem.samples else None
            data = Rows.encode(self.samples, record.encoder, record.targets, packed)
            fitted, counted = state.require(), self.samples.counted
            if start.weights is not None:
                fitted.start_from(start.weights)
            if record.set_aside is not None:
                counted = counted & ~record.set_aside
            residuals = tf.where(counted, data.y - fitted.member_outputs(data.x), 0.0)
            state.xi.start(step.by_row(residuals), np.tile(record.trimmed, len(residuals)))
        optimizers.renew(self.model)
        if _leaves_rate_to_fit(self.model.optimizer):
            self.model.optimizer.learning_rate = start.rate
        return data

    def _train(self, fitted: Fitted, data: Rows, first: int) -> keras.callbacks.History:
        model, request, record, used = self.model, self.request, fitted.record, self.samples.used
        size = request.batch_size or (request.epochs and self.samples.stream_batch)
        size = size or epochs.default_batch_size(len(used))
        layout = Layout.of(len(data.y), len(used), size, self.strategy.num_replicas_in_sync)
        last = request.epochs
        if last is None:
            last = epochs.default_epochs(layout, trained=record.selection.rows == len(used))
        optimizers.build(model)
        verbose = 0 if request.verbose == "auto" else request.verbose
        watchers = callbacks.assemble(
            model, request.callbacks, self.chief, verbose=verbose, epochs=last, steps=layout.steps
        )
        fitted.diagnose = lambda: self._diagnose(fitted, data)
        model.stop_training = False
        watchers.on_train_begin()
        callbacks.take_restored_epoch(model)
        if _leaves_rate_to_fit(model.optimizer):
            course = 0 if callbacks.sets_learning_rate(request.callbacks) else last * layout.steps
            model.optimizer.anneal(course, first * layout.steps)
        logs = epochs.Epochs(
            model=model,
            loop=self.state.loop(model, layout),
            layout=layout,
            data=data,
            set_aside=None if record.set_aside is None else tf.constant(record.set_aside),
            used=used,
            seed=record.seed if request.shuffle else None,
            callbacks=watchers,
            validate=self._validator(fitted, watchers),
            progress=self.progress.part(1),
            by_batch=any(map(callbacks.watches_batches, request.callbacks)),
            lockstep=replicas.spans_workers(self.strategy),
        ).run(first, last)
        watchers.on_train_end(logs)
        fitted.current()
        fitted.diagnose = None
        self.progress.finish(logs)
        return model.history

    def _validator(
        self, fitted: Fitted, watchers: keras.callbacks.CallbackList
    ) -> Callable[[int], dict[str, float]] | None:
        if self.validation is None:
            return None
        data = Rows.encode(self.validation, fitted.record.encoder, fitted.record.targets)
        evaluation = self.state.evaluation(self.model)

        def validate(epoch: int) -> dict[str, float]:
            if not self.request.validates(epoch):
                return {}
            logs = evaluation(data, self.request.validation_batch_size or fitted.chunk, watchers)
            return {f"val_{name}": value for name, value in logs.items()}

        return validate

    def _diagnose(self, fitted: Fitted, data: Rows) -> None:
        """Judges the training rows by the present weights, unless the search has done better."""
        record = fitted.record
        if record.cross_validated:
            return
        training = fitted.expect(self.samples, data.x)
        if not np.isfinite(training.expected).all():
            raise epochs.divergence("the network's outputs are not finite")
        held_out = training
        if self.validation is not None and self.validation.counted.any(axis=0).all():
            held_out = fitted.expect(self.validation)
        record.calibration = Calibration.fit(held_out)
        # A search that took a sample had so many rows that the fit cannot have memorised them.
        record.calibrated = held_out is not training or bool(record.selection.candidates)
        record.report = record.calibration.report(training, out_of_sample=False)


def _leaves_rate_to_fit(optimizer: keras.optimizers.Optimizer) -> bool:
    return isinstance(optimizer, SGSD) and optimizer.automatic
