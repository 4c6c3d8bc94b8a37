"""--fused. Without a GPU, Triton's interpreter runs the kernels, and what torch.compile traces runs unoptimised."""

import ctypes
import gc
import os
import resource
from types import SimpleNamespace

import cuda_fakes
import numpy as np
import pytest
import torch
import torch._dynamo
from case_selection import mark_exhaustive
from test_gpu import ENVS, FULL_SIZE, gpu  # noqa: F401
from torch.testing import assert_close
from training_support import (
    ROOT,
    is_same_run,
    open_envs,
    open_team,
    pixel,
    ram,
    read_run_config,
    read_weights,
    train,
    train_until,
)

from decentralised_ppo.common.jit import jit
from decentralised_ppo.games import spin_pool
from decentralised_ppo.games.particles import factory
from decentralised_ppo.graphs import compilation
from decentralised_ppo.gru.dispatch import FUSED
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.training import Hardware, fusing

TINY = (
    "--num-envs 2 --num-steps 4 --bptt-steps 2 --num-minibatches 1 --update-epochs 1 --actor-size 8 --critic-size 8 --threads 1"
)
TUNED = "--norm-obs --norm-values --separate-clips --encoder-size 8"
CPU = torch.device("cpu")


@pytest.fixture
def traced(monkeypatch):
    """Trace whole graphs and derive their gradients, but generate no code."""
    monkeypatch.setattr(compilation, "generate_code", torch._dynamo.lookup_backend("aot_eager"))
    yield
    torch.compiler.reset()


@pytest.fixture
def fake_gpu(monkeypatch):
    cuda_fakes.interpret_triton(monkeypatch)
    cuda_fakes.use_cuda_kernel(monkeypatch)
    monkeypatch.setattr(fusing, "can_fuse", lambda device: True)
    monkeypatch.setattr(factory, "prefers_torch", lambda device: True)
    # The interpreter is slow, and test_triton_gru.py tests this check.
    monkeypatch.setattr(fusing, "enable_fused_kernel", lambda network, steps: vars(network).update({FUSED: True}))


def make_fuser(capture=lambda function: function):
    return fusing.Fuser(SimpleNamespace(fused=True, cuda_graphs=True), CPU, torch.float32, capture)


@pytest.fixture
def compile_on_cpu(monkeypatch, traced):
    monkeypatch.setattr(fusing, "can_fuse", lambda device: True)
    return make_fuser().compile


@pytest.mark.slow
def test_on_a_cpu_the_flag_warns_and_changes_nothing(tmp_path, capsys):
    assert train(tmp_path / "plain") == 0 and not capsys.readouterr().err
    assert train(tmp_path / "fused", "--fused") == 0 and capsys.readouterr().err == "--fused does nothing on a CPU.\n"
    assert is_same_run(tmp_path / "plain", tmp_path / "fused")
    assert read_run_config(tmp_path / "plain")["settings"] == read_run_config(tmp_path / "fused")["settings"]


def run_two_updates(team):
    return [(team.collect_rollout(), team.update(1e-3)) for _ in range(2)], [agent.parameters for agent in team.agents]


@pytest.mark.slow
@pytest.mark.parametrize("agent_count", [1, *mark_exhaustive(2)])
def test_every_part_compiles_whole_and_learns_what_the_plain_code_does(agent_count, fake_gpu, traced, monkeypatch):
    monkeypatch.setattr(Hardware, "capture", lambda self, function: function)
    flags = f"{TINY} {TUNED} --env-kwargs max_cycles=3 N={agent_count}"
    with open_team(f"{flags} --fused") as actual, open_team(flags) as expected:
        assert_close(run_two_updates(actual), run_two_updates(expected), rtol=1e-3, atol=1e-4)
        assert not actual.hardware.fuser.refusals and actual.agents[-1].critic.kernel_fused
        parts = [
            part
            for owner in (actual.games, *actual.agents, *(agent.player for agent in actual.agents))
            for part in vars(owner).values()
        ]
        compiled = [part for part in parts if isinstance(part, compilation.CompiledFunction) and part.optimised_call_count]
        assert len(compiled) == 1 + 4 * agent_count


