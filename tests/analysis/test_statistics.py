"""Each statistic against a value computed by hand or by SciPy, and each interval's coverage on simulated seeds."""

import numpy as np
import pytest
from scipy import stats

from decentralised_ppo.analysis.metrics import ConvergenceCurve, compute_ewma, compute_mean_curve, resolve_alpha
from decentralised_ppo.analysis.statistics import (
    apply_holm_correction,
    compute_contrast,
    estimate_improvement,
    estimate_interquartile_mean,
    estimate_probability_of_improvement,
)
from decentralised_ppo.common.intervals import compute_mean_interval

A, B = np.array([-12.0, -15.5, -9.0, -11.0, -14.0]), np.array([-20.0, -16.0, -27.0])


def test_mean_interval():
    assert compute_mean_interval([1, 2, 3]) == pytest.approx((2, 2 - 4.302653 / 3**0.5, 2 + 4.302653 / 3**0.5))
    assert compute_mean_interval(A)[1:] == pytest.approx(stats.ttest_1samp(A, 0).confidence_interval())
    assert compute_mean_interval([-7]) == (-7, None, None)


def test_contrast_is_welchs_test():
    expected = stats.ttest_ind(A, B, equal_var=False)
    estimate, p = compute_contrast([A, B], [1, -1])
    assert (*estimate, p) == pytest.approx((8.7, *expected.confidence_interval(), expected.pvalue))
    assert compute_contrast([A, B[:1]], [1, -1]) == ((pytest.approx(7.7), None, None), None)


@pytest.mark.filterwarnings("error")
def test_one_constant_sample_gives_the_one_sample_test():
    expected = stats.ttest_1samp(A, -20.1).pvalue
    constant = np.full(3, -20.1)
    assert [compute_contrast(pair, [1, -1])[1] for pair in ([A, constant], [constant, A])] == pytest.approx([expected] * 2)


def test_constant_samples_differ_only_beyond_rounding():
    assert compute_contrast([np.full(3, 0.1 + 0.2), np.full(4, 0.3)], [1, -1])[1] == 1
    assert compute_contrast([np.zeros(3), np.zeros(3)], [1, -1])[1] == 1


@pytest.mark.parametrize("counts", [(2, 2), (3, 3), (2, 4), (5, 5)])
def test_seeds_with_equal_values_get_the_exact_test_and_no_interval(counts):
    ones, zeros = np.ones(counts[0]), np.zeros(counts[1])
    exact = stats.permutation_test((ones, zeros), lambda a, b: a.mean() - b.mean(), n_resamples=np.inf).pvalue
    assert compute_contrast([ones, zeros], [1, -1]) == ((1, None, None), pytest.approx(exact))
    assert compute_mean_interval(ones) == (1, None, None)
    assert estimate_improvement(2 * ones, zeros + 1) == (100, None, None)


def test_winning_every_pair_still_has_an_interval():
    values = np.arange(10.0)
    bound = stats.binomtest(10, 10).proportion_ci().low
    assert estimate_probability_of_improvement(values + 10, values) == pytest.approx((1, bound, 1))
    assert estimate_probability_of_improvement(values, values + 10) == pytest.approx((0, 0, 1 - bound))
    assert estimate_interquartile_mean(np.ones(10)) == (1, None, None)


def test_holm():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.005]) == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert apply_holm_correction([0.6, 0.7]) == [1, 1]
    assert apply_holm_correction([]) == []


@pytest.mark.parametrize(("sample", "base", "percent"), [(-15, -20, 25), (-30, -20, -50), (30, 20, 50), (10, -20, 150)])
def test_improvement_keeps_its_sign(sample, base, percent):
    assert estimate_improvement(np.array([sample]), np.array([base])) == (percent, None, None)


def test_no_improvement_over_zero():
    assert estimate_improvement(A, np.array([-1.0, 1.0])) is None


