"""Recurrent Q-learning from replayed episodes: independent DRQN (Hausknecht and Stone 2015), and QMIX (Rashid et al. 2018).

    ppo-baseline --algorithm qmix --env-id lee_simple_reference

DRQN fits each agent's Q-value to its own reward. QMIX mixes the agents' Q-values into one, and fits that to the team's.
Shapes: T steps, B sequences, A agents, K actions, S inputs of the mixer, M units of the mixer.
"""

import copy
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

# Idle OpenMP threads would spin for milliseconds, and starve other runs. This is read as torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decentralised_ppo.baselines.flags import parse
from decentralised_ppo.baselines.networks import MLP, Recurrent, Seats, TeamSpec, by_agent, descend, follow, pick
from decentralised_ppo.baselines.play import Rollout, look_ahead
from decentralised_ppo.baselines.replay import Replay, ReplayArgs, ReplayTeam
from decentralised_ppo.baselines.running import train
from decentralised_ppo.baselines.team import linear
from decentralised_ppo.command_line import Count, Fraction, Natural, Positive, Size
from decentralised_ppo.errors import command
from decentralised_ppo.training import masked


@dataclass
class Args(ReplayArgs):
    """Train QMIX or DRQN. The defaults are table 5 of Lee et al. (2021)."""

    algorithm: str = "qmix"
    """qmix or drqn"""
    num_envs: Size = 8
    """number of parallel environments"""
    num_steps: Natural = 0
    """steps of each environment in a rollout, replayed as one sequence; 0 is an episode: 200 on Atari, else 25"""
    hidden_size: Size = 64
    """units in the hidden layer and in the GRU"""
    hypernetwork_size: Size = 64
    """hidden units of the networks that give the mixer its weights"""
    mixer_size: Size = 32
    """hidden units of the mixer"""
    learning_rate: Positive = 5e-4
    """RMSProp's learning rate"""
    minibatch_size: Size = 256
    """sequences in a gradient step"""
    train_every: Natural = 0
    """timesteps played for each gradient step; 0 is four sequences"""
    target_every: Count = 200
    """gradient steps between copies to the target networks"""
    max_grad_norm: Positive = 10.0
    """clip on the gradient norm"""
    end_epsilon: Fraction = 0.05
    """ε decays linearly from 1 to this"""
    epsilon_timesteps: Count = 50_000
    """timesteps over which ε decays"""

    @property
    def has_central_critic(self) -> bool:
        return self.algorithm == "QMIX"

    def resolve(self) -> None:
        self.num_steps = self.num_steps or self.episode_steps
        self.train_every = self.train_every or 4 * self.num_steps


class Mixer(nn.Module):
    """The team's Q-value: a small network of the agents' Q-values, whose weights are computed from the global state.

    No weight is negative, so it is monotonic in each agent's Q-value, and the agents' greedy actions maximise it.
    """

    def __init__(self, args: Args, spec: TeamSpec, features: int) -> None:
        super().__init__()
        hidden, size = args.hypernetwork_size, args.mixer_size
        self.first_weights = MLP([features, hidden, spec.agents * size], 0.1, spec)
        self.first_biases = MLP([features, size], 0.1, spec)
        self.second_weights = MLP([features, hidden, size], 0.1, spec)
        self.second_bias = MLP([features, hidden, 1], 1.0, spec)

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """q [..., A] and state [..., S], to [..., 1]."""
        weights = self.first_weights(state).abs().unflatten(-1, (q.shape[-1], -1))  # [..., A, M]
        hidden = F.elu((q[..., None] * weights).sum(-2) + self.first_biases(state))  # [..., M]
        return (hidden * self.second_weights(state).abs()).sum(-1, keepdim=True) + self.second_bias(state)


class Team(ReplayTeam):
    greedy = True
    figures = ("td_loss", "q_value")

    @staticmethod
    def recalls(args: Args) -> str:
        return "own"

    @staticmethod
    def make_policy(args: Args, spec: TeamSpec) -> Seats:
        return Seats(spec, lambda: Recurrent([spec.inputs, args.hidden_size, args.hidden_size, spec.actions], 0.1, spec))

    def build(self) -> None:
        args, spec = self.args, self.spec
        self.replay = Replay(self.capacity(args.num_steps), args.num_steps, self.generator)
        # The activations that backpropagation keeps are about sixteen times the GRU's state.
        self.check_size("a minibatch", args.minibatch_size * args.num_steps, 16 * args.hidden_size, "--minibatch-size")
        self.online = nn.ModuleDict({"policy": self.policy})
        if args.algorithm == "QMIX":
            self.need_cooperation()
            self.online["mixer"] = self.add("mixer", Mixer(args, spec, spec.agents * self.sight.seen + self.global_state_size))
        self.target = self.add("target", copy.deepcopy(self.online))
        self.optimizer = self.optimise(torch.optim.RMSprop, self.online, lr=args.learning_rate, foreach=True)

    def epsilon(self) -> float:
        return linear(1, self.args.end_epsilon, self.timestep / self.args.epsilon_timesteps)

    def make_mixer_state(self, obs: Tensor, global_state: Tensor) -> Tensor:
        """All agents' observations and the environment's global state, as [T, B, S]."""
        return torch.cat([obs[..., : self.sight.seen].flatten(-2), global_state.flatten(-2)], -1)

    def compute_loss(self, steps: Rollout) -> tuple[Tensor, Tensor]:
        """The mean squared TD error and the mean Q-value: each agent's [A] for DRQN, and the team's [1] for QMIX."""
        rewards, present, alive = steps.rewards, steps.present, steps.alive  # [T, B, A]
        q = pick(self.policy.unroll(steps.obs, steps.states[0], steps.follows)[0], steps.actions) * present
        with torch.no_grad():
            _, next_q, _ = look_ahead(self.target["policy"], steps.obs, steps.next_obs, steps.states[0], steps)
            max_next_q = masked(next_q, steps.next_masks).amax(-1) * alive  # no double Q-learning here, as in the paper
        if "mixer" in self.online:
            q = self.online["mixer"](q, self.make_mixer_state(steps.obs, steps.global_state))
            with torch.no_grad():
                next_state = self.make_mixer_state(steps.next_obs, steps.next_global_state)
                max_next_q = self.target["mixer"](max_next_q, next_state) * alive.any(-1, keepdim=True)
            rewards, present = rewards.mean(-1, keepdim=True), present.any(-1, keepdim=True)  # [T, B, 1]
        return by_agent((q - rewards - self.args.gamma * max_next_q).square(), present), by_agent(q, present)

    def train(self) -> tuple[Tensor, ...]:
        losses, q = self.compute_loss(self.replay.sample(self.args.minibatch_size))
        clipped = [self.online] if "mixer" in self.online else self.policy.networks
        descend(self.optimizer, self.total(losses), clipped, self.args.max_grad_norm)
        if self.gradient_steps % self.args.target_every == 0:
            follow(self.target, self.online, 1)
        return losses, q


def parse_args(argv: Sequence[str]) -> Args:
    return parse(Args, "qmix", argv)


@command
def main(argv: Sequence[str] | None = None) -> int:
    return train(parse_args(sys.argv[1:] if argv is None else argv), Team, __file__)


if __name__ == "__main__":
    sys.exit(main())
