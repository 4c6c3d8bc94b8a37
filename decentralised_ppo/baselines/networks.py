"""Networks for a team of agents, and the steps that train them.

Shapes, here and in every baseline: T steps, B environments or samples, A agents, D inputs, K actions, H hidden state units,
S features of the global state.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from decentralised_ppo import gru
from decentralised_ppo.training import discounted_sums


class TeamSpec(NamedTuple):
    """The sizes and options that a team's networks are constructed with."""

    agents: int
    inputs: int
    actions: int
    shared: bool
    generator: torch.Generator
    dtype: torch.dtype


class Dense(nn.Module):
    """A linear layer with orthogonal float32 weights, which multiplies in its input's dtype."""

    def __init__(self, inputs: int, outputs: int, gain: float, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(outputs, inputs), gain, generator))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class MLP(nn.Module):
    """Hidden layers that multiply in `dtype`, then a float32 head: bfloat16 cannot distinguish close Q-values."""

    memory = 0  # the size of the hidden state

    def __init__(
        self, sizes: Sequence[int], gain: float, spec: TeamSpec, activation: Callable[..., Tensor] = torch.relu
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Dense(*pair, 2**0.5, spec.generator) for pair in pairwise(sizes[:-1]))
        self.head, self.activation, self.dtype = Dense(sizes[-2], sizes[-1], gain, spec.generator), activation, spec.dtype

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.activation(layer(x.to(self.dtype)))
        return self.head(x.float())


class GRU(nn.Module):
    """A GRU, a tanh and a linear head."""

    def __init__(self, inputs: int, size: int, outputs: int, gain: float, generator: torch.Generator) -> None:
        super().__init__()
        self.input = Dense(inputs, 3 * size, 1.0, generator)  # nn.GRU's weight_ih and bias_ih
        self.recurrent = Dense(size, 3 * size, 1.0, generator)  # its weight_hh and bias_hh
        self.head = Dense(size, outputs, gain, generator)

    @gru.kernel_may_stand_in
    def unroll(self, x: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        return gru.plain_unroll(self, x.float(), state, keep)

    def forward(self, x: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        hidden, states = self.unroll(x, state, keep)
        return self.head(hidden), states


class Recurrent(nn.Module):
    """Hidden layers, then a GRU and its head. `sizes` ends with the sizes of the GRU and the head."""

    def __init__(self, sizes: Sequence[int], gain: float, spec: TeamSpec) -> None:
        super().__init__()
        *hidden, self.memory, outputs = sizes
        self.layers = nn.ModuleList(Dense(*pair, 2**0.5, spec.generator) for pair in pairwise(hidden))
        self.gru, self.dtype = GRU(hidden[-1], self.memory, outputs, gain, spec.generator), spec.dtype

    def forward(self, x: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        x = x.to(self.dtype)
        for layer in self.layers:
            x = layer(x).relu()
        return self.gru(x, state.contiguous(), keep.contiguous())


class Seats(nn.Module):
    """The agents' networks: one that takes all agents as a batch if `spec.shared`, otherwise one per agent."""

    def __init__(self, spec: TeamSpec, make: Callable[[], Any]) -> None:
        super().__init__()
        networks = [make() for _ in range(1 if spec.shared else spec.agents)]
        self.networks, self.memory = nn.ModuleList(networks), networks[0].memory

    def forward(self, x: Tensor) -> Tensor:
        """[..., A, D] to [..., A, outputs], for feed-forward networks."""
        if len(self.networks) == 1:
            return self.networks[0](x)
        return torch.stack([network(agent_x) for network, agent_x in zip(self.networks, x.unbind(-2))], -2)

    def unroll(self, x: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """x [T, B, A, D]; state [B, A, H], where H may be 0; keep [T, B, A], false at an episode's first step.

        Returns the outputs [T, B, A, outputs], and the hidden states [T + 1, B, A, H] before each step and after the last.
        """
        if not self.memory:
            return self(x), state.expand(len(x) + 1, *state.shape)
        if len(self.networks) == 1:
            outputs, states = self.networks[0](x.flatten(1, 2), state.flatten(0, 1), keep.flatten(1))
            return outputs.unflatten(1, state.shape[:2]), states.unflatten(1, state.shape[:2])
        outputs, states = zip(*(net(x[:, :, a], state[:, a], keep[:, :, a]) for a, net in enumerate(self.networks)))
        return torch.stack(outputs, 2), torch.stack(states, 2)


def dueling(outputs: Tensor) -> Tensor:
    """Combine a state value and K advantages [..., 1 + K] into Q-values [..., K]."""
    advantages = outputs[..., 1:]
    return advantages + (outputs[..., :1] - advantages.mean(-1, keepdim=True))


def others(x: Tensor) -> Tensor:
    """[..., A, D] to [..., A, (A − 1) × D]: the other agents' features, in cyclic order from the next index."""
    return torch.cat([x[..., :0], *(x.roll(-shift, -2) for shift in range(1, x.shape[-2]))], -1)


def mean_of_others(x: Tensor) -> Tensor:
    """[..., A, D] to [..., A, D]: for each agent, the mean of the other agents' features."""
    return (x.sum(-2, keepdim=True) - x) / max(x.shape[-2] - 1, 1)


def append_state(x: Tensor, global_state: Tensor) -> Tensor:
    """Append `global_state` [..., 1, S] to each agent's features [..., A, D]."""
    return torch.cat([x, global_state.to(x.dtype).expand(*x.shape[:-1], -1)], -1)


def one_hot(actions: Tensor, count: int) -> Tensor:
    return torch.zeros(*actions.shape, count, device=actions.device).scatter_(-1, actions[..., None], 1)


def pick(values: Tensor, actions: Tensor) -> Tensor:
    """Index `values` [..., K] by `actions` [...]."""
    return values.gather(-1, actions[..., None])[..., 0]


def by_agent(values: Tensor, present: Tensor) -> Tensor:
    """[..., A] to [A]: each agent's mean over the steps where it is `present`."""
    return (values * present).flatten(0, -2).sum(0) / present.flatten(0, -2).sum(0).clamp(min=1)


def shannon(log_p: Tensor) -> Tensor:
    """The entropy of log-probs [..., K]."""
    return -(log_p.exp() * log_p).sum(-1)


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, keep: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Advantages [T, B, A]. `keep` is true where the next step belongs to the same episode."""
    return discounted_sums(rewards + gamma * next_values - values, gamma * gae_lambda * keep)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, clipped: Iterable[nn.Module] = (), max_norm: float = 0) -> None:
    """Take one gradient step on `loss`. Only the parameters of `optimizer` get gradients.

    Each network in `clipped` is clipped separately, so that one agent's gradient never scales another's.
    """
    optimizer.zero_grad()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]
    if parameters:
        loss.backward(inputs=parameters)
    for network in clipped:
        nn.utils.clip_grad_norm_(network.parameters(), max_norm, foreach=True)
    optimizer.step()


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, rate: float) -> None:
    """Move the parameters of `target` towards those of `online` by `rate`, and copy its buffers."""
    target_parameters: list[Tensor] = list(target.parameters())
    torch._foreach_lerp_(target_parameters, list(online.parameters()), rate)
    for target_buffer, online_buffer in zip(target.buffers(), online.buffers()):
        target_buffer.copy_(online_buffer)
