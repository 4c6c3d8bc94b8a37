"""The GRU that the kernels compute, in plain torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def get_weights(network: Any) -> tuple[Tensor, ...]:
    """nn.GRU's weight_ih, weight_hh, bias_ih and bias_hh, which a network keeps in its layers `input` and `recurrent`."""
    return network.input.weight, network.recurrent.weight, network.input.bias, network.recurrent.bias


def unroll_reference(
    x: Tensor, hidden_state: Tensor, keep: Tensor, initial_state: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """x [T, B, features]; state [B, H]; keep [T, B], false where the state becomes `initial_state` [H] before that step.

    Returns the tanh of each new state [T, B, H], and without gradients the states [T + 1, B, H] that each step began from and
    that the last one left.
    """
    outputs, states = [], []
    for step_x, step_keep in zip(x, keep.bool()):
        states.append(torch.where(step_keep[:, None], hidden_state, initial_state))
        hidden_state = torch.gru_cell(step_x, states[-1], *weights)
        outputs.append(hidden_state.tanh())
    return torch.stack(outputs), torch.stack([*states, hidden_state]).detach()


def plain_unroll(network: Any, x: Tensor, hidden_state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """`unroll_reference` with the weights of `network` and an initial state of zeros."""
    return unroll_reference(x, hidden_state, keep, hidden_state.new_zeros(()), get_weights(network))


def compute_differentiable_gradients(
    d_out: Tensor, x: Tensor, states: Tensor, keep: Tensor, weights: Sequence[Tensor], apply_tanh: bool = True
) -> tuple[Tensor | None, ...]:
    """The backward pass under `create_graph=True`, since a kernel's own has no derivative. `states` are its forward pass's.

    Returns the gradients of a kernel's inputs: x, the hidden state, keep, the initial hidden state and the weights.
    """
    # These aliases stop a gradient from being counted again through x, where that depends on the same weights.
    inputs = [tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in (x, *weights)]
    float_x, states, *float_weights = (tensor.float() for tensor in (inputs[0], states.detach(), *inputs[1:]))
    hidden_state, outputs = states[0], []
    for step_x, step_keep, stored_state in zip(float_x.reshape(*keep.shape, -1), keep.bool(), states):
        hidden_state = torch.gru_cell(step_x, torch.where(step_keep[:, None], hidden_state, stored_state), *float_weights)
        outputs.append(hidden_state.tanh() if apply_tanh else hidden_state)
    d_x, *d_weights = torch.autograd.grad(torch.stack(outputs), inputs, d_out, create_graph=True)
    return d_x, None, None, None, *d_weights
