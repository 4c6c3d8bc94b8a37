"""The statistics over several environments of Agarwal et al. (2021), with their stratified bootstrap.

`scores` has an array for each environment, with one score per seed. Every environment has the same weight.
"""

from collections.abc import Sequence

import numpy as np

from decentralised_ppo.common.intervals import CONFIDENCE, Estimate

Scores = Sequence[np.ndarray]
RESAMPLE_COUNT = 5000
MIN_SEEDS = 3  # in every environment, for an interval


def _draw_weights(scores: Scores, rng: np.random.Generator) -> list[np.ndarray]:
    """Return each environment's seed weights [1 + RESAMPLE_COUNT, seeds]. Row 0 is the original sample."""
    uniform = [np.full(len(env_scores), 1 / len(env_scores)) for env_scores in scores]
    return [np.vstack([weights, rng.multinomial(len(weights), weights, RESAMPLE_COUNT) / len(weights)]) for weights in uniform]


def _make_estimate(values: np.ndarray, *samples: Scores) -> Estimate:
    """`values` holds a statistic of the original sample, and then of every resample."""
    low, high = map(float, np.quantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]))
    has_enough_seeds = all(len(env_scores) >= MIN_SEEDS for scores in samples for env_scores in scores)
    return Estimate(float(values[0]), low, high) if has_enough_seeds and high - low > 1e-12 else Estimate(float(values[0]))


def _pool_scores(scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Return all scores in ascending order, and their weights in the original sample and in every resample."""
    values = np.concatenate(scores)
    order = values.argsort()
    return values[order], np.hstack(_draw_weights(scores, np.random.default_rng(0)))[:, order] / len(scores)


def estimate_interquartile_mean(scores: Scores) -> Estimate:
    values, weights = _pool_scores(scores)
    trim = len(values) // 4 / len(values)
    trimmed_weights = np.diff(weights.cumsum(axis=1).clip(trim, 1 - trim), prepend=trim)
    return _make_estimate(trimmed_weights @ values / (1 - 2 * trim), scores)


def estimate_probability_of_improvement(scores: Scores, base_scores: Scores) -> Estimate:
    """Estimate the probability that a seed exceeds one of `base_scores` in a random environment. A tie counts as half."""
    rng = np.random.default_rng(0)
    per_env = zip(scores, base_scores, _draw_weights(scores, rng), _draw_weights(base_scores, rng))
    probabilities = [
        (weights @ ((np.sign(values[:, None] - base_values) + 1) / 2) * base_weights).sum(axis=1)
        for values, base_values, weights, base_weights in per_env
    ]
    return _make_estimate(np.mean(probabilities, axis=0), scores, base_scores)


def estimate_performance_profile(scores: Scores, thresholds: np.ndarray) -> list[Estimate]:
    """Estimate the fraction of runs that score above each of `thresholds`."""
    values, weights = _pool_scores(scores)
    return [_make_estimate(fractions, scores) for fractions in (weights @ (values[:, None] > thresholds)).T]
