"""The KerasTuner front end."""

import functools
import inspect
import weakref
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np

from keras_artl.arrays import Array
from keras_artl.data import streams, tensors
from keras_artl.data.holdout import Holdout
from keras_artl.data.identity import Identity
from keras_artl.data.reading import read_training
from keras_artl.data.source import Source
from keras_artl.families import anatomy, learner_for
from keras_artl.limits import check_count
from keras_artl.model import ARTLModel
from keras_artl.saving.files import staged
from keras_artl.search.choose import Choice
from keras_artl.search.problem import Problem
from keras_artl.search.study import Study, trimmed_score
from keras_artl.settings import FitOptions, Settings
from keras_artl.training import callbacks, replicas

_DATA_ARGUMENTS = list(inspect.signature(read_training).parameters)[:-2]
_HYPERBAND_FACTOR = 3.0
# Without a pilot, no share of clean rows is known that all trials and workers would agree on.
_SCORED_SHARE = 0.6


class ARTLHyperModel(keras_tuner.HyperModel):
    """Searches λ (`strength`), h (`keep`), k (`order`), and the choices of `build_network`.

    A trial is scored by the trimmed loss of its out-of-fold residuals, or on the validation rows
    if there are any, and is then trained on all rows. `keep` is an upper limit: rows that the data
    shows to be wrong are trimmed in every trial.

    Args:
        build_network: Takes `hp` and returns a Keras network. Without it, the built-in one is used.
        folds: How many folds to cross-validate over.
        save_report: As in `ARTLModel`, for the trials' checkpoints.

    Example:
        >>> ARTLHyperModel.objective.name
        'val_trimmed_loss'
    """

    objective = keras_tuner.Objective("val_trimmed_loss", "min")

    def __init__(
        self,
        build_network: Callable[[keras_tuner.HyperParameters], keras.Layer] | None = None,
        folds: int = 5,
        save_report: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.build_network, self.folds = build_network, check_count("folds", folds, 2, 20)
        self.save_report = save_report
        self._study: Study | None = None
        self._streamed: MutableMapping[Any, Any] = weakref.WeakKeyDictionary()

    def build(self, hp: keras_tuner.HyperParameters) -> ARTLModel:
        """Returns the model of one trial."""
        strength = hp.Float("strength", 1e-7, 1.0, sampling="log", default=1e-4)
        keep = hp.Choice("keep", [0.7, 0.8, 0.9, 0.95, 1.0], default=1.0)
        order = hp.Choice("order", [1, 2, 3], default=2)
        network = None if self.build_network is None else self.build_network(hp)
        if network is not None and anatomy.kinks(network):
            order = 1
        model = ARTLModel(
            network, strength=strength, max_keep=keep, order=order, save_report=self.save_report
        )
        model._likely_rows = self._study.problem.rows.source if self._study else None
        return model

    def fit(
        self, hp: keras_tuner.HyperParameters, model: ARTLModel, *args: Any, **kwargs: Any
    ) -> dict[str, float]:
        """Scores a trial and trains it on all rows. It takes the arguments of `ARTLModel.fit`."""
        given = inspect.signature(ARTLModel.fit).bind(None, *args, **kwargs)
        given.apply_defaults()
        options = FitOptions.checked({**given.arguments, "verbose": 0})
        # The tuner's own callbacks would save a checkpoint at every epoch. Once is enough.
        own = [c for c in options.callbacks if type(c).__module__.startswith("keras_tuner")]
        options.callbacks = [c for c in options.callbacks if c not in own]
        tuner = next((c.tuner for c in own if hasattr(c, "tuner")), None)
        arguments = [given.arguments[name] for name in _DATA_ARGUMENTS]
        source, validation = self._read(tuner, arguments, model)
        if tuner is not None:
            _claim(Path(tuner.project_dir), self.folds, source, validation)
        model._settings.check_outputs(source.y.shape[1])
        try:
            if tensors.are_inputs(source.fields):
                logs = _held_out_trial(model, source, validation, options)
            else:
                logs = self._table_trial(hp, model, source, validation, options)
        except FloatingPointError as error:
            raise keras_tuner.errors.FailedTrialError(str(error)) from error
        keras.callbacks.CallbackList(own, model=model).on_epoch_end(0, logs)
        return logs

    def _table_trial(
        self,
        hp: keras_tuner.HyperParameters,
        model: ARTLModel,
        source: Source,
        validation: Source | None,
        options: FitOptions,
    ) -> dict[str, float]:
        study, logs, effort = self._study_of(source, model._settings.bounds), {}, 1.0
        if "tuner/epochs" in hp.values:
            # Hyperband's epochs are a budget, so they set how long the folds train.
            effort = _HYPERBAND_FACTOR ** (hp.values["tuner/round"] - hp.values["tuner/bracket"])
            options.epochs, options.initial_epoch = None, 0

        def cross_validate(problem: Problem, _: object) -> Choice:
            choice, logs[self.objective.name] = study.trial(problem, effort)
            return choice

        watched = validation if options.callbacks else None
        model._fit(study.problem.rows.source, watched, options, cross_validate)
        return _scored(model, validation, study.keeps_of(validation)) if validation else logs

    def _read(
        self, tuner: Any, arguments: list[Any], model: ARTLModel
    ) -> tuple[Source, Source | None]:
        """Reads a tuner's streams once: they may run dry, or give other rows the next time."""
        expect = functools.partial(model._expected, FitOptions())
        read = functools.partial(read_training, *arguments, expect=expect)
        if tuner is None or not any(map(streams.is_stream, arguments)):
            return read()
        key = [id(argument) for argument in arguments]
        if self._streamed.get(tuner, [None])[0] != key:
            self._streamed[tuner] = key, arguments, read()
        source, validation = self._streamed[tuner][-1]
        return source, validation

    def _study_of(self, source: Source, bounds: list[Any] | None) -> Study:
        """Returns the study of these rows. It holds them in the order that its flags follow."""
        if (study := self._study) and study.problem.settings.bounds == bounds:
            known = study.problem.rows.source
            if known.fields == source.fields and Identity.of(known).find(source):
                return study
        # Seeded by the data, so that workers and resumed searches make the same folds.
        seed, settings = int(Identity.of(source).digest[:7], 16), Settings(bounds=bounds)
        problem = Problem.of(
            source, learner_for(None).suit(source, settings, None, None), settings, seed
        )
        self._study = replicas.locally(lambda: Study(problem, self.folds))
        return self._study


def _held_out_trial(
    model: ARTLModel, source: Source, validation: Source | None, options: FitOptions
) -> dict[str, float]:
    """Trains once, for inputs that are no table. Every trial is scored on the same rows."""
    if validation is None and source.stream:
        raise keras_tuner.errors.FatalValueError("A search on a stream needs `validation_data`.")
    if validation is None:
        holdout = Holdout(source)
        source, validation = source.without(holdout.admit(source)), holdout.source
    model._fit(source, validation, options)
    return _scored(model, validation, np.full(source.y.shape[1], _SCORED_SHARE))


def _scored(model: ARTLModel, validation: Source, keeps: Array) -> dict[str, float]:
    result, silent = model._fitted(), callbacks.for_call(model, None, 0)
    logs = model._evaluate([result.rows(validation).tensors()], None, silent)
    logs["trimmed_loss"] = trimmed_score(validation, result.predict(validation.values)[0], keeps)
    return {f"val_{name}": value for name, value in logs.items()}


def _claim(folder: Path, folds: int, *data: Source | None) -> None:
    """Refuses a directory of trials on other data, which KerasTuner would resume."""
    marker = folder / "keras_artl_data.txt"
    text = " ".join(
        [
            str(folds),
            *(Identity.of(source).digest for source in data if source and not source.stream),
        ]
    )
    if marker.exists() and marker.read_text() == text:
        return
    if any(folder.glob("trial_*/*.weights.h5")):
        raise keras_tuner.errors.FatalValueError(
            f"The directory {str(folder)!r} holds a search on other data, or with other folds. "
            "Give the tuner another `project_name`, or pass it `overwrite=True`."
        )
    with staged(marker) as path:
        path.write_text(text)
