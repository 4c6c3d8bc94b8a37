"""Estimating a run's disk usage from its real networks and a few episodes of a random policy."""

import io
from typing import Any

import numpy as np
import torch

PARAMETER_BYTES = 12  # a float32 weight and Adam's two moments
OBJECT_GRAPH_BYTES = 80_000  # for each agent, the rest of a stock checkpoint
CELL_BYTES = 11  # a number in a CSV file
SCALAR_BYTES = 37  # a tagged number in a TensorBoard file
PPO_METRIC_COUNT, BASELINE_METRIC_COUNT = 17, 7  # about how many an update logs for each agent
MIN_EPISODES, MAX_STEPS = 5, 2000


def estimate_episodes_per_timestep(team: Any) -> float:
    rng, step, step_count, episode_count = np.random.default_rng(0), team.step, 0, 0
    env_count = len(step.done)
    while episode_count < max(MIN_EPISODES, env_count) and step_count < MAX_STEPS:
        masks = step.masks or [np.ones((env_count, actions)) for actions in team.games.num_actions]
        actions = [(rng.random(mask.shape) * np.asarray(mask)).argmax(1) for mask in masks]
        step = team.games.step(torch.as_tensor(np.stack(actions, 1)))
        step_count, episode_count = step_count + 1, episode_count + int(step.done.sum())
    return episode_count / (step_count * env_count)


def estimate_file_sizes(team: Any, is_baseline: bool) -> dict[str, float]:
    """Return the bytes of a checkpoint, of a snapshot and of one update's logs."""
    weights = team.networks.parameters() if is_baseline else [each for agent in team.agents for each in agent.parameters]
    torch.save(team.snapshot(), snapshot := io.BytesIO())
    agent_count = len(team.games.agents)
    metric_bytes = (CELL_BYTES + SCALAR_BYTES) * (BASELINE_METRIC_COUNT if is_baseline else PPO_METRIC_COUNT) * agent_count
    episode_bytes = CELL_BYTES * (1 + 2 * agent_count) * team.args.batch_size * estimate_episodes_per_timestep(team)
    checkpoint = PARAMETER_BYTES * sum(weight.numel() for weight in weights) + OBJECT_GRAPH_BYTES * agent_count
    return {"checkpoint": checkpoint, "snapshot": len(snapshot.getvalue()), "update": metric_bytes + episode_bytes}
