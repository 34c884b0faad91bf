"""The scikit-learn front end."""

import copy
from typing import Any

import keras
import numpy as np
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from keras_artl.arrays import Array
from keras_artl.model import ARTLModel


class ARTLRegressor(RegressorMixin, BaseEstimator):
    """`ARTLModel` as a scikit-learn estimator.

    Args:
        network: A Keras network, which is copied at each `fit`, or `None` for the built-in one.
        epochs: As in `ARTLModel.fit`, like `batch_size` and `verbose`.
        random_state: Gives the model's `seed`.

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
        standardize: bool = True,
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
        self.standardize = standardize
        self.epochs = epochs
        self.batch_size = batch_size
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> "ARTLRegressor":
        """Fits a new model."""
        if y is None:
            raise ValueError("ARTLRegressor requires y to be passed, but the target y is None.")
        settings = copy.deepcopy(self.get_params(deep=False))
        options = {name: settings.pop(name) for name in ("epochs", "batch_size", "verbose")}
        del settings["random_state"]
        model = ARTLModel(**settings, seed=check_random_state(self.random_state).randint(2**31))
        features = self._checked(X, reset=True)
        model.fit(features, y, sample_weight=sample_weight, groups=groups, **options)
        self.model_, self.outliers_ = model, model.outliers().mask
        self._flat = np.asarray(y).ndim == 1
        return self

    def predict(self, X: Any) -> Array:
        """Returns predictions shaped like the targets of `fit`."""
        check_is_fitted(self, "model_")
        predictions = self.model_.predict(self._checked(X, reset=False))
        return predictions[:, 0] if self._flat else predictions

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
