"""The model of noise and mistakes, given the true expected values."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from benchmarks.noise import CASES
from keras_artl.data.support import Support
from keras_artl.data.targets import TargetScale
from keras_artl.diagnostics.estimation import judge_of
from keras_artl.diagnostics.judge import Readings
from keras_artl.diagnostics.noise import FEATURES, LEVEL
from keras_artl.maths.mixture import Mixture
from keras_artl.maths.warp import LOGARITHM, Warp
from keras_artl.search.consensus import continuing
from keras_artl.search.scout import scout

NO_LUMPS = np.array([[0, 2.0, 1]] * 2)


def judged(y, expected=0.0, x=None, weight=None, bounds=None):
    rows = Readings(np.zeros((len(y), 1)) if x is None else x, y, expected + 0 * y, weight)
    judge = judge_of(rows, bounds)
    return judge, rows, judge.verdict(rows)


def drawn(name, seed=0):
    case, random = CASES[name], np.random.default_rng(seed)
    x = random.uniform(-2, 2, (case.rows, case.features))
    y, *others = (case.draw(x, random).astype(float) for _ in range(201))
    wrong = random.random(case.rows) < case.share
    y[wrong] = case.spoil(y[wrong], random) if case.spoil else 0
    return x, y, wrong, np.array(others)


@given(st.sampled_from([LOGARITHM, 0.5, 1.0]), st.floats(0.01, 100), st.floats(-1e4, 1e4))
def test_a_warp_is_yeo_johnsons_with_its_inverse_and_slope(power, knee, y):
    warp, y = Warp(3.0, knee, power, low=-500.0, high=900.0), np.array([y])
    if -500 < y < 900:
        u = (y - 3) / knee
        assert warp(y) == pytest.approx(np.sign(u) * special.boxcox1p(np.abs(u), power))
    assert warp.inverse(warp(y)) == pytest.approx(y, abs=1e-6)
    assert warp.slope(y) == pytest.approx((warp(y + 1e-6) - warp(y - 1e-6)) / 2e-6, rel=1e-3)
    np.testing.assert_allclose(warp.inverse(tf.constant(y / 1e3)), warp.inverse(y / 1e3))


@given(st.sampled_from([3.0, 15.0]), st.floats(-1, 1), st.floats(-8, 8))
def test_the_noise_has_a_density_whose_integral_is_its_cdf(tail, skew, u):
    law = Mixture(tail, skew, 0.0, NO_LUMPS)
    parts = ((-np.inf, min(u, 0)), (min(u, 0), u))
    area = sum(integrate.quad(lambda v: law.density(np.array(v)), *part)[0] for part in parts)
    assert law.cdf(np.array([u])) == pytest.approx(area, abs=1e-4)
    assert law.quantile(law.cdf(np.array([u / 2]))) == pytest.approx(u / 2, abs=0.01)
    even = Mixture(tail, 0.0, 0.0, NO_LUMPS).density(np.array(u))
    assert even == pytest.approx(stats.t(tail).pdf(u))


def test_the_residual_on_a_logarithmic_scale_leads_to_the_mean_and_not_the_median():
    y = np.random.default_rng(0).lognormal(3, 1, (2000, 1))
    targets = TargetScale(np.ones(1), np.full(1, 2.0), Warp.joined([Warp(0.0, 1.0, LOGARITHM)]))
    encoded, mean = (tf.constant(targets.encode(v), tf.float32) for v in (y, y.mean(0)))
    assert np.mean(targets.link().residuals(encoded, mean)) == pytest.approx(0, abs=1e-5)
    assert np.mean(encoded - mean) < -0.2


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda r: r.normal(size=500), "numbers"),
        (lambda r: r.poisson(0.4, 500), "whole numbers from 0"),
        (lambda r: r.lognormal(0, 2, 500), "numbers from 0"),
        (lambda r: np.round(r.normal(0, 1, 500) * 4) / 4, "steps of 0.25"),
        (lambda r: np.clip(r.normal(size=500), -1, 0.5), "numbers from -1 up to 0.5"),
        (lambda r: np.clip(np.round(r.normal(3, 2, 500)), 1, 5), "whole numbers from 1 up to 5"),
        (lambda r: np.where(r.random(500) < 0.2, 0, r.normal(size=500)), "numbers"),
        (lambda r: np.repeat(r.normal(size=250), 2), "numbers"),
    ],
)
def test_the_step_and_the_bounds_are_found(draw, words):
    assert Support.find(draw(np.random.default_rng(0)).astype(float), None).describe() == words


def test_a_known_sd_is_recovered_and_other_features_are_ignored():
    random = np.random.default_rng(0)
    x, expected = random.uniform(size=(5000, 4)), random.normal(size=5000)
    sd = np.exp(2 * x[:, 2] - 3)
    judge, rows, _ = judged(expected + random.normal(0, sd), expected, x)
    assert judge.noise.covariates.tolist() == [LEVEL, FEATURES + 2]
    assert np.abs(np.log(judge.sd(rows) / sd)).mean() < 0.07


@pytest.mark.parametrize(
    "law", [stats.norm(), stats.t(4), stats.skewnorm(5, -1.2, 1.6), stats.expon(-1)]
)
def test_the_tails_of_the_noise_are_not_outliers(law):
    assert np.mean(judged(law.rvs(2000, random_state=0))[2].probability > 0.5) < 0.005


def test_many_close_outliers_lower_the_cutoff_on_their_side():
    random = np.random.default_rng(0)
    verdict = judged(np.r_[random.normal(size=800), random.uniform(3.5, 8, 200)])[2]
    assert verdict.lower[0] < -3.5
    assert 2.5 <= verdict.upper[0] < 3.5


def test_a_fit_that_misses_every_row_alike_can_still_be_judged():
    y = np.random.default_rng(0).normal(size=100)
    judge, rows, verdict = judged(y, np.where(np.arange(100) < 60, 300.0, -1e5))
    assert np.isfinite([judge.sd(rows), *verdict]).all()


def test_a_reading_beside_a_ceiling_is_right_however_far_the_fit_overshoots_that():
    random = np.random.default_rng(0)
    level = random.uniform(0, 100, 500)
    judge = judged(np.minimum(level + random.normal(0, 0.5, 500), 100), level, bounds=(0, 100))[0]
    verdict = judge.verdict(Readings(np.zeros((2, 1)), np.array([99.8, 90]), np.full(2, 130.0)))
    assert (verdict.probability > 0.5).tolist() == [False, True]
    assert 90 < verdict.lower[0] < 99.8


def test_weights_that_are_precisions_set_the_noise_and_others_do_not():
    random = np.random.default_rng(0)
    counts = np.round(400 ** random.random(600))
    judge, _, verdict = judged(random.normal(0, counts**-0.5), weight=np.log(counts))
    assert np.mean(verdict.probability > 0.5) < 0.01
    assert judge.noise.slopes[1].sum() == pytest.approx(-np.log(400) / 2, rel=0.15)
    assert len(judged(random.normal(size=600), weight=np.log(counts))[0].noise.covariates) == 1


@pytest.mark.parametrize("name", CASES)
def test_flags_limits_and_intervals_suit_each_kind_of_noise(name):
    x, y, wrong, clean = drawn(name)
    judge, rows, verdict = judged(y, clean.mean(0), x)
    flagged = verdict.probability > 0.5
    assert flagged[wrong].sum() >= 0.95 * wrong.sum()
    assert flagged[~wrong].mean() <= 0.01
    assert np.mean(flagged != ((y < verdict.lower) | (y > verdict.upper))) < 0.003
    score = np.quantile([judge.exact_scores(rows._replace(y=fresh)) for fresh in clean[:9]], 0.9)
    lower, upper = judge.interval(x, rows.expected, 0.0, score)
    assert np.mean((lower <= clean + 1e-9) & (clean <= upper + 1e-9)) > 0.88


@pytest.mark.parametrize(
    "name", ["raised_45", "lowered_40", "four_decades", "mostly_zero", "costs"]
)
def test_the_scout_finds_the_mistakes_and_the_scale(name):
    x, y, wrong, _ = drawn(name)
    seen = scout(Readings(x, y, y), None, curved=True, seed=0)
    assert np.mean(seen.flagged != wrong) < 0.03
    if name != "costs":
        assert seen.warp.plain == (name != "four_decades")


def test_a_heavy_tail_on_a_logarithmic_scale_does_not_pass_huge_counts_as_noise():
    random = np.random.default_rng(0)
    mean = np.exp(random.normal(1.6, 0.4, 2000))
    clean = random.poisson(random.gamma(1.1, mean / 1.1)).astype(float)
    y = clean * np.r_[np.full(50, 10), np.full(50, 0.1), np.ones(1900)]
    y[100:150] = -999
    flagged = judged(y, mean)[2].probability > 0.5
    assert not flagged[y == clean].any()
    assert flagged[y > clean.max()].all()


@pytest.mark.parametrize("features", [1, 8])
def test_like_neighbours_vouch_for_rows_beside_a_jump_only_where_rows_are_dense(features):
    random = np.random.default_rng(0)
    x = random.random((400, features))
    x[:, 0] = np.linspace(0, 1, 400)
    smooth = np.sin(5 * x).sum(1)
    y = smooth + 2 * (x[:, 0] > 0.6) + random.normal(0, 0.05, 400)
    y[[100, 237]] += 5
    early = smooth + 2 * (x[:, 0] > 0.58)
    found = continuing(x, y, early, np.abs(y - early) > 1, np.full(400, 0.05))
    assert np.flatnonzero(found).tolist() == [232, 233, 234, 235, 236, 238, 239] * (features == 1)


def test_a_plateau_does_not_make_loose_neighbours_vouch_for_an_outage():
    random = np.random.default_rng(0)
    x = random.random((2000, 5))
    curve = np.clip(3 * x[:, 0] - 1.2, 0, 1)
    down = (x[:, 1] < 0.1) & (curve > 0.1)
    y = np.where(down, 0, curve + random.normal(0, 0.01, 2000) * (curve % 1 > 0))
    assert not continuing(x, y, curve, down, np.full(2000, 0.01)).any()


@pytest.mark.parametrize(("wrong", "flagged"), [(0.0, True), (-999.0, False)])
def test_a_zero_within_the_noises_tail_is_flagged_only_where_dropouts_are_common(wrong, flagged):
    random = np.random.default_rng(0)
    level = random.uniform(-5, 40, 3000)
    y = np.maximum(level + random.standard_t(4, 3000), 0)
    y[:300] = wrong
    judge = judged(y, level)[0]
    levels = np.array([1.0, 4.2])
    verdict = judge.verdict(Readings(np.zeros((2, 1)), np.zeros(2), levels))
    assert (verdict.probability > 0.5).tolist() == (verdict.lower > 0).tolist() == [False, flagged]
