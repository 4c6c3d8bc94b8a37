"""The GRU's Triton kernels: in the interpreter or on a GPU against nn.GRU, and compiled offline for several GPUs."""

import json
import subprocess
import sys

import cuda_fakes
import pytest
import torch
from case_selection import mark_exhaustive
from gru_support import compare_with_nn_gru, make_network
from training_support import ENV, ROOT

from decentralised_ppo.gru import dispatch, enable_kernel
from decentralised_ppo.gru.dispatch import FUSED, enable_fused_kernel
from decentralised_ppo.gru.validation import check_kernel

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's, where a gate saturates
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # for one program, by compute capability


@pytest.fixture
def fused(monkeypatch):
    return cuda_fakes.interpret_triton(monkeypatch)


def compare_fused_kernel(inputs, size, steps, rows, dtype, tolerance, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    network = make_network(inputs, size, generator, dtype, device=device)
    vars(network)[FUSED] = True
    x = torch.randn(steps, inputs, rows, generator=generator).to(dtype).float().transpose(1, 2)
    start = torch.rand(size, rows, generator=generator).t()
    keep = torch.rand(rows, steps, generator=generator).t() < 0.8
    start[~keep[0]] *= 1000  # a state that is not kept must leave no trace
    compare_with_nn_gru(network, x, start, keep, tolerance)


# The interpreter's products are wrong in bfloat16, so float16 replaces it. The kernels treat the two alike.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
@pytest.mark.parametrize("whole_chunks", [True, False])
@pytest.mark.parametrize(("inputs", "size", "steps", "rows"), [(1, 1, 1, 1), (70, 37, 3, 19)])
@pytest.mark.slow
def test_the_interpreted_kernels_match_nn_gru(inputs, size, steps, rows, whole_chunks, dtype, tolerance, fused, monkeypatch):
    monkeypatch.setattr(fused, "can_run_whole_chunks", lambda weight: whole_chunks)
    compare_fused_kernel(inputs, size, steps, rows, dtype, tolerance)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    ("inputs", "size", "steps", "rows"),
    [(1, 1, 1, 1), (70, 37, 3, 19), (64, 64, 16, 16), (48, 128, 32, 32), (48, 512, 32, 131)],
)
def test_the_kernels_match_nn_gru_on_a_gpu(inputs, size, steps, rows, dtype, tolerance):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")
    compare_fused_kernel(inputs, size, steps, rows, dtype, tolerance, "cuda")


@pytest.mark.slow
def test_kernels_that_are_right_are_selected(fused, monkeypatch):
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: True)
    network = make_network(3, 5, torch.Generator().manual_seed(0))
    assert enable_kernel(network, torch.float32, 4) is None and enable_fused_kernel(network, 4) is None
    outputs, _ = network.unroll(torch.zeros(2, 1, 3), torch.zeros(1, 5), torch.ones(2, 1, dtype=torch.bool))
    assert "gru_forward" in outputs.grad_fn.name()


def hide_triton(monkeypatch, fused):
    dispatch._import_kernel.cache_clear()
    monkeypatch.delattr("decentralised_ppo.gru.fused")
    monkeypatch.delitem(sys.modules, fused.__name__)
    monkeypatch.setitem(sys.modules, "triton", None)


def skip_the_last_rows(monkeypatch, fused):
    monkeypatch.setattr(fused.triton, "cdiv", lambda count, tile: max(count // tile, 1))


def give_wrong_gradients(monkeypatch, fused):
    backward = fused.backward
    monkeypatch.setattr(fused, "backward", lambda *inputs: 1.01 * backward(*inputs))


@pytest.mark.parametrize(
    ("fault", "reason"), [(hide_triton, "import of triton"), (skip_the_last_rows, "other"), (give_wrong_gradients, "other")]
)
def test_kernels_that_are_missing_or_wrong_fall_back_to_the_cuda_kernel(fault, reason, fused, monkeypatch):
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: True)
    network = make_network(3, 5, torch.Generator().manual_seed(0))
    assert enable_kernel(network, torch.float32, 4) is None
    check_kernel.cache_clear()
    fault(monkeypatch, fused)
    assert reason in enable_fused_kernel(network, 4)
    outputs, _ = network.unroll(torch.zeros(2, 1, 3), torch.zeros(1, 5), torch.ones(2, 1, dtype=torch.bool))
    assert outputs.grad_fn.next_functions[0][0].name() == "CudaUnrollBackward"


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",  # the largest GRU that each kind of kernel gets at a compute capability
    [
        {(75, "float32", 64): "chunk", (86, "bfloat16", 128): "step"},
        *mark_exhaustive(
            {
                (75, "float32", 512): "step",
                (80, "bfloat16", 128): "chunk",
                (90, "bfloat16", 128): "chunk",
                (90, "bfloat16", 512): "step",
            }
        ),
    ],
)
def test_the_kernels_compile_for_each_gpu_and_fit_its_memory(cases):
    argv = [f"{capability},{SHARED_MEMORY[capability]},{precision},48,{size}" for capability, precision, size in cases]
    output = subprocess.check_output([sys.executable, ROOT / "tests/support/compile_offline.py", *argv], env=ENV, text=True)
    for ((capability, _, _), kind), line in zip(cases.items(), output.splitlines(), strict=True):
        kernels = json.loads(line)
        assert kernels.keys() == {"act_step", f"forward_{kind}", f"backward_{kind}"}
        for (binary,) in kernels.values():  # one binary serves all batches
            assert binary["shared"] <= SHARED_MEMORY[capability] and binary["spilled"] <= 64, (capability, kernels)
            assert not binary["atomics"] and not binary["tf32"]