def test_interquartile_mean_and_probability_of_improvement():
    assert estimate_interquartile_mean(np.array([-100.0, -4, -3, -2, 1, 5, 6, 900])) == (0.25, None, None)
    # Of six pairs, 3 > 2 wins, 5 wins twice, and 2 = 2 and 3 = 3 tie.
    assert estimate_probability_of_improvement(np.array([2.0, 3, 5]), np.array([2.0, 3])) == (pytest.approx(4 / 6), None, None)


def test_bootstrap_intervals_start_at_ten_seeds_and_repeat():
    values = np.arange(10.0)
    assert estimate_interquartile_mean(values[:9]).low is None
    assert estimate_probability_of_improvement(values, values[:9]).low is None
    assert estimate_interquartile_mean(values).low < 4.5 < estimate_interquartile_mean(values).high
    assert estimate_interquartile_mean(values) == estimate_interquartile_mean(values)


def test_ewma_is_equation_5_1():
    assert compute_ewma(np.array([4.0, -2, 8]), 0.5) == pytest.approx([4, (-2 + 2) / 1.5, (8 - 1 + 1) / 1.75])
    values = np.random.default_rng(0).normal(-20, 5, 5000)
    for alpha in (7.997e-5, 0.1, 1):
        weights = (1 - alpha) ** np.arange(5000)[::-1]
        assert compute_ewma(values, alpha)[-1] == pytest.approx(np.average(values, weights=weights))


def test_default_smoothing():
    assert [resolve_alpha(10**6, None), resolve_alpha(100, None), resolve_alpha(100, 0.5)] == [8e-5, 0.1, 0.5]
    assert ConvergenceCurve(np.zeros(10**5), None).alpha == pytest.approx(0.02)


def test_time_to_90():
    base = ConvergenceCurve(np.linspace(-1000, -1, 1000), None)  # α is 0.1, so the curve trails the ramp by 9
    assert base.percentile_90 == pytest.approx(-109.9)
    # After k episodes at 0 the curve is −200 × 0.9^k, which first passes −109.9 at k = 6.
    assert ConvergenceCurve(np.repeat([-200.0, 0], [300, 200]), None).compute_time_to_target(-109.9) == pytest.approx(
        100 * 306 / 500
    )
    assert (
        ConvergenceCurve(np.r_[0, np.full(499, -200.0)], None).compute_time_to_target(-109.9) == np.inf
    )  # despite an outlier at the start


def test_mean_curve_spans_the_range_common_to_all_seeds():
    x, mean, half_width = compute_mean_curve(
        [(np.array([0, 10, 40]), np.array([0, 10, 40])), (np.array([5, 20]), np.array([-5, -20]))]
    )
    assert (list(x), list(mean)) == ([5, 20], [0, 0])
    assert half_width == pytest.approx([12.7062 * 5, 12.7062 * 20], rel=1e-5)
    assert np.isnan(compute_mean_curve([(x, mean)])[2]).all()


# The sample's seeds are N(−15, 2²) and base's N(−17, 3²). Each entry: the interval, its true value, seeds, trials.
COVERAGE = {
    "mean of 2": (lambda sample, base: compute_mean_interval(sample), -15, 2, 2000),
    "mean of 5": (lambda sample, base: compute_mean_interval(sample), -15, 5, 2000),
    "mean of 20": (lambda sample, base: compute_mean_interval(sample), -15, 20, 2000),
    "difference": (lambda sample, base: compute_contrast([sample, base], [1, -1])[0], 2, 5, 2000),
    "gain": (estimate_improvement, 200 / 17, 5, 2000),
    "IQM": (lambda sample, base: estimate_interquartile_mean(sample), -15, 10, 500),
    "probability": (estimate_probability_of_improvement, stats.norm.cdf(2 / 13**0.5), 10, 500),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "probability")) for name in COVERAGE]
)
def test_intervals_have_95_percent_coverage(name):
    estimate, true_value, seeds, trials = COVERAGE[name]
    rng = np.random.default_rng(1)
    intervals = [estimate(rng.normal(-15, 2, seeds), rng.normal(-17, 3, seeds)) for _ in range(trials)]
    coverage = np.mean([low <= true_value <= high for _, low, high in intervals])
    assert coverage == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / trials) ** 0.5)
