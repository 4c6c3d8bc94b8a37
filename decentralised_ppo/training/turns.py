"""Environments in which an agent may wait, or be paid while others move. Shapes: T steps, N environments."""

from typing import Any

import torch
from torch import Tensor

from decentralised_ppo.common.tensors import overwrite


def get_step_tensors(buffer: Any) -> dict[str, Tensor]:
    """The buffer's tensors that have a row for each step of each environment, among them any that a copy has added."""
    num_steps, num_envs = buffer.present.shape
    tensors = {name: value for name, value in vars(buffer).items() if isinstance(value, Tensor)}
    return {
        name: value for name, value in tensors.items() if value.shape[:2] in ((num_steps, num_envs), (num_steps + 1, num_envs))
    }


def keep_own_moves(buffer: Any, moves_next: Tensor, unfinished: dict[str, Tensor]) -> None:
    """Rewrites a buffer that has a row for each step of the environments, to have a row for each of the agent's moves.

    A move gets all rewards until the agent's next move or the end of its episode. In each environment, the moves whose outcome
    is known come first, and `buffer.moves` counts them. The next row holds the agent's next observation, and the rest are not
    `present`. A move whose outcome is still open waits in `unfinished` for a later rollout. `moves_next` [N] is true where the
    agent is to move in the step after the last.
    """
    stored, (num_steps, num_envs) = get_step_tensors(buffer), buffer.present.shape
    env_indices = torch.arange(num_envs, device=moves_next.device)
    if unfinished:  # an agent that was still waiting did not move in the first step, so that row is free
        waiting = unfinished["waiting"] & buffer.keep[0]
        reward = buffer.rewards[0] + unfinished["rewards"]
        for name, row in (unfinished | {"rewards": reward}).items():
            if name in stored:
                overwrite(stored[name][0], row, waiting)

    moved = buffer.present > 0  # [T, N]
    latest = moved.cumsum(0) - 1  # the row that each step's latest move will have
    is_credited = (moved | buffer.keep[:-1]) & (
        latest >= 0
    )  # false between an episode's start and the agent's first move in it
    rewards = torch.zeros_like(buffer.rewards).scatter_add_(0, latest.clamp(min=0), buffer.rewards * is_credited)
    waiting = buffer.keep[-1] & ~moves_next & moved.any(0)
    if buffer.cuts is not None:
        step_indices, cut_envs, frames = (part[is_credited[buffer.cuts[:2]]] for part in buffer.cuts)
        buffer.cuts = (latest[step_indices, cut_envs], cut_envs, frames) if len(step_indices) else None

    if not moved.all():
        order = torch.cat([~moved, torch.zeros_like(moved[:1])]).to(torch.uint8).argsort(dim=0, stable=True)  # [T + 1, N]
        for tensor in stored.values():
            rows = order[: len(tensor)].clamp(max=len(tensor) - 1) * num_envs + env_indices
            tensor.copy_(tensor.flatten(0, 1).index_select(0, rows.flatten()).view_as(tensor))
    buffer.rewards.copy_(rewards)
    buffer.moves.copy_(moved.sum(0) - waiting.long())
    unfinished.update({name: tensor[buffer.moves.clamp(max=num_steps - 1), env_indices] for name, tensor in stored.items()})
    unfinished["waiting"] = waiting
    buffer.present.copy_(torch.arange(num_steps, device=env_indices.device)[:, None] < buffer.moves)
