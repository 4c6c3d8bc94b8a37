"""Intervals and tests for means over matches. Matches that share a run are not independent, but runs are."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from decentralised_ppo.analysis.groups import group_by
from decentralised_ppo.analysis.statistics import compute_welch_test
from decentralised_ppo.common.intervals import RELATIVE_TOLERANCE, Estimate

RunKey = tuple[Hashable, int]  # a setting and a seed


def _compute_variance_of_mean(sample: np.ndarray) -> float:
    return float(sample.var(ddof=1)) / len(sample)


@dataclass
class Jackknife:
    """A statistic, and how it changes when each run is left out. Subtraction accounts for the runs that two of them share."""

    value: float
    changes: dict[RunKey, float]  # NaN if no match remains
    tolerance: float
    residuals: tuple[np.ndarray, ...] = ()  # further samples, whose means have the variance that `changes` miss

    @classmethod
    def from_matches(cls, matches: Mapping[tuple[RunKey, ...], float]) -> Jackknife:
        """The statistic is the mean of `matches`, whose keys list the runs that played."""
        values, changes = np.array(list(matches.values())), {}
        for run in dict.fromkeys(run for runs in matches for run in runs):
            remaining = values[[run not in runs for runs in matches]]
            changes[run] = remaining.mean() - values.mean() if len(remaining) else np.nan
        statistic = cls(float(values.mean()), changes, RELATIVE_TOLERANCE * abs(values).max())
        # If two conventions have equally many runs, no run changes the mean, although other seeds would. So the variance is
        # at least what it would be if each set of runs were independent of the others.
        set_means = np.array([np.mean([matches[runs] for runs in group]) for group in group_by(matches, frozenset).values()])
        samples = statistic.list_pseudo_values()
        if min(map(len, [set_means, *samples])) > 1:
            minimum = _compute_variance_of_mean(set_means)
            missing = minimum - sum(map(_compute_variance_of_mean, samples))
            if missing > RELATIVE_TOLERANCE * minimum > 0:
                statistic.residuals = (set_means * np.sqrt(missing / minimum),)
        return statistic

    def __sub__(self, other: Jackknife) -> Jackknife:
        changes = {run: self.changes.get(run, 0) - other.changes.get(run, 0) for run in self.changes | other.changes}
        return Jackknife(self.value - other.value, changes, self.tolerance + other.tolerance, self.residuals + other.residuals)

    def list_pseudo_values(self) -> list[np.ndarray]:
        """Each setting's runs are one sample."""
        samples = group_by(self.changes, lambda run: run[0]).values()
        return [(len(runs) - 1) * np.array([self.changes[run] for run in runs]) for runs in samples]

    def compute_test(self) -> tuple[Estimate, float | None]:
        """Return the value with its interval, and the p-value of its being 0."""
        return compute_welch_test(self.value, [*self.list_pseudo_values(), *self.residuals], self.tolerance)
