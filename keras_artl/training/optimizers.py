"""Keeps a model's optimizer in step with variables that a fit may replace."""

import keras


def renew(model: keras.Model) -> None:
    """Replaces an optimizer that has been used by a new one like it."""
    if model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer = type(model.optimizer).from_config(model.optimizer.get_config())


def build(model: keras.Model) -> None:
    """Creates the optimizer's variables, which cannot be done inside a traced loop."""
    if not model.optimizer.built:
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
