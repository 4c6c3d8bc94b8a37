"""The GPU path. The first tests check on any machine what they can; the rest need a GPU."""

import gc
import json
from contextlib import ExitStack, nullcontext

import cuda_fakes
import pytest
import torch
import training_support
from case_selection import mark_exhaustive_except
from torch.testing import assert_close
from training_support import (
    add_biases,
    collect_advantages,
    count_logged_updates,
    is_same_run,
    make_argv,
    open_team,
    pixel,
    ram,
    train,
    train_until,
)

from decentralised_ppo.games import Seat, View
from decentralised_ppo.graphs import CudaBackend, Graph, StreamPool
from decentralised_ppo.graphs.operation_tracer import OperationTracer
from decentralised_ppo.gru.dispatch import select_kernel
from decentralised_ppo.training import Hardware, Stop
from decentralised_ppo.training import hardware as hardware_module

FULL_SIZE = "--num-envs 16 --bptt-steps 32 --actor-size 512 --critic-size 128 --precision auto"
ENVS = [(ram, "simple_spread"), (ram, "space_invaders"), (ram, "toy_envs:Ragged"), (pixel, "cooperative_pong")]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("script", "frame"), [(ram, torch.zeros(4, 12)), (pixel, torch.zeros(4, 84, 84, dtype=torch.uint8))])
def test_acting_and_updating_never_read_a_value_on_the_host(script, frame, precision, monkeypatch):
    """Tensors on the meta device have no values, so any synchronisation, or a stray CPU tensor, raises."""
    args = script.parse_args(make_argv(f"--precision {precision} --no-cpu-graphs --norm-obs --norm-values --separate-clips"))
    hardware = Hardware(args)
    hardware.device = torch.device("meta")
    adam = torch.optim.Adam
    monkeypatch.setattr(torch.optim, "Adam", lambda parameters, rate, **_: adam(parameters))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # there is none for this device
    monkeypatch.setattr(hardware_module, "enable_kernel", lambda network, dtype, _: select_kernel(network, dtype))
    seat = Seat(0, "a", frame.shape[1:], frame.dtype, 3, (1, 84, 84) if script is pixel else ())
    agent = script.Agent(args, seat, hardware, False)
    monkeypatch.setattr(agent.optimizer, "step", lambda: None)  # torch has no fused Adam for this device
    agent.optimizer.param_groups[0]["lr"] = torch.zeros((), device="meta")
    keep = agent.buffer.keep[0]
    assert agent.player.act(View(frame.to("meta"), keep, agent.buffer.masks[0], keep), agent.buffer.logits[0]).action.shape == (
        4,
    )
    assert all(metric.is_meta and metric.shape == () for metric in agent.update(1e-3).values())
    assert all(parameter.grad.is_meta for parameter in agent.parameters)
    chunks = torch.arange(2, device="meta")
    with OperationTracer(hardware.device) as operations:  # nor does the check find a tensor on the host
        agent.train_minibatch(chunks)
    assert operations.obstacle is None


@pytest.mark.slow
@pytest.mark.parametrize(("script", "env_id"), mark_exhaustive_except(ENVS, (pixel, "cooperative_pong")))
def test_replaying_recorded_operations_trains_exactly_as_running_them(script, env_id, tmp_path, monkeypatch, capsys):
    """A graph would miss state that is kept in Python, and go on reading tensors that have been replaced."""
    flags = f"--env-id {env_id} --precision bfloat16 --num-envs 2 --update-epochs 1 --learning-rate 0.01 --threads 1"
    flags += " --num-steps 4 --bptt-steps 2 --total-timesteps 32 --frame-stack 2 --encoder-size 8" * (script is pixel)
    flags += " --num-steps 8 --bptt-steps 4 --total-timesteps 64" * (script is ram)
    flags += " --norm-obs --norm-values --separate-clips --encoder-size 8" * ("toy" in env_id)
    cuda_fakes.use_cuda_kernel(monkeypatch)
    train_until(2, tmp_path / "plain", flags, script=script)
    assert train(tmp_path / "plain", flags, script=script) == 0

    graphs = cuda_fakes.fake_cuda_graphs(monkeypatch)
    train_until(2, tmp_path / "graphs", flags, script=script)
    assert train(tmp_path / "graphs", flags, script=script) == 0
    assert len(graphs) >= 5 and all(graph.operations for graph in graphs) and not capsys.readouterr().err
    assert is_same_run(tmp_path / "plain", tmp_path / "graphs")


