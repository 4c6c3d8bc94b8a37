"""Counterfactual multi-agent policy gradients, COMA (Foerster et al. 2018), alone or with CommNet (Sukhbaatar et al. 2016).

    ppo-baseline --algorithm commnet --env-id lee_simple_reference

A central critic values each action that an agent could have taken, with the other agents' actions held fixed.
Shapes: T steps, B environments, A agents, D inputs, K actions, H hidden state units.
"""

import copy
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Idle OpenMP threads would spin for milliseconds, and starve other runs. This is read as torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch
from torch import Tensor, nn

from decentralised_ppo.baselines.flags import QArgs, parse
from decentralised_ppo.baselines.networks import (
    MLP,
    Recurrent,
    Seats,
    TeamSpec,
    append_state,
    by_agent,
    descend,
    dueling,
    follow,
    gae,
    mean_of_others,
    one_hot,
    others,
    pick,
    shannon,
)
from decentralised_ppo.baselines.play import Rollout, look_ahead
from decentralised_ppo.baselines.running import train
from decentralised_ppo.baselines.team import BaselineTeam, Figures, linear
from decentralised_ppo.command_line import Count, Fraction, Positive, Size
from decentralised_ppo.errors import Stop, command
from decentralised_ppo.training import masked
from decentralised_ppo.training.flags import earlier_config


@dataclass
class Args(QArgs):
    """Train COMA, with or without CommNet. The defaults are table 5 of Lee et al. (2021)."""

    algorithm: str = "coma"
    """coma, or commnet for COMA whose agents exchange messages"""
    num_envs: Size = 8
    """number of parallel environments"""
    num_steps: Count = 32
    """steps of each environment in a rollout; with 8 environments, that is the paper's batch of 256"""
    hidden_size: Size = 64
    """units in the actor's hidden layer and in its GRU"""
    critic_size: Size = 128
    """units in each of the critic's two hidden layers"""
    rounds: Size = 2
    """CommNet's rounds of messages in each step"""
    norm_messages: bool | None = None
    """layer normalisation in each round: on for CommNet, unless the run began without it"""
    learning_rate: Positive = 4e-4
    """RMSProp's learning rate for the actor"""
    critic_learning_rate: Positive = 3e-3
    """RMSProp's learning rate for the critic"""
    num_minibatches: Size = 8
    """the critic's gradient steps on a rollout, each on one minibatch; the actor takes one"""
    td_lambda: Fraction = 0.8
    """λ of the critic's targets"""
    target_every: Count = 40
    """the critic's gradient steps between copies to its target"""
    max_grad_norm: Positive = 10.0
    """clip on the actor's gradient norm, and on the critic's"""
    start_epsilon: Fraction = 0.5
    """the initial probability ε of a random action"""
    end_epsilon: Fraction = 0.02
    """ε decays linearly to this"""
    epsilon_timesteps: Count = 50_000
    """timesteps over which ε decays"""

    @property
    def has_central_critic(self) -> bool:
        return True

    def resolve(self) -> None:
        if self.num_minibatches > self.batch_size:
            raise Stop(f"--num-minibatches {self.num_minibatches} is more than the {self.batch_size} timesteps of a rollout")
        if self.norm_messages is None:
            previous_config = earlier_config(self)
            self.norm_messages = (
                bool(previous_config["settings"].get("norm_messages")) if previous_config else self.algorithm == "CommNet"
            )


