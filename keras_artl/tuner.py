"""The KerasTuner front end."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np

from keras_artl import preparation
from keras_artl.data.rows import relative_weights
from keras_artl.data.samples import Samples, Training, read_training
from keras_artl.fitted import Fitted
from keras_artl.limits import check_count
from keras_artl.model import ARTLModel
from keras_artl.request import Request
from keras_artl.saving import files
from keras_artl.selection.choose import Choice, Problem
from keras_artl.selection.study import Study, trimmed_error
from keras_artl.settings import Settings
from keras_artl.training import inspection, replicas

_DATA_ARGUMENTS = set(inspect.signature(read_training).parameters)
_HYPERBAND_FACTOR = 3.0


class ARTLHyperModel(keras_tuner.HyperModel):
    """Searches λ (`strength`), h (`keep`), k (`order`), and the choices of `build_network`.

    A trial is scored by the trimmed loss of its out-of-fold residuals, or on the validation rows
    if there are any, and is then trained on all rows. `keep` is an upper limit: rows that the data
    shows to be wrong are trimmed in every trial.

    Args:
        build_network: Takes `hp` and returns a Keras network. Without it, the built-in one is used.
        folds: How many folds to cross-validate over.

    Example:
        >>> ARTLHyperModel.objective.name
        'val_trimmed_loss'
    """

    objective = keras_tuner.Objective("val_trimmed_loss", "min")

    def __init__(
        self,
        build_network: Callable[[keras_tuner.HyperParameters], keras.Layer] | None = None,
        folds: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.build_network, self.folds = build_network, check_count("folds", folds, 2, 20)
        self._study: tuple[str, Study] | None = None
        self._validation_keeps: Any = None
        _guard_searches()

    def build(self, hp: keras_tuner.HyperParameters) -> ARTLModel:
        """Returns the model of one trial."""
        strength = hp.Float("strength", 1e-7, 1.0, sampling="log", default=1e-4)
        keep = hp.Choice("keep", [0.7, 0.8, 0.9, 0.95, 1.0], default=1.0)
        order = hp.Choice("order", [1, 2, 3], default=2)
        network = None if self.build_network is None else self.build_network(hp)
        if network is not None and inspection.kinks(network):
            order = 1
        return ARTLModel(network, strength=strength, max_keep=keep, order=order)

    def fit(
        self, hp: keras_tuner.HyperParameters, model: ARTLModel, *args: Any, **kwargs: Any
    ) -> dict[str, float]:
        """Scores a trial and trains it on all rows. It takes the arguments of `ARTLModel.fit`."""
        data, options = _read(args, kwargs)
        effort = 1.0
        if "tuner/epochs" in hp.values:
            # Hyperband's epochs are a budget, so they set how long the folds train.
            effort = _HYPERBAND_FACTOR ** (hp.values["tuner/round"] - hp.values["tuner/bracket"])
            options |= {"epochs": None, "initial_epoch": 0}
        request = Request(**{**options, "verbose": 0})
        # The tuner's own callbacks would save a checkpoint at every epoch. Once is enough.
        own = [c for c in request.callbacks if type(c).__module__.startswith("keras_tuner")]
        request.callbacks = [c for c in request.callbacks if c not in own]
        study, scores = self._study_of(data), []

        def cross_validate(problem: Problem, settings: Settings, _: object) -> Choice:
            choice, score = study.trial(problem, settings, effort)
            scores.append(score)
            return choice

        state = model._state
        state.fitted = None
        watched = data if request.callbacks else Training(data.samples, None)
        try:
            model._fit(watched, request, cross_validate)
        except FloatingPointError as error:
            raise keras_tuner.errors.FailedTrialError(str(error)) from error
        if data.validation is not None:
            scores.append(self._validate(state.require(), data.validation))
        logs = {self.objective.name: scores[-1]}
        keras.callbacks.CallbackList(own, model=model).on_epoch_end(0, logs)
        return logs

    def _study_of(self, data: Training) -> Study:
        digest = _digest(data, self.folds)
        if self._study is None or self._study[0] != digest:
            # Seeded by the data, so that workers and resumed searches make the same folds.
            settings = Settings(seed=int(_digest(Training(data.samples, None), 0)[:7], 16))
            problem = preparation.pose(data.samples, settings, None, None)
            study = replicas.locally(lambda: Study(problem, self.folds))
            self._study = digest, study
            if data.validation is not None:
                self._validation_keeps = study.keeps_of(data.validation)
        return self._study[1]

    def _validate(self, fitted: Fitted, rows: Samples) -> float:
        errors = np.where(rows.counted, rows.y - fitted.predict(rows.values), 0)
        return trimmed_error(errors, relative_weights(rows), self._validation_keeps)


def _read(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Training, dict[str, Any]]:
    """Splits the arguments of `search` into data, read once, and the other options of `fit`."""
    given = dict(inspect.signature(ARTLModel.fit).bind(None, *args, **kwargs).arguments)
    options = {k: v for k, v in given.items() if k not in _DATA_ARGUMENTS and k != "self"}
    if isinstance(given.get("x"), Training):
        return given["x"], options
    return read_training(**{k: v for k, v in given.items() if k in _DATA_ARGUMENTS}), options


def _digest(data: Training, folds: int) -> str:
    """Returns a name for the data that does not change when a dataset is reshuffled."""
    parts = [str(folds)]
    for samples in data:
        if samples is not None:
            hashes = samples.row_hashes()
            parts.append(samples.fingerprint(np.sort(hashes) if samples.stream_batch else hashes))
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


@functools.cache
def _guard_searches() -> None:
    """Makes `Tuner.search` check the data against its directory, for this hypermodel only.

    KerasTuner resumes a directory whatever the data, and if that search was finished it returns
    without showing the hypermodel the data at all. It has no hook there, so `search` is wrapped.
    """
    search = keras_tuner.Tuner.search

    @functools.wraps(search)
    def checked(tuner: keras_tuner.Tuner, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tuner.hypermodel, ARTLHyperModel) or not (args or "x" in kwargs):
            return search(tuner, *args, **kwargs)
        data, options = _read(args, kwargs)
        _claim(Path(tuner.project_dir), _digest(data, tuner.hypermodel.folds))
        if type(tuner.hypermodel).fit is not ARTLHyperModel.fit:
            return search(tuner, *args, **kwargs)
        return search(tuner, data, **options)

    keras_tuner.Tuner.search = checked  # type: ignore[assignment, method-assign]


def _claim(folder: Path, digest: str) -> None:
    marker = folder / "keras_artl_data.txt"
    if any(folder.glob("trial_*/*.weights.h5")) and not (
        marker.exists() and marker.read_text() == digest
    ):
        raise ValueError(
            f"The directory {str(folder)!r} holds a search on other data, or with other folds. "
            "Give the tuner another `project_name`, or pass it `overwrite=True`."
        )
    with files.staged(marker) as path:
        path.write_text(digest)
