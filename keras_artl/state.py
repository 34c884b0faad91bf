"""The changing parts of a model, held where Keras does not track them."""

import copy
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_artl import preparation
from keras_artl.arrays import Array
from keras_artl.fitted import Fitted, Record
from keras_artl.settings import Settings
from keras_artl.training import optimizers, stacks
from keras_artl.training.evaluation import Evaluation
from keras_artl.training.logs import Logs
from keras_artl.training.loop import Layout, Loop
from keras_artl.training.objective import Objective
from keras_artl.training.step import Sampler
from keras_artl.training.xi import Xi


class State:
    """The fit, ξ, the metrics and the traced functions that depend on them.

    Keras cannot resize or drop what it tracks, but a fit on other rows replaces all of this.
    """

    logs: Logs

    def __init__(self, settings: Settings, network: keras.Layer | None) -> None:
        self.settings, self.given = settings, network
        self.xi = Xi(settings.trainable_xi)
        self.fitted: Fitted | None = None
        self.compile_arguments: dict[str, Any] = {}
        self.forget_traces()

    @property
    def network(self) -> keras.Layer | None:
        """The user's network, or the built-in one once there is a fit."""
        return self.given if self.fitted is None else self.fitted.network

    def require(self) -> Fitted:
        """Returns the fit."""
        if self.fitted is None:
            raise RuntimeError("This model has not been fitted. Call `fit(x, y)` first.")
        return self.fitted

    def adopt(self, record: Record) -> None:
        """Makes a network for `record`, in place of the present fit."""
        self.fitted = Fitted(record, self.given)
        self.forget_traces()

    def restore(self, record: Record, xi: list[Array]) -> bool:
        """Takes a saved fit, and says whether that made new variables.

        A checkpoint of the present fit keeps its variables, so it can be loaded during training.
        """
        if (record.selection.family == "network") != (self.given is not None):
            raise ValueError(
                "These weights are of another network. Make the model with the same `network` "
                "argument as the one that was saved."
            )
        present = self.fitted.record if self.fitted else None
        same = present and all(
            getattr(present, name) == getattr(record, name)
            for name in ("fingerprint", "selection", "seed")
        )
        if same:
            self.require().record = record
        else:
            self.adopt(record)
        self.xi.restore(*xi)
        return not same

    def checkpoint(self, model: keras.Model) -> Callable[[], None]:
        """Returns a function that puts the fit, the weights and the optimizer back as they are."""
        fitted, optimizer, xi = self.fitted, model.optimizer, self.xi.state()
        record = copy.copy(fitted.current()) if fitted else None
        variables = [*(self.network.variables if self.network else []), *optimizer.variables]
        values, unused = [variable.numpy() for variable in variables], not optimizer.built

        def undo() -> None:
            stacks.assign(variables, values)
            with model.distribute_strategy.scope():
                self.xi.restore(*xi)
            self.fitted, model.optimizer = fitted, optimizer
            if fitted and record:
                fitted.record, fitted.diagnose = record, None
            if unused or self.xi.trainable:
                optimizers.renew(model)
            self.forget_traces()

        return undo

    def forget_traces(self) -> None:
        """Drops the functions that captured an earlier network, optimizer or metric."""
        self._objective: Objective | None = None
        self._evaluation: Evaluation | None = None
        self._loop: tuple[object, Loop] | None = None

    def objective(self, model: keras.Model) -> Objective:
        """Returns ARTL for the present fit."""
        if self._objective is None:
            fitted, settings = self.require(), self.settings
            record = fitted.record
            with tf.init_scope(), model.distribute_strategy.scope():
                sampler = Sampler.over(
                    record.encoder.domain(preparation.corners(settings)), record.seed
                )
                scoring = (self.logs, record.targets, record.selection.keep)
                self._objective = Objective(
                    fitted.terms, sampler, settings.samples, self.xi, *scoring
                )
        return self._objective

    def loop(self, model: keras.Model, layout: Layout) -> Loop:
        """Returns the training loop, traced anew only if something that it captured has changed."""
        objective = self.objective(model)
        trained = tuple(id(variable) for variable in model.trainable_variables)
        key = (layout, trained, id(model.optimizer), model.run_eagerly, model.jit_compile)
        if self._loop is None or self._loop[0] != key:
            optimizer, unpack = model.optimizer, self.require().record.encoder.unpack
            self._loop = key, Loop(model, layout, unpack, lambda: objective.refresh(optimizer))
        return self._loop[1]

    def evaluation(self, model: keras.Model) -> Evaluation:
        """Returns the evaluation loop."""
        if self._evaluation is None:
            metrics = self.objective(model).test_metrics
            self._evaluation = Evaluation(model, metrics, self.require().record.encoder.unpack)
        return self._evaluation
