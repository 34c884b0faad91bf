"""What a user's network is made of."""

import keras

_KINKED = {"relu", "relu6", "leaky_relu", "hard_sigmoid", "hard_tanh", "ReLU", "LeakyReLU", "PReLU"}


def layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """Returns a layer and all those inside it, in the order in which they were made or run."""
    children = getattr(layer, "layers", None) or [
        child
        for value in vars(layer).values()
        for child in (keras.tree.flatten(value) if isinstance(value, list | dict) else [value])
    ]
    nested = [
        layers_in(c) for c in dict.fromkeys(c for c in children if isinstance(c, keras.Layer))
    ]
    return list(dict.fromkeys([layer, *(inner for group in nested for inner in group)]))


def kinks(network: keras.Layer) -> list[str]:
    """Describes the layers whose activation is piecewise linear."""
    named = [
        (layer.name, getattr(getattr(layer, "activation", type(layer)), "__name__", ""))
        for layer in layers_in(network)
    ]
    return [f"layer {layer!r} uses {name}" for layer, name in named if name in _KINKED]


def is_recurrent(network: keras.Layer) -> bool:
    """Says whether it loops over time steps."""
    return any(isinstance(layer, keras.layers.RNN) for layer in layers_in(network))


def computes_in_float16(network: keras.Layer) -> bool:
    """Says whether its gradients need loss scaling."""
    return any(layer.compute_dtype == "float16" for layer in layers_in(network))
