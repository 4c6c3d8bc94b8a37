"""Reduce a run of any length to scalar metrics and downsampled curves."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from decentralised_ppo.analysis import sides
from decentralised_ppo.analysis.csv_logs import INFO_PREFIX, Columns, split_column_name
from decentralised_ppo.common.final_episodes import count_final_episodes
from decentralised_ppo.common.intervals import compute_half_width

CURVE_POINTS = 300
MAX_ALPHA = 0.1
MAX_SIDE_CURVES = 4
REWARD_KINDS = ("return", "score")

Curve = tuple[np.ndarray, np.ndarray]  # x, y


@dataclass
class Metrics:
    values: dict[str, float] = field(default_factory=dict)
    curves: dict[tuple[str, str], Curve] = field(default_factory=dict)  # by metric and axis, "episode" or "timestep"
    update_metric_names: list[str] = field(default_factory=list)  # those from updates.csv
    info_names: list[str] = field(default_factory=list)  # the environment's own, from episodes.csv
    side_correlation: float = 0.0  # from `sides.compute_min_correlation`


def compute_ewma(values: np.ndarray, alpha: float) -> np.ndarray:
    """Return the exponentially weighted moving average of the dissertation's Equation 5.1. NaN is skipped."""
    return pd.Series(values).ewm(alpha=alpha, ignore_na=True).mean().to_numpy()


def resolve_alpha(episode_count: int, alpha: float | None) -> float:
    return alpha or min(MAX_ALPHA, 80 / episode_count)


def sum_over_agents(episodes: Columns, kind: str, agents: Sequence[str]) -> np.ndarray:
    return sum((episodes[f"{kind}_{agent}"] for agent in agents[1:]), episodes[f"{kind}_{agents[0]}"])


def choose_reward_kind(metric: str | None, settings: Iterable[Mapping[str, Any]]) -> str:
    """Unless --metric chooses, use the score if any of `settings` adds a shaped reward to the return."""
    if metric in REWARD_KINDS:
        return metric
    return "score" if any(each.get("shaping_timesteps") for each in settings) else "return"


def compute_checksums(*tables: Columns) -> tuple[int, ...]:
    return tuple(zlib.crc32(np.ascontiguousarray(column).data) for table in tables for column in table.values())


