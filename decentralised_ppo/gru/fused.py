"""The GRU on a GPU under --fused: the Triton kernels, as operations that torch can differentiate and compile around."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from decentralised_ppo.gru import triton_kernels as kernels
from decentralised_ppo.gru.cuda import matmul_to_float32
from decentralised_ppo.gru.definition import compute_differentiable_gradients
from decentralised_ppo.gru.weight_cache import WeightCache

MIN_TILE_SIZE = 16  # along any side of a product in Triton
CHECKED_ROWS = 21  # in `check_kernel`: a full tile of rows and a part of another
MAX_CHUNK_WEIGHT_BYTES = 96 * 1024  # bytes, which is 128 units in bfloat16 and 64 in float32
CHUNK_SCRATCH_BYTES = 16 * 1024  # the bytes of shared memory that a chunk kernel needs beside the weight


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may have."""
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def pad_size(size: int) -> int:
    return max(triton.next_power_of_2(size), MIN_TILE_SIZE)


def can_run_whole_chunks(weight: Tensor) -> bool:
    """Whether one program can hold the weight. If not, many share each step, as one would be slow to fetch it all."""
    required_bytes = 3 * pad_size(weight.shape[1]) ** 2 * weight.element_size()
    return required_bytes <= min(MAX_CHUNK_WEIGHT_BYTES, shared_memory(weight.device) - CHUNK_SCRATCH_BYTES)


