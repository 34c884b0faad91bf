"""What can be fitted: the built-in networks, and a user's network, behind `learner.Learner`."""

import keras

from keras_artl.families.built_in import BuiltIn
from keras_artl.families.given import Given
from keras_artl.families.learner import Learner


def learner_for(network: keras.Layer | None) -> Learner:
    """Returns the learner of a model's `network` argument."""
    if network is not None and not isinstance(network, keras.Layer):
        raise TypeError(f"`network` must be a Keras model or None. Received: {network!r}.")
    return BuiltIn() if network is None else Given(network)
