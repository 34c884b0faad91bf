"""Datasets that are large, endless or augmented."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import keras_artl as artl
from keras_artl.data import streams
from keras_artl.data.holdout import Holdout
from keras_artl.data.reading import read_source
from tests.helpers import (
    GRID,
    curve_error,
    dirty_curve,
    finish,
    fitted,
    fixed,
    free_port,
    mse,
    network,
    start_python,
    wave,
)


def batches(x, y, size=50):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size)


@pytest.fixture
def small_memory(monkeypatch):
    """Makes a few thousand rows count as too many to hold."""
    for name in ("MAX_HELD_BYTES", "_SAMPLE_BYTES", "_WINDOW_BYTES"):
        monkeypatch.setattr(streams, name, 8000)


class Drawn(keras.utils.PyDataset):
    def __init__(self, count=None, **options):
        super().__init__(**options)
        self.count, self.epoch = count, 0

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, number):
        return dirty_curve(50, 0.2, seed=number + 1000 * self.epoch)[:2]

    def on_epoch_end(self):
        self.epoch += 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: Drawn(workers=2),
        lambda: (dirty_curve(50, 0.2, seed=n)[:2] for n in range(10**9)),
        lambda: batches(*dirty_curve(1000, 0.2)[:2]).repeat(),
    ],
)
def test_an_endless_stream_trains_and_validates_by_steps(make, small_memory):
    model = fixed(network(), keep=0.75, strength=1e-6)
    steps = {"steps_per_epoch": 300, "validation_steps": 4}
    logs = model.fit(make(), epochs=4, validation_data=make(), verbose=0, **steps).history
    assert (len(logs["val_loss"]), int(model.optimizer.iterations)) == (4, 1200)
    assert curve_error(model) < 2e-3
    assert model.xi.shape[0] <= 500
    assert len(model.predict(make(), steps=3)) == 150
    with pytest.raises(RuntimeError, match=r"outliers\(dataset\)"):
        model.outliers()


def test_augmentation_is_drawn_anew_at_each_epoch():
    seen = []

    class Noting(artl.ARTLModel):
        def train_step(self, data):
            seen.append(data.x.numpy())
            return super().train_step(data)

    x, y, _ = dirty_curve(100)
    noisy = batches(x, y).map(lambda x, y: (x + tf.random.normal(tf.shape(x), 0, 0.01, x.dtype), y))
    model = Noting(network(), strength=0, keep=0.8)
    model.compile(run_eagerly=True)
    model.fit(noisy, epochs=3, verbose=0)
    assert len(np.unique(seen)) == 300


@pytest.mark.parametrize("own", [False, True])
def test_a_sorted_stream_with_a_dirty_stretch_is_fitted_and_scanned(small_memory, own):
    x, y, planted = dirty_curve(4000, 0.3)
    clean = dirty_curve(4000, 0.0)
    planted &= x[:, 0] > 0.5
    y = np.where(planted, y, clean.y)
    order = np.argsort(np.round(x[:, 0] * 2) + np.random.default_rng(1).random(4000) * 1.5)
    data = batches(x[order], y[order])
    model = fitted(artl.ARTLModel(network() if own else None, seed=0), data)
    limit = 2e-3
    if own:
        # The order itself holds a network back, so the yardstick is stock Keras on clean labels.
        stock = network()
        stock.compile("adam", "mse")
        epochs = len(model.history.epoch)
        stock.fit(batches(x[order], clean.y[order]).repeat(epochs), shuffle=False, verbose=0)
        limit = mse(stock(GRID), wave(GRID))
    assert curve_error(model) < limit
    report = model.outliers(data)
    np.testing.assert_array_equal(report.observed[:, 0], y[order])
    assert np.mean(report.mask != planted[order]) < 0.01
    lower, upper = map(np.ravel, model.predict_interval(x))
    assert 0.8 < np.mean((lower <= clean.y) & (clean.y <= upper)) < 0.99
    assert model.evaluate(data, verbose=0) == pytest.approx(model.evaluate(x, y, verbose=0))


def test_a_generator_that_runs_dry_ends_the_fit_and_loses_no_batch():
    model = fixed(network())
    with pytest.warns(UserWarning, match="ran out after 3"):
        model.fit(
            (dirty_curve(20, seed=n)[:2] for n in range(10)), None, None, 5, 0, steps_per_epoch=4
        )
    assert int(model.optimizer.iterations) == 10


def test_a_bad_batch_late_in_a_stream_leaves_the_model_as_it_was(curve, small_memory):
    model = fitted(fixed(network()), *curve[:2], epochs=1)
    x, y, _ = dirty_curve(3000)
    before, x[-1] = model.predict(GRID), np.inf
    with pytest.raises(ValueError, match="Infinity"):
        model.fit(batches(x, y), epochs=1, verbose=0)
    np.testing.assert_array_equal(model.predict(GRID), before)


@given(st.integers(0, 10**6), st.booleans())
def test_a_held_out_row_is_never_trained_on_in_any_pass(seed, discrete):
    random = np.random.default_rng(seed)
    x, y = random.random((600, 2)), random.integers(3, size=600) if discrete else random.random(600)
    whole, trained = read_source(x, y), set()
    holdout = Holdout(whole.take(slice(200)))
    for _ in range(2):
        for rows in np.array_split(random.permutation(600), 5):
            trained |= set(x[rows[~holdout.admit(whole.take(rows))], 0])
    held = holdout.source.values[0][:, 0]
    assert len(trained) + len(held) == len(trained | set(held)) == 600
    assert 60 < len(held) < 200


WORKER = """
    import json, sys
    import tensorflow as tf
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    import keras_artl as artl
    from keras_artl.data import streams
    from tests.helpers import curve_error, dirty_curve, network

    streams.MAX_HELD_BYTES = 8000
    number = int(sys.argv[1])
    x, y, _ = dirty_curve(1000 + 200 * number, 0.6 * (1 - number), "sentinel", seed=number)
    with strategy.scope():
        model = artl.ARTLModel(network(), strength=1e-6, keep=0.65, seed=0)
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(50), epochs=30, verbose=0)
    print(json.dumps([curve_error(model), int(model.optimizer.iterations.numpy())]))
"""


def test_h_is_global_where_one_workers_shard_is_mostly_wrong():
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    env = {k: v for k, v in os.environ.items() if k != "TF_NUM_INTEROP_THREADS"}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1)]
    workers = [
        start_python(WORKER, n, env={**env, "TF_CONFIG": json.dumps(c), "no_proxy": "127.0.0.1"})
        for n, c in enumerate(configs)
    ]
    try:
        first, second = (json.loads(finish(worker).splitlines()[-1]) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert first == second
    assert first[0] < 3e-3
    assert first[1] == 30 * 22


def test_validation_steps_take_the_same_batches_at_each_epoch(curve):
    model = fixed(network())
    model.compile(keras.optimizers.SGD(0.0))
    options = {"validation_data": batches(*curve[:2], 20), "validation_steps": 3}
    logs = model.fit(*curve[:2], epochs=2, verbose=0, **options).history
    assert logs["val_loss"] == pytest.approx([model.evaluate(curve.x[:60], curve.y[:60])[0]] * 2)


def test_a_dataset_that_can_be_read_only_once_is_held(curve):
    source = ((curve.x[n::4], curve.y[n::4]) for n in range(4))
    specs = (tf.TensorSpec([None, 1], tf.float64), tf.TensorSpec([None], tf.float64))
    data = tf.data.Dataset.from_generator(lambda: source, output_signature=specs)
    assert len(fitted(fixed(), data, epochs=2).outliers().mask) == 200
