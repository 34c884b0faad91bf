import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_artl import SGSD
from tests.helpers import curve_error, dirty_curve, fitted, fixed, network


def line(slope=0.0):
    start = keras.initializers.Constant(slope)
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=start)])


def small_problem():
    random = np.random.default_rng(0)
    x = np.linspace(-1, 1, 12)
    y = 2 * x + 1 + random.normal(0, 0.1, 12)
    y[[2, 7, 9]] += [8, -9, 12]
    return x, y


@pytest.mark.parametrize("size", [12, 4])
def test_plain_steps_match_the_theorem_worked_in_numpy(size):
    x, y = small_problem()
    model = fixed(line(0.5), strength=0.1, keep=0.75, order=1, standardize=False)
    model.compile(SGSD(0.3, adaptive=False))
    model.fit(x, y, epochs=6, batch_size=size, shuffle=False, verbose=0)

    slope, bias, step = 0.5, 0.0, 0
    r = y - slope * x
    xi = np.where(np.argsort(np.argsort(np.abs(r))) < 9, r / 2, r)
    for _ in range(6):
        trimmed = np.argsort(np.argsort(np.abs(xi))) >= 9
        for rows in np.arange(12).reshape(-1, size):
            left = (y - slope * x - bias - xi)[rows]
            omega = 0.3 / np.sqrt(1 + step)
            slope -= omega * (-2 * np.mean(left * x[rows]) + 0.1 * 2 * slope)
            bias -= omega * -2 * np.mean(left)
            xi[rows] -= omega * (-2 * left + 2 * xi[rows] - 2 * (xi * trimmed)[rows]) / size
            step += 1
    np.testing.assert_allclose(
        [w.item() for w in model.network.get_weights()], [slope, bias], rtol=1e-4
    )
    np.testing.assert_allclose(model.xi.numpy()[:, 0], xi, rtol=1e-4, atol=1e-5)


def test_a_linear_network_reaches_least_trimmed_squares():
    x, y = small_problem()
    fits = [
        np.polyfit(x[list(s)], y[list(s)], 1, full=True)
        for s in itertools.combinations(range(12), 9)
    ]
    best, squares = min(((fit[0], fit[1][0]) for fit in fits), key=lambda pair: pair[1])
    model = fixed(line(), strength=1.0, keep=0.75, order=2, standardize=False)
    logs = model.fit(x, y, verbose=0).history
    np.testing.assert_allclose(model.predict(x)[:, 0], np.polyval(best, x), atol=1e-3)
    assert logs["variation"][-1] == 0
    assert logs["loss"][-1] == pytest.approx(squares / 24, rel=1e-3)


def test_adaptive_steps_are_adams():
    ours, theirs = keras.Variable([1.0, -2.0]), keras.Variable([1.0, -2.0])
    options = {"learning_rate": 0.1, "weight_decay": 0.1, "clipnorm": 1.5}
    sgsd, adam = SGSD(**options), keras.optimizers.Adam(beta_2=0.99, epsilon=1e-8, **options)
    for _ in range(5):
        sgsd.apply([2 * ours], [ours])
        adam.apply([2 * theirs], [theirs])
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5)


def test_plain_steps_follow_a_schedule_with_clipping_and_decay():
    weight = keras.Variable(1.0)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.2, 1, 0.5)
    original = SGSD(schedule, adaptive=False, clipvalue=1.0, weight_decay=0.5)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(original))
    for _ in range(2):
        optimizer.apply([tf.constant(9.0)], [weight])
    assert float(weight) == pytest.approx((1 * 0.9 - 0.2) * 0.95 - 0.1 / np.sqrt(2))


def test_sparse_gradients_with_repeated_rows_are_summed():
    weight = keras.Variable(np.zeros((3, 1), "f4"))
    gradient = tf.IndexedSlices(tf.ones([2, 1]), tf.constant([1, 1]), tf.constant([3, 1]))
    SGSD(1.0, adaptive=False).apply([gradient], [weight])
    assert weight.numpy().ravel().tolist() == [0, -2, 0]


@pytest.mark.parametrize("optimizer", [None, "adam"])
def test_the_fit_is_as_good_whatever_the_size_of_n_minus_h_outliers(optimizer):
    x, y, planted = dirty_curve(share=0.3)
    errors = []
    for size in (1e3, 1e9, 1e30):
        model = fixed(network(), keep=0.7)
        model.compile(optimizer and keras.optimizers.Adam(0.01))
        errors.append(curve_error(fitted(model, x, np.where(planted, size, y), batch_size=64)))
        np.testing.assert_array_equal(model.outliers().score > 100, planted)
    assert max(errors) < 2e-3
    assert max(errors) < 1.2 * min(errors)


def test_xi_stays_with_its_rows_under_shuffled_batches(curve):
    model = fitted(fixed(network(), keep=0.9, standardize=False), curve.x, curve.y, batch_size=33)
    residuals = curve.y - model.predict(curve.x)[:, 0]
    expected = np.where(curve.planted, residuals, residuals / 2)
    np.testing.assert_allclose(model.xi.numpy()[:, 0], expected, atol=1e-3)
    assert not model.xi.trainable
    assert len(model.trainable_variables) == 6


def test_trainable_xi_is_moved_by_the_optimizer(curve):
    model = fixed(network(), keep=0.9, trainable_xi=True)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(curve.x, curve.y, epochs=1, batch_size=200, verbose=0)
    before = model.xi.numpy()
    model.fit(curve.x, curve.y, batch_size=50, verbose=0)
    assert any(variable is model.xi for variable in model.trainable_variables)
    assert np.abs(model.xi.numpy() - before)[~curve.planted].mean() > 0.1
    assert curve_error(model) < 5e-3
    model.fit(curve.x[:50], curve.y[:50], epochs=1, verbose=0)
    assert model.xi.shape == (50, 1)
