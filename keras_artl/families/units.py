"""Finds out in which units a user's network expects its inputs and its targets."""

import math
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_artl.arrays import Array, Nest
from keras_artl.data import tensors
from keras_artl.data.fields import Field
from keras_artl.data.source import Source
from keras_artl.data.targets import TargetScale
from keras_artl.families import stacks
from keras_artl.families.anatomy import layers_in
from keras_artl.maths import robust

_LOOKUPS = (
    layers.Embedding,
    layers.IntegerLookup,
    layers.Hashing,
    layers.HashedCrossing,
    layers.CategoryEncoding,
    layers.Discretization,
)
_APPLICATIONS = tuple(n.replace("_", "") for n in dir(keras.applications) if n[0].islower())
_PUSH = 1e4
# Targets are fitted into this much of a bounded range, since its ends are out of reach.
_MARGIN = 0.05
# A network knows its targets if it misses them by less than this share of what their median does.
_KNOWS = 0.7


def declared(network: keras.Layer, x: Any, as_table: bool) -> list[Field] | None:
    """Returns the network's inputs, or `None` if it gets `x` as a table's features.

    A vector of plain numbers is such a table, unless `as_table` is false.
    """
    inputs = getattr(network, "inputs", None) or []
    arranged = network.input if inputs and not isinstance(network, keras.Sequential) else None
    if isinstance(arranged, dict):
        known = [_field(name, tensors.NAMED, tensor) for name, tensor in arranged.items()]
    elif len(inputs) > 1:
        known = [_field(tensor.name, tensors.LISTED, tensor) for tensor in inputs]
    elif not inputs and (several := _several(x)):
        known = several
    else:
        name = inputs[0].name if inputs and inputs[0].name in (tensors.by_name(x) or ()) else "x"
        known = [_field(name, tensors.SINGLE, inputs[0]) if inputs else Field(name, tensors.SINGLE)]
        floats = "float" in (known[0].form or "float")
        ids = not floats or isinstance(_first(layers_in(network)), _LOOKUPS)
        if not ids and tensors.by_name(x) is not None and len(known[0].shape) < 2:
            return None
        values = tensors.as_array(tensors.split(known, x)[0], name)
        if not ids and values.dtype != object:
            if as_table and values.ndim < 3:
                return None
            if not inputs:
                known = [Field(name, tensors.SINGLE, list(values.shape[1:]) or [1], form="float32")]
    if any(isinstance(part, dict | list) for part in _items(arranged)):
        raise ValueError("The inputs of `network` must be one tensor, or a flat list or dict.")
    return tensors.described(known, x)


def prepared(network: keras.Layer, known: list[Field]) -> list[bool]:
    """Says, for each input, whether the layers that first meet it expect it raw."""
    every, base = layers_in(network), _pretrained(network)

    def raw(layer: keras.Layer | None) -> bool:
        return layer is not None and (_prepares(layer) or layer in base)

    if len(getattr(network, "inputs", None) or []) > 1:
        return [any(map(raw, _met_by(tensor))) for tensor in tensors.split(known, network.input)]
    if len(known) > 1:
        # Whole numbers are untouched anyway, so a lookup says nothing about the other inputs.
        return [any(raw(p) for p in every if not isinstance(p, _LOOKUPS))] * len(known)
    return [raw(_first(every))]


def tunes_a_base(network: keras.Layer) -> bool:
    """Says whether training would move a pretrained base."""
    return any(layer.trainable for layer in _pretrained(network))


def is_trained(network: keras.Layer) -> bool:
    """Says whether it has been trained as a whole."""
    return not _pretrained(network) and any(any(_moved(p)) for p in layers_in(network))


def knows(outputs: Array, y: Array) -> bool:
    """Says whether a network's outputs are already predictions of these targets."""
    misses, spreads = (np.nanmedian(np.abs(y - v)) for v in (outputs, np.nanmedian(y, axis=0)))
    return bool(outputs.shape == y.shape and misses < _KNOWS * spreads)


def output_range(network: keras.Layer, x: Nest) -> Array:
    """Returns the lowest and the highest that each output can be, by pushing every bias."""

    def pushed(push: float) -> Array:
        def value(v: keras.Variable) -> tf.Tensor:
            if v.name in ("bias", "beta"):
                return tf.fill(v.shape, tf.cast(push, v.dtype))
            return tf.zeros(v.shape, v.dtype) if "kernel" in v.name else tf.convert_to_tensor(v)

        groups = (network.trainable_variables, network.non_trainable_variables)
        with stacks.precisely(network):
            weights = ([value(v) for v in group] for group in groups)
            outputs = network.stateless_call(*weights, x, training=False)[0]
        return np.asarray(stacks.as_table(outputs)[0], np.float64)

    near, far = (np.sort([pushed(-push), pushed(push)], axis=0) for push in (_PUSH, 2 * _PUSH))
    bounded = np.isclose(near, far, atol=1e-3) & np.isfinite(far) & (near[0] < near[1])
    return np.where(bounded, far, [[-np.inf], [np.inf]])


