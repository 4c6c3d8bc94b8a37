"""Fully decentralised PPO on images: Cooperative Pong, Atari screens, or an environment of your own.

    python ppo_decentralised_pixel.py --env-id cooperative_pong --regulariser reco_neg --xi -0.001 --kappa 20

Independent recurrent PPO agents, each with an entropy regulariser from the dissertation of Kruger (2023). This file
holds the whole method: flags, networks, the rollout buffer, regularisers, the agent, the team, and the loop over
updates. Search for "Algorithm 2". The environments, the run directory and the fast kernels are imported. To try an
idea, copy this file and change it; docs/extending.md has worked edits.

Shapes: T steps, N environments, A agents, S stacked frames, K actions, H units of a GRU. A minibatch is B chunks of
L steps. A continuous or large action has P heads: actions then end in [P], and logits and masks in [P, K]. `keep` is
the opposite of CleanRL's `dones`: it is false at an episode's first step.
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

# Idle OpenMP threads would spin for milliseconds, and starve agents and other runs. This is read as torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from decentralised_ppo import training
from decentralised_ppo.games import Games, Seat, Step, View
from decentralised_ppo.gru import kernel_may_stand_in
from decentralised_ppo.training import Count, Finite, Fraction, Hardware, Outcomes, Positive, Size, Weight

RunArgs = training.PixelRunArgs  # the flags of any learner: the environment, length, device and run directory

# With --recipe tuned, these replace the dissertation's defaults in `Args`.
TUNED = {
    "regulariser": ("base",),
    "clip_rewards": False,
    "frame_stack": 1,
    "num_steps": 64,
    "bptt_steps": 16,
    "learning_rate": 1e-3,
    "gamma": 0.95,
    "clip_coef": 0.2,
    "encoder_size": 128,
    "actor_size": 64,
    "critic_size": 64,
    "norm_obs": True,
    "norm_values": True,
    "separate_clips": True,
}

# >>> shared: written in ppo_decentralised_ram.py, copied to ppo_decentralised_pixel.py by scripts/sync_shared.py
# ======================================================= Flags ========================================================


@dataclass
class Args(training.RecipeArgs, RunArgs):
    """Train independent recurrent PPO agents that embrace or shun entropy. None means the default for the run."""

    action_heads: ClassVar[bool] = True  # asks the environments for a head for each part of an action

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
    anneal_ent_coef: bool = False
    """lower that weight linearly to 0"""
    vf_coef: Weight = 0.5
    """weight of the value loss"""
    max_grad_norm: Positive = 0.5
    """clip on each agent's gradient norm, over its actor and critic"""
    separate_clips: bool = False
    """clip the actor's and the critic's gradients separately, so that a large one cannot shrink the other"""
    target_kl: Positive | None = None
    """end an agent's update after an epoch whose KL, from unshifted log-probs, is past this"""
    norm_obs: bool = False
    """standardise vector observations by their running mean and standard deviation"""
    norm_values: bool = False
    """let the critic learn in units of the returns' running mean and standard deviation (PopArt)"""
    encoder_size: training.SizeOrZero = 0
    """units in the layer before each GRU; 0 is the dissertation's choice: none for vectors, and 512 for images"""
    layer_norm: bool = False
    """normalise that layer's output, and start its weights small, so that each step of Adam changes more"""
    recurrent: bool = True
    """give the networks a GRU; without one, each has a feed-forward layer of the same size in its place"""
    recurrent_critic: bool = True
    """off makes the critic alone feed-forward"""
    critic_context: bool = False
    """also give the critic its agent's last reward, and the agent's step count in the episode"""
    actor_size: Size = 512
    """units in the actor's GRU"""
    critic_size: Size = 128
    """units in the critic's GRU"""

    # The regulariser adds ξ ζ to the loss, where ζ is a clipped measure of entropy, and shifts stored log-probs by Ω.
    regulariser: training.Names = ("reco_neg",)
    """base, shannon, ade, ade_neg, reco, reco_neg, gini_neg or adaptive: one for all agents, or one each"""
    xi: training.Xis = ()
    """ξ, the regulariser's weight, signed or as a magnitude: one for all agents, or one each; base ignores it"""
    kappa: training.Kappas = ()
    """κ, the clip on the regulariser's measure, inf for none: one for all agents, or one each; base ignores it"""
    xi_schedule: Literal["constant", "rising", "falling", "alternating"] = "constant"
    """how ξ changes over the run: up from 0, down to 0, or with its sign reversed in every other phase"""
    xi_phases: Size = 10
    """phases of the alternating schedule; the last one has the method's own sign"""
    reading: Literal[1, 2] = 2
    """the reading of the dissertation (docs/method.md); under 1, Ω accumulates, and entropy can move the wrong way"""
    bound_omega: bool = True
    """keep the shift within ±20; without that, as in the dissertation, a large ξ can end a run with NaN"""
    base_zeta: Finite = -0.17
    """ζ₀, added to the clipped measure; 0 is the BZ ablation"""
    carry_omega: bool = True
    """start each rollout's Ω from the last update; off is the CLR ablation"""
    entropy_loss: bool = True
    """add ξ mean(ζ) to the loss; off is the EB ablation"""
    shift_logprobs: bool = True
    """add Ω to the stored log-probs; off is the SR ablation"""


