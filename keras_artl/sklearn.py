"""The scikit-learn front end."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_artl.arrays import Array
from keras_artl.families import anatomy
from keras_artl.model import ARTLModel


class ARTLRegressor(RegressorMixin, BaseEstimator):
    """`ARTLModel` as a scikit-learn estimator.

    Args:
        network: A Keras network, which is copied at each `fit`, or `None` for the built-in one.
        epochs: As in `ARTLModel.fit`, like `batch_size` and `verbose`.
        random_state: Gives the model's `seed`, and the first weights of a network not yet built.

    The other arguments are those of `ARTLModel`.

    Attributes:
        model_: The fitted `ARTLModel`, for reports, intervals and export.
        outliers_: For each training row, whether it is an outlier.
    """

    def __init__(
        self,
        network: keras.Layer | None = None,
        *,
        strength: float | str = "auto",
        keep: float | str = "auto",
        order: int | str = "auto",
        power: float | str = "auto",
        samples: int = 16,
        domain: Any = None,
        bounds: Any = "auto",
        standardize: bool | str = "auto",
        save_report: bool = False,
        epochs: int | None = None,
        batch_size: int | None = None,
        verbose: Any = 0,
        random_state: Any = None,
    ) -> None:
        self.network = network
        self.strength = strength
        self.keep = keep
        self.order = order
        self.power = power
        self.samples = samples
        self.domain = domain
        self.bounds = bounds
        self.standardize = standardize
        self.save_report = save_report
        self.epochs = epochs
        self.batch_size = batch_size
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> ARTLRegressor:
        """Fits a new model."""
        if y is None:
            raise ValueError("ARTLRegressor requires y to be passed, but the target y is None.")
        settings = self.get_params(deep=False)
        options = {name: settings.pop(name) for name in ("epochs", "batch_size", "verbose")}
        seed = check_random_state(copy.deepcopy(settings.pop("random_state"))).randint(2**31)
        features = self._checked(X, reset=True)
        with _seeded(seed):
            network = copy.deepcopy(_portable(settings.pop("network"), {}))
            model = ARTLModel(network, **settings, seed=seed)
            model.fit(features, y, sample_weight=sample_weight, groups=groups, **options)
        self.model_, self.outliers_ = model, model.outliers().mask
        self._flat = np.asarray(y).ndim == 1
        return self

    def predict(self, X: Any) -> Array:
        """Returns predictions shaped like the targets of `fit`."""
        check_is_fitted(self, "model_")
        predictions = self.model_.predict(self._checked(X, reset=False))
        return predictions[:, 0] if self._flat else predictions

    def __sklearn_clone__(self) -> ARTLRegressor:
        # `fit` copies the network, so clones can share it.
        settings = self.get_params(deep=False)
        return type(self)(settings.pop("network"), **copy.deepcopy(settings))

    def __getstate__(self) -> dict[str, Any]:
        return dict(_portable(super().__getstate__(), {}))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of format 1 lack these.
        super().__setstate__({"save_report": False, "bounds": "auto", **state})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        return tags

    def _checked(self, X: Any, reset: bool) -> Any:
        # Frames go to the model as they are: it matches columns by name, and encodes text.
        if is_into_dataframe(X):
            return validate_data(self, X, skip_check_array=True) if reset else X
        return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan", allow_nd=True)


class _Portable:
    """Copies and unpickles as the Keras object does, though its classes be unregistered."""

    def __init__(self, layer: keras.Layer, seen: dict[int, _Portable]) -> None:
        self.layer, self.seen = layer, seen

    def __reduce__(self) -> tuple[Any, ...]:
        layer = self.layer
        if type(layer).get_config is keras.Model.get_config:
            # Keras would call the constructor without its arguments, so copy what that has set.
            inherited = {*vars(keras.Model()), *dir(keras.Model)}
            added = {
                k: v for k, v in vars(layer).items() if k not in inherited and "_self_" not in k
            }
            parts = _portable(added, self.seen)
            return _refilled, (type(layer), layer.built, layer.trainable, parts)
        kinds = {type(inner) for inner in anatomy.layers_in(layer)}
        own = {k.__name__: k for k in kinds if not k.__module__.startswith("keras.")}
        return _revived, (own, *layer.__reduce__())


def _portable(value: Any, seen: dict[int, _Portable]) -> Any:
    """Wraps every layer, and turns Keras's tracked containers into plain ones."""
    if isinstance(value, dict):
        return {key: _portable(item, seen) for key, item in value.items()}
    if isinstance(value, list):
        return [_portable(item, seen) for item in value]
    is_layer = isinstance(value, keras.Layer)
    return seen.setdefault(id(value), _Portable(value, seen)) if is_layer else value


def _refilled(kind: Any, built: bool, trainable: bool, parts: dict[str, Any]) -> keras.Model:
    model = kind.__new__(kind)
    keras.Model.__init__(model, trainable=trainable)
    for name, value in parts.items():
        setattr(model, name, value)
    model.built = built
    return model


def _revived(classes: dict[str, type], function: Any, arguments: tuple[Any, ...]) -> Any:
    with keras.saving.CustomObjectScope(classes):
        return function(*arguments)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras seeds its initialisers and dropout from Python's global generator."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