def within_range(source: Source, ends: Array) -> TargetScale:
    """Returns a scale that leaves targets as they are, unless they do not suit the output range."""
    scalings = []
    for y, counted, (low, high) in zip(source.y.T, source.counted.T, ends.T, strict=True):
        main = robust.main_values(y[counted])
        middle, spread = robust.middle_and_scale(main)
        # Up to half the targets may be wrong, and lie anywhere.
        fits = np.mean((low <= y[counted]) & (y[counted] <= high)) > 0.5
        if np.isinf([low, high]).all():
            scalings.append((middle, spread))
        elif np.isinf([low, high]).any():
            # Only the unit changes, so zero stays the edge. A network cannot reach a million.
            unit = 10.0 ** round(math.log10(max(abs(middle), spread)))
            edge, end = (main[0], low) if np.isfinite(low) else (main[-1], high)
            scalings.append((0.0, unit) if fits else (edge - end * spread, spread))
        else:
            scale = (np.ptp(main) or 1.0) / (high - low) / (1 - 2 * _MARGIN)
            centre = (main[0] + main[-1] - scale * (low + high)) / 2
            scalings.append((0.0, 1.0) if fits else (centre, scale))
    return TargetScale(*np.array(scalings).T)


def _field(name: str, kind: str, tensor: keras.KerasTensor) -> Field:
    return Field(name, kind, [size or 0 for size in tensor.shape[1:]], form=tensor.dtype)


def _items(arranged: Any) -> list[Any]:
    if isinstance(arranged, dict):
        return list(arranged.values())
    return list(arranged) if isinstance(arranged, list | tuple) else []


def _several(x: Any) -> list[Field] | None:
    """Returns the inputs in `x`, if it can be neither a table's columns nor a list of rows."""
    parts = _items(x)
    shapes = [tuple(getattr(part, "shape", ())) for part in parts[:100]]
    if isinstance(x, dict) and any(math.prod(shape[1:]) > 1 for shape in shapes):
        return [Field(str(name), tensors.NAMED) for name in x]
    alike = len({shape[:1] for shape in shapes}) == 1
    if isinstance(x, list | tuple) and alike and all(shapes) and len(set(shapes)) > 1:
        return [Field(f"x{n}", tensors.LISTED) for n in range(len(x))]
    return None


def _weighted(layer: keras.Layer) -> bool:
    """A layer that is not built has no weights yet, but its arguments say that it will."""
    return len(layers_in(layer)) == 1 and (bool(layer.weights) or hasattr(layer, "use_bias"))


def _pretrained(network: keras.Layer) -> list[keras.Layer]:
    """Returns the layers up to the last that was trained elsewhere, if new ones follow it."""
    weighted = [layer for layer in layers_in(network) if _weighted(layer)]
    last = max((n for n, layer in enumerate(weighted) if any(_moved(layer))), default=-1)
    new = any(_moved(layer) or not layer.built for layer in weighted[last + 1 :])
    return weighted[: last + 1] if new else []


def _moved(layer: keras.Layer) -> list[bool]:
    """Says, of each bias or running mean that starts at zero, whether it has left zero."""
    # An LSTM sets part of such a bias to one.
    starts = [(getattr(layer, f"{w.name}_initializer", None), w) for w in layer.weights]
    return [
        bool(np.any(w.numpy() % 1)) for s, w in starts if isinstance(s, keras.initializers.Zeros)
    ]


def _prepares(layer: keras.Layer) -> bool:
    if isinstance(layer, layers.Normalization):
        return bool(np.any(np.asarray(layer.mean) != 0) or np.any(np.asarray(layer.variance) != 1))
    if isinstance(layer, keras.Model):
        return re.sub(r"[-_]", "", layer.name.lower()).startswith(_APPLICATIONS)
    # Image augmentations are told the range of their pixels.
    if isinstance(layer, (layers.Rescaling, *_LOOKUPS)) or hasattr(layer, "value_range"):
        return True
    return _weighted(layer) and not layer.trainable


def _first(every: list[keras.Layer]) -> keras.Layer | None:
    """Returns the first layer that prepares its input or learns from it."""
    return next((p for p in every if _prepares(p) or _weighted(p)), None)


def _met_by(tensor: Any) -> Iterator[keras.Layer]:
    """Follows a Functional model's graph, which Keras shows through no public interface."""
    operation = tensor._keras_history.operation
    for node in operation._outbound_nodes:
        if any(tensor is own for own in node.input_tensors):
            is_layer = isinstance(node.operation, keras.Layer)
            if first := is_layer and _first(layers_in(node.operation)):
                yield first
            else:
                for output in node.outputs:
                    yield from _met_by(output)
