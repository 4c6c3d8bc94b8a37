"""The statistics of Agarwal et al., against their own library and on a study.

The expected values are the output of rliable 1.2.0 on SCORES.T and BASE_SCORES.T, after np.random.seed(0):

    get_interval_estimates({"a": scores}, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=20000)
    get_interval_estimates({"ab": (scores, base_scores)}, metrics.probability_of_improvement, reps=3000)
    create_performance_profile({"a": scores}, np.array([0.3, 0.5, 0.7]), reps=5000)
"""

import numpy as np
import pytest
from scipy import stats
from synthetic_runs import BASE, RECO, load_envs, write_match, write_seeds

from decentralised_ppo.analysis import aggregate_statistics
from decentralised_ppo.analysis.across_envs import compare_across_envs
from decentralised_ppo.report.across_envs import make_aggregate_plots
from decentralised_ppo.report.style import COLOURS

SCORES = np.array(
    [
        [0.52, 0.52, 0.7, 0.31, 0.15, 0.39, 0.56],
        [0.68, 0.62, 0.84, 0.61, 0.67, 0.62, 0.86],
        [0.5, 0.45, 0.29, 0.41, 0.21, 0.35, 0.38],
    ]
)
BASE_SCORES = np.array(
    [
        [0.6, 0.54, 0.26, 0.25, 0.48, 0.3, 0.62],
        [0.4, 0.51, 0.43, 0.47, 0.53, 0.48, 0.31],
        [0.5, 0.34, 0.48, 0.43, 0.5, 0.57, 0.68],
    ]
)


def assert_estimate_matches(estimate, value, low, high, tolerance):
    """The values must be equal. The intervals use different random numbers."""
    assert estimate.mean == pytest.approx(value, abs=1e-8)
    assert estimate[1:] == pytest.approx((low, high), abs=tolerance)


def test_against_rliable():
    assert_estimate_matches(aggregate_statistics.estimate_interquartile_mean(SCORES), 0.50727273, 0.44636364, 0.56090909, 0.004)
    assert_estimate_matches(
        aggregate_statistics.estimate_probability_of_improvement(SCORES, BASE_SCORES), 0.57142857, 0.44217687, 0.70408163, 0.011
    )
    profile = [(0.85714286, 0.71428571, 1), (0.52380952, 0.38095238, 0.61904762), (0.0952381, 0, 0.19047619)]
    for estimate, expected in zip(
        aggregate_statistics.estimate_performance_profile(SCORES, np.array([0.3, 0.5, 0.7])), profile, strict=True
    ):
        assert_estimate_matches(estimate, *expected, 1e-8)


def test_an_env_with_more_seeds_has_the_same_weight():
    scores = [np.zeros(2), np.ones(10)]
    assert aggregate_statistics.estimate_interquartile_mean(scores) == (pytest.approx(0.5), None, None)
    assert aggregate_statistics.estimate_performance_profile(scores, np.array([0.5]))[0].mean == pytest.approx(0.5)


def test_scores_are_normalised_in_each_cooperative_env(tmp_path):
    write_seeds(tmp_path, [-30, -20], env_id="one")
    write_seeds(tmp_path, [-25, -10], [RECO], env_id="one")
    write_match(tmp_path, BASE, BASE, [1, 2], env_id="duel")
    write_match(tmp_path, RECO, RECO, [1, 2], env_id="duel")
    assert compare_across_envs(load_envs(tmp_path)[0]) is None
    write_seeds(tmp_path, [0, 100], env_id="two")
    write_seeds(tmp_path, [400, 1000], [("reco", 0.5, 2)], env_id="two")  # tuned for this environment
    for xi in (1, 2):  # an environment with several settings of RECO is excluded
        write_seeds(tmp_path, [0, 1], [("reco", xi, 2)], env_id="three")
    result = compare_across_envs(load_envs(tmp_path)[0])
    base, reco = result.methods
    assert (reco.name, np.array(reco.scores).tolist()) == ("RECO", [[0.25, 1], [0.4, 1]])
    assert base.iqm.mean == pytest.approx(stats.trim_mean([0, 0.5, 0, 0.1], 0.25))
    assert (base.probability_of_improvement, reco.probability_of_improvement.mean) == (None, (0.75 + 1) / 2)
    summary, profiles = (plot.draw(None) for plot in make_aggregate_plots(result, COLOURS))
    assert [line.get_xdata()[0] for line in summary.axes[1].lines if line.get_marker() == "o"] == [0.875]
    assert profiles.axes[0].lines[1].get_ydata()[[0, 15, 25, 50]] == pytest.approx([1, 0.75, 0.5, 0])


def measure_coverage(seed_count, study_count):
    """Simulate five environments with N(0, 1) scores, so that the true IQM is 0 and the true probability is 0.5."""
    samples = np.random.default_rng(0).normal(size=(study_count, 2, 5, seed_count))
    iqms = [aggregate_statistics.estimate_interquartile_mean(scores) for scores, _ in samples]
    probabilities = [aggregate_statistics.estimate_probability_of_improvement(*pair) for pair in samples]
    return np.mean([low <= 0 <= high for _, low, high in iqms]), np.mean([low <= 0.5 <= high for _, low, high in probabilities])


@pytest.mark.slow
def test_interval_coverage_with_ten_seeds(monkeypatch):
    monkeypatch.setattr(aggregate_statistics, "RESAMPLE_COUNT", 300)
    assert measure_coverage(10, 300) == pytest.approx((0.95, 0.95), abs=0.04)
