"""Fully decentralised PPO on vector observations: Simple Spread, Atari RAM, or a game of your own.

    python ppo_decentralised_ram.py --env-id space_invaders --regulariser reco_neg --xi -0.001 --kappa 20

Independent recurrent agents, each with an entropy regulariser of Kruger (2023). This file holds the whole method, in
the order that data flows: flags, networks, regularisers, buffer, agent, team, and the loop over updates. Search for
"Algorithm 2". The games, the run folder and the fast kernels are imported. To try an idea, copy this file and change
it; docs/extending.md has worked edits.

Shapes: T steps, N games, A agents, S stacked frames, K actions, H units of a GRU. A minibatch is B chunks of L steps.
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

# Idle OpenMP threads would spin for milliseconds, and starve agents and other runs. This is read as torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch
from torch import Tensor, nn

from decentralised_ppo import training
from decentralised_ppo.games import Games, Seat, Step, View
from decentralised_ppo.gru import kernel_may_stand_in
from decentralised_ppo.training import Count, Finite, Fraction, Hardware, Outcomes, Positive, Size, Weight

RunArgs = training.RunArgs  # the flags of any learner: the game, the run's length, the hardware and the run folder

# With --recipe tuned, these replace the source's defaults in `Args`.
TUNED = {
    "regulariser": ("base",),
    "clip_rewards": False,
    "frame_stack": 1,
    "num_steps": 64,
    "bptt_steps": 16,
    "learning_rate": 2e-3,
    "gamma": 0.95,
    "clip_coef": 0.2,
    "encoder_size": 64,
    "actor_size": 64,
    "critic_size": 64,
    "norm_obs": True,
    "norm_values": True,
    "separate_clips": True,
}

# >>> shared: written in ppo_decentralised_ram.py, copied to ppo_decentralised_pixel.py by scripts/sync_shared.py
# ======================================================= Flags ========================================================


@dataclass
class Args(RunArgs):
    """Train independent recurrent PPO agents that embrace or shun entropy. None means the game's or method's own."""

    recipe: Literal["source", "tuned"] | None = None
    """a set of defaults: the source's, shown here, on its own games and Atari; on others, tuned (see TUNED)"""
    regulariser: training.Names = ("reco_neg",)
    """base, shannon, ade, ade_neg, reco, reco_neg, gini_neg or adaptive: one for all agents, or one each"""
    xi: training.Xis = ()
    """ξ, the regulariser's weight, signed or as a size: one for all agents, or one each; base ignores it"""
    kappa: training.Kappas = ()
    """κ, the clip on the regulariser's measure, inf for none: one for all agents, or one each; base ignores it"""
    xi_schedule: Literal["constant", "rising", "falling", "alternating"] = "constant"
    """how ξ changes over the run: up from 0, down to 0, or with its sign reversed in every other phase"""
    xi_phases: Size = 10
    """phases of the alternating schedule; the last one has the method's own sign"""
    reading: Literal[1, 2] = 2
    """how the source is read (docs/method.md); under 1, Ω adds up over a rollout, and entropy can move the wrong way"""
    bound_omega: bool = True
    """keep the shift within ±20; without that, as in the source, a large ξ can end a run with NaN"""
    base_zeta: Finite = -0.17
    """ζ₀, added to the clipped measure; 0 is the BZ ablation"""
    carry_omega: bool = True
    """start each rollout's Ω from the last update; off is the CLR ablation"""
    entropy_loss: bool = True
    """add ξ mean(ζ) to the loss; off is the EB ablation"""
    shift_logprobs: bool = True
    """add Ω to the stored log-probs; off is the SR ablation"""

    learning_rate: Positive = 2.5e-4
    """Adam's learning rate"""
    anneal_lr: bool = True
    """lower the learning rate linearly to 0"""
    bptt_steps: Count = 32
    """length of the chunks that training replays; must divide --num-steps"""
    gamma: Fraction = 0.99
    """discount factor"""
    gae_lambda: Fraction = 0.95
    """λ of generalised advantage estimation"""
    num_minibatches: Count = 4
    """minibatches in an epoch; must divide the number of chunks"""
    update_epochs: Size = 4
    """passes over each rollout"""
    norm_adv: bool = True
    """normalise advantages within each minibatch"""
    clip_coef: Positive = 0.1
    """PPO's clip range"""
    clip_vloss: bool = True
    """clip the value loss too"""
    ent_coef: Finite = 0.01
    """weight of PPO's own entropy bonus, which every method keeps"""
    vf_coef: Weight = 0.5
    """weight of the value loss"""
    max_grad_norm: Positive = 0.5
    """clip on each agent's gradient norm, over its actor and critic"""
    separate_clips: bool = False
    """clip the actor's gradient and the critic's apart, so that one cannot starve the other"""
    target_kl: Positive | None = None
    """end an agent's update after an epoch whose KL, from unshifted log-probs, is past this"""
    norm_obs: bool = False
    """standardise vector observations by their running mean and spread"""
    norm_values: bool = False
    """let the critic learn in units of the returns' running mean and spread (PopArt)"""
    encoder_size: training.SizeOrZero = 0
    """units in the layer before each GRU; 0 is the source's choice: none for vectors, and 512 for images"""
    actor_size: Size = 512
    """units in the actor's GRU"""
    critic_size: Size = 128
    """units in the critic's GRU"""