@pytest.mark.parametrize(
    ("capability", "built_for", "precision", "message"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120", "auto", r"no code for the Card \(sm_70\).*older CUDA"),
        ((12, 0), "sm_50 sm_70 sm_90a", "auto", r"no code for the Card \(sm_120\).*newer CUDA"),
        ((7, 5), "sm_75 sm_80", "bfloat16", "has no bfloat16; pass --precision float32"),
        ((7, 5), "sm_75 sm_80", "auto", None),
        ((8, 9), "sm_75 sm_86 sm_90", "bfloat16", None),
        ((12, 0), "sm_80 compute_90", "bfloat16", None),
    ],
)
def test_a_gpu_that_cannot_run_the_code_gets_one_line(capability, built_for, precision, message, monkeypatch):
    properties = {"is_available": True, "get_device_name": "Card", "get_device_capability": capability}
    for name, value in (properties | {"get_arch_list": built_for.split(), "is_bf16_supported": capability >= (8, 0)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value, **_: value)
    with pytest.raises(Stop, match=message) if message else nullcontext():
        assert Hardware(ram.Args(precision=precision)).precision == ("bfloat16" if capability >= (8, 0) else "float32")


@pytest.fixture
def gpu(monkeypatch):
    """Moves the tests' small runs to the GPU."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    gc.collect()  # an earlier test's graph must not be freed while this one records
    monkeypatch.setattr(training_support, "SMALL", training_support.SMALL.replace("--no-cuda", "--cuda"))
    return monkeypatch


@pytest.mark.parametrize(("script", "env_id"), ENVS)
def test_a_rollout_and_an_update_on_the_gpu_match_the_cpus(script, env_id, gpu):
    with ExitStack() as stack:
        actual = stack.enter_context(open_team(f"--env-id {env_id} --cuda-graphs", script))
        gpu.undo()
        expected = stack.enter_context(open_team(f"--env-id {env_id}", script))
        assert actual.hardware.graphs and expected.hardware.device.type == "cpu"
        add_biases(actual.agents + expected.agents)
        for _ in range(4):  # the last is replayed
            collect_advantages(actual), collect_advantages(expected)
        for actual_agent, expected_agent in zip(actual.agents, expected.agents):
            for name, stored in vars(expected_agent.buffer).items():
                if isinstance(stored, torch.Tensor):
                    assert_close(getattr(actual_agent.buffer, name).cpu(), stored, rtol=1e-3, atol=1e-3)
            assert_close(actual_agent.update(0), expected_agent.update(0), rtol=1e-2, atol=1e-2, check_device=False)
            for parameter, expected_parameter in zip(actual_agent.parameters, expected_agent.parameters):
                assert (parameter.grad.cpu() - expected_parameter.grad).norm() <= 2e-2 * expected_parameter.grad.norm()


@pytest.mark.parametrize(("script", "env_id"), ENVS)
@pytest.mark.parametrize("flags", ["", f"{FULL_SIZE} --num-steps 64"], ids=["small", "full size"])
def test_graphs_train_exactly_as_plain_cuda_does(script, env_id, flags, tmp_path, gpu, capsys):
    for name, flag in (("plain", "--no-cuda-graphs"), ("graphs", "--cuda-graphs")):
        assert train(tmp_path / name, f"--env-id {env_id} {flags} {flag}", 48 if flags else 6, script) == 0
        gc.collect()
    assert not capsys.readouterr().err
    assert is_same_run(tmp_path / "plain", tmp_path / "graphs")


@pytest.mark.parametrize(("script", "env_id"), [case for case in ENVS if "toy" not in case[1]])
def test_a_run_on_a_gpu_resumes_exactly(script, env_id, tmp_path, gpu):
    flags = f"--env-id {env_id} --precision auto --cuda-graphs"
    train_until(2, tmp_path / "broken", flags, 5, script)
    for name in ("broken", "whole"):
        gc.collect()
        assert train(tmp_path / name, flags, 5, script) == 0
    assert is_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.parametrize(("script", "env_id"), ENVS)
def test_a_run_started_on_a_gpu_carries_on_on_a_cpu(script, env_id, tmp_path, gpu):
    flags = f"--env-id {env_id} --precision auto"
    train_until(2, tmp_path, flags, 4, script)
    assert json.loads((tmp_path / "config.json").read_text())["device"] != "cpu"
    gpu.undo()
    assert train(tmp_path, flags, 4, script) == 0 and count_logged_updates(tmp_path) == 4


def test_a_capture_that_fails_on_a_gpu_falls_back_to_the_code_as_written(gpu):
    total, reasons = torch.zeros((), device="cuda"), []

    def add(x):
        torch._C._cuda_synchronize()  # the check allows this, and a capture does not
        return total.add_(x) * 1

    graph = Graph(add, CudaBackend(total.device, StreamPool()), reasons.append)
    assert [graph(torch.ones((), device="cuda")).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert len(reasons) == 1 and "cannot capture" in reasons[0]
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and torch.rand(2, device="cuda").max() < 1
