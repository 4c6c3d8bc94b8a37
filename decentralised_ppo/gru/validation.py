"""The check that a kernel runs on this machine, and gives the values and gradients of `unroll_reference`."""

from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch
from torch import Tensor

from decentralised_ppo.gru.definition import unroll_reference
from decentralised_ppo.gru.weight_cache import WeightCache

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 5e-2}  # of a result's error, relative to its norm


class KernelMismatchError(Exception):
    """A kernel's result differs from the reference's."""


def _make_random_inputs(features: int, size: int, steps: int, rows: int, device: torch.device) -> list[Tensor]:
    """x, state, keep, initial_state and the weights. Of each three rows, one has large inputs, and one is seldom reset."""
    generator = torch.Generator().manual_seed(0)

    def sample_uniform(bound: float, *shape: int) -> Tensor:
        return (bound * (torch.rand(shape, generator=generator) * 2 - 1)).to(device)

    weights = [sample_uniform(1.2 / width**0.5, 3 * size, width) for width in (features, size)]
    weights += [sample_uniform(0.3, 3 * size) for _ in range(2)]
    x = torch.randn(steps, rows, features, generator=generator) * torch.tensor([[1.0], [1.0], [6.0]] * (rows // 3))
    keep = (torch.arange(steps)[:, None] + torch.arange(rows)) % torch.tensor([3, steps + 2, 4] * (rows // 3)) != 0
    states = sample_uniform(1, rows, size), keep.to(device), sample_uniform(1, size)
    return [x.to(device).requires_grad_(), *states, *(weight.requires_grad_() for weight in weights)]


def _compute_results(unroll: Callable[..., tuple[Tensor, Tensor]], inputs: list[Tensor]) -> list[Tensor]:
    """The results of `unroll` in learning and in acting, and the gradients of x and of the weights."""
    x, hidden_state, keep, initial_state, *weights = inputs
    outputs, states = unroll(x, hidden_state, keep, initial_state, weights)
    factors = torch.linspace(0, outputs.numel(), outputs.numel(), device=x.device).sin().view_as(outputs)
    gradients = torch.autograd.grad((outputs * factors).sum(), [x, *weights])
    with torch.no_grad():
        return [outputs, states, *gradients, *unroll(x[:1], hidden_state, keep[:1], initial_state, weights)]


@cache
def check_kernel(kernel: ModuleType, features: int, size: int, steps: int, dtype: torch.dtype, device: torch.device) -> None:
    """Raises `KernelMismatchError` if the kernel is wrong for a GRU of this shape, and any other error if it cannot run."""
    if prepare_kernel := getattr(kernel, "prepare_kernel", None):
        prepare_kernel(features, size, dtype)
    with torch.inference_mode(False), torch.enable_grad():
        inputs = _make_random_inputs(features, size, max(steps, 4), getattr(kernel, "CHECKED_ROWS", 3), device)
        actual_results = _compute_results(partial(kernel.unroll, dtype=dtype, cache=WeightCache()), inputs)
        expected_results = _compute_results(unroll_reference, inputs)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        if actual.shape != expected.shape or not (actual - expected).norm() <= TOLERANCES[dtype] * expected.norm():
            raise KernelMismatchError