# ====================================================== Networks ======================================================


def make_linear(input_size: int, output_size: int, gain: float, generator: Generator) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain, generator)
    nn.init.zeros_(layer.bias)
    return layer


class RunningMeanStd(nn.Module):
    """Running statistics. A batch's weight is its fraction of all samples so far, or `min_update_rate` if larger."""

    def __init__(self, size: int, min_update_rate: float) -> None:
        super().__init__()
        self.min_update_rate = min_update_rate
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def update(self, samples: Tensor, mask: Tensor) -> None:
        """Adds the samples [B, size] whose mask [B] is 1."""
        count = mask.sum()
        weights = (mask / count.clamp(min=1))[:, None]
        offsets = samples - self.mean
        delta = (weights * offsets).sum(0)
        variance = (weights * (offsets - delta).square()).sum(0)
        self.count.add_(count)
        rate = (count / self.count.clamp(min=1)).clamp(min=self.min_update_rate) * (count > 0)
        variance = torch.lerp(self.std.square(), variance, rate) + rate * (1 - rate) * delta.square()
        self.mean.add_(rate * delta)
        self.std.copy_(variance.sqrt().clamp(min=1e-4))


# <<< shared


class Encoder(nn.Module):
    """The layers before a GRU: three convolutions and a linear layer, with a ReLU after each."""

    def __init__(self, args: Args, seat: Seat, generator: Generator) -> None:
        super().__init__()
        self.seat = seat
        self.features = args.encoder_size or 512  # the size of its output
        planes, height, width = seat.image_shape
        shapes = [(32, args.frame_stack * planes, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3)]
        self.weights = nn.ParameterList(nn.init.orthogonal_(torch.empty(s), math.sqrt(2), generator) for s in shapes)
        self.biases = nn.ParameterList(torch.zeros(shape[0]) for shape in shapes)
        blank_image = torch.zeros(1, args.frame_stack * planes, height, width)
        convolved_size = self.convolve(blank_image).shape[1]  # 3,136 at 84×84
        vector_size = args.frame_stack * seat.vector_size  # the values that an observation has beside its image
        self.obs_normaliser = RunningMeanStd(vector_size, min_update_rate=0) if args.norm_obs and vector_size else None
        gain = 0.3 if args.layer_norm else math.sqrt(2)
        self.linear = make_linear(convolved_size + vector_size, self.features, gain, generator)
        self.norm = nn.LayerNorm(self.features, elementwise_affine=False) if args.layer_norm else nn.Identity()

    def get_vectors(self, obs: Tensor) -> Tensor:
        return self.seat.split(obs)[1]

    def convolve(self, images: Tensor) -> Tensor:
        """[B, S × planes, height, width], to [B, rows × columns × 64]."""
        x = training.first_conv2d(images, self.weights[0], self.biases[0], stride=4).relu_()
        x = F.conv2d(x, self.weights[1], self.biases[1], stride=2).relu_()
        x = F.conv2d(x, self.weights[2], self.biases[2], stride=1).relu_()
        return x.permute(0, 2, 3, 1).flatten(1)

    @training.in_run_precision
    def forward(self, obs: Tensor) -> Tensor:
        """[B, S, ...] as stored, to [B, features]."""
        images, vectors = self.seat.split(obs)
        x = training.in_parts(self.convolve, images)
        if self.obs_normaliser is not None:
            vectors = self.obs_normaliser(vectors).clamp(-10, 10)
        if self.seat.vector_size:
            x = torch.cat([x, vectors], 1)
        return self.norm(self.linear(x).relu())


# >>> shared: written in ppo_decentralised_ram.py, copied to ppo_decentralised_pixel.py by scripts/sync_shared.py
class CriticEncoder(Encoder):
    """With --critic-context, the features end with the agent's context, which `Agent.compute_contexts` describes."""

    def __init__(self, args: Args, seat: Seat, generator: Generator) -> None:
        super().__init__(args, seat, generator)
        self.context_normaliser = RunningMeanStd(2, min_update_rate=0) if args.critic_context else None
        self.features += 2 * args.critic_context

    def forward(self, obs: Tensor, context: Tensor) -> Tensor:
        x = super().forward(obs)
        if self.context_normaliser is None:
            return x
        return torch.cat([x, self.context_normaliser(context.view(-1, 2)).clamp(-10, 10)], 1)


