"""PPO with shared parameters, MAPPO and its recurrent form RMAPPO (Yu et al. 2021).

    ppo-baseline --algorithm rmappo --env-id lee_simple_reference

All three act on their own observations. PPO's critic has the same input; the others' critics take every agent's,
and the environment's global state.
Shapes: T steps, B environments or chunks, A agents, D inputs, K actions, H hidden state units.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# Idle OpenMP threads would spin for milliseconds, and starve other runs. This is read as torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch
from torch import Tensor, nn

from decentralised_ppo.baselines.flags import BaselineArgs, parse
from decentralised_ppo.baselines.networks import (
    MLP,
    Recurrent,
    Seats,
    TeamSpec,
    append_state,
    by_agent,
    descend,
    gae,
    others,
    pick,
    shannon,
)
from decentralised_ppo.baselines.play import Rollout, look_ahead
from decentralised_ppo.baselines.running import train
from decentralised_ppo.baselines.team import BaselineTeam, Figures
from decentralised_ppo.command_line import Count, Finite, Fraction, Natural, Positive, Size, Weight
from decentralised_ppo.errors import Stop, command
from decentralised_ppo.training import Outcomes, masked


@dataclass
class Args(BaselineArgs):
    """Train PPO, MAPPO or RMAPPO. The defaults are tables 2 and 4 of Lee et al. (2021)."""

    algorithm: str = "mappo"
    """mappo, rmappo, or ppo for independent critics"""
    num_envs: Size = 4
    """number of parallel environments"""
    num_steps: Natural = 0
    """steps of each environment in a rollout; 0 is an episode for PPO, and else 200, which makes the paper's 1,600 samples"""
    hidden_size: Size = 64
    """units in each of the two hidden layers, and in RMAPPO's GRU"""
    bptt_steps: Count = 10
    """length of the chunks that RMAPPO replays; must divide --num-steps"""
    learning_rate: Positive = 7e-4
    """Adam's learning rate"""
    update_epochs: Size = 10
    """passes over each rollout"""
    num_minibatches: Size = 1
    """minibatches in an epoch"""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation"""
    clip_coef: Positive = 0.2
    """PPO's clip range"""
    ent_coef: Finite = 0.01
    """weight of the entropy bonus"""
    vf_coef: Weight = 0.5
    """weight of the value loss"""
    max_grad_norm: Positive | None = None
    """clip on each network's gradient norm: 0.5 for PPO, else 10"""

    @property
    def has_central_critic(self) -> bool:
        return self.algorithm != "PPO"

    def resolve(self) -> None:
        independent = self.algorithm == "PPO"
        self.num_steps = self.num_steps or (self.episode_steps if independent else 200)
        self.max_grad_norm = self.max_grad_norm or (0.5 if independent else 10.0)
        self.bptt_steps = self.bptt_steps if self.algorithm == "RMAPPO" else 1
        if self.num_steps % self.bptt_steps:
            raise Stop(f"--bptt-steps {self.bptt_steps} must divide --num-steps {self.num_steps}")
        if self.num_minibatches > (chunk_count := self.batch_size // self.bptt_steps):
            raise Stop(f"--num-minibatches {self.num_minibatches} is more than the {chunk_count} chunks of a rollout; lower it")


def make_network(args: Args, spec: TeamSpec, inputs: int, outputs: int, gain: float) -> Seats:
    hidden = [args.hidden_size] * 2
    if args.algorithm == "RMAPPO":
        return Seats(spec, lambda: Recurrent([inputs, *hidden, args.hidden_size, outputs], gain, spec))
    return Seats(
        spec, lambda: MLP([inputs, *hidden, outputs], gain, spec, torch.tanh if args.algorithm == "PPO" else torch.relu)
    )


class ReturnNormaliser(nn.Module):
    """The mean and standard deviation of all returns so far, for each critic. A critic predicts standardised returns."""

    sums: Tensor

    def __init__(self, spec: TeamSpec) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, 1 if spec.shared else spec.agents, dtype=torch.float64))

    def update(self, returns: Tensor, present: Tensor) -> None:  # both [T, B, A]
        powers = torch.stack([present, returns * present, returns.square() * present]).double()
        self.sums += powers.view(3, -1, self.sums.shape[1]).sum(1)

    def forward(self) -> tuple[Tensor, Tensor]:
        mean, square = self.sums[1:] / self.sums[0].clamp(min=1)
        return mean.float(), (square - mean.square()).clamp(min=1e-2).sqrt().float()


class Batch(NamedTuple):
    """The inputs of the loss. All are [T, B, A, ...]."""

    obs: Tensor
    critic_obs: Tensor
    masks: Tensor
    actions: Tensor
    present: Tensor
    follows: Tensor
    states: Tensor
    critic_states: Tensor
    logprobs: Tensor
    advantages: Tensor
    returns: Tensor  # standardised by ReturnNormaliser


