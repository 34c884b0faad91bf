"""Checks a user's network before training, and finds out what it allows."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.data.features import Encoder
from keras_artl.families import stacks
from keras_artl.maths.variation import Domain
from keras_artl.settings import Settings

_KINKED = {"relu", "relu6", "leaky_relu", "hard_sigmoid", "hard_tanh", "ReLU", "LeakyReLU", "PReLU"}
_MOST_STACKED_WEIGHTS = 100_000
_PROBES = 16


def suited(encoder: Encoder, network: keras.Layer) -> Encoder:
    """Returns an encoder whose rows have the shape that the network has declared, if any."""
    inputs = getattr(network, "inputs", None) or []
    if len(inputs) > 1:
        raise ValueError(f"`network` must have one input, but it has {len(inputs)}.")
    for option in (encoder, encoder.without_markers()):
        if not inputs or tf.TensorShape(inputs[0].shape[1:]).is_compatible_with(option.shape):
            return option
    names = ", ".join(encoder.names[:12]) + (", …" if len(encoder.names) > 12 else "")
    raise ValueError(
        f"`network` takes rows of shape {tuple(inputs[0].shape[1:])}, but `x` is encoded to shape "
        f"{encoder.shape} ({names}). Change its `Input`, or leave that out so that the network is "
        "built to fit."
    )


def inspect(
    network: keras.Layer, domain: Domain, outputs: int, settings: Settings
) -> tuple[bool, bool]:
    """Builds the network if need be, and refuses one that would train to a wrong result.

    Returns whether it is smooth, and whether its copies can train as one stack.
    """
    order, searches = settings.order, settings.searches
    random = np.random.default_rng(0)
    x = tf.constant(
        random.uniform(domain.lower, domain.upper, (_PROBES, *domain.lower.shape)), tf.float32
    )
    width = stacks.as_table(network(x, training=False)).shape[1]
    if width != outputs:
        raise ValueError(f"`network` has {width} output(s), but `y` has {outputs}.")
    if not network.trainable_variables:
        raise ValueError("`network` has no trainable weights.")
    layers = layers_in(network)
    _check_precision(layers)
    if settings.standardize:
        _check_scaling(network, layers, x, random)
    kinked = kinks(network)
    flat = _piecewise_linear(network, x, random)
    if flat and (order or 1) > 1:
        cause = kinked[0] if kinked else "it is piecewise linear"
        raise ValueError(
            f"`order={order}` needs a smooth network, but {cause}, so its second derivative is "
            "zero and the penalty would be zero too. Use an activation such as 'silu', or pass "
            "`order=1`."
        )
    recurrent = any(isinstance(layer, keras.layers.RNN) for layer in layers)
    small = network.count_params() <= _MOST_STACKED_WEIGHTS
    quick = small and not recurrent and (not searches or _vectorises(network, domain.lower.shape))
    return not (flat or kinked), quick


def kinks(network: keras.Layer) -> list[str]:
    """Describes the layers whose activation is piecewise linear."""
    return [description for description in map(_kink, layers_in(network)) if description]


def _vectorises(network: keras.Layer, shape: tuple[int, ...]) -> bool:
    """Says whether `tf.vectorized_map` can run copies of the network."""
    copies = stacks.Copies(network, 2)
    try:
        tf.function(copies.on_batch).get_concrete_function(tf.TensorSpec([4, *shape]))
    except (ValueError, NotImplementedError):
        return False
    return True


def layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """Returns a layer and all those inside it."""
    children = getattr(layer, "layers", None) or keras.tree.flatten(
        [value for name, value in vars(layer).items() if not name.startswith("_")]
    )
    nested = [layers_in(child) for child in children if isinstance(child, keras.Layer)]
    return [layer, *(inner for group in nested for inner in group)]


def _kink(layer: keras.Layer) -> str | None:
    name = getattr(getattr(layer, "activation", type(layer)), "__name__", "")
    return f"layer {layer.name!r} uses {name}" if name in _KINKED else None


def _check_precision(layers: list[keras.Layer]) -> None:
    for layer in layers:
        if layer.compute_dtype in ("float16", "bfloat16"):
            raise ValueError(
                f"Layer {layer.name!r} computes in {layer.compute_dtype}, which is too coarse for "
                "higher derivatives and for ranking residuals. Mixed precision is not supported: "
                "build the network with `dtype='float32'`."
            )


def _check_scaling(
    network: keras.Layer, layers: list[keras.Layer], x: tf.Tensor, random: np.random.Generator
) -> None:
    for layer in layers:
        if isinstance(layer, keras.layers.Normalization) and np.any(np.asarray(layer.mean) != 0):
            raise ValueError(
                f"Layer {layer.name!r} normalises raw features, but the model hands the network "
                "standardised ones. Remove the layer, or pass `standardize=False`."
            )
    lowest = highest = 0.0
    for _ in range(40):
        outputs = _with_random_weights(network, 3.0, random)(x).numpy()
        lowest, highest = np.fmin(lowest, outputs.min(0)), np.fmax(highest, outputs.max(0))
        if np.all(lowest < -2) and np.all(highest > 2):
            return
    raise ValueError(
        "The network's output is bounded, as by a final relu, softplus, sigmoid or tanh, but "
        "standardised targets lie on both sides of zero. End it with a linear layer, or pass "
        "`standardize=False`."
    )


def _piecewise_linear(network: keras.Layer, x: tf.Tensor, random: np.random.Generator) -> bool:
    """Says whether the slope changes from point to point while the curvature is zero."""
    function = _with_random_weights(network, 0.5, random)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            outputs = function(x)
        slopes: Any = inner.gradient(outputs, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    curvature: Any = outer.gradient(slopes, x, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    bends = np.ptp(slopes, axis=0).max() > 1e-4 * np.abs(slopes).max()
    return bool(bends and not np.any(curvature))


def _with_random_weights(network: keras.Layer, gain: float, random: np.random.Generator) -> Any:
    """Returns the network as a function with other weights, so as to probe its form."""

    def draw(variable: keras.Variable) -> tf.Tensor:
        if not (variable.trainable or variable.name in ("kernel", "bias")):
            return tf.convert_to_tensor(variable)
        sd = gain / math.sqrt(math.prod(variable.shape[:-1]))
        return tf.constant(random.normal(0, sd, variable.shape), variable.dtype)

    weights = [draw(variable) for variable in network.trainable_variables]
    state = [draw(variable) for variable in network.non_trainable_variables]
    return lambda x: stacks.as_table(network.stateless_call(weights, state, x, training=False)[0])
