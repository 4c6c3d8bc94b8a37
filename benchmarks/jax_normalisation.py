"""The peer's running means and standard deviations, for the tuned recipe."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class RunningMeanStd(NamedTuple):
    sample_count: Array  # []
    mean: Array  # [size]
    std: Array  # [size]


def make_running_stats(size: int) -> RunningMeanStd:
    return RunningMeanStd(jnp.zeros(()), jnp.zeros(size), jnp.ones(size))


def update_running_stats(stats: RunningMeanStd, samples: Array, min_update_rate: float) -> RunningMeanStd:
    """Update `stats` with `samples` [..., size], weighted by their fraction of all samples (`min_update_rate` or more)."""
    samples = samples.reshape(-1, len(stats.mean))
    sample_count = stats.sample_count + len(samples)
    rate, delta = jnp.maximum(len(samples) / sample_count, min_update_rate), samples.mean(0) - stats.mean
    variance = (1 - rate) * stats.std**2 + rate * samples.var(0) + rate * (1 - rate) * delta**2
    return RunningMeanStd(sample_count, stats.mean + rate * delta, jnp.maximum(jnp.sqrt(variance), 1e-4))


def normalise_obs(obs: Array, stats: RunningMeanStd) -> Array:
    return jnp.clip((obs - stats.mean) / stats.std, -10, 10)
