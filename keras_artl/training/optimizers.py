"""Keeps a model's optimizer in step with variables that a fit may replace.

Keras has no public way to ask which variables an optimizer was built for, which schedule it
follows, or what it excludes from weight decay. Those private attributes are read here alone.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_artl.arrays import Array
from keras_artl.families import stacks
from keras_artl.optimizer import SCRATCH, SGSD
from keras_artl.training import xi

Optimizer = keras.optimizers.Optimizer
type Rate = float | str | None


@dataclass(frozen=True)
class Rates:
    """The learning rate that a fit was given, and the one that its callbacks left."""

    given: Rate = None
    left: Rate = None

    def wanted(self, optimizer: Optimizer) -> Rate:
        """Returns the rate that the user last chose."""
        return self.given if rate_of(optimizer) == self.left else rate_of(optimizer)


def inner(optimizer: Optimizer) -> Any:
    """Returns the optimizer inside a `LossScaleOptimizer`, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def loss_scaled(optimizer: Any) -> Optimizer:
    """Returns the optimizer within a `LossScaleOptimizer`, as Keras does under mixed_float16."""
    own = keras.optimizers.get(optimizer)
    return own if inner(own) is not own else keras.optimizers.LossScaleOptimizer(own)


def rate_of(optimizer: Optimizer) -> Rate:
    """Returns "auto", a number, or `None` for a schedule."""
    own = inner(optimizer)
    if isinstance(own, SGSD) and own.automatic:
        return "auto"
    rate = own._learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None


def set_rate(optimizer: Optimizer, rate: Rate) -> None:
    """Sets what `rate_of` returned."""
    if rate is not None and rate != rate_of(optimizer):
        optimizer.learning_rate = rate


def unused(optimizer: Optimizer) -> Optimizer:
    """Returns a new optimizer with the same arguments."""
    own = inner(optimizer)
    config = own.get_config()
    if rate_of(own) is None:
        config["learning_rate"] = own._learning_rate
    new = type(own).from_config(config)
    for name, value in vars(own).items():
        if name.startswith("_exclude_from_weight_decay"):
            setattr(new, name, value)
    if own is optimizer:
        return new
    return type(optimizer)(**{**optimizer.get_config(), "inner_optimizer": new})


def built_for(optimizer: Optimizer, variables: list[keras.Variable], afresh: bool) -> Optimizer:
    """Returns the optimizer, or one like it if it has other variables or must start `afresh`."""
    known = [id(variable) for variable in optimizer._trainable_variables]
    used = afresh and optimizer.iterations.numpy() > 0
    if optimizer.built and (used or known != [id(variable) for variable in variables]):
        optimizer = unused(optimizer)
    if not optimizer.built:
        optimizer.build(variables)
    return optimizer


def keep(optimizer: Optimizer) -> Callable[[], Optimizer]:
    """Returns a function that gives back the optimizer as it is now."""
    built, rate, reset = optimizer.built, rate_of(optimizer), stacks.keep(optimizer.variables)

    def restored() -> Optimizer:
        set_rate(optimizer, rate)
        reset()
        return optimizer if optimizer.built == built else unused(optimizer)

    return restored


def state(optimizer: Optimizer, with_xi: bool) -> list[Array | None]:
    """Returns the variables' values. The moments of a trained ξ would give residuals away."""
    skipped = [SCRATCH] if with_xi else [SCRATCH, xi.NAME]
    return [
        None if any(s in v.name for s in skipped) else np.array(v.numpy())
        for v in optimizer.variables
    ]


def restore(optimizer: Optimizer, values: list[Array | None], rates: Rates) -> None:
    """Takes a saved `state`. A rate that differs from the saved fit's is the user's, and stays."""
    kept, own = optimizer.variables, rate_of(optimizer)
    pairs = [(v, value) for v, value in zip(kept, values, strict=False) if value is not None]
    if len(kept) == len(values) and all(v.shape == value.shape for v, value in pairs):
        for variable, value in pairs:
            variable.assign(value)
        set_rate(optimizer, rates.left if own in (rates.given, rates.left) else own)
    elif own != "auto":
        warnings.warn("The file holds another optimizer, so this one starts afresh.", stacklevel=2)