def compute_metrics(
    episodes: Columns, updates: Columns, agents: list[str], alpha: float | None, force_sides: bool, reward_kind: str
) -> Metrics:
    """`force_sides` is true if --sides names the environment. Distances and sides are computed from `reward_kind`."""
    steps = episodes["step"]
    count = len(steps)
    final_count = count_final_episodes(count)
    series = {kind: sum_over_agents(episodes, kind, agents) for kind in REWARD_KINDS} | {"length": episodes["length"]}
    metrics = Metrics({"episodes": count, "timesteps": steps[-1]})
    values, curves = metrics.values, metrics.curves
    if len(agents) > 1:
        series["distance"] = episodes[f"{reward_kind}_{agents[0]}"] - episodes[f"{reward_kind}_{agents[1]}"]
        values["late_distance"] = series["distance"][-max(1, count // 10) :].mean()
    if force_sides or sides.may_have_sides(agents):
        candidates = sides.get_candidate_sides(agents).items()
        by_side = {f"{reward_kind}_{side}": sum_over_agents(episodes, reward_kind, members) for side, members in candidates}
        values |= {f"final_{name}": raw[-final_count:].mean() for name, raw in by_side.items()}
        names = list(by_side)
        series |= {name: by_side[name] for name in (names if len(names) <= MAX_SIDE_CURVES else (names[0], names[-1]))}
        if len(sides.group_by_role(agents)) > 1:
            metrics.side_correlation = sides.compute_min_correlation(list(by_side.values()))
    metrics.info_names = [name for name in episodes if name.startswith(INFO_PREFIX) and np.isfinite(episodes[name]).any()]
    series |= {name: episodes[name] for name in metrics.info_names}

    indices = np.linspace(0, count - 1, min(count, CURVE_POINTS)).round().astype(int)
    for name, raw in series.items():
        values[f"final_{name}"], values[f"mean_{name}"] = (pd.Series(part).mean() for part in (raw[-final_count:], raw))
        smoothed = compute_ewma(raw, resolve_alpha(count, alpha))
        if len(kept := indices[~np.isnan(smoothed[indices])]):  # an `info` key may first appear late
            curves[name, "episode"], curves[name, "timestep"] = (kept + 1, smoothed[kept]), (steps[kept], smoothed[kept])
    for name in (f"{kind}_{agent}" for kind in REWARD_KINDS for agent in agents):
        values[f"final_{name}"] = episodes[name][-final_count:].mean()
    if updates:
        _add_update_metrics(metrics, updates, agents, steps[-final_count])
    return metrics


def _compute_bin_means(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Average `rows` over the bins that begin at `starts`. NaN marks a missing value, and is skipped."""
    present = ~np.isnan(rows)
    return np.add.reduceat(np.where(present, rows, 0), starts) / np.add.reduceat(present, starts, dtype=int)


def _add_update_metrics(metrics: Metrics, updates: Columns, agents: list[str], final_step: float) -> None:
    by_metric: dict[str, Columns] = {}
    for column in (column for column in updates if column not in ("step", "seconds")):
        name, agent = split_column_name(column, agents)
        if f"final_{name}" in metrics.values or f"final_{column}" in metrics.values:  # an edited script may log "return"
            name = f"logged_{name}"
        by_metric.setdefault(name, {})[f"{name}_{agent}" if agent else name] = updates[column]
    if not by_metric:
        return
    columns: Columns = {}
    for name, per_agent in by_metric.items():
        columns |= {name: _compute_bin_means(np.array(list(per_agent.values())), np.array([0]))[0]} | per_agent
    metrics.update_metric_names = list(by_metric)
    rows = np.column_stack(list(columns.values()))  # [updates, columns]
    steps = updates["step"]
    final_start = min(int(np.searchsorted(steps, final_step)), len(steps) - 1)  # the first update with a final episode
    starts = np.linspace(0, len(steps), min(len(steps), CURVE_POINTS), endpoint=False).astype(int)
    end_steps = steps[np.append(starts[1:], len(steps)) - 1]
    final_values = _compute_bin_means(rows, np.array([final_start]))[0]
    for name, final_value, curve in zip(columns, final_values, _compute_bin_means(rows, starts).T):
        metrics.values[f"final_{name}"] = final_value
        if (finite := np.isfinite(curve)).any():
            metrics.curves[name, "timestep"] = (end_steps, curve) if finite.all() else (end_steps[finite], curve[finite])


def compute_mean_curve(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return x, the mean over seeds and its interval's half-width, on the range of x that all `curves` cover."""
    grid = np.unique(min((x for x, _ in curves), key=lambda x: x[-1]))
    grid = grid[grid >= max(x[0] for x, _ in curves)]
    values = np.array([np.interp(grid, x, y) for x, y in curves]).round(9)  # or the y-axis would scale to rounding errors
    return grid, values.mean(axis=0), compute_half_width(values) if len(curves) > 1 else np.full(len(grid), np.nan)


class ConvergenceCurve:
    """The lightly smoothed mean over seeds, at full resolution. Only its 90th percentile and its running maxima are stored."""

    def __init__(self, episode_means: np.ndarray, alpha: float | None) -> None:
        self.alpha = min(MAX_ALPHA, 25 * resolve_alpha(len(episode_means), alpha))
        values = compute_ewma(episode_means, self.alpha)
        self.percentile_90 = float(np.percentile(values, 90))
        # The average starts from a single episode, so a warm-up is skipped: one outlier must not reach the target.
        start = min(round(1 / self.alpha), len(values)) - 1
        self.maxima, indices = np.unique(np.maximum.accumulate(values[start:]), return_index=True)
        self.times = np.append(100 * (start + indices + 1) / len(values), np.inf)

    def compute_time_to_target(self, target: float) -> float:
        """Return the percentage of episodes played when the curve first reaches `target`, or infinity if it never does."""
        return float(self.times[self.maxima.searchsorted(target - 1e-9 * abs(target))])  # a plateau reaches its own level