def launch_kernel(kernel: Any, *inputs: Any, keep: Tensor, size: int, dtype: torch.dtype, **constants: int) -> None:
    """The tiles depend on the GRU alone, and are never tuned by timing, so every run adds in the same order."""
    steps, rows = keep.shape
    if "DEPTH" in kernel.arg_names:
        tiles = {"UNITS": 32, "DEPTH": 128 // dtype.itemsize, "num_warps": 4, "num_stages": 3}
    else:
        tiles = {"UNITS": pad_size(size), "num_warps": 8 if size > 32 else 4, "num_stages": 1}
    grid = triton.cdiv(rows, MIN_TILE_SIZE), triton.cdiv(size, tiles["UNITS"])
    compute_dtype = getattr(tl, str(dtype).removeprefix("torch."))
    options = {
        "SIZE": size,
        "ROWS": MIN_TILE_SIZE,
        "COMPUTE_DTYPE": compute_dtype,
        "enable_fp_fusion": True,
        **tiles,
        **constants,
    }
    kernel[grid](*inputs, keep, *keep.stride(), steps, rows, **options)


def allocate_outputs(hidden_state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Allocates the outputs [T, B, H] and the states [T + 1, B, H]."""
    return hidden_state.new_empty(keep.shape[0], *hidden_state.shape), hidden_state.new_empty(
        keep.shape[0] + 1, *hidden_state.shape
    )


@torch.library.custom_op("decentralised_ppo::gru_act", mutates_args=())
def act(
    x: Tensor, hidden_state: Tensor, keep: Tensor, initial_state: Tensor, parameters: list[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """One step in one launch. The kernel rounds the weights as it reads them, so there is no copy of them to go stale."""
    inputs, results = (
        (tensor.contiguous() for tensor in (x, hidden_state, initial_state, *parameters)),
        allocate_outputs(hidden_state, keep),
    )
    launch_kernel(kernels.act_step, *inputs, *results, keep=keep, size=hidden_state.shape[1], dtype=dtype, FEATURES=x.shape[2])
    return results


@act.register_fake
def allocate_act_outputs(x: Tensor, hidden_state: Tensor, keep: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return allocate_outputs(hidden_state, keep)


def allocate_forward_outputs(x: Tensor, hidden_state: Tensor, keep: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return *allocate_outputs(hidden_state, keep), hidden_state.new_empty(*keep.shape, 4, hidden_state.shape[1])


@torch.library.custom_op("decentralised_ppo::gru_forward", mutates_args=())
def forward(
    x: Tensor,
    hidden_state: Tensor,
    keep: Tensor,
    initial_state: Tensor,
    input_weight: Tensor,
    weight: Tensor,
    input_bias: Tensor,
    bias: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, the states and the gates. x [T × B, F] and the two weights are in the run's precision."""
    out, states, gates = allocate_forward_outputs(x, hidden_state, keep)
    hidden_state, size, dtype = hidden_state.contiguous(), hidden_state.shape[1], weight.dtype
    parameters = (tensor.contiguous() for tensor in (weight, input_bias, bias))
    arrays = initial_state.contiguous(), matmul_to_float32(x, input_weight), *parameters, out, states, gates
    if can_run_whole_chunks(weight):
        launch_kernel(kernels.forward_chunk, hidden_state, *arrays, keep=keep, size=size, dtype=dtype)
    else:
        for step, previous_state in enumerate([hidden_state, *states[1:-1]]):
            launch_kernel(kernels.forward_step, step, previous_state, *arrays, keep=keep, size=size, dtype=dtype)
    return out, states, gates


def allocate_backward_output(d_out: Tensor, weight: Tensor, *_: Tensor) -> Tensor:
    return weight.new_empty(2, d_out.shape[0] * d_out.shape[1], weight.shape[0])


@torch.library.custom_op("decentralised_ppo::gru_backward", mutates_args=())
def backward(d_out: Tensor, weight: Tensor, out: Tensor, states: Tensor, gates: Tensor, keep: Tensor) -> Tensor:
    """The gradients of the two products, x's and the state's: [2, T × B, 3 H]."""
    d_products, size, dtype = allocate_backward_output(d_out, weight), out.shape[2], weight.dtype
    arrays = *(tensor.contiguous() for tensor in (d_out, weight, out, states, gates)), *d_products
    if can_run_whole_chunks(weight):
        launch_kernel(kernels.backward_chunk, *arrays, keep=keep, size=size, dtype=dtype)
    else:
        direct = out.new_empty(out.shape[1:])
        for step in reversed(range(len(keep))):
            launch_kernel(kernels.backward_step, step, direct, *arrays, keep=keep, size=size, dtype=dtype)
    return d_products


def save_for_gradients(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    x, _, keep, _, *weights = inputs
    ctx.save_for_backward(x, keep, *weights, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def compute_gradients(ctx: Any, d_out: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    """Each weight's gradient is one product over all steps."""
    x, keep, input_weight, weight, *biases, out, states, gates = ctx.saved_tensors
    if torch.is_grad_enabled():
        return compute_differentiable_gradients(d_out, x, states, keep, [input_weight, weight, *biases])
    d_products = backward(d_out, weight, out, states, gates, keep)
    d_from_x, d_from_h = d_products
    d_x = d_from_x @ input_weight if ctx.needs_input_grad[0] else None
    previous_state = states[:-1].flatten(0, 1).to(weight.dtype)
    return d_x, None, None, None, d_from_x.t() @ x, d_from_h.t() @ previous_state, *d_products.sum(1, dtype=torch.float32)


forward.register_fake(allocate_forward_outputs)
backward.register_fake(allocate_backward_output)
forward.register_autograd(compute_gradients, setup_context=save_for_gradients)


def unroll(
    x: Tensor,
    hidden_state: Tensor,
    keep: Tensor,
    initial_state: Tensor,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    cache: WeightCache | None = None,
) -> tuple[Tensor, Tensor]:
    """`cache` is not used, since acting converts no weights."""
    input_weight, weight, *biases = weights
    if len(keep) == 1 and not torch.is_grad_enabled():
        return act(x, hidden_state, keep, initial_state, list(weights), dtype)
    out, states, _ = forward(
        x.to(dtype).flatten(0, 1), hidden_state, keep, initial_state, input_weight.to(dtype), weight.to(dtype), *biases
    )
    return out, states
