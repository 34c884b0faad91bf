"""Writes a SavedModel that takes raw values and holds nothing per training row."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_artl.fitted import Fitted

COVERAGE = 0.9


def write(fitted: Fitted, folder: Path) -> None:
    """Writes `serving_default`, with `lower` and `upper` if the model has intervals."""
    record = fitted.current()
    calibration, multiples = record.calibration, None
    if record.calibrated and calibration is not None and calibration.covers(COVERAGE):
        multiples = calibration.multiples(COVERAGE)

    def serve(*raw: tf.Tensor) -> dict[str, tf.Tensor]:
        prediction, *sd = fitted.serve(raw, with_sd=multiples is not None)
        if multiples is None:
            return {"prediction": prediction}
        reach = sd[0] * multiples
        return {"prediction": prediction, "lower": prediction - reach, "upper": prediction + reach}

    fields = record.encoder.fields
    names = {f"input_{number:05}": f.name for number, f in enumerate(fields)}
    if all(f.name.isascii() and f.name.isidentifier() and f.name[0] != "_" for f in fields):
        names = {}
    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, name)
        for spec, name in zip(
            record.encoder.signature, names or [f.name for f in fields], strict=True
        )
    ]
    module: Any = tf.Module()
    module.weights = [variable.value for variable in fitted.network.variables]
    module.serve = tf.function(serve, input_signature=specs)
    tf.saved_model.save(module, str(folder), signatures={"serving_default": module.serve})
    if names:
        _rename_inputs(folder, names)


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
