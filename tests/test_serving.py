import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import predict_pb2

from tests.helpers import GRID, dirty_curve, fitted, fixed, network, run_python


def raw_columns(frame):
    return {
        "time": (frame["time"] - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(),
        "a/b": frame["a/b"].to_numpy(),
        "größe": frame["größe"].to_numpy(object),
        "=1+1": frame["=1+1"].to_numpy(),
        "$x$": frame["$x$"].to_numpy(float, na_value=np.nan),
        "Grade": frame["Grade"].astype(str).to_numpy(object),
    }


@pytest.fixture(scope="module")
def exported(on_frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving") / "1"
    on_frame[0].export(folder)
    return folder


def test_exports_match_predict_without_keras_or_this_package(on_frame, exported, curve, tmp_path):
    model, frame, _, truth = on_frame
    stamps = 1.7e9 + 100 * GRID
    plain = fitted(fixed(network()), 1.7e9 + 100 * curve.x, 1e12 + curve.y, epochs=200)
    plain.export(tmp_path / "plain")
    requests = [(exported, raw_columns(frame[:rows])) for rows in (400, 1, 0)]
    requests.append((tmp_path / "plain", {"x": stamps}))
    (tmp_path / "io").write_bytes(pickle.dumps(requests))
    run_python(
        """
        import pathlib, pickle, sys
        sys.modules.update(keras=None, keras_artl=None)
        import tensorflow as tf
        file, replies = pathlib.Path(sys.argv[1]), []
        for folder, inputs in pickle.loads(file.read_bytes()):
            loaded = tf.saved_model.load(str(folder))
            serve = loaded.signatures["serving_default"]
            specs = serve.structured_input_signature[1]
            reply = serve(**{name: tf.constant(inputs[name], specs[name].dtype) for name in inputs})
            replies.append({name: tensor.numpy() for name, tensor in reply.items()})
        file.write_bytes(pickle.dumps(replies))
    """,
        tmp_path / "io",
    )
    *replies, last = pickle.loads((tmp_path / "io").read_bytes())
    expected = dict(
        zip(
            ("prediction", "lower", "upper"),
            (model.predict(frame), *model.predict_interval(frame)),
            strict=True,
        )
    )
    for reply, rows in zip(replies, (400, 1, 0), strict=True):
        for name, values in expected.items():
            np.testing.assert_allclose(reply[name], values[:rows], rtol=0, atol=1e-5 * truth.std())
    assert list(last) == ["prediction"]
    np.testing.assert_array_equal(last["prediction"], plain.predict(stamps))
    np.testing.assert_array_equal(plain(stamps), plain.predict(stamps))


def test_a_predict_request_runs_against_the_signature_as_tf_serving_would(on_frame, exported):
    model, frame, *_ = on_frame
    request = predict_pb2.PredictRequest(model_spec={"signature_name": "serving_default"})
    for name, values in raw_columns(frame[:5]).items():
        request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
    request = predict_pb2.PredictRequest.FromString(request.SerializeToString())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(exported))
        signature = graph.signature_def[request.model_spec.signature_name]
        assert {n: i.dtype for n, i in signature.inputs.items()} == {
            n: t.dtype for n, t in request.inputs.items()
        }
        feeds = {signature.inputs[n].name: tf.make_ndarray(t) for n, t in request.inputs.items()}
        reply = session.run(signature.outputs["prediction"].name, feeds)
    np.testing.assert_allclose(reply, model.predict(frame[:5]), atol=1e-5)


def test_saved_model_cli_runs_the_export(automatic, tmp_path):
    automatic.export(tmp_path / "1")
    command = [Path(sys.executable).parent / "saved_model_cli", "run", "--dir", tmp_path / "1"]
    command += ["--tag_set", "serve", "--signature_def", "serving_default", "--outdir", tmp_path]
    subprocess.run([*command, "--input_exprs", "x=[[0.25]]"], check=True, capture_output=True)
    np.testing.assert_allclose(
        np.load(tmp_path / "prediction.npy"), automatic.predict([0.25]), atol=1e-6
    )


def test_the_export_has_only_standard_ops(exported):
    graph = saved_model_pb2.SavedModel.FromString(
        (exported / "saved_model.pb").read_bytes()
    ).meta_graphs[0]
    used = {op.name for op in graph.meta_info_def.stripped_op_list.op}
    assert "Unique" in used
    assert used <= set(dir(tf.raw_ops)) - {"PyFunc", "EagerPyFunc", "PyFuncStateless"}


def test_the_export_does_not_grow_with_the_training_rows(tmp_path):
    def size(rows):
        data = dirty_curve(rows)[:2]
        fitted(fixed(), *data, epochs=0, validation_data=data).export(tmp_path / str(rows))
        return sum(f.stat().st_size for f in (tmp_path / str(rows)).rglob("*") if f.is_file())

    assert size(20_000) < size(100) + 15_000
