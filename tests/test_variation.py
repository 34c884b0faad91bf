import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_artl import hovr

TURN = 2 * np.pi


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("features", [1, 2, 5])
def test_product_of_sines_matches_its_integral(order, features):
    rates = np.arange(1, features + 1, dtype="f4")
    penalty = hovr(
        lambda x: math.prod(tf.unstack(tf.sin(rates * x), axis=1)),
        [0] * features,
        [TURN] * features,
        order=order,
        power=2,
        samples=100_000,
        seed=0,
    )
    assert float(penalty) == pytest.approx(np.mean(rates ** (2 * order)) / 2**features, rel=0.05)


@pytest.mark.parametrize("power", [1, 1.5, 3])
def test_any_power_of_a_cubic_matches_its_integral(power):
    penalty = hovr(lambda x: x**3, [-1], [1], order=2, power=power, samples=50_000, seed=0)
    assert float(penalty) == pytest.approx(6**power / (power + 1), rel=0.02)


def test_fourier_series_gives_its_weighted_ridge_penalty_and_gradient():
    rates, values = np.arange(1, 5, dtype="f4"), np.array([1, -0.5, 0.3, 0.1], "f4")
    weights = tf.Variable(values)
    with tf.GradientTape() as tape:
        penalty = hovr(
            lambda x: tf.sqrt(2.0) * tf.sin(x * rates) @ weights[:, None],
            [0],
            [TURN],
            samples=200_000,
            seed=0,
        )
    assert float(penalty) == pytest.approx(np.sum(rates**4 * values**2), rel=0.01)
    np.testing.assert_allclose(tape.gradient(penalty, weights), 2 * rates**4 * values, rtol=0.05)


def test_fewer_points_than_axes_and_outputs_is_unbiased():
    curvatures = np.arange(1, 15, dtype="f4").reshape(7, 2)
    seeds = keras.random.SeedGenerator(0)
    draw = tf.function(
        lambda: hovr(lambda x: x**2 @ curvatures / 2, [0] * 7, [1] * 7, samples=2, seed=seeds)
    )
    draws = [float(draw()) for _ in range(4000)]
    assert len(set(draws)) > 10
    assert np.mean(draws) == pytest.approx(np.mean(curvatures**2), rel=0.04)


def test_mixed_partials_are_not_penalised():
    assert float(hovr(lambda x: x[:, 0] * x[:, 1], [0, 0], [1, 1])) == 0


def test_the_function_sees_only_the_sample_points_however_many_features():
    shapes = []
    hovr(lambda x: shapes.append(x.shape) or tf.sin(x)[:, 0], [0] * 300, [1] * 300, samples=8)
    assert shapes == [(8, 300)]


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_a_zero_derivative_has_a_finite_gradient(power):
    weight = tf.Variable(0.0)
    with tf.GradientTape() as tape:
        penalty = hovr(lambda x: weight * x**2, [0], [1], power=power)
    assert (float(penalty), float(tape.gradient(penalty, weight))) == (0, 0)


@given(st.floats(0.2, 5), st.floats(1, 3), st.integers(1, 3))
def test_scaling_the_function_scales_the_penalty_by_its_power(factor, power, order):
    def penalty(scale):
        return float(hovr(lambda x: scale * tf.sin(x), [0], [3], order=order, power=power, seed=1))

    assert penalty(factor) == pytest.approx(factor**power * penalty(1.0), rel=1e-3)


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"order": 0}, "order"),
        ({"order": 7}, "order"),
        ({"power": 0.5}, "power"),
        ({"upper": [-1]}, "upper"),
    ],
)
def test_bad_arguments_are_named(wrong, named):
    with pytest.raises(ValueError, match=named):
        hovr(tf.sin, **{"lower": [0], "upper": [1], **wrong})


def test_several_inputs_share_the_mean_over_their_axes():
    def function(x):
        return x["a"][:, 0] ** 2 + 3 * tf.reduce_sum(x["b"] ** 2, [1, 2])

    lower, upper = {"a": [0], "b": np.zeros((2, 2))}, {"a": [1], "b": np.ones((2, 2))}
    assert float(hovr(function, lower, upper, samples=10)) == pytest.approx((2**2 + 4 * 6**2) / 5)
