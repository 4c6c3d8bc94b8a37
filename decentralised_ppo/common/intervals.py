"""The Student-t confidence interval of a mean."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

CONFIDENCE = 0.95
RELATIVE_TOLERANCE = 1e-12  # smaller differences are rounding errors


class Estimate(NamedTuple):
    """A value and its 95% interval. `low` and `high` are None where the data give no interval."""

    mean: float
    low: float | None = None
    high: float | None = None


def compute_t_quantile(degrees_of_freedom: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))


def compute_half_width(samples: np.ndarray) -> np.ndarray:
    """Return the half-width of the mean's interval over axis 0, which must hold at least two independent samples."""
    count = len(samples)
    return compute_t_quantile(count - 1) * samples.std(axis=0, ddof=1) / np.sqrt(count)


def compute_mean_interval(samples: ArrayLike) -> Estimate:
    """Return the mean of independent `samples`, with an interval unless their variance is zero."""
    values = np.asarray(samples, dtype=float)
    mean = float(values.mean())
    if np.ptp(values) <= RELATIVE_TOLERANCE * abs(mean):
        return Estimate(mean)
    half_width = float(compute_half_width(values))
    return Estimate(mean, mean - half_width, mean + half_width)
