"""The CPU and CUDA kernels against nn.GRU, and the check that they run on this machine."""

import _ctypes
import copy
import json
import os
from functools import partial

import cuda_fakes  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
from case_selection import mark_exhaustive
from gru_support import compare_with_nn_gru, make_network
from torch.testing import assert_close
from training_support import read_weights, train

from decentralised_ppo import training
from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.gru import cpu, dispatch, enable_kernel, products
from decentralised_ppo.gru.validation import check_kernel


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("size", [7, 128])
@pytest.mark.slow
def test_gru_matches_nn_gru_even_when_saturated(dtype, tolerance, size):
    generator = torch.Generator().manual_seed(0)
    network = make_network(6, size, generator, dtype)
    x = torch.randn(9, 5, 6, generator=generator) * torch.tensor([0.01, 1, 3, 10, 300])[:, None]
    x[:, -1] *= dtype != torch.bfloat16  # bfloat16 cannot resolve sums of such large terms
    start = torch.rand(5, size, generator=generator)
    compare_with_nn_gru(network, x, start, torch.ones(9, 5, dtype=torch.bool), tolerance, 10 * tolerance)


@pytest.mark.parametrize(
    ("dtype", "pairs", "tolerance"), [(torch.float32, True, 1e-5), (torch.bfloat16, True, 2e-2), (torch.bfloat16, False, 2e-2)]
)
@pytest.mark.slow
def test_gru_matches_nn_gru_at_any_shape_and_thread_count(dtype, pairs, tolerance, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    if not pairs:  # a CPU without bfloat16 instructions
        monkeypatch.setattr(products, "supports_bfloat16_pairs", lambda: False)
    generator = torch.Generator().manual_seed(0)
    for inputs, size, steps, rows, threads in [
        (1, 1, 1, 1, 1),
        (5, 22, 3, 65, 1),
        (70, 65, 4, 131, 2),
        (48, 130, 9, 29, 3),
        (6, 9, 8, 520, 1),
    ]:
        torch.set_num_threads(threads)
        network = make_network(inputs, size, generator, dtype)
        x = torch.randn(steps, inputs, rows, generator=generator).to(dtype).float().transpose(1, 2)
        start, keep = torch.rand(rows, size, generator=generator), torch.rand(steps, rows, generator=generator) < 0.8
        compare_with_nn_gru(network, x, start, keep, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.slow
def test_the_gpus_gru_matches_nn_gru_across_resets(device, dtype, tolerance, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: True)
    generator = torch.Generator().manual_seed(0)
    network = make_network(48, 512, generator, device=device)
    assert enable_kernel(network, dtype, 32) is None
    x, start = torch.randn(32, 8, 48, generator=generator).to(dtype).float(), torch.rand(8, 512, generator=generator)
    compare_with_nn_gru(network, x, start, torch.rand(32, 8, generator=generator) > 0.1, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("inputs", "size", "steps"), [(1, 1, 1), (3, 4, 32), (48, 512, 32), (512, 128, 256), *mark_exhaustive((7, 33, 2000))]
)
@pytest.mark.slow
def test_the_stock_gru_gets_its_kernel_and_is_left_unchanged(inputs, size, steps, dtype):
    network = make_network(inputs, size, torch.Generator().manual_seed(0))
    before, rng = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    assert enable_kernel(network, dtype, steps) is None
    assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(rng, torch.get_rng_state()) and all(parameter.grad is None for parameter in network.parameters())


def hide_brgemm(monkeypatch):
    monkeypatch.setattr(torch._C, "__file__", _ctypes.__file__)
    monkeypatch.setattr(cpu, "load_brgemm_functions", products.load_brgemm_functions.__wrapped__)


def abort_in_matmul(monkeypatch):
    """As oneDNN does, when it is asked for instructions that it has been told not to use."""
    loop = cpu.forward_steps
    monkeypatch.setattr(
        cpu, "forward_steps", lambda first, last, x, *more: os.abort() if len(x) else loop(first, last, x, *more)
    )


def give_wrong_gradients(monkeypatch):
    compute_gradients = cpu.compute_gate_gradients
    monkeypatch.setattr(cpu, "compute_gate_gradients", lambda *inputs: 1.01 * compute_gradients(*inputs))


@pytest.fixture(scope="module")
def kernel_run(tmp_path_factory):
    assert train(run_directory := tmp_path_factory.mktemp("kernel") / "run") == 0
    assert json.loads((run_directory / "config.json").read_text())["gru"] == "kernel"
    return run_directory


def get_team_score(run_directory):
    assert not evaluate(
        [
            str(run_directory),
            "--episodes",
            "4",
            "--out",
            str(out := run_directory.with_name(f"{len(os.listdir(run_directory.parent))}.json")),
        ]
    )
    return json.loads(out.read_text())["matches"][0]["team_score"]["mean"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(hide_brgemm, "cpublas::brgemm"), (abort_in_matmul, "SIGABRT"), (give_wrong_gradients, "other values")],
)
@pytest.mark.slow
def test_without_the_kernel_a_run_warns_once_and_gives_the_same_results(
    fault, reason, kernel_run, tmp_path, monkeypatch, capsys
):
    expected = get_team_score(kernel_run)
    capsys.readouterr()
    check_kernel.cache_clear()
    fault(monkeypatch)
    assert train(tmp_path / "run") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "slower" in line and reason in line and json.loads((tmp_path / "run/config.json").read_text())["gru"] == "plain"
    assert_close(read_weights(tmp_path / "run"), read_weights(kernel_run), rtol=0, atol=1e-5)
    assert get_team_score(tmp_path / "run") == pytest.approx(expected) and get_team_score(kernel_run) == expected


@pytest.mark.parametrize("shape", [(130, 4, 84, 84), (2, 3, 36, 48), (2, 1, 38, 45)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_the_first_convolution_is_torchs(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, shape, generator=generator).to(dtype)
    weight, bias = torch.randn(5, shape[1], 8, 8, generator=generator).requires_grad_(), torch.randn(5, generator=generator)
    actual = training.in_parts(lambda part: training.first_conv2d(part, weight, bias, 4), images)
    expected = F.conv2d(images / 255 if dtype == torch.uint8 else images, weight, bias, 4)
    for actual_value, expected_value in [
        (actual, expected),
        [torch.autograd.grad(out.square().sum(), weight)[0] for out in (actual, expected)],
    ]:
        assert (actual_value - expected_value).norm() < 1e-5 * expected_value.norm()
