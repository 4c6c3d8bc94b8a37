"""Observations for environments in which an agent may wait for its turn, or get a reward after it has left.

Every baseline learns from joint timesteps, so an inactive agent stays in the rollout until the episode ends, with one legal
action that the environment ignores. Its input repeats the observation and action of its last move. Its value while waiting is
then the remaining return of that move, and ordinary TD backups credit each reward to the move.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from decentralised_ppo.baselines.flags import BaselineArgs
from decentralised_ppo.baselines.networks import one_hot
from decentralised_ppo.baselines.play import ObservationBuilder
from decentralised_ppo.games import Step


class TurnObservationBuilder(ObservationBuilder):
    """Inserts two features after the frames: a flag that is 1 while the agent waits, and its one-hot last action."""

    def __init__(self, args: BaselineArgs, step: Step, num_actions: Sequence[int], recalls: str) -> None:
        super().__init__(args, step, num_actions, recalls)
        self.waiting_mask = torch.arange(max(num_actions), device=self.legal_actions.device) == 0  # [K]
        self.input_size += 1 + max(num_actions)

    def get_present(self, step: Step) -> Tensor:
        return torch.ones_like(step.present)

    def keep(self, step: Step) -> Tensor:
        continues = ~step.done[:, None].expand_as(step.keep)
        return continues if step.cut is None else continues & ~step.cut

    def get_masks(self, step: Step) -> Tensor:
        return torch.where(step.present[..., None], super().get_masks(step), self.waiting_mask)

    def build_obs(self, obs: Tensor, actions: Tensor, frames: Tensor, keep: Tensor, moving: Tensor) -> Tensor:
        seen, action_count = self.seen, len(self.waiting_mask)
        was_waiting = obs[..., seen] > 0  # [..., A]
        active_obs = super().build_obs(obs, actions * ~was_waiting, frames, keep, moving)  # a waiting agent's action is ignored
        last_action = torch.where(
            was_waiting[..., None], obs[..., seen + 1 : seen + 1 + action_count], one_hot(actions, action_count)
        )
        is_waiting, keep = ~moving[..., None], keep[..., None]
        latest_frames = torch.where(is_waiting, obs[..., :seen] * keep, active_obs[..., :seen])
        return torch.cat([latest_frames, is_waiting, last_action * (is_waiting & keep), active_obs[..., seen:]], -1)
