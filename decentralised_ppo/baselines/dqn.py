"""Independent DQN, with double Q-learning, a dueling head and prioritised replay; and DRON (He et al. 2016) on top of it.

    ppo-baseline --algorithm dron --env-id lee_pong

DRON has several heads, its experts, and weights them by the opponent's recent actions.
Shapes: B samples, A agents, D inputs, K actions, E experts.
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
from decentralised_ppo.baselines.networks import MLP, Seats, TeamSpec, by_agent, descend, dueling, follow, pick
from decentralised_ppo.baselines.play import Rollout
from decentralised_ppo.baselines.replay import PrioritisedReplay, ReplayArgs, ReplayTeam
from decentralised_ppo.baselines.running import train
from decentralised_ppo.baselines.team import linear
from decentralised_ppo.command_line import Count, Fraction, Positive, Size
from decentralised_ppo.errors import Stop, command
from decentralised_ppo.training import masked


@dataclass
class Args(ReplayArgs):
    """Train DQN or DRON. The defaults are table 1 of Lee et al. (2021)."""

    algorithm: str = "dqn"
    """dqn or dron"""
    hidden_sizes: tuple[Size, Size] = (512, 256)
    """units in the two hidden layers"""
    experts: Size = 4
    """DRON's heads"""
    learning_rate: Positive = 1e-3
    """Adam's learning rate"""
    minibatch_size: Size = 256
    """samples for each network in a gradient step; agents that share one divide them"""
    train_every: Count = 32
    """timesteps played for each gradient step"""
    tau: Fraction = 0.005
    """how far the target network moves towards the online one in each gradient step"""
    epsilon_decay: Fraction = 0.9999
    """ε starts at 1 and shrinks by this factor with each timestep"""
    end_epsilon: Fraction = 0.01
    """the minimum ε"""
    priority_alpha: Fraction = 0.6
    """α of prioritised replay; 0 samples uniformly"""
    priority_beta: Fraction = 0.4
    """β, the strength of the importance weights, at the start; it rises to 1 over the run"""


class QNetwork(nn.Module):
    memory = 0

    def __init__(self, args: Args, spec: TeamSpec) -> None:
        super().__init__()
        is_dron = args.algorithm == "DRON"
        opponent_size = 2 * spec.actions * is_dron  # the features of the opponent's actions, which end the input
        self.input_sizes = (spec.inputs - opponent_size, opponent_size)
        self.output_shape = (args.experts if is_dron else 1, 1 + spec.actions)
        self.body = MLP([self.input_sizes[0], *args.hidden_sizes, self.output_shape[0] * self.output_shape[1]], 0.1, spec)
        self.gate = MLP([self.input_sizes[1], 64, args.experts], 1.0, spec) if is_dron else None

    def forward(self, obs: Tensor) -> Tensor:
        """[..., D] to Q-values [..., K]."""
        if self.gate is None:
            return dueling(self.body(obs))
        env_obs, opponent_obs = obs.split(self.input_sizes, -1)
        experts = self.body(env_obs).unflatten(-1, self.output_shape)  # [..., E, 1 + K]
        return dueling((experts * self.gate(opponent_obs).softmax(-1)[..., None]).sum(-2))


def compute_td_errors(q: Tensor, next_q: Tensor, next_target_q: Tensor, steps: Rollout, gamma: float) -> Tensor:
    """Double Q-learning: the online network chooses the next action, and the target network values it. [..., K] to [...]."""
    greedy_actions = masked(next_q, steps.next_masks).argmax(-1)
    return pick(q, steps.actions) - (steps.rewards + gamma * steps.alive * pick(next_target_q, greedy_actions))


class Team(ReplayTeam):
    greedy = True
    figures = ("td_loss", "q_value")

    @staticmethod
    def recalls(args: Args) -> str:
        return "others'" if args.algorithm == "DRON" else ""

    @staticmethod
    def make_policy(args: Args, spec: TeamSpec) -> Seats:
        if args.algorithm == "DRON" and spec.agents < 2:
            raise Stop(f"DRON models the other agents, and {args.env_id} has only one; use --algorithm dqn")
        return Seats(spec, lambda: QNetwork(args, spec))

    def build(self) -> None:
        args, spec = self.args, self.spec
        self.replay = PrioritisedReplay(self.capacity(1), spec.agents, args.priority_alpha, self.generator, self.device)
        self.target = self.add("target", copy.deepcopy(self.policy))
        self.optimizer = self.optimise(torch.optim.Adam, self.policy, lr=args.learning_rate, fused=True)
        self.samples_per_agent = max(args.minibatch_size // spec.agents, 1) if spec.shared else args.minibatch_size

    def epsilon(self) -> float:
        return max(self.args.epsilon_decay**self.timestep, self.args.end_epsilon)

    def follows_progress(self) -> bool:
        return True  # β rises over the run

    def compute_loss(self, steps: Rollout, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each agent's importance-weighted squared error [A], the errors [1, B, A], and the Q-values [1, B, A, K]."""
        with torch.no_grad():
            next_q, next_target_q = self.policy(steps.next_obs), self.target(steps.next_obs)
        q = self.policy(steps.obs)
        errors = compute_td_errors(q, next_q, next_target_q, steps, self.args.gamma) * steps.present
        return by_agent(weights * errors.square(), steps.present), errors.detach(), q.detach()

    def train(self) -> tuple[Tensor, ...]:
        beta = linear(self.args.priority_beta, 1, self.timestep / self.args.total_timesteps)
        steps, weights, rows = self.replay.sample_by_priority(self.samples_per_agent, beta)
        losses, errors, q = self.compute_loss(steps, weights)
        descend(self.optimizer, self.total(losses))
        self.replay.update(rows, errors[0])
        follow(self.target, self.policy, self.args.tau)
        return losses, by_agent(pick(q, steps.actions), steps.present)


def parse_args(argv: Sequence[str]) -> Args:
    return parse(Args, "dqn", argv)


@command
def main(argv: Sequence[str] | None = None) -> int:
    return train(parse_args(sys.argv[1:] if argv is None else argv), Team, __file__)


if __name__ == "__main__":
    sys.exit(main())