@pytest.mark.slow
@pytest.mark.parametrize(("script", "env_id"), [(ram, "toy_envs:Ragged"), (pixel, "cooperative_pong")])
def test_masks_turns_and_images_break_no_graph(script, env_id, fake_gpu, traced, monkeypatch):
    monkeypatch.setattr(compilation, "generate_code", lambda graph, inputs: graph)
    monkeypatch.setattr(Hardware, "capture", lambda self, function: function)
    with open_team(f"{TINY} --env-id {env_id} --encoder-size 8 --fused", script) as team:
        team.collect_rollout()
        team.agents[0].update(1e-3)
        assert not team.hardware.fuser.refusals and team.agents[0].compute_actor_loss.optimised_call_count


@pytest.mark.slow
def test_trials_and_recording_leave_no_trace_so_a_run_resumes_exactly(fake_gpu, tmp_path, monkeypatch, capsys):
    # torch compiles nothing while the fake graph records.
    monkeypatch.setattr(compilation, "compile_function", lambda function: function)
    graphs = cuda_fakes.fake_cuda_graphs(monkeypatch)
    flags = f"{TINY} --env-kwargs N=1 --num-steps 2 --total-timesteps 16 --fused"
    train_until(1, tmp_path / "broken", flags)
    for name in ("broken", "whole"):
        assert train(tmp_path / name, flags) == 0
    assert is_same_run(tmp_path / "broken", tmp_path / "whole") and "not fused" not in capsys.readouterr().err
    recorded = {str(operation) for graph in graphs for operation, *_ in graph.operations}
    assert {f"decentralised_ppo.gru_{name}.default" for name in ("act", "forward", "backward")} <= recorded


@pytest.mark.slow
def test_a_copy_from_an_earlier_release_gets_the_kernels_and_the_compiled_env(fake_gpu, traced, monkeypatch):
    monkeypatch.setattr(Hardware, "capture", lambda self, function: function)
    script = load_script(ROOT / "tests/data/release_0_5_1/scripts/ppo_decentralised_ram.txt")
    with open_team(f"{TINY} --env-kwargs N=1 --fused", script) as team:
        team.rollout()
        assert all(np.isfinite(list(metrics.values())).all() for metrics in team.update(1e-3))
        assert team.games.fast_advance.optimised_call_count and team.agents[0].actor.kernel_fused


def test_with_no_graphs_the_script_runs_as_written(compile_on_cpu):
    debugging = fusing.Fuser(SimpleNamespace(fused=True, cuda_graphs=False), CPU, torch.float32, None)
    assert debugging.compile(ram.compute_gae) is ram.compute_gae and compile_on_cpu(ram.compute_gae) is not ram.compute_gae


class Counter:
    """It has a parameter, and keeps its state in a tensor, as a script's player does."""

    def __init__(self, fault=lambda name, value: value):
        self.weight, self.total, self.fault = torch.tensor([1.0, 2.0], requires_grad=True), torch.zeros(3), fault

    def add(self, x):
        fault = self.fault if torch.compiler.is_compiling() else lambda name, value: value
        self.total[1:] += fault("state", x)
        loss = (fault("gradient", self.weight) * self.total[1:]).sum()
        return fault("loss", loss), {"best": fault("choice", x.argmax())}


