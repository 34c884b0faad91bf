"""Gives an export's inputs the columns' own names.

TensorFlow names inputs after graph nodes, which cannot be called `a b` or `größe`. A signature's
keys are free text, so the export is traced with stand-ins, which are replaced in the written file.
"""

import keyword
import re
from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf import saved_model_pb2


def unused(name: str, taken: Container[str]) -> str:
    """Returns the name, with as many underscores after it as it needs to be free."""
    return unused(f"{name}_", taken) if name in taken else name


def stand_ins(names: list[str]) -> dict[str, str]:
    """Returns a stand-in for each name. Refuses names that `tf.saved_model.load` cannot take."""
    # That function makes each name a Python parameter, in this way.
    plain = [re.sub(r"\W", "_", name) for name in names]
    plain = [name if name[:1].isalpha() else f"arg_{name}" for name in plain]
    counts = Counter(plain)
    for name, own in zip(names, plain, strict=True):
        if name in ("", "self") or keyword.iskeyword(own) or not own.isidentifier():
            raise ValueError(
                f"TensorFlow cannot load a model with an input called {name!r}, since it makes a "
                "Python parameter of that. Rename the column, and fit again."
            )
    if clashing := [name for name, own in zip(names, plain, strict=True) if counts[own] > 1]:
        raise ValueError(
            f"TensorFlow cannot tell apart inputs that differ only in punctuation: {clashing}. "
            "Rename one of these columns, and fit again."
        )
    # It also orders the inputs by those forms, so the stand-ins must be in that order.
    places = {own: place for place, own in enumerate(sorted(plain))}
    return {name: f"input_{places[own]:05}" for name, own in zip(names, plain, strict=True)}


def restore(folder: Path, stand_ins: dict[str, str]) -> None:
    """Puts the names in place of their stand-ins, in every signature of a SavedModel."""
    file, names = folder / "saved_model.pb", {value: name for name, value in stand_ins.items()}
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    graph = saved.meta_graphs[0]
    for signature in graph.signature_def.values():
        _rename(signature.inputs, names)
    for node in graph.object_graph_def.nodes:
        if node.HasField("bare_concrete_function"):
            function = node.bare_concrete_function
            function.argument_keywords[:] = [names[k] for k in function.argument_keywords]
            function.ClearField("function_spec")
            described = graph.object_graph_def.concrete_functions[function.concrete_function_name]
            keywords = described.canonicalized_input_signature.tuple_value.values[1].dict_value
            _rename(keywords.fields, names)
            for name, spec in keywords.fields.items():
                spec.tensor_spec_value.name = name
    file.write_bytes(saved.SerializeToString())
    # It holds a checksum of the file as it was. Nothing needs it in order to load the model.
    (folder / "fingerprint.pb").unlink(missing_ok=True)


def _rename(messages: Any, names: dict[str, str]) -> None:
    renamed = {names[key]: messages.pop(key) for key in list(messages)}
    for name, message in renamed.items():
        messages[name].CopyFrom(message)
