"""Estimates and significance tests within one environment. Every sample holds one value per seed."""

from collections.abc import Callable, Sequence
from math import comb

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from decentralised_ppo.common.intervals import (
    CONFIDENCE,
    RELATIVE_TOLERANCE,
    Estimate,
    compute_mean_interval,
    compute_t_quantile,
)

SIGNIFICANCE_LEVEL = 0.05
MIN_BOOTSTRAP_SEEDS = 10
RESAMPLE_COUNT = 2000


def estimate_mean(sample: ArrayLike) -> Estimate | None:
    return compute_mean_interval(sample) if np.size(sample) else None


def compute_contrast(samples: Sequence[np.ndarray], weights: Sequence[float]) -> tuple[Estimate, float | None]:
    """Return a weighted sum of two independent means, and its two-sided p-value. Weights 1 and −1 give Welch's test."""
    terms = [weight * sample for weight, sample in zip(weights, samples)]
    tolerance = RELATIVE_TOLERANCE * max(abs(term).max() for term in terms)
    return compute_welch_test(float(sum(term.mean() for term in terms)), terms, tolerance)


def compute_welch_test(value: float, samples: Sequence[np.ndarray], tolerance: float) -> tuple[Estimate, float | None]:
    """Return the interval and the p-value of `value`, whose variance is that of the sum of independent `samples`' means."""
    counts = np.array([len(sample) for sample in samples])
    if counts.min() < 2 or any(np.isnan(sample).any() for sample in samples):
        return Estimate(value), None
    variances = np.array([sample.var(ddof=1) for sample in samples]) / counts
    standard_error = float(np.sqrt(variances.sum()))
    if standard_error <= tolerance:  # t is undefined, so use the exact permutation test
        exact_p = 2 / comb(int(np.sort(counts)[:2].sum()), int(counts.min()))
        return Estimate(value), 1.0 if abs(value) <= tolerance else min(1, exact_p)
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()  # Welch-Satterthwaite
    half_width = compute_t_quantile(degrees_of_freedom) * standard_error
    p = float(2 * stats.t.sf(abs(value) / standard_error, degrees_of_freedom))
    return Estimate(value, value - half_width, value + half_width), p


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted.tolist()


def estimate_improvement(sample: np.ndarray, base: np.ndarray) -> Estimate | None:
    """Return the gain of `sample` over `base`, in percent of the magnitude of base's mean, or None if that is 0."""
    magnitude = abs(base.mean())
    if magnitude == 0:
        return None
    # The delta method: base's variance enters through the denominator as well as the difference.
    linearised, _ = compute_contrast([sample, base], [100 / magnitude, -100 * sample.mean() / (base.mean() * magnitude)])
    value = float(100 * (sample.mean() - base.mean()) / magnitude)
    if linearised.high is None:
        return Estimate(value)
    half_width = linearised.high - linearised.mean
    return Estimate(value, value - half_width, value + half_width)


def _bootstrap_statistic(statistic: Callable[..., np.ndarray], *samples: np.ndarray) -> Estimate:
    value = float(statistic(*samples, axis=-1))
    count = min(map(len, samples))
    if count < MIN_BOOTSTRAP_SEEDS:
        return Estimate(value)
    # Percentile intervals are too narrow for small samples, so they are widened as Student's t widens a normal interval.
    level = 1 - 2 * stats.norm.sf(compute_t_quantile(count - 1) * np.sqrt(count / (count - 1)))
    result = stats.bootstrap(samples, statistic, n_resamples=RESAMPLE_COUNT, confidence_level=level, method="percentile", rng=0)
    low, high = map(float, result.confidence_interval)
    return Estimate(value, low, high) if low < high else Estimate(value)


def estimate_interquartile_mean(sample: np.ndarray) -> Estimate:
    return _bootstrap_statistic(lambda values, axis: stats.trim_mean(values, 0.25, axis=axis), sample)


def estimate_probability_of_improvement(sample: np.ndarray, base: np.ndarray) -> Estimate:
    """Estimate the probability that a seed of `sample` exceeds a seed of `base`. A tie counts as half."""

    def compute_win_rate(values: np.ndarray, base_values: np.ndarray, axis: int) -> np.ndarray:  # SciPy passes axis=-1
        return (np.sign(values[..., :, None] - base_values[..., None, :]).mean(axis=(-2, -1)) + 1) / 2

    estimate = _bootstrap_statistic(compute_win_rate, sample, base)
    pair_count = min(len(sample), len(base))
    if estimate.mean in (0, 1) and pair_count >= MIN_BOOTSTRAP_SEEDS:
        # The bootstrap distribution is degenerate, so use the Clopper-Pearson bound for `pair_count` independent pairs.
        bound = ((1 - CONFIDENCE) / 2) ** (1 / pair_count)
        return Estimate(1, bound, 1) if estimate.mean else Estimate(0, 0, 1 - bound)
    return estimate