def make_fault(target, change):
    return lambda name, value: change(value) if name == target else value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (make_fault(None, None), None),
        (make_fault("loss", lambda x: x + 0.01), "other values"),
        (make_fault("loss", lambda x: x * torch.nan), "other values"),
        (make_fault("state", lambda x: x + torch.tensor([0.2, -0.1])), "other values"),  # the loss is as it was
        (make_fault("choice", lambda x: 1 - x), "other values"),
        (make_fault("gradient", lambda x: 1.01 * x - 0.01 * x.detach()), "other gradients"),
        (make_fault("gradient", lambda x: x.detach()), "other gradients"),
        (make_fault("loss", lambda x: x if x > 0 else -x), "cannot be compiled"),
    ],
)
def test_a_compiled_function_is_used_only_if_it_does_what_is_written(fault, reason, compile_on_cpu, capsys):
    counter = Counter(fault)
    add = compile_on_cpu(counter.add)
    for calls in range(1, 7):
        loss, metrics = add(torch.tensor([1.0, 3.0]))
        assert loss == 7 * calls and metrics == {"best": 1} and counter.total.tolist() == [0, calls, 3 * calls]
    assert counter.weight.grad is None and torch.autograd.grad(loss, counter.weight)[0].tolist() == [6, 18]
    lines = capsys.readouterr().err.splitlines()
    assert (not add.is_enabled, len(lines)) == (bool(reason), bool(reason))
    assert all(line.startswith("Counter.add is not fused") and reason in line for line in lines)


def test_inputs_that_no_trial_saw_run_as_written(compile_on_cpu):
    ran_compiled = compile_on_cpu(lambda x: x + 1e-6 * torch.compiler.is_compiling(), trial_count=1)
    assert [bool(ran_compiled(torch.zeros(size)).any()) for size in (2, 2, 3, 2)] == [True, True, False, True]


@pytest.mark.slow
def test_a_trial_draws_no_random_number_and_hides_no_fault(compile_on_cpu):
    torch.manual_seed(0)
    drawn = compile_on_cpu(lambda x: x + torch.rand(3))(torch.zeros(3))
    assert torch.equal(drawn, torch.rand(3, generator=torch.Generator().manual_seed(0)))
    with pytest.raises(IndexError):
        compile_on_cpu(lambda x: x[5])(torch.zeros(3))


