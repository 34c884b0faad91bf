"""A user's own network."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_artl as artl
from keras_artl.families import stacks
from tests.helpers import GRID, curve_error, fitted, fixed, mse, network, wave


class Subclassed(keras.Model):
    def __init__(self, inner=tf.tanh, last=tf.identity):
        super().__init__()
        self.hidden, self.out = layers.Dense(16), layers.Dense(1)
        self.inner, self.last = inner, last

    def call(self, x):
        return self.last(self.out(self.inner(self.hidden(x))))[:, 0]


def test_a_subclassed_network_holds_the_trained_weights(curve):
    own = Subclassed()
    # In raw units the curve's own penalty is 6⁴/2, so λ must be small not to flatten it.
    model = fitted(fixed(own, standardize=False, strength=1e-7), *curve[:2])
    assert mse(own(GRID), wave(GRID)) < 3e-3
    np.testing.assert_allclose(model.predict(GRID)[:, 0], own(GRID), atol=1e-6)


def test_several_outputs_on_different_scales_are_trimmed_each_by_itself(curve):
    inputs = keras.Input((1,))
    hidden = layers.Dense(16, "tanh")(layers.Dense(16, "tanh")(inputs))
    heads = keras.Model(inputs, [layers.Dense(1)(hidden), layers.Dense(2)(hidden)])
    scales = np.array([1e-6, 1, 1e6])
    wrong = np.arange(200)[:, None] % 4 == np.arange(3)
    y = np.where(wrong, 9, wave(curve.x)[:, None]) * scales
    model = fitted(fixed(heads, keep=0.75, strength=1e-5), curve.x, y)
    assert mse(model.predict(GRID) / scales, np.repeat(wave(GRID), 3)) < 2e-3
    np.testing.assert_array_equal(model.outliers().scores > 50, wrong)


def test_the_search_works_on_a_users_network(curve):
    own = network(layers.Dense(16, "tanh"), layers.LayerNormalization(), layers.Dense(16, "tanh"))
    model = fitted(artl.ARTLModel(own, order=2, power=2, seed=0), *curve[:2])
    assert curve_error(model) < 1e-3
    assert (model.network, model.selection.members, model.selection.family) == (own, 1, "network")
    assert model.selection.keep == pytest.approx(0.9, abs=0.011)


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (lambda: layers.Conv1D(4, 3, activation="tanh"), {"strength": 1e-3, "keep": 0.88}),
        (lambda: layers.LSTM(6), {"strength": 1e-3}),
    ],
)
def test_windows_of_a_series(layer, settings):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(50, 10, size=(300, 4, 2))
    truth = x[:, -1, 0] - x[:, -2, 1] / 2
    y, planted = artl.datasets.corrupt(truth[:200], seed=0)
    own = keras.Sequential([layer(), layers.Flatten(), layers.Dense(1)])
    model = fitted(artl.ARTLModel(own, seed=0, **settings), x[:200], y, epochs=200)
    assert mse(model.predict(x[200:]), truth[200:]) < 0.03 * truth.var()
    assert model.outliers().mask[planted].all()


def test_stacked_copies_match_the_network_member_by_member():
    own = network(layers.Dense(3, "tanh"), layers.BatchNormalization(), features=2)
    copies = stacks.Copies(own, 3)
    for variable in copies.trainable_variables:
        variable.assign(np.random.default_rng(0).normal(size=variable.shape))
    x = tf.constant(np.random.default_rng(1).normal(size=(3, 5, 2)), tf.float32)
    outputs = copies.at(x)
    for member in range(3):
        stacks.assign(stacks.Single(own).variables, [v[member] for v in copies.variables])
        np.testing.assert_allclose(outputs[member], own(x[member]), atol=1e-5)


def test_layers_act_on_the_data_as_in_keras_and_the_penalty_moves_no_statistics(curve):
    norm = layers.BatchNormalization(momentum=0.5)
    frozen = layers.Dense(4, "tanh", trainable=False)
    own = network(norm, frozen, layers.Dense(4, kernel_regularizer=keras.regularizers.L2(7.0)))
    before = own.get_weights()
    model = fixed(own, strength=0, keep=1.0, standardize=False, domain=(50, 60))
    squares = 7 * np.sum(before[6] ** 2)
    loss = model.fit(*curve[:2], 200, 1, 0).history["loss"][0]
    assert norm.moving_mean.numpy() == pytest.approx(curve.x.mean() / 2, rel=1e-4)
    np.testing.assert_array_equal(frozen.get_weights()[0], before[4])
    own.set_weights(before)
    assert loss == pytest.approx(squares + mse(own(curve.x, training=True), curve.y) / 2, rel=1e-4)


def test_dropout_acts_on_the_data_but_not_on_the_penalty(curve):
    model = fixed(network(layers.Dense(8), layers.Dropout(0.5)), order=1)
    model.compile(keras.optimizers.SGD(0.0))
    logs = model.fit(*curve[:2], 200, 4, 0).history
    assert len(set(logs["trimmed_loss"])) == 4
    assert logs["variation"] == pytest.approx([logs["variation"][0]] * 4)


@pytest.mark.parametrize(
    "make", [lambda: network(activation="relu"), lambda: Subclassed(tf.nn.relu)]
)
def test_relu_refuses_a_second_order_and_takes_the_first(curve, make):
    with pytest.raises(ValueError, match=r"penalty would be zero.*order=1"):
        fixed(make(), order=2).fit(*curve[:2])
    assert fitted(fixed(make()), *curve[:2], epochs=0).selection.order == 1


def adapted():
    layer = layers.Normalization()
    layer.adapt(np.arange(9.0)[:, None])
    return network(layer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(1, "softplus")]),
        lambda: keras.Sequential([layers.Dense(1), layers.ReLU()]),
        lambda: Subclassed(last=tf.sigmoid),
        adapted,
    ],
)
def test_a_network_that_expects_raw_units_refuses_only_a_demand_to_standardise(curve, make):
    with pytest.raises(ValueError, match="Leave `standardize` out"):
        fixed(make(), standardize=True).fit(*curve[:2])
    assert not all(fitted(fixed(make()), *curve[:2], epochs=0)._result.plan.scaled)


def test_a_network_of_the_wrong_shape_is_refused(curve):
    with pytest.raises(ValueError, match=r"shape \(3,\).*shape \(1,\)"):
        fixed(network(features=3)).fit(*curve[:2])
    with pytest.raises(ValueError, match="2 output"):
        fixed(network(outputs=2)).fit(*curve[:2])


def test_weights_in_half_precision_are_refused(curve):
    with pytest.raises(ValueError, match="'mixed_float16'"):
        fixed(network(layers.Dense(2, dtype="float16"))).fit(*curve[:2])
