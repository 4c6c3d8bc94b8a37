"""The GRU on a GPU. The gates are torch's own fused cell, and what counts is the number of kernels in a step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decentralised_ppo.gru.definition import compute_differentiable_gradients
from decentralised_ppo.gru.weight_cache import WeightCache


def matmul_to_float32(x: Tensor, weight: Tensor) -> Tensor:
    """x Wᵀ as float32, with the factors in the weight's type."""
    return x @ weight.t() if weight.dtype == torch.float32 else torch.mm(x.to(weight.dtype), weight.t(), torch.float32)


def apply_fused_cell(from_x: Tensor, hidden_state: Tensor, weight: Tensor, biases: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The next state, and the gates that its gradient needs."""
    return torch.ops.aten._thnn_fused_gru_cell(from_x, matmul_to_float32(hidden_state, weight), hidden_state, *biases)


class CudaUnroll(torch.autograd.Function):
    """Backpropagation through time. Here `keep` resets the state after its step, and the outputs have no tanh yet."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, hidden_state: Tensor, keep: Tensor, initial_state: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        input_weight, weight, *biases = parameters
        states, steps = hidden_state.new_empty(len(keep) + 1, *hidden_state.shape), []
        states[0] = hidden_state
        for t, from_x in enumerate(matmul_to_float32(x, input_weight).split(len(hidden_state))):
            steps.append(apply_fused_cell(from_x, states[t], weight, biases))
            torch.where(keep[t, :, None], steps[t][0], initial_state, out=states[t + 1])
        out, saved = zip(*steps)
        ctx.save_for_backward(x, keep, *parameters, states, *saved)
        ctx.mark_non_differentiable(states)
        ctx.set_materialize_grads(False)
        return torch.stack(out), states

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, keep, input_weight, weight, input_bias, bias, states, *saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            weights = input_weight, weight, input_bias, bias
            return compute_differentiable_gradients(d_out, x, states, keep.roll(1, 0), weights, apply_tanh=False)
        (steps, rows, size), cell_backward = d_out.shape, torch.ops.aten._thnn_fused_gru_cell_backward
        # A cell's gradients are its state's times a derivative, so those of all steps are computed before the loop.
        gates, kept = torch.cat(saved), keep.roll(1, 0).reshape(-1, 1).float()
        _, derivative, direct, _, _ = cell_backward(kept.expand(-1, size).contiguous(), gates, False)
        derivative, direct = derivative.view(steps, rows, 3, size), direct.view(steps, rows, size)
        d_states, d_rounded, d_gates = d_out.clone(), d_out.to(weight.dtype, copy=True), weight.new_empty(rows, 3, size)
        for t in reversed(range(1, steps)):
            torch.mul(derivative[t], d_states[t, :, None], out=d_gates)
            torch.addcmul(d_rounded[t - 1].addmm_(d_gates.flatten(1), weight), direct[t], d_states[t], out=d_states[t - 1])
        d_from_x, d_from_h, _, *d_biases = cell_backward(d_states.view(-1, size), gates, True)
        d_from_x, d_from_h, previous_states = (tensor.to(x.dtype) for tensor in (d_from_x, d_from_h, states[:-1].flatten(0, 1)))
        d_x = d_from_x @ input_weight if ctx.needs_input_grad[0] else None
        return d_x, None, None, None, d_from_x.t() @ x, d_from_h.t() @ previous_states, *d_biases


def unroll(
    x: Tensor,
    hidden_state: Tensor,
    keep: Tensor,
    initial_state: Tensor,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    cache: WeightCache,
) -> tuple[Tensor, Tensor]:
    def cast_weights() -> list[Tensor]:
        return [weight.to(dtype) for weight in weights[:2]]

    input_weight, weight = cast_weights() if torch.is_grad_enabled() else cache.get_weights(cast_weights)
    x, keep, biases = x.to(dtype).flatten(0, 1), keep.bool(), weights[2:]
    hidden_state = torch.where(keep[0, :, None], hidden_state, initial_state)
    if len(keep) == 1 and not torch.is_grad_enabled():  # acting
        next_state, _ = apply_fused_cell(matmul_to_float32(x, input_weight), hidden_state, weight, biases)
        return next_state.tanh()[None], torch.stack([hidden_state, next_state])
    keep_after = torch.cat([keep[1:], torch.ones_like(keep[:1])])
    out, states = CudaUnroll.apply(x, hidden_state, keep_after, initial_state, input_weight, weight, *biases)
    return out.tanh(), states
