import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, saved_model_pb2
from tensorflow_serving.apis import predict_pb2

import keras_artl as artl
from tests.helpers import GRID, dirty_curve, fitted, fixed, network, run_python, sensor_frame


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


def served_elsewhere(requests, folder):
    """Answers (export, signature, inputs) requests in a process without Keras or this package."""
    (folder / "io").write_bytes(pickle.dumps(requests))
    run_python(
        """
        import functools, pathlib, pickle, sys
        sys.modules.update(keras=None, keras_artl=None)
        import tensorflow as tf
        file, replies, load = pathlib.Path(sys.argv[1]), [], functools.cache(tf.saved_model.load)
        for folder, signature, inputs in pickle.loads(file.read_bytes()):
            serve = load(str(folder)).signatures[signature]
            specs = serve.structured_input_signature[1]
            reply = serve(**{name: tf.constant(inputs[name], specs[name].dtype) for name in inputs})
            replies.append({name: tensor.numpy() for name, tensor in reply.items()})
        file.write_bytes(pickle.dumps(replies))
    """,
        folder / "io",
    )
    return pickle.loads((folder / "io").read_bytes())


def assert_checks(reply, report):
    np.testing.assert_allclose(reply["prediction"], report.expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(reply["score"], report.scores, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(reply["probability"], report.probabilities, atol=1e-3)
    np.testing.assert_array_equal(reply["flag"], report.flags)
    np.testing.assert_array_equal(reply["unfamiliar"], report.unfamiliar)


def signatures(model, folder):
    model.export(folder)
    return tf.saved_model.load(str(folder)).signatures


@pytest.mark.usefixtures("brief_search")
def test_check_matches_the_report_without_keras_or_this_package(on_frame, exported, tmp_path):
    random, hours = np.random.default_rng(1), pd.to_timedelta(np.arange(1200) // 600 * 240, "h")
    frames, _, truths = zip(*(sensor_frame(seed=seed) for seed in (1, 2, 3)), strict=True)
    frame = pd.concat(frames, ignore_index=True).assign(time=lambda rows: rows["time"] + hours)
    frame.loc[::17, "größe"] = "unseen"
    y = np.concatenate(truths) + random.normal(0, 0.05, 1200) * random.choice([1, 1, 8, 50], 1200)
    y[::50] = np.nan

    x = random.uniform(-1, 1, (1600, 2))
    counts = random.poisson(np.exp(1 + 1.5 * x[:, 0])) + 25.0 * (random.random(1600) < 0.1)
    counter = fitted(artl.ARTLModel(seed=0), x[:600], counts[:600])
    counter.export(tmp_path / "counts")
    counts[600::40] = -1
    requests = [
        (exported, "check", raw_columns(frame) | {"observed": y[:, None]}),
        (tmp_path / "counts", "check", {"x": x[600:], "observed": counts[600:, None]}),
    ]
    reports = on_frame[0].outliers(frame, y), counter.outliers(x[600:], counts[600:])
    for reply, report in zip(served_elsewhere(requests, tmp_path), reports, strict=True):
        assert_checks(reply, report)
        assert 0.05 < report.mask.mean() < 0.5
    assert 0.05 < reports[0].unfamiliar.mean() < 0.9


def test_check_judges_each_output_with_its_bounds_piles_and_dropouts(tmp_path):
    random = np.random.default_rng(0)
    x = random.uniform(size=(900, 1))
    level = np.maximum(8 * x[:, 0] - 2 + random.normal(0, 0.1, 900), 0) * (random.random(900) > 0.1)
    amount = np.exp(4 * x[:, 0] + random.normal(0, 0.2, 900)) * (x[:, 0] > 0.2)
    y = np.column_stack([level, amount])
    model = fitted(fixed(bounds=(0, None), keep=0.85), x[:600], y[:600])
    y[600::20] *= -3
    check = signatures(model, tmp_path)["check"]
    report = model.outliers(x[600:], y[600:])
    assert_checks(check(x=tf.constant(x[600:]), observed=tf.constant(y[600:])), report)
    assert report.flags[(y[600:, 0] == 0) & (x[600:, 0] > 0.5), 0].all()
    far = check(x=tf.constant(x[:1]), observed=tf.constant([[np.inf, -np.inf]], tf.float64))
    assert far["flag"].numpy().all()


def test_a_boolean_with_gaps_stays_a_boolean_and_twin_signatures_take_its_gaps(tmp_path):
    frame = pd.DataFrame({"on": pd.array([True, False, None] * 20), "observed": np.arange(60.0)})
    y = np.tile([1.0, 2.0, 3.0], 20) + np.random.default_rng(0).normal(0, 0.05, 60)
    model = fitted(fixed(), frame, y, epochs=200)
    served, others = signatures(model, tmp_path), tf.constant([0.0, 1.0, 2.0], tf.float64)
    reply = served["serving_default"](on=tf.constant([True, False]), observed=others[:2])
    np.testing.assert_allclose(reply["prediction"][:, 0], [1, 2], atol=0.15)
    gaps = {"on": tf.constant([1, 0, np.nan], tf.float64), "observed": others}
    np.testing.assert_allclose(served["with_gaps"](**gaps)["prediction"], model.predict(frame[:3]))
    reply = served["check_with_gaps"](**gaps, observed_=tf.constant([[1], [9], [3]], tf.float64))
    assert_checks(reply, model.outliers(frame[:3], [1, 9, 3]))


@pytest.mark.parametrize("name", ["area m²", "class", "", "self", "a_b", "A b", "1", "kwargs"])
def test_an_awkward_name_is_served_or_refused_before_writing(name, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((20, 2)), columns=[name, "a b"])
    model = fitted(fixed(), frame, frame @ [1, 5], epochs=3)
    if name in ("A b", "1", "kwargs"):
        serve = signatures(model, tmp_path)["serving_default"]
        reply = serve(**{column: tf.constant(frame[column]) for column in frame})
        np.testing.assert_allclose(reply["prediction"], model.predict(frame))
    else:
        with pytest.raises(ValueError, match=repr(name)):
            model.export(tmp_path)
        assert not any(tmp_path.iterdir())


def test_a_wrong_shape_is_an_error_where_nothing_but_the_graph_checks_it(tmp_path):
    x = np.random.default_rng(0).random((20, 2))
    fitted(fixed(), x, x.sum(axis=1), epochs=1).export(tmp_path)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        check = graph.signature_def["check"]
        feed = [check.inputs[name].name for name in ("x", "observed")]
        options = config_pb2.CallableOptions(feed=feed, fetch=[check.outputs["flag"].name])
        # Unlike `run`, this goes straight to the C++ session, as TF Serving does.
        call = session._make_callable_from_options(options)
        assert call(x[:2], x[:2, :1].copy())[0].shape == (2, 1)
        for shapes in ([(2, 1), (2, 1)], [(2, 2), (1, 1)], [(2, 2), (2,)], [(2,), (2, 1)]):
            with pytest.raises(tf.errors.InvalidArgumentError, match="must have the shape"):
                call(*map(np.ones, shapes))


def test_exports_match_predict_without_keras_or_this_package(on_frame, exported, curve, tmp_path):
    model, frame, _, truth = on_frame
    stamps = 1.7e9 + 100 * GRID
    plain = fitted(fixed(network()), 1.7e9 + 100 * curve.x, 1e12 + curve.y, epochs=200)
    plain.export(tmp_path / "plain")
    requests = [(exported, "serving_default", raw_columns(frame[:rows])) for rows in (400, 1, 0)]
    requests.append((tmp_path / "plain", "serving_default", {"x": stamps}))
    *replies, last = served_elsewhere(requests, tmp_path)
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
    assert (np.array([-last["lower"], last["upper"]]) == sys.float_info.max).all()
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
