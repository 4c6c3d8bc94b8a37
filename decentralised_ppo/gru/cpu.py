"""The GRU on a CPU: the compiled loops, as an operation of torch."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.common.jit import lock_cache
from decentralised_ppo.graphs import compiled_call
from decentralised_ppo.gru.definition import compute_differentiable_gradients
from decentralised_ppo.gru.loops import backward_steps, forward_steps
from decentralised_ppo.gru.products import PackedMatrix, load_brgemm_functions, to_numpy
from decentralised_ppo.gru.weight_cache import WeightCache

BLOCK_ROWS = 64  # the rows of one product, which then stays in the cache
LARGE_BATCH = 4096  # steps × rows, from which the gates' gradients no longer fit in the cache
ROW_THREADS = ThreadPoolExecutor(os.cpu_count())
WARM_UP_TIMEOUT_SECONDS = 120


def run_in_blocks(loop: Callable[..., None], steps: int, rows: int, *arrays: Any) -> None:
    """Rows are independent, so each block of them runs through all steps, and each of torch's threads takes a shard."""
    if rows <= BLOCK_ROWS and steps * rows < 128:  # too little work for threads, as in acting
        return loop(0, rows, *arrays)
    threads = max(min(torch.get_num_threads(), rows // 8, steps * rows // 64), 1)

    def run_shard(shard: int) -> None:
        end = (shard + 1) * rows // threads
        for first in range(shard * rows // threads, end, BLOCK_ROWS):
            loop(first, min(first + BLOCK_ROWS, end), *arrays)

    list((ROW_THREADS.map if threads > 1 else map)(run_shard, range(threads)))


class PackedGru:
    """A GRU's weights in the layout that the loops read. `refresh` fills them from the tensors at that time."""

    def __init__(self, input_weight: Tensor, weight: Tensor, *biases: Tensor) -> None:
        self.input_matrix, self.hidden_matrix = PackedMatrix(input_weight), PackedMatrix(weight)
        bias_arrays = (to_numpy(bias.detach()).reshape(3, -1) for bias in biases)
        self.arrays = self.input_matrix.panels, self.hidden_matrix.panels, *bias_arrays

    def refresh(self) -> None:
        self.input_matrix.refresh()
        self.hidden_matrix.refresh()


class ForwardLoop:
    """The forward loop, bound to its inputs and to the new tensors that it fills."""

    def __init__(self, x: Tensor, hidden_state: Tensor, keep: Tensor, initial_state: Tensor, is_training: bool) -> None:
        size = len(initial_state)
        self.steps, self.rows = steps, rows = keep.shape
        self.out, self.states = torch.empty(steps, rows, size), torch.empty(steps + 1, rows, size)
        self.rounded_states = torch.empty(steps + 1, rows, size, dtype=x.dtype)
        self.partials = torch.empty(steps * is_training, rows, 5, size, dtype=x.dtype)
        self.keep = to_numpy(keep.bool().contiguous())
        self.x, self.hidden_state = to_numpy(x.detach().contiguous()), to_numpy(hidden_state.contiguous())
        outputs = self.states, self.rounded_states, self.out, self.partials
        self.arrays = to_numpy(initial_state.contiguous()), *to_numpy(torch.empty(2, rows, 3, size)), *map(to_numpy, outputs)

    def run(self, packed: PackedGru) -> None:
        run_in_blocks(forward_steps, self.steps, self.rows, self.x, self.hidden_state, self.keep, *packed.arrays, *self.arrays)


def compute_gate_gradients(d_out: Tensor, out: Tensor, partials: Tensor, keep: np.ndarray, weight: Tensor) -> Tensor:
    """The gates' gradients [T × B, 4 H]. The first three parts are x's, and the last three the state's."""
    steps, rows, size = d_out.shape
    d_gates, packed = partials.new_empty(steps, rows, 4, size), PackedMatrix(weight.t())
    arrays = [to_numpy(tensor.detach()) for tensor in (partials, out, d_out.contiguous(), torch.zeros(rows, size), d_gates)]
    compiled_call(packed.refresh, lambda: run_in_blocks(backward_steps, steps, rows, keep, packed.panels, *arrays))
    return d_gates.view(steps * rows, 4 * size)


def roll_rows(rows: Tensor, first: int) -> Tensor:
    """The rows from `first` on, and then those before it. `roll` takes ten times as long."""
    return torch.cat([rows[first:], rows[:first]])


class Unroll(torch.autograd.Function):
    """Backpropagation through time, with each weight's gradient taken as one product over all steps."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, hidden_state: Tensor, keep: Tensor, initial_state: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        packed = PackedGru(*parameters)
        loop = ForwardLoop(x, hidden_state, keep, initial_state, is_training=True)
        compiled_call(packed.refresh, lambda: loop.run(packed))
        ctx.keep = loop.keep
        ctx.save_for_backward(x, *parameters, loop.rounded_states, loop.partials, loop.out)
        ctx.mark_non_differentiable(loop.states)
        ctx.set_materialize_grads(False)
        return loop.out, loop.states

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, input_weight, weight, *biases, rounded_states, partials, out = ctx.saved_tensors
        if torch.is_grad_enabled():
            keep = torch.from_numpy(ctx.keep)
            return compute_differentiable_gradients(d_out, x, rounded_states, keep, [input_weight, weight, *biases])
        d_gates, size = compute_gate_gradients(d_out, out, partials, ctx.keep, weight), out.shape[2]
        d_x = (d_gates[:, :-size] @ roll_rows(input_weight, -size)).view_as(x) if ctx.needs_input_grad[0] else None
        inputs, states = x.flatten(0, -2), rounded_states[:-1].flatten(0, 1)
        if len(d_gates) < LARGE_BATCH:
            d_input_weight, d_weight = d_gates[:, :-size].t() @ inputs, d_gates[:, size:].t() @ states
            d_biases = d_gates.sum(0)
        else:  # a column of ones sums the gates in the same pass, and oneDNN transposes the narrower matrix faster
            products = (torch.cat([inputs, inputs.new_ones(len(inputs), 1)], 1).t() @ d_gates).t()
            d_input_weight, d_weight = products[:-size, :-1], (states.t() @ d_gates[:, size:]).t()
            d_biases = products[:, -1]
        d_input_bias, d_bias = roll_rows(d_biases[:-size], size), d_biases[size:]
        return d_x, None, None, None, roll_rows(d_input_weight, size), d_weight, d_input_bias, d_bias


def unroll(
    x: Tensor,
    hidden_state: Tensor,
    keep: Tensor,
    initial_state: Tensor,
    weights: Sequence[Tensor],
    dtype: torch.dtype,
    cache: WeightCache,
) -> tuple[Tensor, Tensor]:
    input_weight, weight, *biases = weights
    if torch.is_grad_enabled():
        return Unroll.apply(x.to(dtype), hidden_state, keep, initial_state, input_weight.to(dtype), weight.to(dtype), *biases)

    def pack_weights() -> PackedGru:
        packed = PackedGru(input_weight.detach().to(dtype), weight.detach().to(dtype), *biases)
        packed.refresh()
        return packed

    loop = ForwardLoop(x.to(dtype), hidden_state, keep, initial_state, is_training=False)
    compiled_call(lambda: loop.run(cache.get_weights(pack_weights)))  # a replay outlives the cached weights
    return loop.out, loop.states


def warm_up(features: int, size: int, dtype: torch.dtype, steps: int, rows: int) -> None:
    """Runs both loops on zeros. With no steps they are compiled, but multiply nothing."""
    input_weight, weight = torch.zeros(3 * size, features, dtype=dtype), torch.zeros(3 * size, size, dtype=dtype)
    packed = PackedGru(input_weight, weight, *torch.zeros(2, 3 * size))
    packed.refresh()
    x, hidden_state, keep = torch.zeros(steps, rows, features, dtype=dtype), torch.zeros(rows, size), torch.ones(steps, rows)
    loop = ForwardLoop(x, hidden_state, keep, torch.zeros(size), is_training=True)
    loop.run(packed)
    compute_gate_gradients(loop.out, loop.out, loop.partials, loop.keep, weight)


def prepare_kernel(features: int, size: int, dtype: torch.dtype) -> None:
    """Raises unless the loops run here. A product that oneDNN refuses ends its process, so a child process runs them first."""

    def run_child() -> None:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(WARM_UP_TIMEOUT_SECONDS)
        torch.set_num_threads(1)  # the parent's threads do not exist here
        for rows in (1, BLOCK_ROWS + 3):
            warm_up(features, size, dtype, 2, rows)

    load_brgemm_functions()
    with lock_cache():  # here, so that the child inherits the compiled code and this process keeps it
        warm_up(features, size, dtype, 0, 1)
    process = multiprocessing.get_context("fork").Process(target=run_child)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
        process.start()
    process.join()
    if status := process.exitcode:
        raise RuntimeError(f"its warm-up ended with {signal.Signals(-status).name if status < 0 else f'exit status {status}'}")
