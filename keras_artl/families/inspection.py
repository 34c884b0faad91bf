"""Checks a user's network before training, and finds out what it allows."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_artl.arrays import Nest
from keras_artl.data.features import Encoder
from keras_artl.data.rows import AnyEncoder
from keras_artl.data.source import Source
from keras_artl.families import anatomy, stacks
from keras_artl.settings import Settings

_MOST_STACKED_WEIGHTS = 100_000
_PROBES = 16


def suited(encoder: Encoder, network: keras.Layer) -> Encoder:
    """Returns an encoder whose rows have the shape that the network has declared, if any."""
    inputs = getattr(network, "inputs", None) or []
    for option in (encoder, encoder.without_markers()):
        if not inputs or tf.TensorShape(inputs[0].shape[1:]).is_compatible_with(option.shape):
            return option
    names = ", ".join(encoder.names[:12]) + (", …" if len(encoder.names) > 12 else "")
    raise ValueError(
        f"`network` takes rows of shape {tuple(inputs[0].shape[1:])}, but `x` is encoded to shape "
        f"{encoder.shape} ({names}). Change its `Input`, or leave that out so that the network is "
        "built to fit."
    )


def probes(source: Source, encoder: AnyEncoder, settings: Settings) -> Nest:
    """Returns a few of the penalty's points."""
    x = encoder.unpack(encoder.pack_all(source.take(source.used[:_PROBES]).values))
    return encoder.sampler(settings.domain, 0).draw(_PROBES, 0, x).at


def inspect(network: keras.Layer, x: Nest, outputs: int, settings: Settings) -> bool:
    """Builds the network if need be, and refuses one that would train to a wrong result.

    Returns whether it is smooth.
    """
    order = settings.order
    width = stacks.as_table(network(x, training=False)).shape[1]
    if width != outputs:
        raise ValueError(f"`network` has {width} output(s), but `y` has {outputs}.")
    if not network.trainable_variables:
        raise ValueError("`network` has no trainable weights.")
    for layer in anatomy.layers_in(network):
        if layer.variable_dtype in ("float16", "bfloat16"):
            raise ValueError(
                f"Layer {layer.name!r} holds its weights in {layer.variable_dtype}, which is too "
                f"coarse for the penalty. Build it with the policy 'mixed_{layer.variable_dtype}'."
            )
        adapted = isinstance(layer, keras.layers.Normalization) and np.any(np.asarray(layer.mean))
        if adapted and settings.standardize is True:
            raise ValueError(
                f"Layer {layer.name!r} normalises raw features, but `standardize=True` hands the "
                "network standardised ones. Leave `standardize` out."
            )
    kinked = anatomy.kinks(network)
    # Without an order to check, this only picks one, and networks for other inputs take the first.
    vector = not tf.nest.is_nested(x) and x.dtype.is_floating and x.shape.rank == 2
    flat = (vector or (order or 1) > 1) and _piecewise_linear(network, x, np.random.default_rng(0))
    if flat and (order or 1) > 1:
        cause = kinked[0] if kinked else "it is piecewise linear"
        raise ValueError(
            f"`order={order}` needs a smooth network, but {cause}, so its second derivative is "
            "zero and the penalty would be zero too. Use an activation such as 'silu', or pass "
            "`order=1`."
        )
    return not (flat or kinked)


def refuse_bounded(settings: Settings) -> None:
    """Refuses to standardise the targets of a network whose output is bounded."""
    if settings.standardize:
        raise ValueError(
            "The network's output is bounded, as by a final relu, softplus, sigmoid or tanh, but "
            "standardised targets lie on both sides of zero. Leave `standardize` out."
        )


def stacks_up(network: keras.Layer, x: tf.Tensor, settings: Settings) -> bool:
    """Says whether copies of the network can train as one stack, as cross-validation needs."""
    mixed = any(p.compute_dtype != p.variable_dtype for p in anatomy.layers_in(network))
    if network.count_params() > _MOST_STACKED_WEIGHTS or mixed or anatomy.is_recurrent(network):
        return False
    if not settings.searches:
        return True
    # `tf.vectorized_map` logs hundreds of lines as it fails.
    logger, silence = tf.get_logger(), lambda _: False
    logger.addFilter(silence)
    try:
        on_batch = tf.function(stacks.Copies(network, 2).on_batch)
        on_batch.get_concrete_function(tf.TensorSpec([4, *x.shape[1:]]))
    except ValueError, NotImplementedError:
        return False
    finally:
        logger.removeFilter(silence)
    return True


def _piecewise_linear(network: keras.Layer, x: Nest, random: np.random.Generator) -> bool:
    """Says whether the slope changes from point to point while the curvature is zero."""
    function = _with_random_weights(network, 0.5, random)
    parts, zero = (
        [p for p in tf.nest.flatten(x) if p.dtype.is_floating],
        tf.UnconnectedGradients.ZERO,
    )
    with stacks.precisely(network), tf.GradientTape() as outer:
        outer.watch(parts)
        with tf.GradientTape() as inner:
            inner.watch(parts)
            outputs = function(x)
        slopes = inner.gradient(outputs, parts, unconnected_gradients=zero)
    curvatures = outer.gradient(slopes, parts, unconnected_gradients=zero) if parts else []
    bends = any(np.ptp(own, axis=0).max() > 1e-4 * np.abs(own).max() for own in slopes)
    return bends and not any(np.any(own) for own in curvatures)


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
