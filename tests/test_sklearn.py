import pickle

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.inspection import PartialDependenceDisplay, permutation_importance
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from keras_artl.sklearn import ARTLRegressor
from tests.helpers import GRID, mse, network, sensor_frame, wave
from tests.test_networks import Subclassed

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "h counts rows, so a row of weight 2 is one row to trim, where a repeated row is two."
    ),
}


@parametrize_with_checks(
    [ARTLRegressor(strength=0.01, keep=0.9, order=1, epochs=60)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_the_default_works_in_a_pipeline_and_pickles(curve):
    pipeline = make_pipeline(StandardScaler(), ARTLRegressor(random_state=0)).fit(*curve[:2])
    np.testing.assert_array_equal(pipeline[-1].outliers_, curve.planted)
    assert mse(pickle.loads(pickle.dumps(pipeline)).predict(GRID), wave(GRID)) < 1e-3


def test_a_parallel_grid_search_leaves_the_given_network_untrained(curve):
    own = network()
    before = own.get_weights()
    estimator = ARTLRegressor(own, keep=0.88, epochs=500, random_state=0)
    grid = {"strength": [100.0, 1e-4]}
    search = GridSearchCV(estimator, grid, scoring="neg_median_absolute_error", cv=2, n_jobs=2)
    assert search.fit(*curve[:2]).best_params_ == {"strength": 1e-4}
    clone(estimator).set_params(strength=1.0, epochs=1).fit(*curve[:2])
    estimator.set_params(strength=1.0, epochs=1).fit(*curve[:2])
    np.testing.assert_array_equal(own.get_weights()[0], before[0])


def test_frames_pass_through_cross_validation():
    frame, _, truth = sensor_frame()
    frame, truth = frame.iloc[np.argsort(np.arange(400) % 2)], truth[np.argsort(np.arange(400) % 2)]
    estimator = ARTLRegressor(strength=1e-3, keep=1.0, epochs=200, random_state=0)
    assert cross_val_score(estimator, frame, truth, cv=2) == pytest.approx([1, 1], abs=0.05)


def test_scikit_learns_inspection_works_on_a_frame():
    frame, _, truth = sensor_frame()
    estimator = ARTLRegressor(strength=1e-3, keep=1.0, epochs=200, random_state=0).fit(frame, truth)
    drops = permutation_importance(estimator, frame, truth, n_repeats=2, random_state=0)
    assert set(frame.columns[drops.importances_mean < 0.01]) == {"$x$", "Grade"}
    whole = frame.dropna(subset="a/b")
    options = {"categorical_features": ["größe"], "grid_resolution": 5}
    display = PartialDependenceDisplay.from_estimator(estimator, whole, ["a/b", "größe"], **options)
    load, site = display.pd_results
    assert np.polyfit(load.grid_values[0], load.average[0], 1)[0] == pytest.approx(2, abs=0.1)
    np.testing.assert_allclose(site.average[0] - site.average.min(), [0, 0, 1], atol=0.05)
    plt.close(display.figure_)


class Wide(keras.Model):
    def __init__(self, widths=(3,), **options):
        super().__init__(**options)
        self.stack = [keras.layers.Dense(width, "tanh") for width in widths]
        self.out = keras.layers.Dense(1)

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return self.out(x)


@pytest.mark.parametrize(("make", "size"), [(Subclassed, 49), (lambda: Wide([8, 2]), 37)])
def test_an_unbuilt_unregistered_network_is_copied_and_seeded(curve, make, size):
    own = make()
    estimator = ARTLRegressor(own, strength=1e-3, keep=0.9, epochs=5, random_state=0)
    copies = (clone(estimator), pickle.loads(pickle.dumps(estimator)), estimator)
    first, *others = (copy.fit(*curve[:2]).predict(GRID) for copy in copies)
    np.testing.assert_array_equal(others, [first, first])
    assert estimator.model_.network.count_params() == size
    estimator.set_params(random_state=1)
    assert not np.allclose(estimator.fit(*curve[:2]).predict(GRID), first)
    assert not own.built


def test_a_built_unregistered_network_keeps_its_weights_and_pickles_once_fitted(curve):
    own = Wide()
    own(GRID)
    estimator = ARTLRegressor(own, strength=0, keep=1, epochs=0, standardize=False).fit(*curve[:2])
    assert estimator.model_.network.weights[0] is not own.weights[0]
    for same in (estimator, pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(same.predict(GRID), own(GRID)[:, 0], atol=1e-6)