class CommNet(nn.Module):
    """Each agent's GRU outputs a message. Each round updates it from the mean of the other agents' messages."""

    def __init__(self, args: Args, spec: TeamSpec) -> None:
        super().__init__()
        self.memory = size = args.hidden_size
        # Without normalisation, RMSProp's first steps saturate every tanh, and the policy ignores its observations.
        self.norm = nn.LayerNorm(size, elementwise_affine=False) if args.norm_messages else nn.Identity()
        self.speak = Seats(spec, lambda: Recurrent([spec.inputs, size, size, size], 1.0, spec))
        self.rounds = nn.ModuleList(Seats(spec, lambda: MLP([2 * size, size], 1.0, spec)) for _ in range(args.rounds))
        self.head = Seats(spec, lambda: MLP([size, spec.actions], 0.01, spec))

    def unroll(self, obs: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """As `Seats.unroll`."""
        messages, states = self.speak.unroll(obs, state, keep)  # [T, B, A, H]
        for layer in self.rounds:
            messages = self.norm(layer(torch.cat([messages, mean_of_others(messages)], -1))).tanh()
        return self.head(messages), states


def compute_logprobs(logits: Tensor, masks: Tensor, epsilon: float) -> Tensor:
    """Return the behaviour policy's log-probs [..., K]: the softmax, mixed with a uniform policy of weight `epsilon`."""
    uniform = masks / masks.sum(-1, keepdim=True)
    return masked(((1 - epsilon) * masked(logits, masks).softmax(-1) + epsilon * uniform).clamp(min=1e-30).log(), masks)


def compute_counterfactual_advantages(q: Tensor, logprobs: Tensor) -> Tensor:
    """Subtract from `q` [..., K] its expectation under the agent's policy, with the other agents' actions fixed."""
    return q - (logprobs.exp() * q).sum(-1, keepdim=True)


def compute_actor_loss(q: Tensor, logprobs: Tensor, steps: Rollout) -> Tensor:
    """Return each agent's policy-gradient loss [A]."""
    advantages = pick(compute_counterfactual_advantages(q, logprobs), steps.actions).detach()
    return by_agent(-advantages * pick(logprobs, steps.actions), steps.present)


def compute_lambda_returns(q: Tensor, next_q: Tensor, steps: Rollout, gamma: float, td_lambda: float) -> Tensor:
    """The critic's TD(λ) targets [T, B, A], from the team's reward and the Q-values of this joint action and the next."""
    rewards = steps.rewards.mean(-1, keepdim=True)
    return q + gae(rewards, q, next_q * steps.alive, steps.keep, gamma, td_lambda)


class Team(BaselineTeam):
    @staticmethod
    def recalls(args: Args) -> str:
        return "own"

    @staticmethod
    def make_policy(args: Args, spec: TeamSpec) -> nn.Module:
        if args.algorithm != "CommNet":
            return Seats(spec, lambda: Recurrent([spec.inputs, args.hidden_size, args.hidden_size, spec.actions], 0.01, spec))
        if spec.agents < 2:
            raise Stop(f"CommNet passes messages between agents, and {args.env_id} has only one; use --algorithm coma")
        return CommNet(args, spec)

    def build(self) -> None:
        args, spec = self.args, self.spec
        self.need_cooperation()
        inputs = spec.agents * spec.inputs + (spec.agents - 1) * spec.actions + self.global_state_size
        sizes = [inputs, args.critic_size, args.critic_size, 1 + spec.actions]
        self.critic = self.add("critic", Seats(spec, lambda: MLP(sizes, 0.1, spec)))
        self.target = self.add("target", copy.deepcopy(self.critic))
        self.actor_optimizer = self.optimise(torch.optim.RMSprop, self.policy, lr=args.learning_rate, foreach=True)
        self.critic_optimizer = self.optimise(torch.optim.RMSprop, self.critic, lr=args.critic_learning_rate, foreach=True)

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        super().start_from(checkpoint)
        trained_with = bool(checkpoint["settings"].get("norm_messages"))
        # With the other value the weights load, but give other outputs.
        if self.args.algorithm == "CommNet" and trained_with != self.args.norm_messages:
            raise Stop(f"--init-from {self.args.init_from} was trained with --norm-messages {trained_with}; pass that too")

    def epsilon(self) -> float:
        return linear(self.args.start_epsilon, self.args.end_epsilon, self.timestep / self.args.epsilon_timesteps)

    def make_critic_obs(self, obs: Tensor, actions: Tensor, present: Tensor, global_state: Tensor) -> Tensor:
        """An agent's input, the others' inputs and actions, and the state. Its own action is omitted: each has an output."""
        agent_features = torch.cat([obs, one_hot(actions, self.spec.actions) * present[..., None]], -1)
        return append_state(torch.cat([obs, others(agent_features)], -1), global_state)

    def train_critic(self, steps: Rollout, critic_obs: Tensor, next_logprobs: Tensor) -> Tensor:
        args, losses = self.args, []
        with torch.no_grad():
            # A truncation and the rollout's last step have no next action, so one is sampled.
            next_actions = (next_logprobs + self.noise(*next_logprobs.shape)).argmax(-1)
            next_actions[:-1] = torch.where(steps.keep[:-1], steps.actions[1:], next_actions[:-1])
            q = pick(dueling(self.target(critic_obs)), steps.actions)
            next_critic_obs = self.make_critic_obs(steps.next_obs, next_actions, steps.alive, steps.next_global_state)
            next_q = pick(dueling(self.target(next_critic_obs)), next_actions)
            returns = compute_lambda_returns(q, next_q, steps, args.gamma, args.td_lambda)
        order = torch.randperm(args.batch_size, generator=self.generator).to(self.device)
        for rows in order.tensor_split(args.num_minibatches):
            x, actions, targets, present = (x.flatten(0, 1)[rows] for x in (critic_obs, steps.actions, returns, steps.present))
            loss = by_agent((pick(dueling(self.critic(x)), actions) - targets).square(), present)
            descend(self.critic_optimizer, self.total(loss), [self.critic], args.max_grad_norm)
            losses.append(loss.detach())
            self.gradient_steps += 1
            if self.gradient_steps % args.target_every == 0:
                follow(self.target, self.critic, 1)
        return torch.stack(losses).mean(0)

    def learn(self, steps: Rollout) -> Figures:
        logits, next_logits, _ = look_ahead(self.policy, steps.obs, steps.next_obs, steps.states[0], steps)
        logprobs = compute_logprobs(logits, steps.masks, self.epsilon())  # [T, B, A, K]
        critic_obs = self.make_critic_obs(steps.obs, steps.actions, steps.present, steps.global_state)
        next_logprobs = compute_logprobs(next_logits, steps.next_masks, self.epsilon())
        value_loss = self.train_critic(self.centred(steps), critic_obs, next_logprobs)
        with torch.no_grad():
            q = dueling(self.critic(critic_obs))  # [T, B, A, K]
        policy_loss = compute_actor_loss(q, logprobs, steps)
        descend(self.actor_optimizer, self.total(policy_loss), [self.policy], self.args.max_grad_norm)
        entropy = by_agent(shannon(logprobs), steps.present)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def parse_args(argv: Sequence[str]) -> Args:
    return parse(Args, "coma", argv)


@command
def main(argv: Sequence[str] | None = None) -> int:
    return train(parse_args(sys.argv[1:] if argv is None else argv), Team, __file__)


if __name__ == "__main__":
    sys.exit(main())
