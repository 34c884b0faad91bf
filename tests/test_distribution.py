"""Several devices, and several processes, give what one device gives."""

import json
import os

import numpy as np
import pytest
import tensorflow as tf

import keras_artl as artl
from tests.helpers import (
    GRID,
    curve_error,
    dirty_curve,
    finish,
    free_port,
    network,
    run_python,
    start_python,
)

CASES = [{"batch_size": 200}, {"batch_size": 33}, {"batch_size": 5, "trainable_xi": True}]


def fit_case(strategy, batch_size, callbacks=None, **settings):
    """Returns the predictions, ξ and the last logs of a short fit, as one vector."""
    x, y, _ = dirty_curve()
    with strategy.scope():
        model = artl.ARTLModel(network(), strength=0.1, keep=0.85, seed=0, **settings)
        model.compile(artl.SGSD(0.05, adaptive=False), metrics=["mae"])
    logs = model.fit(x, y, batch_size, 4, 0, callbacks, validation_data=(x[:51], y[:51])).history
    last = [
        values[-1]
        for name, values in sorted(logs.items())
        if name in ("mae", "val_mae", "trimmed_loss", "val_loss", "loss")
    ]
    return np.concatenate([model.predict(GRID).ravel(), model.xi.numpy().ravel(), last]).tolist()


def fit_automatic(strategy, seed):
    with strategy.scope():
        model = artl.ARTLModel(seed=seed)
        model.fit(*dirty_curve()[:2], verbose=0)
    assert curve_error(model) < 1e-3
    return [repr(model.selection), model.predict(GRID).ravel().tolist()]


def alone(**case):
    return fit_case(tf.distribute.get_strategy(), **case)


@pytest.fixture(autouse=True)
def _threads_for_replicas(monkeypatch):
    """Replicas wait for each other, which is slow on one thread."""
    monkeypatch.delenv("TF_NUM_INTEROP_THREADS")


def test_two_devices_match_one(automatic):
    output = run_python("""
        import json
        import tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        from tests.test_distribution import CASES, fit_automatic, fit_case
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        print(json.dumps([fit_automatic(strategy, 0), *(fit_case(strategy, **c) for c in CASES)]))
    """)
    (selection, predictions), *results = json.loads(output.splitlines()[-1])
    for result, case in zip(results, CASES, strict=True):
        np.testing.assert_allclose(result, alone(**case), atol=1e-5)
    assert selection == repr(automatic.selection)
    np.testing.assert_allclose(predictions, automatic.predict(GRID)[:, 0], atol=5e-3)


WORKER = """
    import json, sys, time
    import keras
    import tensorflow as tf
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    from tests.test_distribution import fit_automatic, fit_case

    def watch(epoch, logs):
        epochs.append(epoch)
        if epoch == 2 and sys.argv[2] == "crash":
            print("waiting", flush=True)
            time.sleep(300)

    epochs = []
    backup = keras.callbacks.BackupAndRestore(sys.argv[1])
    callbacks = [backup, keras.callbacks.LambdaCallback(on_epoch_begin=watch)]
    # Under the theorem's rule ξ has a history of its own, which only `save_report` keeps.
    resumed = fit_case(strategy, 33, callbacks, save_report=True)
    print(json.dumps([epochs, resumed, fit_automatic(strategy, None)]))
"""


def test_two_workers_resume_after_a_stop_match_one_device_and_agree(tmp_path):
    def launch(mode):
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
        configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1)]
        workers = [
            start_python(
                WORKER,
                tmp_path / "backup",
                mode,
                env={**os.environ, "TF_CONFIG": json.dumps(c), "no_proxy": "127.0.0.1"},
            )
            for c in configs
        ]
        try:
            return [w.stdout.readline() if mode == "crash" else finish(w) for w in workers]
        finally:
            for worker in workers:
                worker.kill()

    assert launch("crash") == ["waiting\n"] * 2
    first, second = (json.loads(output.splitlines()[-1]) for output in launch("resume"))
    assert first == second
    assert first[0] == [2, 3]
    np.testing.assert_allclose(first[1], alone(batch_size=33), atol=1e-5)
