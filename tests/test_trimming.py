import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from keras_artl import TrimmedLoss
from keras_artl.maths import trimming

numbers = st.one_of(st.floats(-10, 10, allow_subnormal=False), st.sampled_from([0.0, 1.0, -1.0]))
vectors = st.lists(numbers, min_size=6, max_size=6).map(lambda v: tf.constant(v, tf.float64))
counts = st.integers(1, 6)


def by_sorting(residuals, kept):
    return np.sort(np.square(residuals))[:kept].sum() / len(residuals)


@given(vectors, counts)
def test_trimmed_loss_is_the_least_over_all_subsets(residuals, kept):
    least = min(sum(subset) for subset in itertools.combinations(np.square(residuals), kept)) / 6
    assert float(trimming.trimmed_mean_square(residuals, kept)) == pytest.approx(least)


@given(vectors, vectors, counts)
def test_half_the_trimmed_loss_is_the_minimum_of_the_transformed_loss(residuals, other, kept):
    is_kept = np.argsort(np.argsort(np.abs(residuals))) < kept
    half = by_sorting(residuals, kept) / 2
    best = trimming.best_xi(residuals, is_kept)
    assert float(trimming.transformed_trimmed_loss(residuals, best, kept)) == pytest.approx(half)
    for xi in (other, best + other / 100):
        assert float(trimming.transformed_trimmed_loss(residuals, xi, kept)) >= half - 1e-9


@given(vectors, vectors, counts)
def test_u_minus_v_is_the_transformed_loss(residuals, xi, kept):
    split = trimming.smooth_part(residuals, xi) - trimming.convex_part(xi, kept)
    expected = np.mean(np.square(residuals - xi)) + by_sorting(xi, kept)
    assert float(split) == pytest.approx(expected, abs=1e-9)


@given(vectors, vectors, counts, st.floats(0, 1))
def test_v_is_convex_and_lies_above_its_subgradient(a, b, kept, t):
    def v(xi):
        return float(trimming.convex_part(xi, kept))

    assert v(t * a + (1 - t) * b) <= t * v(a) + (1 - t) * v(b) + 1e-9
    assert v(b) >= v(a) + np.dot(trimming.convex_subgradient(a, kept), b - a) - 1e-9


def test_the_slope_in_xi_is_the_gradient_of_u_less_the_subgradient():
    residuals, xi = tf.constant([1.0, -2, 0.5, 9]), tf.constant([0.3, -0.2, 4, 7])
    with tf.GradientTape() as tape:
        tape.watch(xi)
        smooth = trimming.smooth_part(residuals, xi)
    expected = tape.gradient(smooth, xi) - trimming.convex_subgradient(xi, 3)
    np.testing.assert_allclose(trimming.xi_slope(residuals, xi, xi < 7) / 4, expected, rtol=1e-6)


@given(st.lists(st.tuples(vectors, counts), min_size=1, max_size=4))
def test_each_row_gets_its_own_rank(rows):
    values, ranks = zip(*rows, strict=True)
    expected = [np.sort(v)[rank - 1] for v, rank in rows]
    np.testing.assert_array_equal(trimming.kth_smallest(tf.stack(values), ranks)[:, 0], expected)


def test_a_huge_trimmed_residual_leaves_the_loss_finite():
    assert float(trimming.trimmed_mean_square(tf.constant([1.0, 1e30]), 1)) == 0.5


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="shape"):
        trimming.transformed_trimmed_loss(tf.zeros([3]), tf.zeros([3, 1]), 2)


@given(st.integers(1, 40), st.integers(0, 5))
def test_the_metric_is_exact_for_any_batch_size(size, seed):
    errors = np.random.default_rng(seed).standard_cauchy((35, 2))
    metric = TrimmedLoss(0.6)
    metric.update_state(np.ones(3), np.zeros(3))
    metric.reset_state()
    for first in range(0, 35, size):
        metric.update_state(
            1e3 + errors[first : first + size], np.full((35, 2), 1e3)[first : first + size]
        )
    expected = np.mean([by_sorting(column, 21) for column in errors.T])
    assert float(metric.result()) == pytest.approx(expected)


def test_the_metric_skips_missing_targets_and_zero_weights():
    metric = TrimmedLoss(0.75)
    assert float(metric.result()) == 0
    metric.update_state([1, 2, 3, 50, np.nan, 0.1], np.zeros((6, 1)), [1, 1, 2, 1, 1, 0])
    assert float(metric.result()) == pytest.approx((1 + 4 + 2 * 9) / 5)


def test_the_metric_works_in_a_stock_model():
    x = np.random.default_rng(0).normal(size=(50, 1))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=[TrimmedLoss.from_config(TrimmedLoss(0.5).get_config())])
    logs = model.evaluate(x, x[:, 0], batch_size=7, verbose=0, return_dict=True)
    assert logs["trimmed_loss"] == pytest.approx(by_sorting((x - model(x))[:, 0], 25), rel=1e-4)
