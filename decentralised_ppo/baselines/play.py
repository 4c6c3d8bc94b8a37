"""A team's observations, its acting and the resulting rollout. Training and evaluation share this code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decentralised_ppo.baselines.flags import BaselineArgs
from decentralised_ppo.baselines.networks import mean_of_others, one_hot
from decentralised_ppo.common.hooks import has_hooks
from decentralised_ppo.games import Step
from decentralised_ppo.training import as_float, masked, stacked

MIN_STD = 0.05  # a feature that is constant in random play may vary later
ACTION_AVERAGE_RATE = 0.1  # the moving average of the other agents' actions spans about ten steps


class Rollout(NamedTuple):
    """T steps of B environments. Observations and action masks are padded to the largest agent's size."""

    obs: Tensor  # [T, B, A, D]
    masks: Tensor  # [T, B, A, K] bool: the legal actions
    actions: Tensor  # [T, B, A], like the four that follow
    rewards: Tensor
    present: Tensor  # bool: the agent acted, or waited for its turn
    keep: Tensor  # bool: its episode continues
    alive: Tensor  # bool: its episode continues or was truncated, so the value of next_obs is bootstrapped
    next_obs: Tensor  # [T, B, A, D]: after a truncation, the final observation; 0 where not alive
    next_masks: Tensor
    states: Tensor  # [T, B, A, H]: the policy's hidden state before each step
    global_state: Tensor  # [T, B, 1, S], or [T, B, A, 0] without --global-state
    next_global_state: Tensor  # after a truncation, the final state

    @property
    def follows(self) -> Tensor:
        """[T, B, A] bool: the step continues from the preceding hidden state, which for the first step is `states[0]`."""
        return torch.cat([torch.ones_like(self.keep[:1]), self.keep[:-1]])

    def map(self, function: Callable[[Tensor], Tensor]) -> Rollout:
        return Rollout._make(map(function, self))


def look_ahead(network: Any, x: Tensor, next_x: Tensor, state: Tensor, steps: Rollout) -> tuple[Tensor, Tensor, Tensor]:
    """Return the outputs [T, B, A, outputs] for `x` and for `next_x`, and the hidden states [T + 1, B, A, H]."""
    no_reset = torch.ones_like(steps.keep[:1])
    outputs, states = network.unroll(torch.cat([x, next_x[-1:]]), state, torch.cat([steps.follows, no_reset]))
    next_outputs = outputs[1:].detach().clone()
    t, n = (steps.alive & ~steps.keep)[:-1].any(-1).nonzero(as_tuple=True)
    if len(t):  # truncations within the sequence: repeat those steps, followed by their final observations
        with torch.no_grad():
            pairs = torch.stack([x[t, n], next_x[t, n]])
            next_outputs[t, n] = network.unroll(pairs, states[t, n], torch.ones_like(pairs[..., 0], dtype=torch.bool))[0][1]
    return outputs[:-1], next_outputs, torch.cat([states[:-2], states[-2:-1] * steps.keep[-1:, ..., None]])