class Network(nn.Module):
    """An actor or a critic: encoder, GRU, tanh, linear head."""

    def __init__(self, encoder: Encoder, hidden_size: int, output_size: int, gain: float, generator: Generator) -> None:
        super().__init__()
        self.encoder = encoder
        self.input = make_linear(self.encoder.features, 3 * hidden_size, 1.0, generator)  # nn.GRU's weight_ih, bias_ih
        self.recurrent = make_linear(hidden_size, 3 * hidden_size, 1.0, generator)  # its weight_hh, bias_hh
        self.head = make_linear(hidden_size, output_size, gain, generator)
        self.initial_hidden_state = nn.Buffer(torch.zeros(hidden_size), persistent=False)  # [H]

    def cell(self, x: Tensor, hidden_state: Tensor) -> Tensor:
        """One step of the GRU: x [B, features] and hidden_state [B, H], to the next hidden state."""
        x_reset, x_update, x_new = self.input(x).chunk(3, 1)
        h_reset, h_update, h_new = self.recurrent(hidden_state).chunk(3, 1)
        reset = torch.sigmoid(x_reset + h_reset)
        update = torch.sigmoid(x_update + h_update)
        new = torch.tanh(x_new + reset * h_new)
        return (1 - update) * new + update * hidden_state

    @kernel_may_stand_in  # only while this method and `cell` are unedited, so an edit takes effect
    def unroll(self, x: Tensor, hidden_state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        outputs, hidden_states = [], []
        for t in range(len(x)):
            hidden_state = torch.where(keep[t, :, None], hidden_state, self.initial_hidden_state)
            hidden_states.append(hidden_state)
            hidden_state = self.cell(x[t], hidden_state)
            outputs.append(torch.tanh(hidden_state))
        return torch.stack(outputs), torch.stack([*hidden_states, hidden_state]).detach()

    def forward(self, obs: Tensor, hidden_state: Tensor, keep: Tensor, *context: Tensor) -> tuple[Tensor, Tensor]:
        """obs [T, B, S, ...]; hidden_state [B, H]; keep [T, B]; and for a critic, context [T, B, 2].

        Returns the outputs [T, B, output_size], and the hidden states [T + 1, B, H]: the one that each step began from,
        and then the one that the last step left.
        """
        x = self.encoder(obs.flatten(0, 1), *context).view(*keep.shape, -1)  # [T, B, features]
        x, hidden_states = self.unroll(x, hidden_state, keep)  # x is now [T, B, H]
        return self.head(x), hidden_states


class FeedForwardNetwork(nn.Module):
    """`Network` with a linear layer in place of the GRU, and so with hidden states of size 0."""

    def __init__(self, encoder: Encoder, hidden_size: int, output_size: int, gain: float, generator: Generator) -> None:
        super().__init__()
        self.encoder = encoder
        self.hidden = make_linear(self.encoder.features, hidden_size, 1.0, generator)
        self.head = make_linear(hidden_size, output_size, gain, generator)
        self.initial_hidden_state = nn.Buffer(torch.zeros(0), persistent=False)

    def forward(self, obs: Tensor, hidden_state: Tensor, keep: Tensor, *context: Tensor) -> tuple[Tensor, Tensor]:
        x = self.hidden(self.encoder(obs.flatten(0, 1), *context)).tanh()
        return self.head(x).view(*keep.shape, -1), hidden_state.repeat(len(keep) + 1, 1, 1)


def make_actor(args: Args, seat: Seat, generator: Generator) -> Network | FeedForwardNetwork:
    network_type = Network if args.recurrent else FeedForwardNetwork
    return network_type(Encoder(args, seat, generator), args.actor_size, math.prod(seat.logits_shape), 0.01, generator)


def make_critic(args: Args, seat: Seat, generator: Generator) -> Network | FeedForwardNetwork:
    network_type = Network if args.recurrent and args.recurrent_critic else FeedForwardNetwork
    return network_type(CriticEncoder(args, seat, generator), args.critic_size, 1, 1.0, generator)


# =========================================== Acting, and the rollout buffer ===========================================


class PolicyOutput(NamedTuple):
    """An agent's action in one step of N environments, and the policy's inputs."""

    action: Tensor  # [N]
    logits: Tensor  # [N, K]
    obs: Tensor  # [N, S, ...]
    hidden_state: Tensor  # [N, H], which the step began from


class Player:
    """An actor, with its frame stack and hidden state in each of N environments. Evaluation uses this class too."""

    def __init__(self, actor: Network | FeedForwardNetwork, args: Args, seat: Seat, num_envs: int) -> None:
        self.actor = actor
        self.actor_hidden_state = actor.initial_hidden_state.detach().repeat(num_envs, 1)  # [N, H]
        shape = (num_envs, args.frame_stack, *seat.frame_shape)
        self.obs = torch.zeros(shape, dtype=seat.frame_dtype, device=self.actor_hidden_state.device)  # [N, S, ...]

    @torch.inference_mode()
    def act(self, view: View, noise: Tensor) -> PolicyOutput:
        """With Gumbel noise [N, K] the actions are samples from the policy, and with zeros they are greedy."""
        obs = training.stacked(self.obs, view.frame, view.keep)
        logits, hidden_states = self.actor(obs[None], self.actor_hidden_state, view.keep[None])
        logits = training.masked(logits.view_as(noise), view.mask)
        hidden_state, next_hidden_state = hidden_states.unbind()
        # In an environment where the agent waits for its turn, neither changes.
        training.overwrite(self.obs, obs, where=view.moving)
        training.overwrite(self.actor_hidden_state, next_hidden_state, where=view.moving)
        return PolicyOutput((logits + noise).argmax(-1), logits, obs, hidden_state)


class RolloutBuffer:
    """One agent's rollout. It is allocated once, on the device, and filled in place."""

    def __init__(self, args: Args, seat: Seat, player: Player, critic_size: int, take_turns: bool) -> None:
        zeros = partial(torch.zeros, device=player.obs.device)
        T, N = args.num_steps, args.num_envs
        # Training replays chunks, each from the hidden state at its start. With turns, any step may start one.
        self.hidden_state_interval = 1 if take_turns else args.bptt_steps
        self.actor_hidden_states = zeros(T // self.hidden_state_interval, *player.actor_hidden_state.shape)
        self.critic_hidden_states = zeros(T + 1, N, critic_size)
        self.obs = zeros(T + 1, *player.obs.shape, dtype=player.obs.dtype)  # the last row is for bootstrapping
        self.contexts = zeros(T + 1, N, 2)
        self.keep = zeros(T + 1, N, dtype=torch.bool)  # false where a step does not follow on from the one before
        self.masks = ~zeros(T, N, *seat.logits_shape, dtype=torch.bool)  # the actions allowed
        self.logits = zeros(T, N, *seat.logits_shape)
        self.actions = zeros(T, N, *seat.action_shape, dtype=torch.long)
        self.present = zeros(T, N)  # 1 where the agent acted
        self.policy_loss_mask = zeros(T, N)  # 1 where it acted, and more than one action was allowed
        self.rewards = zeros(T, N)
        self.values = zeros(T, N)
        self.advantages = zeros(T, N)
        self.logprobs = zeros(T, N)
        self.shift = zeros(T, N)  # Algorithm 2's stored log-prob is logprobs + shift
        self.moves = zeros(N, dtype=torch.long) + T  # the rows in use in each environment
        self.cuts: tuple[Tensor, Tensor, Tensor] | None = None  # truncations: steps, environments, last frames

    def add(self, t: int, output: PolicyOutput) -> None:
        self.obs[t] = output.obs
        self.logits[t] = output.logits
        self.actions[t] = output.action
        if t % self.hidden_state_interval == 0:
            self.actor_hidden_states[t // self.hidden_state_interval] = output.hidden_state


class Minibatch:
    """B chunks of a buffer. Chunk indices run across the environments, and then through time."""

    def __init__(self, args: Args, chunks: Tensor) -> None:
        self.starts = chunks // args.num_envs * args.bptt_steps  # [B]
        self.env_indices = chunks % args.num_envs  # [B]
        steps = self.starts + torch.arange(args.bptt_steps, device=chunks.device)[:, None]  # [L, B]
        self.rows = (steps * args.num_envs + self.env_indices).flatten()

    def select(self, stored: Tensor) -> Tensor:
        """[T, N, ...] to [L, B, ...]."""
        return stored.flatten(0, 1).index_select(0, self.rows).unflatten(0, (-1, len(self.env_indices)))


# ============================================ Advantages and masked means =============================================

Metrics = dict[str, Any]  # one number by each name; all that an update returns are logged


def compute_gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, next_nonterminal: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """Advantages [T, N]. `next_nonterminal` is true where the next row belongs to the same episode."""
    deltas = rewards + gamma * next_values - values
    return training.discounted_sums(deltas, gamma * gae_lambda * next_nonterminal)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over steps and environments of the values whose mask is 1."""
    return (values * mask).sum((-2, -1)) / mask.sum().clamp(min=1)


def compute_masked_means(mask: Tensor, **values: Tensor) -> Metrics:
    return dict(zip(values, compute_masked_mean(torch.stack(list(values.values())).detach(), mask)))


# ==================================================== Regularisers ====================================================
# A measure takes the log-probs of all actions [..., K] and of the action taken [...]. To add a method, write its
# measure and give it a line in REGULARISERS. With P heads, these are the measures of the heads' joint distribution.

MAX_OMEGA = 20.0  # without this bound PPO's ratio overflows
MAX_EXPONENT = 20.0  # far past any clip, and low enough that a squared gradient fits in float32


def sum_heads(values: Tensor, like: Tensor) -> Tensor:
    """Sums values [..., P] over the heads, if they have that axis, to the shape of `like` [...]."""
    return values.sum(-1) if values.dim() > like.dim() else values


def compute_entropy(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """H = −Σ p log p"""
    return sum_heads(-(log_p.exp() * log_p).sum(-1), log_p_taken)


def compute_ade(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """−(log p_d + 1) / H"""
    return -(log_p_taken + 1) / compute_entropy(log_p, log_p_taken).clamp(min=1e-6)


def compute_reco(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """Σ p² / p_d"""
    return (sum_heads((2 * log_p).logsumexp(-1), log_p_taken) - log_p_taken).clamp(max=MAX_EXPONENT).exp()


def compute_gini(log_p: Tensor, log_p_taken: Tensor) -> Tensor:
    """1 − Σ p², the probability that two samples differ. It and its gradient are bounded, so it needs no κ."""
    return 1 - sum_heads((2 * log_p).logsumexp(-1), log_p_taken).exp()


def track_entropy_target(xi: float, progress: float, metrics: Metrics, schedule_state: dict[str, Any]) -> float:
    """Embraces entropy below a target and shuns it above. The target falls from the agent's first entropy to 0."""
    first_entropy = schedule_state.setdefault("first_entropy", max(metrics["entropy"], 1e-6))
    excess = metrics["entropy"] / first_entropy - (1 - progress)
    return xi * min(max(5 * excess, -1), 1)  # all of ξ once it is a fifth of the first entropy away


class Regulariser(NamedTuple):
    measure: Callable[[Tensor, Tensor], Tensor] | None
    xi: float  # the default ξ, whose sign is the direction that the method's name stands for
    kappa: float = math.inf  # the default κ
    shift: bool | None = None  # whether Ω shifts the stored log-probs; with False, the method is a term in the loss
    # After each update, schedule(the first ξ, the run's progress, the agent's metrics, a saved dict) is the next ξ.
    schedule: Callable[[float, float, Metrics, dict[str, Any]], float] | None = None
    omega_sign: int = 1  # −1 where the dissertation gives ξ opposite signs in the shift and in the loss


REGULARISERS = {
    "base": Regulariser(None, xi=0.0),
    "shannon": Regulariser(compute_entropy, xi=-0.001, shift=True, omega_sign=-1),
    "ade": Regulariser(compute_ade, xi=-0.005, shift=True, omega_sign=-1),
    "ade_neg": Regulariser(compute_ade, xi=0.01, kappa=2.0, shift=True, omega_sign=-1),
    "reco": Regulariser(compute_reco, xi=0.001, kappa=20.0, shift=True),
    "reco_neg": Regulariser(compute_reco, xi=-0.001, kappa=20.0, shift=True),
    # These two are this project's, after the dissertation's chapter 8.
    "gini_neg": Regulariser(compute_gini, xi=0.01, shift=False),
    "adaptive": Regulariser(compute_entropy, xi=0.1, shift=False, schedule=track_entropy_target),
}


def compute_xi_factor(args: Args, progress: float) -> float:
    """The factor of ξ under --xi-schedule, once the fraction `progress` of the run is done."""
    phases_left = args.xi_phases - 1 - int(progress * args.xi_phases)
    factors = {"constant": 1, "rising": progress, "falling": 1 - progress, "alternating": (-1) ** (phases_left % 2)}
    return factors[args.xi_schedule]


# ====================================================== Learning ======================================================


class Agent:
    """One independent learner. Nothing in here is shared with another agent, or computed from another's data."""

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
        lr = torch.tensor(args.learning_rate, device=self.device)  # a tensor can change without a new graph
        self.optimizer = torch.optim.Adam(self.parameters, lr, eps=1e-5, fused=True, capturable=lr.is_cuda)

        self.player = Player(self.actor, args, seat, args.num_envs)
        self.buffer = RolloutBuffer(args, seat, self.player, len(self.critic.initial_hidden_state), take_turns)
        self.critic_hidden_state = self.critic.initial_hidden_state.detach().repeat(args.num_envs, 1)  # [N, H]
        self.context = torch.zeros(args.num_envs, 2, device=self.device)  # of the next rollout's first row
        self.value_normaliser = RunningMeanStd(1, min_update_rate=0.05).to(self.device)  # the critic's units
        self.unfinished_moves: dict[str, Tensor] = {}  # with turns, the moves whose reward is not yet known

        method = REGULARISERS[args.regulariser[seat.number]]
        self.regulariser = method._replace(xi=args.xi[seat.number], kappa=args.kappa[seat.number])
        self.xi = torch.tensor(self.regulariser.xi * compute_xi_factor(args, 0), device=self.device)
        self.ent_coef = torch.tensor(float(args.ent_coef), device=self.device)
        self.omega = torch.zeros((), device=self.device)  # the carry, which the next rollout's Ω starts from
        self.schedule_state: dict[str, Any] = {}

        # `fuse` compiles a function under --fused, and `capture` replays its operations as a graph. Neither changes a
        # result: a function that uses changing Python values runs as written.
        self.player.act = hardware.fuse(self.player.act)
        self.compute_gae = hardware.fuse(compute_gae)
        self.compute_actor_loss = hardware.fuse(self.compute_actor_loss)
        self.compute_critic_loss = hardware.fuse(self.compute_critic_loss)
        self.compute_values = hardware.capture(self.compute_values)
        self.train_minibatch = hardware.capture(self.train_minibatch)

    def compute_xi_zeta(self, log_p: Tensor, log_p_taken: Tensor) -> Tensor:
        """Algorithm 2: ξ ζ, where ζ = clip(m, −κ, κ) + ζ₀."""
        measure, kappa = self.regulariser.measure, self.regulariser.kappa
        if measure is None:
            return torch.zeros_like(log_p_taken)
        measured = sum_heads(measure(log_p, log_p_taken), log_p_taken)
        return self.xi * (measured.clamp(-kappa, kappa) + self.args.base_zeta)

    def compute_contexts(self) -> None:
        """The agent's last reward and step count in its episode. Values depend on both, and observations omit them."""
        buffer, normaliser = self.buffer, self.critic.encoder.context_normaliser
        last_reward, step_count = self.context.unbind(1)
        last_rewards = torch.cat([last_reward[None], buffer.rewards]) * buffer.keep  # [T + 1, N]
        rows = torch.arange(len(buffer.keep), device=self.device)[:, None]
        episode_starts = torch.where(buffer.keep, -step_count, rows).cummax(0).values
        buffer.contexts[:] = torch.stack([last_rewards, rows - episode_starts], -1)
        if isinstance(normaliser, RunningMeanStd):
            normaliser.update(buffer.contexts[:-1].flatten(0, 1), buffer.present.flatten())

    def compute_values(self, obs: Tensor, hidden_state: Tensor, keep: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The critic's values [T, B] in the rewards' units, and its hidden states [T + 1, B, H]."""
        outputs, hidden_states = self.critic(obs, hidden_state, keep, context)
        return self.value_normaliser.mean + self.value_normaliser.std * outputs[..., 0], hidden_states

    @torch.no_grad()
    def estimate_advantages(self) -> None:
        """Acting does not need the critic, so it runs after the rollout, a chunk at a time."""
        args, buffer = self.args, self.buffer
        self.compute_contexts()
        hidden_state = self.critic_hidden_state
        for t in range(0, args.num_steps, args.bptt_steps):
            steps = slice(t, t + args.bptt_steps)
            obs, keep, context = buffer.obs[steps], buffer.keep[steps], buffer.contexts[steps]
            values, hidden_states = self.compute_values(obs, hidden_state, keep, context)
            buffer.values[steps] = values
            buffer.critic_hidden_states[steps] = hidden_states[:-1]
            hidden_state = hidden_states[-1]
        buffer.critic_hidden_states[-1] = hidden_state
        all_envs = torch.arange(args.num_envs, device=self.device)
        self.critic_hidden_state.copy_(buffer.critic_hidden_states[buffer.moves, all_envs])
        self.context.copy_(buffer.contexts[buffer.moves, all_envs])

        # After a termination there is no next value. After a truncation, it is that of the true last observation.
        last_values, _ = self.compute_values(buffer.obs[-1:], hidden_state, buffer.keep[-1:], buffer.contexts[-1:])
        next_values = torch.cat([buffer.values[1:], last_values]) * buffer.keep[1:]
        if buffer.cuts is not None:
            step_indices, env_indices, last_frames = buffer.cuts
            obs = buffer.obs[step_indices, env_indices]
            obs = torch.stack([obs, training.stacked(obs, last_frames)])
            keep = torch.ones(obs.shape[:2], dtype=torch.bool, device=self.device)
            context = buffer.contexts[step_indices, env_indices]
            last_context = torch.stack([buffer.rewards[step_indices, env_indices], context[:, 1] + 1], 1)
            hidden_state = buffer.critic_hidden_states[step_indices, env_indices]
            values, _ = self.compute_values(obs, hidden_state, keep, torch.stack([context, last_context]))
            next_values[step_indices, env_indices] = values[1]
        has_next_row = torch.arange(1, args.num_steps + 1, device=self.device)[:, None] < buffer.moves
        next_nonterminal = buffer.keep[1:] & has_next_row
        buffer.advantages[:] = self.compute_gae(
            buffer.rewards, buffer.values, next_values, next_nonterminal, args.gamma, args.gae_lambda
        )

    @torch.no_grad()
    def rescale_values(self) -> None:
        """PopArt: the critic's units follow the returns, and its head changes so that its values stay as they were."""
        buffer, normaliser, head = self.buffer, self.value_normaliser, self.critic.head
        old_mean, old_std = normaliser.mean.clone(), normaliser.std.clone()
        normaliser.update((buffer.advantages + buffer.values).view(-1, 1), buffer.present.flatten())
        head.weight.mul_(old_std / normaliser.std)
        head.bias.copy_(normaliser(old_mean + old_std * head.bias))

    @torch.no_grad()
    def shift_logprobs(self) -> Tensor:
        """Algorithm 2, the rollout's part: each step's Ω is the carry plus its ξ ζ, and is added to its log-prob."""
        args, buffer = self.args, self.buffer
        log_p = buffer.logits.log_softmax(-1)
        buffer.logprobs[:] = sum_heads(log_p.gather(-1, buffer.actions[..., None])[..., 0], buffer.logprobs)
        increments = self.compute_xi_zeta(log_p, buffer.logprobs) * buffer.policy_loss_mask  # [T, N]
        if args.reading == 2:
            omega = self.regulariser.omega_sign * (self.omega + increments)
        else:
            omega = self.omega + increments.cumsum(0)  # one running Ω for each environment, across episodes
        has_shift = args.shift_logprobs and self.regulariser.shift is not False
        bound = MAX_OMEGA if args.bound_omega else math.inf
        buffer.shift[:] = omega.clamp(-bound, bound) if has_shift else 0
        return omega

    def compute_actor_loss(self, batch: Minibatch, obs: Tensor, keep: Tensor) -> tuple[Tensor, Metrics]:
        """Algorithm 2, a minibatch's part."""
        args, buffer, select = self.args, self.buffer, batch.select
        mask = select(buffer.policy_loss_mask)  # [L, B], like all that follow but logits and log_p, which are [L, B, K]
        hidden_state = buffer.actor_hidden_states[batch.starts // buffer.hidden_state_interval, batch.env_indices]
        logits, _ = self.actor(obs, hidden_state, keep)
        action_masks = select(buffer.masks)
        log_p = training.masked(logits.view_as(action_masks), action_masks).log_softmax(-1)
        log_p_taken = sum_heads(log_p.gather(-1, select(buffer.actions)[..., None])[..., 0], mask)
        advantages = select(buffer.advantages)
        if args.norm_adv:
            centred = (advantages - compute_masked_mean(advantages, mask)) * mask
            advantages = centred / ((centred.square().sum() / (mask.sum() - 1).clamp(min=1)).sqrt() + 1e-8)

        log_ratio = (log_p_taken - select(buffer.logprobs)).clamp(max=MAX_EXPONENT)
        ratio = (log_ratio - select(buffer.shift)).exp()  # Algorithm 2: exp(new log p_d − stored log-prob)
        clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = torch.max(-advantages * ratio, -advantages * clipped_ratio)
        entropy = compute_entropy(log_p, log_p_taken)
        xi_zeta = self.compute_xi_zeta(log_p, log_p_taken)
        regulariser_loss = xi_zeta * args.entropy_loss  # Algorithm 2: the loss gains ξ mean(ζ)
        if self.regulariser.measure is compute_ade and args.reading == 2:  # ADE's measure is the gradient of this loss
            regulariser_loss = self.xi * entropy / entropy.detach().clamp(min=1e-6) * args.entropy_loss
        loss = compute_masked_mean(policy_loss - self.ent_coef * entropy + regulariser_loss, mask)

        with torch.no_grad():
            return loss, compute_masked_means(
                mask,
                entropy=entropy,
                policy_loss=policy_loss,
                regulariser_loss=regulariser_loss,
                clipfrac=(ratio - 1).abs() > args.clip_coef,
                unshifted_clipfrac=log_ratio.expm1().abs() > args.clip_coef,
                approx_kl=log_ratio.expm1() - log_ratio,
                old_approx_kl=-log_ratio,
                xi_zeta=xi_zeta,
            )

    def compute_critic_loss(self, batch: Minibatch, obs: Tensor, keep: Tensor) -> tuple[Tensor, Metrics]:
        args, buffer, select = self.args, self.buffer, batch.select
        hidden_state = buffer.critic_hidden_states[batch.starts, batch.env_indices]
        outputs, _ = self.critic(obs, hidden_state, keep, select(buffer.contexts))
        values = outputs[..., 0]  # [L, B]
        old_values = self.value_normaliser(select(buffer.values))
        returns = select(buffer.advantages) / self.value_normaliser.std + old_values
        errors = (values - returns).square()
        if args.clip_vloss:
            clipped_values = old_values + (values - old_values).clamp(-args.clip_coef, args.clip_coef)
            errors = torch.max(errors, (clipped_values - returns).square())
        value_loss = 0.5 * compute_masked_mean(errors, select(buffer.present))
        return args.vf_coef * value_loss, {"value_loss": value_loss.detach()}

    def train_minibatch(self, chunks: Tensor) -> Metrics:
        """One step of Adam on the sum of the two losses."""
        batch = Minibatch(self.args, chunks)
        obs = batch.select(self.buffer.obs)
        keep = batch.select(self.buffer.keep)

        def backpropagate(loss_function: Callable[..., tuple[Tensor, Metrics]]) -> Metrics:
            loss, metrics = loss_function(batch, obs, keep)
            loss.backward()
            return metrics

        self.optimizer.zero_grad()
        loss_functions = [self.compute_actor_loss, self.compute_critic_loss]
        actor_metrics, critic_metrics = self.hardware.branch(backpropagate, loss_functions)
        actor_norm = training.gradient_norm(self.actor_parameters)
        critic_norm = training.gradient_norm(self.critic_parameters)
        if self.args.separate_clips:
            training.clip_gradients(self.actor_parameters, self.args.max_grad_norm, actor_norm)
            training.clip_gradients(self.critic_parameters, self.args.max_grad_norm, critic_norm)
        else:
            norm = torch.stack([actor_norm, critic_norm]).norm()
            training.clip_gradients(self.parameters, self.args.max_grad_norm, norm)
        self.optimizer.step()
        return actor_metrics | critic_metrics | {"actor_grad_norm": actor_norm, "critic_grad_norm": critic_norm}

    def update(self, learning_rate: float) -> Metrics:
        """Learns from the buffer. Returns the metrics to log."""
        args, buffer = self.args, self.buffer
        training.set_learning_rate(self.optimizer, learning_rate)
        self.estimate_advantages()
        if args.norm_values:
            self.rescale_values()
        omega = self.shift_logprobs()

        num_chunks = args.batch_size // args.bptt_steps
        orders = torch.stack([torch.randperm(num_chunks, generator=self.generator) for _ in range(args.update_epochs)])
        history = []
        for order in orders.to(self.device, non_blocking=True):  # Algorithm 2: for each epoch
            for chunks in order.view(args.num_minibatches, -1):  # Algorithm 2: for each minibatch
                history.append(self.train_minibatch(chunks))
            if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
                break
        self.omega.copy_(history[-1]["xi_zeta"] * args.carry_omega)  # Algorithm 2: Ω ← ξ mean(ζ) of the last minibatch
        for encoder in (self.actor.encoder, self.critic.encoder):
            if encoder.obs_normaliser is not None:  # only now, so that learning sees the same inputs as acting did
                vectors = encoder.get_vectors(buffer.obs[:-1].flatten(0, 1))
                encoder.obs_normaliser.update(vectors, buffer.present.flatten())

        metrics = {name: torch.stack([entry[name] for entry in history]).mean(0) for name in history[0]}
        del metrics["xi_zeta"]
        if self.regulariser.shift is not False:
            metrics |= compute_masked_means(buffer.policy_loss_mask, omega=omega, at_bound=omega.abs() >= MAX_OMEGA)
        explained = training.explained_variance(buffer.advantages + buffer.values, buffer.values, buffer.present)
        return metrics | {"explained_variance": explained, "xi": self.xi}

    def schedule_xi(self, progress: float, metrics: Metrics) -> None:
        """Sets ξ for the next update."""
        xi, schedule = self.regulariser.xi, self.regulariser.schedule
        if schedule:
            xi = schedule(xi, progress, metrics, self.schedule_state)
        self.xi.fill_(xi * compute_xi_factor(self.args, progress))


class Team(training.BaseTeam):
    """The environments and their agents. It passes each agent its own observations and rewards, and nothing else."""

    def __init__(self, args: Args, envs: Games, hardware: Hardware) -> None:
        super().__init__(args, envs, hardware, regularisers=REGULARISERS)  # resets the environments, `self.games`
        self.agents = [Agent(args, seat, hardware, envs.take_turns) for seat in self.seats]
        self.act, self.collect_steps = self.accelerated(self.act, self.collect_steps)

    def act(self, views: list[View], noise: list[Tensor]) -> list[PolicyOutput]:
        def run_policy(agent_index: int) -> PolicyOutput:
            view = views[agent_index].to(self.hardware.device)
            return self.agents[agent_index].player.act(view, noise[agent_index])

        return self.hardware.branch(run_policy, range(len(views)), threads=self.act_on_threads)

    def collect_steps(self, step: Step, noise: list[Tensor]) -> tuple[Step, Outcomes]:
        """Takes T steps from `step`, and fills each agent's buffer. Returns the last step, and all the rewards."""
        args, envs, device = self.args, self.games, self.hardware.device
        steps = [step]
        for t, step_noise in enumerate(zip(*noise)):  # Algorithm 2: for each step of the rollout
            outputs = self.act(envs.views(step), list(step_noise))
            for agent, output in zip(self.agents, outputs):
                agent.buffer.add(t, output)
            step = envs.step(torch.stack([output.action for output in outputs], 1))
            steps.append(step)

        present = torch.stack([s.present for s in steps[:-1]]).to(device)  # [T, N, A]
        keep = torch.stack([s.keep for s in steps]).to(device)  # [T + 1, N, A]
        scores = torch.stack([s.score for s in steps[1:]]).to(device)  # [T, N, A]
        rewards = scores.clamp(-1, 1) if args.clip_rewards else scores
        if step.shaping is not None:
            rewards = rewards + torch.stack([s.shaping for s in steps[1:]]).to(device)
        for agent_index, agent in enumerate(self.agents):
            buffer = agent.buffer
            buffer.present[:] = present[..., agent_index]
            buffer.keep[:] = keep[..., agent_index]
            buffer.rewards[:] = rewards[..., agent_index]
            buffer.obs[-1] = training.stacked(agent.player.obs, step.frames[agent_index].to(device), buffer.keep[-1])
            if step.masks:
                buffer.masks[:] = torch.stack([s.masks[agent_index] for s in steps[:-1] if s.masks])
            buffer.cuts = training.cut_episodes(steps, agent_index, device)
            if envs.take_turns:  # an agent learns from its own moves, and is discounted for each of those alone
                training.keep_own_moves(buffer, step.present[:, agent_index].to(device), agent.unfinished_moves)
            buffer.policy_loss_mask[:] = buffer.present * (sum_heads(buffer.masks.sum(-1) - 1, buffer.present) > 0)
        return step, Outcomes(rewards, scores, torch.stack([s.done for s in steps[1:]]))

    def collect_rollout(self) -> Outcomes:
        noise = [training.gumbel(agent.buffer.logits.shape, agent.generator).to(agent.device) for agent in self.agents]
        self.step, outcomes = self.collect_steps(self.step, noise)
        return outcomes

    def update(self, learning_rate: float) -> list[Metrics]:
        metrics = self.hardware.branch(lambda agent: agent.update(learning_rate), self.agents, threads=True)
        return training.to_floats(metrics)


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
            for agent in team.agents:
                agent.ent_coef.fill_(args.ent_coef * (1 - run.progress(update) if args.anneal_ent_coef else 1))
            outcomes = team.collect_rollout()
            metrics = team.update(learning_rate)
            run.log(outcomes, metrics, learning_rate)
            for agent, agent_metrics in zip(team.agents, metrics):
                if agent.regulariser.schedule or args.xi_schedule != "constant":
                    agent.schedule_xi(run.progress(update + 1), agent_metrics)
    return run.exit_status


if __name__ == "__main__":
    sys.exit(main())
# <<< shared