def compute_ppo_loss(args: Args, logits: Tensor, values: Tensor, batch: Batch) -> tuple[Tensor, Figures]:
    """Return each agent's sum of clipped surrogate, value loss and entropy bonus [A], and its metrics."""
    logprobs = masked(logits, batch.masks).log_softmax(-1)  # [T, B, A, K]
    new_logprobs = pick(logprobs, batch.actions)
    ratio = (new_logprobs - batch.logprobs).exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    terms = {
        "policy_loss": -torch.min(batch.advantages * ratio, batch.advantages * clipped),
        "value_loss": (values - batch.returns).square(),
        "entropy": shannon(logprobs),
        "clipfrac": (ratio != clipped).float(),
    }
    metrics = {name: by_agent(term, batch.present) for name, term in terms.items()}
    return metrics["policy_loss"] + args.vf_coef * metrics["value_loss"] - args.ent_coef * metrics["entropy"], metrics


class Team(BaselineTeam):
    @staticmethod
    def make_policy(args: Args, spec: TeamSpec) -> Seats:
        return make_network(args, spec, spec.inputs, spec.actions, 0.01)

    def build(self) -> None:
        inputs = self.make_critic_obs(self.players.obs, torch.zeros(self.global_state_size, device=self.device)).shape[-1]
        self.critic = self.add("critic", make_network(self.args, self.spec, inputs, 1, 1.0))
        self.critic.register_buffer("state", torch.zeros_like(self.players.state))  # so that checkpoints keep it
        self.return_normaliser = self.add("scale", ReturnNormaliser(self.spec))
        learning_rate = self.args.learning_rate
        self.optimizer = self.optimise(torch.optim.Adam, self.policy, self.critic, lr=learning_rate, eps=1e-5, fused=True)

    def rollout(self) -> tuple[Rollout, Outcomes]:
        self.critic.state *= self.sight.keep(self.step)[..., None]  # a resume may have restarted the episodes
        return super().rollout()

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        """Load all but the critic's hidden state, which belongs to the other run's episodes."""
        super().start_from({"networks": checkpoint["networks"] | {"critic.state": self.critic.state}})

    def make_critic_obs(self, obs: Tensor, global_state: Tensor) -> Tensor:
        """An agent's own observation comes first, which identifies it to a shared critic."""
        if not self.args.has_central_critic:
            return obs
        return append_state(torch.cat([obs, others(obs[..., : self.sight.seen])], -1), global_state)

    @torch.no_grad()
    def make_batch(self, steps: Rollout) -> Batch:
        args, present, critic_obs = self.args, steps.present, self.make_critic_obs(steps.obs, steps.global_state)
        next_critic_obs = self.make_critic_obs(steps.next_obs, steps.next_global_state)
        logits, _ = self.policy.unroll(steps.obs, steps.states[0], steps.follows)
        logprobs = pick(masked(logits, steps.masks).log_softmax(-1), steps.actions)
        *outputs, states = look_ahead(self.critic, critic_obs, next_critic_obs, self.critic.state, steps)
        self.critic.state = states[-1].clone()

        mean, std = self.return_normaliser()
        values, next_values = (mean + std * output[..., 0] for output in outputs)  # [T, B, A]
        advantages = gae(steps.rewards, values, next_values * steps.alive, steps.keep, args.gamma, args.gae_lambda)
        self.return_normaliser.update(returns := advantages + values, present)
        mean, std = self.return_normaliser()
        centred = advantages - by_agent(advantages, present)
        advantages = centred / (by_agent(centred.square(), present).sqrt() + 1e-8)
        recorded = steps.masks, steps.actions, present, steps.follows, steps.states
        return Batch(steps.obs, critic_obs, *recorded, states[:-1], logprobs, advantages, (returns - mean) / std)

    def learn(self, steps: Rollout) -> Figures:
        args, networks = self.args, [*self.policy.networks, *self.critic.networks]
        chunk_length, chunk_count = args.bptt_steps, args.batch_size // args.bptt_steps
        chunks = Batch._make(  # [bptt_steps, chunks, A, ...]
            x.unflatten(0, (args.num_steps // chunk_length, chunk_length)).transpose(0, 1).flatten(1, 2)
            for x in self.make_batch(steps)
        )
        history: list[Any] = []
        for _ in range(args.update_epochs):
            order = torch.randperm(chunk_count, generator=self.generator).to(self.device)
            for rows in order.tensor_split(args.num_minibatches):
                batch = chunks if args.num_minibatches == 1 else Batch._make(x[:, rows] for x in chunks)
                logits, _ = self.policy.unroll(batch.obs, batch.states[0], batch.follows)
                values, _ = self.critic.unroll(batch.critic_obs, batch.critic_states[0], batch.follows)
                losses, metrics = compute_ppo_loss(args, logits, values[..., 0], batch)
                descend(self.optimizer, self.total(losses), networks, args.max_grad_norm)
                history.append(torch.stack(list(metrics.values())).detach())
        return dict(zip(metrics, torch.stack(history).mean(0)))


def parse_args(argv: Sequence[str]) -> Args:
    return parse(Args, "mappo", argv)


@command
def main(argv: Sequence[str] | None = None) -> int:
    return train(parse_args(sys.argv[1:] if argv is None else argv), Team, __file__)


if __name__ == "__main__":
    sys.exit(main())
