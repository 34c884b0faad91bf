"""The outlier-robust regressor."""

import os
from typing import Any, NoReturn

import keras
import tensorflow as tf

from keras_artl import export, fitting
from keras_artl.arrays import Array
from keras_artl.data.rows import Rows
from keras_artl.data.samples import Samples, Training, read_features, read_samples, read_training
from keras_artl.diagnostics.calibration import NEW_ROW_CUTOFF, Calibration
from keras_artl.diagnostics.report import OutlierReport
from keras_artl.limits import check_count, check_number
from keras_artl.request import Request
from keras_artl.saving import files
from keras_artl.selection import choose
from keras_artl.selection.result import Selection
from keras_artl.settings import Settings
from keras_artl.stateful import StatefulModel
from keras_artl.training.logs import Logs
from keras_artl.training.loop import Batch
from keras_artl.training.sgsd import SGSD
from keras_artl.training.trimmed_loss import TrimmedLoss


@keras.saving.register_keras_serializable(package="keras_artl")
class ARTLModel(StatefulModel):
    """Regression for targets of which some are wrong. It minimises ½T_h(y − f(x)) + λC_{k,q}(f).

    Args:
        network: A Keras model with one input and a linear last layer. It receives standardised,
            encoded features, and holds the trained weights after `fit`. Without one, the model
            builds networks to suit the data.
        strength: λ, the weight of the penalty on the function's derivatives, or "auto".
        keep: h/n, the share of rows to trust, from 0.5 to 1, or "auto".
        order: k, the order of the penalised derivative, or "auto".
        power: q, the power of that derivative, or "auto".
        max_keep: The most that an automatic `keep` may be.
        samples: How many points estimate the penalty at each step.
        domain: Ω as (lower, upper) in x's units. By default, the box around the data.
        standardize: Whether to scale x and y inside the model.
        trainable_xi: Whether the optimizer trains ξ like a weight, as the paper's authors do.
        seed: Fixes the folds, the shuffling, the points and the built-in network's weights.

    Example:
        >>> import numpy as np
        >>> x = np.linspace(0, 1, 50)
        >>> y = np.where(np.arange(50) % 10 == 3, -9999, 2 * x)
        >>> model = ARTLModel(strength=0.1, keep=0.9, seed=0)
        >>> history = model.fit(x, y, verbose=0)
        >>> model.predict([0.5]).round(1).item(), int(model.outliers().mask.sum())
        (1.0, 5)
    """

    def __init__(
        self,
        network: keras.Layer | None = None,
        *,
        strength: float | str = "auto",
        keep: float | str = "auto",
        order: int | str = "auto",
        power: float | str = "auto",
        max_keep: float = 1.0,
        samples: int = 16,
        domain: Any = None,
        standardize: bool = True,
        trainable_xi: bool = False,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        if network is not None and not isinstance(network, keras.Layer):
            raise TypeError(f"`network` must be a Keras model or None. Received: {network!r}.")
        settings = Settings.checked(
            strength=strength,
            keep=keep,
            order=order,
            power=power,
            max_keep=max_keep,
            samples=samples,
            domain=domain,
            standardize=standardize,
            trainable_xi=trainable_xi,
            seed=seed,
        )
        super().__init__(settings, network, name)

    @property
    def selection(self) -> Selection:
        """The settings in use, and the scores behind them."""
        return self._state.require().record.selection

    @property
    def feature_names(self) -> list[str]:
        """What the network receives along the last axis."""
        return self._state.require().record.encoder.names

    def compile(
        self, optimizer: Any = None, loss: Any = None, *, metrics: Any = None, **kwargs: Any
    ) -> None:
        """Sets the optimizer, which is `SGSD()` by default, and further metrics. Optional."""
        if loss is not None or kwargs.get("loss_weights") is not None:
            raise ValueError(
                "`ARTLModel` minimises its own trimmed loss, so `loss` and `loss_weights` would be "
                f"ignored. Leave them out, or log a loss through `metrics`. Received: {loss!r}."
            )
        listed = [] if metrics is None else keras.tree.flatten(metrics)
        trimmed = next((metric for metric in listed if isinstance(metric, TrimmedLoss)), None)
        others = [metric for metric in listed if metric is not trimmed]
        with self.distribute_strategy.scope():
            default = optimizer in (None, "sgsd", "SGSD")
            super().compile(SGSD() if default else optimizer, metrics=others or None, **kwargs)
            loss_tracker, *compiled = super().metrics
            compiled = compiled[: bool(others or kwargs.get("weighted_metrics"))]
            self._state.logs = Logs(loss_tracker, trimmed or TrimmedLoss(), compiled)
        self._state.compile_arguments = {"optimizer": self.optimizer, "metrics": listed, **kwargs}
        self._state.forget_traces()

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: None = None,
        validation_steps: None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
        groups: Any = None,
    ) -> keras.callbacks.History:
        """Chooses whatever is "auto", then trains. Arguments mean what they mean in Keras.

        Without `epochs` it trains to convergence. `epochs`, `batch_size` and `callbacks` apply to
        the final fit, not to the search. Rows with equal `groups` share a fold of the search. A
        second fit continues on the same rows, and starts afresh on others.
        """
        _refuse(
            class_weight=class_weight,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
        )
        request = Request(
            batch_size,
            epochs,
            verbose,
            callbacks,
            shuffle,
            initial_epoch,
            validation_batch_size,
            validation_freq,
        )
        data = read_training(x, y, sample_weight, groups, validation_data, validation_split)
        return self._fit(data, request)

    def train_step(self, data: Batch) -> dict[str, tf.Tensor]:
        """Takes one SGSD step on a batch of standardised, numbered rows."""
        return self._state.objective(self).train(data, self.optimizer, self.jit_compile)

    def test_step(self, data: Batch) -> dict[str, tf.Tensor]:
        """Adds a batch to the metrics, which are exact only once all rows are in."""
        self._state.objective(self).test(data, self._state.require().members)
        return {}

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: None,
    ) -> Any:
        """Returns ½T_h at the model's `keep`, `trimmed_loss`, and any compiled metrics."""
        _refuse(steps=steps, **kwargs)
        fitted = self._state.require()
        size = fitted.chunk if batch_size is None else check_count("batch_size", batch_size, 1)
        data = Rows.encode(
            self._read(x, y, sample_weight), fitted.record.encoder, fitted.record.targets
        )
        self._compile_if_needed()
        shown = int(verbose == "auto") or verbose
        watchers = keras.callbacks.CallbackList(
            callbacks, False, bool(shown), self, verbose=shown, epochs=1, steps=1
        )
        logs = self._state.evaluation(self)(data, size, watchers)
        return logs if return_dict else list(logs.values())

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: None = None,
        callbacks: Any = None,
    ) -> Array:
        """Returns float64 predictions shaped (rows, outputs), in y's units. It prints nothing."""
        _refuse(steps=steps)
        fitted = self._state.require()
        size = None if batch_size is None else check_count("batch_size", batch_size, 1)
        values = read_features(x, fitted.record.encoder.fields)
        if not callbacks:
            return fitted.predict(values, size)
        watchers = keras.callbacks.CallbackList(callbacks, model=self, verbose=0, epochs=1, steps=1)
        watchers.on_predict_begin()
        watchers.on_predict_batch_begin(0)
        predictions = fitted.predict(values, size)
        watchers.on_predict_batch_end(0, {"outputs": predictions})
        watchers.on_predict_end()
        return predictions

    def predict_on_batch(self, x: Any) -> Array:
        """Returns `predict(x)`."""
        return self.predict(x)

    def call(self, inputs: Any) -> tf.Tensor:
        """Returns differentiable predictions for raw tensors: one, or a dict of them by column."""
        fitted = self._state.require()
        return fitted.serve(fitted.record.encoder.conform(inputs))[0]

    def predict_interval(self, x: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Returns bounds, shaped like `predict(x)`, that hold a clean observation that often."""
        fitted = self._state.require()
        record = fitted.current()
        if not record.calibrated or record.calibration is None:
            raise RuntimeError(
                "Intervals need residuals of rows that the network has not seen. Call "
                "`calibrate(x, y)` with such rows, pass `validation_data` or `validation_split` to "
                "`fit`, or leave `strength` or `keep` automatic."
            )
        multiples = record.calibration.multiples(check_number("coverage", coverage, 1e-9, 1 - 1e-9))
        prediction, sd = fitted.predict_with_sd(read_features(x, record.encoder.fields))
        return prediction - multiples * sd, prediction + multiples * sd

    def calibrate(self, x: Any, y: Any = None) -> None:
        """Takes the noise and the interval widths from rows not used in training, dirty or not."""
        fitted = self._state.require()
        calibration, record = Calibration.fit(fitted.expect(self._read(x, y))), fitted.current()
        record.calibration, record.calibrated, fitted.diagnose = calibration, True, None

    def outliers(self, x: Any = None, y: Any = None) -> OutlierReport:
        """Reports on the training rows, or on new ones if given."""
        fitted = self._state.require()
        record = fitted.current()
        assert record.report is not None
        assert record.calibration is not None
        if x is None and y is None:
            return record.report
        return record.calibration.report(fitted.expect(self._read(x, y)), True, NEW_ROW_CUTOFF)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses: trimming ranks each row among all the others."""
        raise NotImplementedError(
            "Trimming needs all the rows, so train with `fit`. For a loop of your own, add "
            "`keras_artl.hovr` to your loss."
        )

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Returns `evaluate(x, y)`."""
        return self.evaluate(x, y, None, 0, sample_weight, return_dict=return_dict)

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str = "tf_saved_model",
        verbose: Any = None,
        input_signature: None = None,
        **kwargs: None,
    ) -> None:
        """Writes a SavedModel for TF Serving to a local folder. It prints nothing."""
        _refuse(input_signature=input_signature, **kwargs)
        if format != "tf_saved_model":
            raise ValueError(f"`format` must be 'tf_saved_model'. Received: {format!r}.")
        fitted = self._state.require()
        with files.staged(filepath, export.MARKS, export.STALE) as folder:
            export.write(fitted, folder)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        network = keras.saving.serialize_keras_object(self._state.given)
        return {"name": self.name, "network": network, **self._state.settings.config()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ARTLModel":
        """Makes a model from `get_config`."""
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(**{**config, "network": network})

    def get_compile_config(self) -> Any:
        """Returns the arguments of `compile`."""
        return keras.saving.serialize_keras_object(self._state.compile_arguments)

    def compile_from_config(self, config: Any) -> None:
        """Compiles from `get_compile_config`."""
        if config:
            self.compile(**keras.saving.deserialize_keras_object(config))

    @property
    def metrics(self) -> list[keras.Metric]:
        """`loss`, `variation`, `trimmed_loss` and the compiled metrics."""
        self._compile_if_needed()
        return self._state.logs.metrics

    def _fit(self, data: Training, request: Request, search: Any = choose.search) -> Any:
        """Fits data that has been read. The tuner passes its own `search`."""
        self._compile_if_needed()
        return fitting.Fitting(self, self._state, request, data, search).run()

    def _read(self, x: Any, y: Any, sample_weight: Any = None) -> Samples:
        record = self._state.require().record
        return read_samples(x, y, sample_weight, None, record.encoder.fields, record.output_names)


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"`ARTLModel` does not take `{name}`: it reads all the rows it is given, and finds "
                f"their shapes from the data. Received: {name}={value!r}."
            )
