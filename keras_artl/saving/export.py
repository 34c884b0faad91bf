"""Writes a SavedModel that takes raw values and holds nothing per training row."""

import keyword
import re
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_artl.diagnostics.calibration import COVERAGE
from keras_artl.families import anatomy
from keras_artl.result import FitResult
from keras_artl.saving.files import AnyPath, staged

_MARKS, _STALE = ("saved_model.pb", "variables/variables.index"), ("fingerprint.pb",)


def write(result: FitResult, path: AnyPath) -> None:
    """Writes `serving_default`, with `lower` and `upper` if the model has intervals."""
    calibration = result.calibration if result.has_intervals else None
    multiples = calibration.multiples(COVERAGE) if calibration else None

    def serve(*raw: tf.Tensor) -> dict[str, tf.Tensor]:
        return dict(
            zip(("prediction", "lower", "upper"), result.serve(raw, multiples), strict=False)
        )

    fields = result.encoder.fields
    names = _stand_ins([f.name for f in fields])
    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, name)
        for spec, name in zip(
            result.encoder.signature, names or [f.name for f in fields], strict=True
        )
    ]
    module: Any = tf.Module()
    module.weights = [variable.value for variable in result.network.variables]
    held = (value for layer in anatomy.layers_in(result.network) for value in vars(layer).values())
    module.tables = [
        v for v in held if isinstance(v, tf.saved_model.experimental.TrackableResource)
    ]
    module.serve = tf.function(serve, input_signature=specs, autograph=False)
    with staged(path, _MARKS, _STALE) as folder:
        try:
            tf.saved_model.save(module, str(folder), signatures={"serving_default": module.serve})
        except tf.errors.OpError as error:
            raise OSError(f"The export could not be written: {error.message}") from error
        if names:
            _rename_inputs(folder, names)


def _stand_ins(names: list[str]) -> dict[str, str]:
    """Maps names that TensorFlow accepts to the columns' own, or is empty if it accepts those."""
    plain = [re.sub(r"\W", "_", name) for name in names]
    plain = [name if name[:1].isalpha() else f"arg_{name}" for name in plain]
    if plain == names and all(name.isascii() and not keyword.iskeyword(name) for name in names):
        return {}
    if len(set(plain)) < len(plain):
        clashing = [name for name, p in zip(names, plain, strict=True) if plain.count(p) > 1]
        raise ValueError(
            f"TensorFlow cannot tell apart inputs that differ only in punctuation: {clashing}. "
            "Rename one of these columns, and fit again."
        )
    # `tf.saved_model.load` orders the inputs by these plain forms, so the stand-ins must too.
    places = {name: place for place, name in enumerate(sorted(plain))}
    return {f"input_{places[p]:05}": name for name, p in zip(names, plain, strict=True)}


def _rename_inputs(folder: Path, names: dict[str, str]) -> None:
    """Gives the signature its columns' names.

    TensorFlow names inputs after graph nodes, which cannot be called `a b` or `größe`. The
    signature's keys are free text, so they are set in the written protocol buffer.
    """
    file = folder / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    graph = saved.meta_graphs[0]
    inputs = graph.signature_def["serving_default"].inputs
    tensors = {names[stand_in]: inputs.pop(stand_in) for stand_in in list(inputs)}
    for name, tensor in tensors.items():
        inputs[name].CopyFrom(tensor)
    for node in graph.object_graph_def.nodes:
        if node.HasField("bare_concrete_function"):
            function = node.bare_concrete_function
            function.argument_keywords[:] = [names[k] for k in function.argument_keywords]
            function.ClearField("function_spec")
            described = graph.object_graph_def.concrete_functions[function.concrete_function_name]
            keywords = described.canonicalized_input_signature.tuple_value.values[1].dict_value
            specs = {names[key]: keywords.fields.pop(key) for key in list(keywords.fields)}
            for name, spec in specs.items():
                keywords.fields[name].CopyFrom(spec)
                keywords.fields[name].tensor_spec_value.name = name
    file.write_bytes(saved.SerializeToString())
    (folder / "fingerprint.pb").unlink(missing_ok=True)