# ====================================================== Networks ======================================================


def linear(inputs: int, outputs: int, gain: float, generator: torch.Generator) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain, generator)
    nn.init.zeros_(layer.bias)
    return layer


class Moments(nn.Module):
    """A running mean and spread. Each new batch weighs its share of all that was seen, or `least_rate` if more."""

    def __init__(self, size: int, least_rate: float) -> None:
        super().__init__()
        self.least_rate = least_rate
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(size))
        self.spread = nn.Buffer(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.spread

    def add(self, samples: Tensor, weights: Tensor) -> None:
        """Takes in the samples [B, size] whose weight [B] is 1."""
        count = weights.sum()
        shares = (weights / count.clamp(min=1))[:, None]
        offsets = samples - self.mean
        step = (shares * offsets).sum(0)
        variance = (shares * (offsets - step).square()).sum(0)
        self.count.add_(count)
        rate = (count / self.count.clamp(min=1)).clamp(min=self.least_rate) * (count > 0)
        variance = torch.lerp(self.spread.square(), variance, rate) + rate * (1 - rate) * step.square()
        self.mean.add_(rate * step)
        self.spread.copy_(variance.sqrt().clamp(min=1e-4))


# <<< shared


class Encoder(nn.Module):
    """What stands in front of a GRU. Under the source's recipe, vectors go straight in."""

    def __init__(self, args: Args, seat: Seat, generator: torch.Generator) -> None:
        super().__init__()
        inputs = args.frame_stack * seat.vector_size
        self.features = args.encoder_size or inputs  # the size of its output
        self.moments = Moments(inputs, least_rate=0) if args.norm_obs else None
        self.linear = linear(inputs, self.features, math.sqrt(2), generator) if args.encoder_size else None

    def vectors(self, obs: Tensor) -> Tensor:
        return training.as_float(obs).flatten(1)

    @training.in_run_precision
    def forward(self, obs: Tensor) -> Tensor:
        """[B, S, ...] as stored, to [B, features]."""
        x = self.vectors(obs)
        if self.moments is not None:
            x = self.moments(x).clamp(-10, 10)
        if self.linear is not None:
            x = self.linear(x).relu()
        return x


# >>> shared: written in ppo_decentralised_ram.py, copied to ppo_decentralised_pixel.py by scripts/sync_shared.py
class Network(nn.Module):
    """An actor or a critic: encoder, GRU, tanh, linear head."""

    def __init__(
        self, args: Args, seat: Seat, size: int, outputs: int, gain: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.encoder = Encoder(args, seat, generator)
        self.input = linear(self.encoder.features, 3 * size, 1.0, generator)  # nn.GRU's weight_ih and bias_ih
        self.recurrent = linear(size, 3 * size, 1.0, generator)  # its weight_hh and bias_hh
        self.head = linear(size, outputs, gain, generator)
        self.first_state = nn.Buffer(torch.zeros(size), persistent=False)  # [H]: the state as an episode begins

    def cell(self, x: Tensor, state: Tensor) -> Tensor:
        """One step of the GRU: x [B, features] and state [B, H], to the next state."""
        x_reset, x_update, x_new = self.input(x).chunk(3, 1)
        h_reset, h_update, h_new = self.recurrent(state).chunk(3, 1)
        reset = torch.sigmoid(x_reset + h_reset)
        update = torch.sigmoid(x_update + h_update)
        new = torch.tanh(x_new + reset * h_new)
        return (1 - update) * new + update * state

    @kernel_may_stand_in  # but only once it has matched this code, so an edit here or in `cell` takes effect
    def unroll(self, x: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        outputs, states = [], []
        for t in range(len(x)):
            state = torch.where(keep[t, :, None], state, self.first_state)
            states.append(state)
            state = self.cell(x[t], state)
            outputs.append(torch.tanh(state))
        return torch.stack(outputs), torch.stack([*states, state]).detach()

    def forward(self, obs: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """obs [T, B, S, ...]; state [B, H]; keep [T, B], false at an episode's first step.

        Returns the outputs [T, B, outputs], and the states [T + 1, B, H]: those that the steps began from, and then the
        one that the last step left.
        """
        x = self.encoder(obs.flatten(0, 1)).view(*keep.shape, -1)  # [T, B, features]
        hidden, states = self.unroll(x, state, keep)
        return self.head(hidden), states


def make_actor(args: Args, seat: Seat, generator: torch.Generator) -> Network:
    return Network(args, seat, args.actor_size, seat.num_actions, 0.01, generator)


def make_critic(args: Args, seat: Seat, generator: torch.Generator) -> Network:
    return Network(args, seat, args.critic_size, 1, 1.0, generator)


# ==================================================== Regularisers ====================================================
# A measure takes the log-probs of all actions [..., K] and of the action taken [...]. To add a method, write its
# measure and give it a line in REGULARISERS.

MAX_OMEGA = 20.0  # without this bound PPO's ratio overflows
MAX_EXPONENT = 20.0  # far past any clip, and low enough that a squared gradient fits in float32

Figures = dict[str, Any]  # one number by each name; all that an update returns are logged


def shannon(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """H = −Σ p log p"""
    return -(log_p.exp() * log_p).sum(-1)


def ade(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """−(log p_d + 1) / H"""
    return -(log_p_taken + 1) / shannon(log_p, log_p_taken).clamp(min=1e-6)


def reco(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """Σ p² / p_d"""
    return ((2 * log_p).logsumexp(-1) - log_p_taken).clamp(max=MAX_EXPONENT).exp()


def gini(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """1 − Σ p², the chance that two draws differ. It and its gradient are bounded, so it needs no κ."""
    return 1 - (2 * log_p).exp().sum(-1)


def follow_target(xi: float, progress: float, figures: Figures, memory: dict[str, Any]) -> float:
    """Embraces entropy below a target and shuns it above. The target falls from the agent's first entropy to 0."""
    first = memory.setdefault("first_entropy", max(figures["entropy"], 1e-6))
    excess = figures["entropy"] / first - (1 - progress)
    return xi * min(max(5 * excess, -1), 1)  # all of ξ once it is a fifth of the first entropy away


class Regulariser(NamedTuple):
    measure: Callable[[Tensor, Tensor], Tensor] | None
    xi: float  # the default ξ, whose sign is the direction that the method's name stands for
    kappa: float = math.inf  # the default κ
    shift: bool | None = None  # whether Ω shifts the stored log-probs; with False, the method is a term in the loss
    # After each update, schedule(the first ξ, the run's progress, the agent's figures, a dict to keep) is the next ξ.
    schedule: Callable[[float, float, Figures, dict[str, Any]], float] | None = None
    omega_sign: int = 1  # −1 where the source's equations for the shift give ξ the other sign than its loss does


REGULARISERS = {
    "base": Regulariser(None, xi=0.0),
    "shannon": Regulariser(shannon, xi=-0.001, shift=True, omega_sign=-1),
    "ade": Regulariser(ade, xi=-0.005, shift=True, omega_sign=-1),
    "ade_neg": Regulariser(ade, xi=0.01, kappa=2.0, shift=True, omega_sign=-1),
    "reco": Regulariser(reco, xi=0.001, kappa=20.0, shift=True),
    "reco_neg": Regulariser(reco, xi=-0.001, kappa=20.0, shift=True),
    # These two are ours, after the source's chapter 8.
    "gini_neg": Regulariser(gini, xi=0.01, shift=False),
    "adaptive": Regulariser(shannon, xi=0.1, shift=False, schedule=follow_target),
}


def xi_factor(args: Args, progress: float) -> float:
    """What --xi-schedule multiplies ξ by, once this share of the run is done."""
    phases_left = args.xi_phases - 1 - int(progress * args.xi_phases)
    factors = {"constant": 1, "rising": progress, "falling": 1 - progress, "alternating": (-1) ** (phases_left % 2)}
    return factors[args.xi_schedule]


# ================================================ Acting and recording ================================================


class Choice(NamedTuple):
    """What an agent did in one step of N games, and what it knew."""

    action: Tensor  # [N]
    logits: Tensor  # [N, K]
    obs: Tensor  # [N, S, ...]
    state: Tensor  # [N, H], which the step began from


class Player:
    """An actor in N games, with what it remembers of each. Evaluation plays through this class too."""

    def __init__(self, actor: Network, args: Args, seat: Seat, num_games: int) -> None:
        self.actor = actor
        self.actor_state = actor.first_state.detach().repeat(num_games, 1)  # [N, H]
        shape = (num_games, args.frame_stack, *seat.frame_shape)
        self.obs = torch.zeros(shape, dtype=seat.frame_dtype, device=self.actor_state.device)  # [N, S, ...]

    @torch.inference_mode()
    def act(self, view: View, noise: Tensor) -> Choice:
        """With Gumbel noise [N, K] the actions are samples from the policy, and with zeros they are its likeliest."""
        obs = training.stacked(self.obs, view.frame, view.keep)
        logits, states = self.actor(obs[None], self.actor_state, view.keep[None])
        logits = training.masked(logits[0], view.mask)
        state, next_state = states.unbind()
        # Where it waits for its turn, its memory stays as it is.
        training.overwrite(self.obs, obs, where=view.moving)
        training.overwrite(self.actor_state, next_state, where=view.moving)
        return Choice((logits + noise).argmax(1), logits, obs, state)


class Buffer:
    """One agent's rollout. It is allocated once, on the device, and filled in place."""

    def __init__(self, args: Args, seat: Seat, player: Player, critic: Network, take_turns: bool) -> None:
        zeros = partial(torch.zeros, device=player.obs.device)
        T, N, K = args.num_steps, args.num_envs, seat.num_actions
        # Training replays chunks, each from the state at its start. With turns, any step may come to start one.
        self.state_every = 1 if take_turns else args.bptt_steps
        self.actor_states = zeros(T // self.state_every, *player.actor_state.shape)
        self.critic_states = zeros(T + 1, N, len(critic.first_state))
        self.obs = zeros(T + 1, *player.obs.shape, dtype=player.obs.dtype)  # its last row is what comes next
        self.keep = zeros(T + 1, N, dtype=torch.bool)  # false where a step does not follow on from the one before
        self.masks = ~zeros(T, N, K, dtype=torch.bool)  # the actions allowed
        self.logits = zeros(T, N, K)
        self.actions = zeros(T, N, dtype=torch.long)
        self.present = zeros(T, N)  # 1 where the agent acted
        self.chose = zeros(T, N)  # 1 where it acted, and more than one action was allowed
        self.rewards = zeros(T, N)
        self.values = zeros(T, N)
        self.advantages = zeros(T, N)
        self.logprobs = zeros(T, N)
        self.shift = zeros(T, N)  # Algorithm 2's stored log-prob is logprobs + shift
        self.moves = zeros(N, dtype=torch.long) + T  # the rows in use in each game
        self.cuts: tuple[Tensor, Tensor, Tensor] | None = None  # steps, games and last frames, where time ran out

    def add(self, t: int, choice: Choice) -> None:
        self.obs[t] = choice.obs
        self.logits[t] = choice.logits
        self.actions[t] = choice.action
        if t % self.state_every == 0:
            self.actor_states[t // self.state_every] = choice.state


class Minibatch:
    """B chunks of a buffer. They are numbered across the games, and then through time."""

    def __init__(self, args: Args, chunks: Tensor) -> None:
        self.starts = chunks // args.num_envs * args.bptt_steps  # [B]
        self.games = chunks % args.num_envs  # [B]
        steps = self.starts + torch.arange(args.bptt_steps, device=chunks.device)[:, None]  # [L, B]
        self.rows = (steps * args.num_envs + self.games).flatten()

    def take(self, stored: Tensor) -> Tensor:
        """[T, N, ...] to [L, B, ...]."""
        return stored.flatten(0, 1).index_select(0, self.rows).unflatten(0, (-1, len(self.games)))


# ====================================================== Learning ======================================================


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, goes_on: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages [T, N]. `goes_on` is true where the next row belongs to the same episode."""
    deltas = rewards + gamma * next_values - values
    return training.discounted_sums(deltas, gamma * lam * goes_on)


def mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean over steps and games, of those whose weight is 1."""
    return (values * weights).sum((-2, -1)) / weights.sum().clamp(min=1)


def means(weights: Tensor, **values: Tensor) -> Figures:
    return dict(zip(values, mean(torch.stack(list(values.values())).detach(), weights)))


class Agent:
    """One independent learner. Nothing in here is shared with another agent, or computed from another's data.

    A resume restores its attributes and its player's: networks, optimisers, generators, tensors, numbers and dicts.
    """

    def __init__(self, args: Args, seat: Seat, hardware: Hardware, take_turns: bool) -> None:
        self.args = args
        self.seat = seat
        self.hardware = hardware
        self.device = hardware.device
        self.generator = training.agent_generator(args.seed, seat)
        self.actor = hardware.speed_up(make_actor(args, seat, self.generator), args.bptt_steps)
        self.critic = hardware.speed_up(make_critic(args, seat, self.generator), args.bptt_steps)
        self.actor_parameters = list(self.actor.parameters())
        self.critic_parameters = list(self.critic.parameters())
        self.parameters = self.actor_parameters + self.critic_parameters
        rate = torch.tensor(args.learning_rate, device=self.device)
        self.adam = torch.optim.Adam(self.parameters, rate, eps=1e-5, fused=True, capturable=rate.is_cuda)

        self.player = Player(self.actor, args, seat, args.num_envs)
        self.buffer = Buffer(args, seat, self.player, self.critic, take_turns)
        self.critic_state = self.critic.first_state.detach().repeat(args.num_envs, 1)  # [N, H]
        self.value_moments = Moments(1, least_rate=0.05).to(self.device)  # the units of the critic's outputs
        self.unfinished_moves: dict[str, Tensor] = {}  # those whose outcome it is still waiting for

        method = REGULARISERS[args.regulariser[seat.number]]
        self.regulariser = method._replace(xi=args.xi[seat.number], kappa=args.kappa[seat.number])
        self.xi = torch.tensor(self.regulariser.xi * xi_factor(args, 0), device=self.device)
        self.omega = torch.zeros((), device=self.device)  # the carry, which the next rollout's Ω starts from
        self.schedule_memory: dict[str, Any] = {}

        # With --fused, a GPU compiles these as they are written, and checks each against the plain function.
        self.fused_act = hardware.fuse(self.act)
        self.fused_gae = hardware.fuse(gae)
        self.fused_actor_loss = hardware.fuse(self.actor_loss)
        self.fused_critic_loss = hardware.fuse(self.critic_loss)
        # A GPU records these once and replays them, so a value that they read and that changes must be a tensor.
        self.fast_value = hardware.capture(self.value)
        self.fast_train_minibatch = hardware.capture(self.train_minibatch)

    def act(self, view: View, noise: Tensor) -> Choice:
        return self.player.act(view, noise)

    def xi_zeta(self, log_p: Tensor, log_p_taken: Tensor) -> Tensor:
        """Algorithm 2: ξ ζ, where ζ = clip(m, −κ, κ) + ζ₀."""
        measure, kappa = self.regulariser.measure, self.regulariser.kappa
        if measure is None:
            return torch.zeros_like(log_p_taken)
        return self.xi * (measure(log_p, log_p_taken).clamp(-kappa, kappa) + self.args.base_zeta)

    def value(self, obs: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """The critic's values [T, B] in the rewards' units, and its states."""
        outputs, states = self.critic(obs, state, keep)
        return self.value_moments.mean + self.value_moments.spread * outputs[..., 0], states

    @torch.no_grad()
    def estimate_advantages(self) -> None:
        """The critic has no say in play, so it runs afterwards, a chunk at a time."""
        args, buffer = self.args, self.buffer
        state = self.critic_state
        for t in range(0, args.num_steps, args.bptt_steps):
            steps = slice(t, t + args.bptt_steps)
            buffer.values[steps], states = self.fast_value(buffer.obs[steps], state, buffer.keep[steps])
            buffer.critic_states[steps] = states[:-1]
            state = states[-1]
        buffer.critic_states[-1] = state
        self.critic_state.copy_(buffer.critic_states[buffer.moves, torch.arange(args.num_envs, device=self.device)])

        # After a true ending there is no next value. After a time limit, it is that of the true last observation.
        last_values, _ = self.value(buffer.obs[-1:], state, buffer.keep[-1:])
        next_values = torch.cat([buffer.values[1:], last_values]) * buffer.keep[1:]
        if buffer.cuts is not None:
            times, games, frames = buffer.cuts
            obs = torch.stack([buffer.obs[times, games], training.stacked(buffer.obs[times, games], frames)])
            unbroken = torch.ones(obs.shape[:2], dtype=torch.bool, device=self.device)
            values, _ = self.value(obs, buffer.critic_states[times, games], unbroken)
            next_values[times, games] = values[1]
        goes_on = buffer.keep[1:] & (torch.arange(1, args.num_steps + 1, device=self.device)[:, None] < buffer.moves)
        advantages = self.fused_gae(buffer.rewards, buffer.values, next_values, goes_on, args.gamma, args.gae_lambda)
        buffer.advantages[:] = advantages

    @torch.no_grad()
    def rescale_values(self) -> None:
        """PopArt: the critic's units follow the returns, and its head changes so that its values stay as they were."""
        buffer, moments, head = self.buffer, self.value_moments, self.critic.head
        old_mean, old_spread = moments.mean.clone(), moments.spread.clone()
        moments.add((buffer.advantages + buffer.values).view(-1, 1), buffer.present.flatten())
        head.weight.mul_(old_spread / moments.spread)
        head.bias.copy_(moments(old_mean + old_spread * head.bias))

    @torch.no_grad()
    def shift_logprobs(self) -> Tensor:
        """Algorithm 2, the rollout's part: each step's Ω is the carry plus its ξ ζ, and is added to its log-prob."""
        args, buffer = self.args, self.buffer
        log_p = buffer.logits.log_softmax(-1)
        buffer.logprobs[:] = log_p.gather(-1, buffer.actions[..., None])[..., 0]
        increments = self.xi_zeta(log_p, buffer.logprobs) * buffer.chose  # [T, N]
        if args.reading == 2:
            omega = self.regulariser.omega_sign * (self.omega + increments)
        else:
            omega = self.omega + increments.cumsum(0)  # one running Ω for each game, which episode ends leave alone
        shifts = args.shift_logprobs and self.regulariser.shift is not False
        bound = MAX_OMEGA if args.bound_omega else math.inf
        buffer.shift[:] = omega.clamp(-bound, bound) if shifts else 0
        return omega

    def actor_loss(self, batch: Minibatch, obs: Tensor, keep: Tensor) -> tuple[Tensor, Figures]:
        """Algorithm 2, a minibatch's part."""
        args, buffer, take = self.args, self.buffer, batch.take
        chose = take(buffer.chose)  # [L, B], like all that follow but logits and log_p, which are [L, B, K]
        logits, _ = self.actor(obs, buffer.actor_states[batch.starts // buffer.state_every, batch.games], keep)
        log_p = training.masked(logits, take(buffer.masks)).log_softmax(-1)
        log_p_taken = log_p.gather(-1, take(buffer.actions)[..., None])[..., 0]
        advantages = take(buffer.advantages)
        if args.norm_adv:
            centred = (advantages - mean(advantages, chose)) * chose
            advantages = centred / ((centred.square().sum() / (chose.sum() - 1).clamp(min=1)).sqrt() + 1e-8)

        log_ratio = (log_p_taken - take(buffer.logprobs)).clamp(max=MAX_EXPONENT)
        ratio = (log_ratio - take(buffer.shift)).exp()  # Algorithm 2: exp(new log p_d − stored log-prob)
        clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = torch.max(-advantages * ratio, -advantages * clipped_ratio)
        entropy = shannon(log_p, log_p_taken)
        xi_zeta = self.xi_zeta(log_p, log_p_taken)
        regulariser_loss = xi_zeta * args.entropy_loss  # Algorithm 2: the loss gains ξ mean(ζ)
        if self.regulariser.measure is ade and args.reading == 2:  # ADE's measure is a gradient, and this is its loss
            regulariser_loss = self.xi * entropy / entropy.detach().clamp(min=1e-6) * args.entropy_loss
        loss = mean(policy_loss - args.ent_coef * entropy + regulariser_loss, chose)

        with torch.no_grad():
            return loss, means(
                chose,
                entropy=entropy,
                policy_loss=policy_loss,
                regulariser_loss=regulariser_loss,
                clipfrac=(ratio - 1).abs() > args.clip_coef,
                unshifted_clipfrac=log_ratio.expm1().abs() > args.clip_coef,
                approx_kl=log_ratio.expm1() - log_ratio,
                old_approx_kl=-log_ratio,
                xi_zeta=xi_zeta,
            )

    def critic_loss(self, batch: Minibatch, obs: Tensor, keep: Tensor) -> tuple[Tensor, Figures]:
        args, buffer, take = self.args, self.buffer, batch.take
        outputs, _ = self.critic(obs, buffer.critic_states[batch.starts, batch.games], keep)
        values = outputs[..., 0]  # [L, B]
        old_values = self.value_moments(take(buffer.values))
        returns = take(buffer.advantages) / self.value_moments.spread + old_values
        errors = (values - returns).square()
        if args.clip_vloss:
            clipped_values = old_values + (values - old_values).clamp(-args.clip_coef, args.clip_coef)
            errors = torch.max(errors, (clipped_values - returns).square())
        value_loss = 0.5 * mean(errors, take(buffer.present))
        return args.vf_coef * value_loss, {"value_loss": value_loss.detach()}

    def train_minibatch(self, chunks: Tensor) -> Figures:
        """One step of Adam on the sum of the two losses."""
        batch = Minibatch(self.args, chunks)
        obs = batch.take(self.buffer.obs)
        keep = batch.take(self.buffer.keep)

        def differentiate(loss_function: Callable[..., tuple[Tensor, Figures]]) -> Figures:
            loss, figures = loss_function(batch, obs, keep)
            loss.backward()
            return figures

        self.adam.zero_grad()
        of_actor, of_critic = self.hardware.branch(differentiate, [self.fused_actor_loss, self.fused_critic_loss])
        actor_norm = training.gradient_norm(self.actor_parameters)
        critic_norm = training.gradient_norm(self.critic_parameters)
        if self.args.separate_clips:
            training.clip_gradients(self.actor_parameters, self.args.max_grad_norm, actor_norm)
            training.clip_gradients(self.critic_parameters, self.args.max_grad_norm, critic_norm)
        else:
            norm = torch.stack([actor_norm, critic_norm]).norm()
            training.clip_gradients(self.parameters, self.args.max_grad_norm, norm)
        self.adam.step()
        return of_actor | of_critic | {"actor_grad_norm": actor_norm, "critic_grad_norm": critic_norm}

    def update(self, learning_rate: float) -> Figures:
        """Learns from the buffer. Returns the figures to log."""
        args, buffer = self.args, self.buffer
        self.adam.param_groups[0]["lr"].fill_(learning_rate)
        self.estimate_advantages()
        if args.norm_values:
            self.rescale_values()
        omega = self.shift_logprobs()

        num_chunks = args.batch_size // args.bptt_steps
        orders = torch.stack([torch.randperm(num_chunks, generator=self.generator) for _ in range(args.update_epochs)])
        history = []
        for order in orders.to(self.device, non_blocking=True):  # Algorithm 2: for each epoch
            for chunks in order.view(args.num_minibatches, -1):  # Algorithm 2: for each minibatch
                history.append(self.fast_train_minibatch(chunks))
            if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
                break
        self.omega.copy_(history[-1]["xi_zeta"] * args.carry_omega)  # Algorithm 2: Ω ← ξ mean(ζ) of the last minibatch
        for encoder in (self.actor.encoder, self.critic.encoder):
            if encoder.moments is not None:  # only now, so that learning saw its inputs as playing did
                encoder.moments.add(encoder.vectors(buffer.obs[:-1].flatten(0, 1)), buffer.present.flatten())

        figures = {name: torch.stack([each[name] for each in history]).mean(0) for name in history[0]}
        del figures["xi_zeta"]
        figures |= means(buffer.chose, omega=omega, at_bound=omega.abs() >= MAX_OMEGA)
        explained = training.explained_variance(buffer.advantages + buffer.values, buffer.values, buffer.present)
        return figures | {"explained_variance": explained, "xi": self.xi}

    def schedule_xi(self, progress: float, figures: Figures) -> None:
        """Sets ξ for the next update."""
        xi, schedule = self.regulariser.xi, self.regulariser.schedule
        if schedule:
            xi = schedule(xi, progress, figures, self.schedule_memory)
        self.xi.fill_(xi * xi_factor(self.args, progress))


class Team(training.BaseTeam):
    """The games and the agents in them. It passes each agent its own observations and rewards, and nothing else."""

    def __init__(self, args: Args, games: Games, hardware: Hardware) -> None:
        super().__init__(args, games, hardware, Agent, REGULARISERS)  # starts the games, and makes `self.agents`
        self.fast_act, self.fast_play = self.accelerated(self.act, self.play)

    def act(self, views: list[View], noise: list[Tensor]) -> list[Choice]:
        def choose(seat: int) -> Choice:
            return self.agents[seat].fused_act(views[seat].to(self.hardware.device), noise[seat])

        return self.hardware.branch(choose, range(len(views)), threads=self.act_on_threads)

    def play(self, step: Step, noise: list[Tensor]) -> tuple[Step, Outcomes]:
        """Plays T steps on from `step`, and fills each agent's buffer. Returns the last step, and what all paid."""
        args, device = self.args, self.hardware.device
        steps = [step]
        for t, noise_now in enumerate(zip(*noise)):  # Algorithm 2: for each step of the rollout
            choices = self.fast_act(self.games.views(step), list(noise_now))
            for agent, choice in zip(self.agents, choices):
                agent.buffer.add(t, choice)
            step = self.games.step(torch.stack([choice.action for choice in choices], 1))
            steps.append(step)

        present = torch.stack([each.present for each in steps[:-1]]).to(device)  # [T, N, A]
        keep = torch.stack([each.keep for each in steps]).to(device)  # [T + 1, N, A]
        scores = torch.stack([each.score for each in steps[1:]]).to(device)  # [T, N, A]
        rewards = scores.clamp(-1, 1) if args.clip_rewards else scores
        for seat, agent in enumerate(self.agents):
            buffer = agent.buffer
            buffer.present[:] = present[..., seat]
            buffer.keep[:] = keep[..., seat]
            buffer.rewards[:] = rewards[..., seat]
            buffer.obs[-1] = training.stacked(agent.player.obs, step.frames[seat].to(device), buffer.keep[-1])
            if step.masks:
                buffer.masks[:] = torch.stack([each.masks[seat] for each in steps[:-1] if each.masks])
            buffer.cuts = training.cut_episodes(steps, seat, device)
            if self.games.take_turns:  # it learns from its own moves, and is discounted for each of those alone
                training.keep_own_moves(buffer, step.present[:, seat].to(device), agent.unfinished_moves)
            buffer.chose[:] = buffer.present * (buffer.masks.sum(-1) > 1)
        return step, Outcomes(rewards, scores, torch.stack([each.done for each in steps[1:]]))

    def rollout(self) -> Outcomes:
        noise = [training.gumbel(agent.buffer.logits.shape, agent.generator).to(agent.device) for agent in self.agents]
        self.step, outcomes = self.fast_play(self.step, noise)
        return outcomes

    def update(self, learning_rate: float) -> list[Figures]:
        figures = self.hardware.branch(lambda agent: agent.update(learning_rate), self.agents, threads=True)
        return training.to_floats(figures)


# ======================================================== Main ========================================================


def parse_args(argv: Sequence[str]) -> Args:
    return training.read_args(Args, argv, REGULARISERS, TUNED)


@training.command
def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(sys.argv[1:] if argv is None else argv)
    with training.Run(args, __file__) as run:
        team = Team(args, run.games, run.hardware)
        for update in run.updates(team):  # Algorithm 2: for each update. The run resumes, saves and stops in between.
            learning_rate = args.learning_rate
            if args.anneal_lr:
                learning_rate *= 1 - run.progress(update)
            outcomes = team.rollout()
            figures = team.update(learning_rate)
            run.log(outcomes, figures, learning_rate)
            for agent, own in zip(team.agents, figures):
                if agent.regulariser.schedule or args.xi_schedule != "constant":
                    agent.schedule_xi(run.progress(update + 1), own)
    return run.exit_status


if __name__ == "__main__":
    sys.exit(main())
# <<< shared
