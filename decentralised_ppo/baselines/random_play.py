"""Statistics of an environment under a uniformly random policy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from decentralised_ppo.baselines.networks import by_agent
from decentralised_ppo.baselines.play import ObservationBuilder
from decentralised_ppo.games import Games, Step
from decentralised_ppo.training import gumbel, masked

MIN_STEPS_PER_ENV, MIN_TIMESTEPS = 100, 2000


class RandomPlay(NamedTuple):
    frames: Tensor  # [T, B, A, features]
    global_states: Tensor  # [T, B, S]
    rewards: Tensor  # [T, B, A], like the next two
    present: Tensor
    alive: Tensor
    done: Tensor  # [T, B]

    def estimate_value(self, gamma: float) -> Tensor:
        """Return the constant value [A] at which each agent's mean TD error is zero."""
        return by_agent(self.rewards, self.present) / by_agent(1 - gamma * self.alive, self.present).clamp(min=1e-3)


def collect_random_play(args: Any, envs: Games, sight: ObservationBuilder, step: Step) -> RandomPlay:
    """Step `envs` onwards from `step` with random actions. The caller must reset them afterwards."""
    generator, device, rows = torch.Generator().manual_seed(args.seed), step.keep.device, []
    for _ in range(max(args.episode_steps, MIN_STEPS_PER_ENV, MIN_TIMESTEPS // args.num_envs)):
        masks, frames, present = sight.get_masks(step), sight.stack_agents(step.frames), sight.get_present(step)
        step = envs.step(masked(gumbel(masks.shape, generator).to(device), masks).argmax(-1)).to(device)
        alive = sight.keep(step) if step.cut is None else sight.keep(step) | step.cut
        global_state = step.state if args.global_state else step.score[:, :0]
        rows.append((frames, global_state, args.compute_rewards(step.score), present, alive, step.done))
    return RandomPlay(*map(torch.stack, zip(*rows)))