@pytest.mark.slow
def test_a_compiled_function_sees_python_values_change_and_changes_them_once(compile_on_cpu, capsys):
    counter = SimpleNamespace(count=0, scale=1.0)

    def count_calls(x):
        counter.count += 1
        return x * counter.count

    count_calls, scale = compile_on_cpu(count_calls), compile_on_cpu(lambda x: x * counter.scale)
    assert [count_calls(torch.ones(())).item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert "changes `SimpleNamespace.count`" in capsys.readouterr().err
    for counter.scale in [1.0] * 6 + [2.0] * 2:
        assert scale(torch.ones(())) == counter.scale
    assert scale.optimised_call_count == 2


@pytest.mark.slow
def test_inductor_compiles_a_loss_that_passes_its_trials(monkeypatch, capsys):
    monkeypatch.setattr(fusing, "can_fuse", lambda device: True)
    # Otherwise Inductor builds and loads a probe for each instruction set, and precompiles its header, for one small kernel.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)
    counter = Counter()
    add = make_fuser().compile(counter.add)
    assert [add(torch.tensor([1.0, 3.0]))[0].item() for _ in range(6)] == [7, 14, 21, 28, 35, 42]
    assert add.optimised_call_count == 6 and "not fused" not in capsys.readouterr().err
    torch.compiler.reset()


@pytest.mark.slow
def test_inference_mode_is_compiled_as_no_gradients(compile_on_cpu, capsys):
    weight = torch.ones(2, requires_grad=True)

    def multiply_twice(x):
        with torch.inference_mode():
            inside = x * weight
        return inside, x * weight

    assert [item.requires_grad for item in compile_on_cpu(multiply_twice)(torch.ones(2))] == [False, True]
    assert not capsys.readouterr().err


def test_torch_knows_each_of_the_compilers_options():
    assert set(compilation.INDUCTOR_OPTIONS) <= set(torch._inductor.list_options())


def assert_same_steps(actual, expected, steps):
    """Returns how many episodes ended."""
    generator, ended = torch.Generator().manual_seed(0), 0
    for _ in range(steps):
        actions = torch.randint(actual.num_actions[0], (5, 2), generator=generator)
        assert_close(step := actual.step(actions), expected.step(actions), rtol=0, atol=0)
        ended += step.done.sum()
    return ended


@pytest.mark.slow
@pytest.mark.parametrize("kwargs", ["cake_paddle=true", "cake_paddle=false render_ratio=3"])
def test_cooperative_pong_drawn_as_tensor_code_gives_the_hosts_frames(kwargs, compile_on_cpu):
    flags = f"--num-envs 5 --num-minibatches 1 --env-kwargs {kwargs}"
    with open_envs(flags, pixel) as actual, open_envs(flags, pixel) as expected:
        for envs in (actual, expected):
            envs.reset([1, 2, 3, 4, 5])
        actual.enable_fusion(fuser := make_fuser())
        assert actual.draw_on_device and not fuser.refusals
        assert assert_same_steps(actual, expected, 70)


@pytest.mark.slow
def test_a_device_that_draws_other_frames_is_not_used(compile_on_cpu, capsys):
    with open_envs("", pixel) as envs:
        envs.reset([1, 2])
        envs.enable_fusion(make_fuser(capture=lambda function: lambda rects: function(rects + 1)))
        assert envs.draw_on_device is None and "gives other frames" in capsys.readouterr().err


@pytest.mark.slow
def test_emulators_on_spinning_threads_give_the_same_steps():
    flags = "--env-id space_invaders --num-envs 5 --num-minibatches 1 --env-kwargs max_cycles=170 --threads"
    with open_envs(f"{flags} 3") as actual, open_envs(f"{flags} 1") as expected:
        for envs in (actual, expected):
            envs.reset([1, 2, 3, 4, 5])
        actual.enable_fusion(None)
        assert assert_same_steps(actual, expected, 50) and len(actual.emulate.helpers) == 2


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="reads Linux's counts")
def test_spinning_threads_do_each_job_once_stay_awake_between_rounds_and_then_sleep():
    identity, sched_yield = ctypes.CFUNCTYPE(ctypes.c_long)(("pthread_self", ctypes.CDLL(None))), spin_pool.sched_yield

    @jit
    def run_job(n, counts, workers):
        count = counts[n]
        sched_yield()  # so that threads interleave even on one core
        counts[n], workers[n] = count + n, identity()

    threads, counts, workers, seen = spin_pool.SpinPool(run_job, 7, 4), np.zeros(7, int), np.zeros(7, int), set()
    for _ in range(2):  # the second time, the helpers have gone to sleep
        threads(counts, workers)
        sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        for _ in range(99):
            threads(counts, workers)
            seen.update(workers)
        sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - sleeps
        for helper in threads.helpers.values():
            helper.result(timeout=120)
    threads.close()
    assert counts.tolist() == [200 * n for n in range(7)] and len(seen) > 1 and sleeps < 99


@pytest.mark.parametrize(("script", "env_id"), ENVS)
def test_on_a_gpu_every_part_is_fused_and_learns_what_plain_cuda_does(script, env_id, tmp_path, gpu, capsys):  # noqa: F811
    for name, flag in (("plain", ""), ("fused", "--fused")):
        assert train(tmp_path / name, f"--env-id {env_id} {flag}", 2, script) == 0
        gc.collect()
    assert "not fused" not in capsys.readouterr().err
    # Adam's steps are all of one size, so a gradient that is only rounding may move a few weights the other way.
    assert (read_weights(tmp_path / "fused") - read_weights(tmp_path / "plain")).abs().mean() < 2e-5


def test_on_a_gpu_a_fused_run_resumes_exactly(tmp_path, gpu, capsys):  # noqa: F811
    flags = f"{FULL_SIZE} --num-steps 64 --total-timesteps 4096 --fused"
    train_until(2, tmp_path / "broken", flags)
    for name in ("broken", "whole"):
        gc.collect()
        assert train(tmp_path / name, flags) == 0
    assert is_same_run(tmp_path / "broken", tmp_path / "whole") and "not fused" not in capsys.readouterr().err
