"""An environment's own metrics: the numbers and flags in the last infos of an episode."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

MAX_METRIC_COUNT = 64
MAX_DEPTH = 4  # of nested dicts
UNNAMED_KEYS = ("__common__", "__all__", "final_info")  # their dicts hold metrics that need no prefix
# An environment that resets itself returns the next episode's observation, and may keep the last one in its info.
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
IGNORED_KEYS = ("action_mask", *FINAL_OBSERVATION_KEYS)


def to_number(value: Any, agent_count: int) -> float:
    """Return a number or a flag as a float, a sequence of one for each agent as its mean, and anything else as NaN."""
    if isinstance(value, (int, float, np.integer, np.floating, np.bool_)):
        return float(value) if not isinstance(value, int) or value.bit_length() < 128 else math.nan
    if hasattr(value, "shape") and hasattr(value, "tolist") and math.prod(value.shape) in (1, agent_count):
        return to_number(value.tolist(), agent_count)
    if isinstance(value, (list, tuple)) and len(value) in (1, agent_count):
        return sum(to_number(element, 1) for element in value) / len(value)
    return math.nan


def iterate_metrics(info: Mapping[Any, Any], agent_count: int, prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if key in IGNORED_KEYS:
            continue
        if not isinstance(value, Mapping):
            if math.isfinite(number := to_number(value, agent_count)):
                yield f"{prefix}{key}", number
        elif depth < MAX_DEPTH:
            yield from iterate_metrics(value, agent_count, prefix if key in UNNAMED_KEYS else f"{prefix}{key}_", depth + 1)


def flatten_info(info: Any, agent_count: int = 1) -> dict[str, float]:
    """Return the finite numbers in `info`. The keys of nested dicts are joined with underscores."""
    if not (isinstance(info, (dict, Mapping)) and info):
        return {}
    return dict(islice(iterate_metrics(info, agent_count, "", 1), MAX_METRIC_COUNT))


def average_metrics(by_agent: Sequence[dict[str, float]], shared: dict[str, float]) -> dict[str, float]:
    """Return the `shared` metrics, and the mean of each other key over the agents that have it."""
    keys = islice(dict.fromkeys(key for metrics in (shared, *by_agent) for key in metrics), MAX_METRIC_COUNT)
    return {
        key: shared[key] if key in shared else statistics.fmean(metrics[key] for metrics in by_agent if key in metrics)
        for key in keys
    }
