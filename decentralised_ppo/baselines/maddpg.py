"""MADDPG (Lowe et al. 2017) for discrete actions.

    ppo-baseline --algorithm maddpg --env-id lee_simple_tag

Each agent's critic sees all observations and actions, and learns that agent's own reward, so rewards may conflict. The
actor maximises its critic through a Gumbel-softmax sample. Shapes: B samples, A agents, D inputs, K actions.
"""

import copy
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

# Idle OpenMP threads would spin for milliseconds, and starve other runs. This is read as torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch
from torch import Tensor, nn

from decentralised_ppo.baselines.flags import parse
from decentralised_ppo.baselines.networks import (
    MLP,
    Seats,
    TeamSpec,
    append_state,
    by_agent,
    descend,
    follow,
    one_hot,
    others,
    shannon,
)
from decentralised_ppo.baselines.play import Rollout
from decentralised_ppo.baselines.replay import Replay, ReplayArgs, ReplayTeam
from decentralised_ppo.baselines.running import train
from decentralised_ppo.command_line import Fraction, Positive, Size, Weight
from decentralised_ppo.errors import command
from decentralised_ppo.training import masked


@dataclass
class Args(ReplayArgs):
    """Train MADDPG. The defaults are table 3 of Lee et al. (2021)."""

    algorithm: str = "maddpg"
    """maddpg"""
    gamma: Fraction = 0.95
    """discount factor"""
    hidden_size: Size = 64
    """units in each of the two hidden layers of the actor and of the critic"""
    learning_rate: Positive = 0.01
    """Adam's learning rate"""
    minibatch_size: Size = 1024
    """timesteps in a gradient step"""
    tau: Fraction = 0.01
    """how far the target networks move towards the online ones in each gradient step"""
    max_grad_norm: Positive = 0.5
    """clip on each network's gradient norm"""
    logit_penalty: Weight = 1e-3
    """weight of the actor's mean squared logit, which keeps its softmax from saturating"""

    @property
    def has_central_critic(self) -> bool:
        return True


def sample_straight_through(noisy_logits: Tensor) -> Tensor:
    """A one-hot sample [..., K], like the actions that the critic learned from, with the gradient of its softmax."""
    probs = noisy_logits.softmax(-1)
    return one_hot(noisy_logits.argmax(-1), probs.shape[-1]) + (probs - probs.detach())


class Team(ReplayTeam):
    figures = ("value_loss", "policy_loss", "entropy")

    @staticmethod
    def make_policy(args: Args, spec: TeamSpec) -> Seats:
        return Seats(spec, lambda: MLP([spec.inputs, args.hidden_size, args.hidden_size, spec.actions], 0.01, spec))

    def build(self) -> None:
        args, spec = self.args, self.spec
        self.replay = Replay(self.capacity(1), 1, self.generator)
        sizes = [spec.agents * (spec.inputs + spec.actions) + self.global_state_size, args.hidden_size, args.hidden_size, 1]
        self.critic = self.add("critic", Seats(spec, lambda: MLP(sizes, 1.0, spec)))
        self.online = nn.ModuleDict({"policy": self.policy, "critic": self.critic})
        self.target = self.add("target", copy.deepcopy(self.online))
        self.actor_optimizer = self.optimise(torch.optim.Adam, self.policy, lr=args.learning_rate, fused=True)
        self.critic_optimizer = self.optimise(torch.optim.Adam, self.critic, lr=args.learning_rate, fused=True)

    def make_critic_obs(self, obs: Tensor, actions: Tensor, present: Tensor, global_state: Tensor) -> Tensor:
        """A critic's input: every agent's observation and action, its own agent's first, and then the global state."""
        agent_features = torch.cat([obs, one_hot(actions, self.spec.actions) * present[..., None]], -1).to(self.spec.dtype)
        return append_state(torch.cat([agent_features, others(agent_features)], -1), global_state)

    def compute_critic_loss(self, steps: Rollout, critic_obs: Tensor, noise: Tensor) -> Tensor:
        """Each agent's mean squared TD error [A], against the target critic at the target actors' next actions."""
        with torch.no_grad():
            next_actions = (masked(self.target["policy"](steps.next_obs), steps.next_masks) + noise).argmax(-1)
            next_critic_obs = self.make_critic_obs(steps.next_obs, next_actions, steps.alive, steps.next_global_state)
            next_q = self.target["critic"](next_critic_obs)[..., 0]
        errors = self.critic(critic_obs)[..., 0] - (steps.rewards + self.args.gamma * steps.alive * next_q)
        return by_agent(errors.square(), steps.present)

    def compute_actor_loss(self, steps: Rollout, critic_obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Minus each agent's Q-value [A] with its own action resampled and the others' as stored; and its log-probs."""
        logits = self.policy(steps.obs)  # [1, B, A, K]
        masked_logits, start = masked(logits, steps.masks), self.spec.inputs
        action = sample_straight_through(masked_logits + noise).to(critic_obs.dtype)
        q = self.critic(torch.cat([critic_obs[..., :start], action, critic_obs[..., start + self.spec.actions :]], -1))[..., 0]
        losses = by_agent(self.args.logit_penalty * logits.square().mean(-1) - q, steps.present)
        return losses, masked_logits.detach().log_softmax(-1)

    def train(self) -> tuple[Tensor, ...]:
        args, steps = self.args, self.replay.sample(self.args.minibatch_size)
        critic_obs = self.make_critic_obs(steps.obs, steps.actions, steps.present, steps.global_state)
        noise = self.noise(2, *steps.masks.shape)
        value_loss = self.compute_critic_loss(steps, critic_obs, noise[0])
        descend(self.critic_optimizer, self.total(value_loss), self.critic.networks, args.max_grad_norm)
        policy_loss, logprobs = self.compute_actor_loss(steps, critic_obs, noise[1])
        descend(self.actor_optimizer, self.total(policy_loss), self.policy.networks, args.max_grad_norm)
        follow(self.target, self.online, args.tau)
        return value_loss, policy_loss, by_agent(shannon(logprobs), steps.present)


def parse_args(argv: Sequence[str]) -> Args:
    return parse(Args, "maddpg", argv)


@command
def main(argv: Sequence[str] | None = None) -> int:
    return train(parse_args(sys.argv[1:] if argv is None else argv), Team, __file__)


if __name__ == "__main__":
    sys.exit(main())
