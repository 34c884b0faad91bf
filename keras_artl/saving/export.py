"""Writes a SavedModel that takes raw values and holds nothing per training row."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_artl.diagnostics.calibration import COVERAGE
from keras_artl.families import anatomy
from keras_artl.result import FitResult
from keras_artl.saving import naming
from keras_artl.saving.files import AnyPath, staged

_MARKS, _STALE = ("saved_model.pb", "variables/variables.index"), ("fingerprint.pb",)

type Reply = dict[str, tf.Tensor]
type Specs = dict[str, tf.TensorSpec]


def write(result: FitResult, path: AnyPath) -> None:
    """Writes `serving_default` and `check`, and twins of them in which a boolean may be missing."""
    encoder, multiples = result.encoder, None
    if result.has_intervals and result.calibration:
        multiples = result.calibration.multiples(COVERAGE)

    def predict(raw: Sequence[tf.Tensor]) -> Reply:
        prediction, *ends = result.serve(raw, multiples)
        # The reply has one form for every model, and JSON has no infinity.
        widest = (tf.zeros_like(prediction) + sign * sys.float_info.max for sign in (-1, 1))
        lower, upper = ends or widest
        return {"prediction": prediction, "lower": lower, "upper": upper}

    def check(raw: Sequence[tf.Tensor]) -> Reply:
        return result.check(raw[:-1], raw[-1])

    features = {f.name: spec for f, spec in zip(encoder.fields, encoder.signature, strict=True)}
    targets = tf.TensorSpec([None, len(result.output_names)], tf.float64)
    observed = {naming.unused("observed", features): targets}
    signatures = {"serving_default": (predict, features), "check": (check, features | observed)}
    if flags := [f.name for f in encoder.fields if f.kind == "flag"]:
        numbers = features | dict.fromkeys(flags, tf.TensorSpec([None], tf.float64))
        signatures |= {
            "with_gaps": (predict, numbers),
            "check_with_gaps": (check, numbers | observed),
        }
    stand_ins = naming.stand_ins([*features, *observed])
    functions = {name: _traced(*own, stand_ins) for name, own in signatures.items()}

    module: Any = tf.Module()
    module.serve = functions["serving_default"]  # As in Keras's own exports.
    module.weights = [variable.value for variable in result.network.variables]
    held = (value for layer in anatomy.layers_in(result.network) for value in vars(layer).values())
    module.tables = [
        v for v in held if isinstance(v, tf.saved_model.experimental.TrackableResource)
    ]
    with staged(path, _MARKS, _STALE) as folder:
        try:
            tf.saved_model.save(module, str(folder), functions)
        except tf.errors.OpError as error:
            raise OSError(f"The export could not be written: {error.message}") from error
        naming.restore(folder, stand_ins)


def _traced(
    function: Callable[[Sequence[tf.Tensor]], Reply], specs: Specs, stand_ins: dict[str, str]
) -> Any:
    def guarded(*raw: tf.Tensor) -> Reply:
        with tf.control_dependencies(_checks(raw, specs)):
            return function([tf.identity(tensor) for tensor in raw])

    named = [tf.TensorSpec(spec.shape, spec.dtype, stand_ins[name]) for name, spec in specs.items()]
    return tf.function(guarded, input_signature=named, autograph=False)


def _checks(raw: Sequence[tf.Tensor], specs: Specs) -> list[Any]:
    """TF Serving feeds any shape, and a wrong one would be broadcast to a plausible answer."""
    # `tf.shape` would take the declared sizes on trust.
    shapes = [tf.raw_ops.Shape(input=tensor) for tensor in raw]
    rows, checks = shapes[0][:1], []
    for shape, (name, spec) in zip(shapes, specs.items(), strict=True):
        wanted = tf.concat([rows, np.array(spec.shape[1:], np.int32)], 0)
        # Of one length whatever the rank, since the optimiser takes the declared rank on trust.
        length = len(spec.shape) + 1
        given, right = (tf.concat([own, [-1] * length], 0)[:length] for own in (shape, wanted))
        fits = tf.reduce_all(tf.equal(given, right))
        message = [f"Input {name!r} must have the shape", wanted, "but has", shape]
        checks.append(tf.raw_ops.Assert(condition=fits, data=message, summarize=-1))
    return checks