class ObservationBuilder(nn.Module):
    """Builds each agent's input from its stacked frames, its one-hot index and the action features that `recalls` names.

    `recalls` is "" for none, "own" for its last action, or "others'" for the others' last action and its moving average.
    """

    mean: Tensor
    spread: Tensor  # the standard deviation; the name is a checkpoint key

    def __init__(self, args: BaselineArgs, step: Step, num_actions: Sequence[int], recalls: str) -> None:
        super().__init__()
        device, agent_count = step.keep.device, len(num_actions)
        action_count, self.recalls = max(num_actions), recalls
        self.frame_stack, self.frame_size = args.frame_stack, max(frame.shape[1] for frame in step.frames)
        self.legal_actions = torch.arange(action_count, device=device) < torch.tensor(num_actions, device=device)[:, None]
        self.indicators = torch.eye(agent_count, device=device)[:, : agent_count * bool(args.agent_indicator)]
        self.seen = self.frame_stack * self.frame_size  # the leading features of an input, which the environment supplies
        self.input_size = self.seen + self.indicators.shape[1] + action_count * {"": 0, "own": 1, "others'": 2}[recalls]
        self.register_buffer("mean", torch.zeros(agent_count, self.frame_size, device=device))
        self.register_buffer("spread", torch.ones(agent_count, self.frame_size, device=device))

    def fit_statistics(self, frames: Tensor, shared: bool) -> None:
        """Set the mean and standard deviation from `frames` [T, B, A, features], pooling the agents if `shared`."""
        dims = (0, 1, 2) if shared else (0, 1)
        self.mean[:], self.spread[:] = frames.mean(dims), frames.std(dims).clamp(min=MIN_STD)

    def stack_agents(self, frames: Sequence[Tensor]) -> Tensor:
        """Pad, stack and standardise each agent's frames [B, features] into [B, A, features]."""
        return (pad_and_stack([as_float(frame) for frame in frames], self.frame_size) - self.mean) / self.spread

    def get_present(self, step: Step) -> Tensor:
        """[B, A] bool: the agents that count in the next step's loss."""
        return step.present

    def keep(self, step: Step) -> Tensor:
        """[B, A] bool: the agents whose episode continues from the last step."""
        return step.keep

    def get_masks(self, step: Step) -> Tensor:
        if step.masks:
            return pad_and_stack(step.masks, self.legal_actions.shape[1])
        return self.legal_actions.expand(len(step.keep), -1, -1)

    def build_obs(self, obs: Tensor, actions: Tensor, frames: Tensor, keep: Tensor, moving: Tensor) -> Tensor:
        """Return the inputs [..., A, D] that follow `obs`, given `actions` and new `frames`. `moving` marks who acts next."""
        action_count, parts = self.legal_actions.shape[1], [frames]
        if self.frame_stack > 1:
            older_frames = obs[..., : self.seen].reshape(-1, self.frame_stack, self.frame_size)
            parts = [stacked(older_frames, frames.reshape(-1, self.frame_size), keep.flatten()).view(*keep.shape, -1)]
        if self.indicators.numel():
            parts.append(self.indicators.expand(*keep.shape, -1))
        if self.recalls == "own":
            parts.append(one_hot(actions, action_count) * keep[..., None])
        elif self.recalls:
            other_actions = mean_of_others(one_hot(actions, action_count))
            average = obs[..., -action_count:].lerp(other_actions, ACTION_AVERAGE_RATE)
            parts.append(torch.cat([other_actions, average], -1) * keep[..., None])
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def pad_and_stack(parts: Sequence[Tensor], width: int) -> Tensor:
    return torch.stack([x if x.shape[1] == width else F.pad(x, (0, width - x.shape[1])) for x in parts], 1)


class Players:
    """A team's policy with its inputs and hidden state in B environments. The caller sets `actions` after each step."""

    def __init__(self, policy: Any, sight: ObservationBuilder, step: Step) -> None:
        self.policy, self.sight = policy, sight
        self.obs, self.state = (step.score.new_zeros(*step.keep.shape, size) for size in (sight.input_size, policy.memory))
        self.actions = torch.zeros_like(step.keep, dtype=torch.long)

    def runs_only_package_code(self) -> bool:
        """Whether `observe` can reach no class, method or hook of a copy. Only then is it certain to change no weight."""
        modules = [*self.policy.modules(), *self.sight.modules()]
        owners = [self, *modules, *{type(owner) for owner in (self, *modules)}]
        functions = [value for owner in owners for value in vars(owner).values() if callable(value)]
        packages = {str(getattr(code, "__module__", None)).partition(".")[0] for code in (*owners, *functions)}
        return packages <= {"decentralised_ppo", "torch"} and not any(map(has_hooks, modules))

    def observe(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """Observe `step`. Returns the logits or Q-values [B, A, K], the masks [B, A, K] and the preceding hidden state."""
        keep = self.sight.keep(step)
        self.obs = self.sight.build_obs(self.obs, self.actions, self.sight.stack_agents(step.frames), keep, step.present)
        masks = self.sight.get_masks(step)
        if not self.policy.memory:
            return masked(self.policy(self.obs), masks), masks, self.state
        outputs, (previous_state, self.state) = self.policy.unroll(self.obs[None], self.state, keep[None])
        return masked(outputs[0], masks), masks, previous_state
