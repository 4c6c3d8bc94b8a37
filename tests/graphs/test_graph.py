"""A function gives the same bits, and has the same effects, whether it is replayed or runs as written."""

import copy
import math
import random
import time
import types
from functools import partial
from operator import attrgetter

import cuda_fakes
import numpy as np
import pytest
import torch
from case_selection import mark_exhaustive
from graph_support import SCALE, Learner, ScaleGradient, settings
from torch import nn
from training_support import is_same_run, pixel, ram, train

from decentralised_ppo.graphs import CpuBackend, CudaBackend, Graph, StreamPool

get_scale = attrgetter("scale")


@pytest.fixture(params=["cpu", "fake cuda"])
def backend(request, monkeypatch):
    if request.param == "cpu":
        return CpuBackend()
    cuda_fakes.fake_cuda_graphs(monkeypatch)
    return CudaBackend(torch.device("cpu"), StreamPool())


def compare_with_plain_calls(backend, edit, before_call=lambda learner, index: None, call_count=12):
    """Asserts that the graph's results equal the plain function's. Returns the graph and its reasons for falling back."""
    reasons, results = [], []
    for is_captured in (False, True):
        globals().pop("abs", None)  # one case shadows the builtin
        learner, generator, outputs = Learner(edit), torch.Generator().manual_seed(0), []
        step = Graph(learner.step, backend, reasons.append) if is_captured else learner.step
        for index in range(call_count):
            before_call(learner, index)
            outputs += [step(x := torch.randn(4, 3, generator=generator)), x]
        gradients = [parameter.grad for parameter in learner.network.parameters()] + learner.kept_gradients
        results.append([outputs, gradients, learner.network.state_dict(), learner.norm.state_dict(), len(learner.log.__self__)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return step, reasons


def change_in_place(learner, x):
    constant = torch.arange(1.0, 4.0)
    constant += x[0]
    learner.tensor.mul_(0.9)
    return x * constant * learner.tensor


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        lambda learner, x: x,
        change_in_place,
        lambda learner, x: types.SimpleNamespace(input=x).input,  # an attribute with the name of an impure builtin
        lambda learner, x: torch.cat(x.split(1)[::-1]).max(0, keepdim=True).values / 3 - 2 * (x > 0),
        lambda learner, x: x[torch.arange(4) // 2].bfloat16().mul(0.3).float(),
        lambda learner, x: nn.functional.dropout(x, 0.0) * max(SCALE["now"], math.log(2)),
    ],
)
def test_tensor_code_is_replayed(edit, backend):
    graph, reasons = compare_with_plain_calls(backend, edit)
    assert graph.optimised_call_count >= 9 and not reasons


def test_batch_norm_and_views_in_place_are_replayed():
    graph, reasons = compare_with_plain_calls(CpuBackend(), lambda learner, x: learner.norm((2 * x).t_().t_()))
    assert graph.optimised_call_count >= 9 and not reasons


def increment_count(learner, x):
    learner.count += 1
    return x * learner.count


def increment_unread_count(learner, x):
    learner.count += 1
    return x if learner.count < 9 else -x


def append_to_deque(learner, x):
    learner.recent.append(learner.recent[0] + 1)
    return x * learner.recent[0]


def rebind_tensor(learner, x):
    learner.tensor = learner.tensor * 0.9
    return x * learner.tensor


def read_last_gradient(learner, x):
    return x if learner.network.bias.grad is None else x + learner.network.bias.grad


def import_module(learner, x):
    import random

    return x + random.random()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (increment_count, "changes `Learner.count`"),
        (increment_unread_count, "changes `Learner.count`"),
        (append_to_deque, "changes `Learner.recent`"),
        (rebind_tensor, "changes `Learner.tensor`"),
        (lambda learner, x: learner.log(1) or x, "changes `Learner.log`"),
        (lambda learner, x: x * next(learner.ticks), "`Learner.ticks`"),
        (lambda learner, x: x * x.sum().item(), "reads a tensor's value"),
        (lambda learner, x: x.clamp(max=float(x.max()) / 2), "reads a tensor's value"),
        (lambda learner, x: x * x.tolist()[0][0], "`tolist`"),
        (lambda learner, x: x * torch.tensor([row.norm() for row in x]).norm(), "from Python data"),
        (lambda learner, x: x * torch.Tensor([x.max()]), "from Python data"),
        (lambda learner, x: x * x[x > 0].sum(), "shape depends on values"),
        (lambda learner, x: x + torch.randn(3), "random numbers"),
        (lambda learner, x: x + random.random(), "`random.random`"),
        (lambda learner, x: x + np.random.rand(), "`numpy."),
        (lambda learner, x: x + torch.from_numpy(learner.table), "`Learner.table`"),
        (lambda learner, x: x * (time.time() > 0), "`time.time`"),
        (lambda learner, x: x * getattr(learner, "sca" + "le"[: learner.count + 2]), "`getattr`"),
        (lambda learner, x: x * get_scale(learner), "`get_scale`"),
        (lambda learner, x: x * learner.__dict__["scale"], "`__dict__`"),
        (import_module, "import statement"),
        (lambda learner, x: x.mul_(2), "changes an argument"),
        (read_last_gradient, "gradients of its last call"),
    ],
)
def test_what_a_replay_would_miss_runs_as_written(edit, reason):
    graph, reasons = compare_with_plain_calls(CpuBackend(), edit)
    assert not graph.optimised_call_count and len(reasons) == 1 and reason in reasons[0]


def test_a_print_is_never_lost_or_repeated(backend, capsys):
    compare_with_plain_calls(backend, lambda learner, x: print("here") or x)
    assert capsys.readouterr().out == "here\n" * 24


def use_no_edit(learner, x):
    return x


def keep_gradient(learner, view=lambda gradient: gradient):
    learner.kept_gradients.append(view(learner.network.weight.grad))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "change"),
    [
        (lambda learner, x: x * learner.scale, lambda learner: setattr(learner, "scale", 2.0)),
        (lambda learner, x: x * learner.weight, lambda learner: setattr(learner, "weight", 2.0)),
        (lambda learner, x: x * learner.weight, lambda learner: setattr(Learner, "weight", 2.0)),
        (lambda learner, x: x * SCALE["now"], lambda learner: SCALE.update(now=2.0)),
        (lambda learner, x: x * settings.scale, lambda learner: setattr(settings, "scale", 2.0)),
        (lambda learner, x: x * learner.tensor, lambda learner: setattr(learner, "tensor", torch.zeros(3))),
        (lambda learner, x: x * learner.tensor, lambda learner: setattr(learner.tensor, "data", torch.zeros(3))),
        (lambda learner, x: x + learner.tensor.sum(), lambda learner: learner.tensor.resize_(2)),
        (use_no_edit, lambda learner: setattr(ScaleGradient, "factor", -1.0)),
        (use_no_edit, lambda learner: learner.adam.param_groups[0].update(betas=(0.5, 0.9))),
        (use_no_edit, lambda learner: learner.adam.load_state_dict(copy.deepcopy(learner.adam.state_dict()))),
        (use_no_edit, lambda learner: learner.adam.zero_grad()),
        (use_no_edit, lambda learner: learner.network.register_forward_hook(lambda _, __, y: 2 * y)),
        (use_no_edit, lambda learner: learner.network.weight.register_hook(torch.neg)),
        (use_no_edit, lambda learner: learner.network.bias.requires_grad_(False)),
        (lambda learner, x: x * abs(-1), lambda learner: globals().update(abs=float)),
        (use_no_edit, keep_gradient),
        (use_no_edit, partial(keep_gradient, view=torch.Tensor.detach)),
    ],
)
def test_a_change_between_calls_takes_effect(edit, change, backend):
    graph, reasons = compare_with_plain_calls(backend, edit, lambda learner, index: index == 8 and change(learner), 16)
    assert not reasons and 0 < graph.optimised_call_count <= 6  # it was checked and recorded again


@pytest.mark.slow
def test_a_global_hook_and_autocast_take_effect():
    layer, x = nn.Linear(3, 3).requires_grad_(False), torch.ones(1, 3)
    graph = Graph(lambda x: layer(x), CpuBackend(), pytest.fail)
    register_hook = nn.modules.module.register_module_forward_hook
    for make_context in (partial(torch.autocast, "cpu"), partial(register_hook, lambda module, inputs, output: -output)):
        assert all(torch.equal(graph(x), layer(x)) for _ in range(70)) and graph.replay
        with make_context():
            torch.testing.assert_close(graph(x), layer(x), rtol=0, atol=0)


@pytest.mark.slow
def test_a_replaced_method_of_torch_takes_effect(monkeypatch):
    class Shift(nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    layer, x = Shift(3, 3).requires_grad_(False), torch.ones(1, 3)
    graph = Graph(lambda x: layer(x), CpuBackend(), pytest.fail)
    assert all(torch.equal(graph(x), layer(x)) for _ in range(5)) and graph.replay
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: -x)
    assert not graph(x).any()


@pytest.mark.slow
def test_an_object_that_cannot_be_inspected_matters_only_if_it_is_used():
    state, reasons = types.SimpleNamespace(sparse=torch.eye(2).to_sparse(), scale=2), []
    unused = Graph(lambda x: x * state.scale, CpuBackend(), pytest.fail)
    used = Graph(lambda x: state.sparse.to_dense() @ x, CpuBackend(), reasons.append)
    for _ in range(5):
        assert unused(torch.ones(2)).tolist() == [2, 2] and used(torch.ones(2)).tolist() == [1, 1]
    assert unused.optimised_call_count and len(reasons) == 1 and "`SimpleNamespace.sparse`" in reasons[0]


def test_a_number_that_is_replaced_by_an_equal_one_keeps_the_recording():
    def replace_scale(learner, index):
        learner.scale = index * 0.0 + 0.5

    graph, reasons = compare_with_plain_calls(CpuBackend(), lambda learner, x: x * learner.scale, replace_scale)
    assert graph.optimised_call_count >= 9 and not reasons


def test_a_value_that_always_changes_is_named_once():
    def replace_scale(learner, index):
        learner.scale = index // 4 / 9

    graph, reasons = compare_with_plain_calls(CpuBackend(), lambda learner, x: x * learner.scale, replace_scale, 24)
    assert not graph.is_enabled and len(reasons) == 1 and reasons[0].startswith("`Learner.scale` keeps changing")


def test_other_shapes_and_large_functions_run_as_written(monkeypatch):
    graph = Graph(lambda x, times: x * times, CpuBackend(), pytest.fail)
    for size, times in [(2, 3)] * 4 + [(5, 3)] + [(5, 4)] * 8:
        assert graph(torch.ones(size), times).tolist() == [times] * size
    assert graph.optimised_call_count  # the last shapes were recorded
    monkeypatch.setattr(CpuBackend, "max_bytes", 40)
    graph, reasons = compare_with_plain_calls(CpuBackend(), use_no_edit)
    assert not graph.optimised_call_count and not reasons


def test_a_gpu_does_not_replay_a_scalar_that_is_on_the_host():
    """A kernel takes such a scalar by value, so a replay would keep the first one."""
    backend, scale, reasons = CpuBackend(), torch.tensor(2.0), []
    backend.device = torch.device("meta")
    graph = Graph(lambda x: x * scale, backend, reasons.append)
    for _ in range(5):
        graph(torch.ones(2, device="meta"))
    assert reasons == ["it uses a tensor on cpu, and the run's device is meta"]


def test_a_capture_that_fails_falls_back_to_the_code_as_written(monkeypatch):
    def fail_at_step(graph, operation, *arguments, run=cuda_fakes.Graph.__torch_dispatch__):
        if "adam" in str(operation):
            raise RuntimeError("operation not permitted when stream is capturing")
        return run(graph, operation, *arguments)

    cuda_fakes.fake_cuda_graphs(monkeypatch)
    monkeypatch.setattr(cuda_fakes.Graph, "__torch_dispatch__", fail_at_step)
    _, reasons = compare_with_plain_calls(CudaBackend(torch.device("cpu"), StreamPool()), change_in_place)
    assert reasons == ["CUDA cannot capture it (operation not permitted when stream is capturing)"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ram, "--env-id tictactoe --recipe tuned --num-steps 16 --total-timesteps 192"),
        *mark_exhaustive(
            (ram, "--regulariser ade reco_neg"),
            (ram, "--recipe tuned --precision bfloat16"),
            (pixel, "--num-envs 1 --num-steps 8 --bptt-steps 4 --encoder-size 8 --total-timesteps 32"),
        ),
    ],
)
def test_a_run_is_the_same_with_and_without_graphs(script, flags, tmp_path, capsys, monkeypatch):
    graphs = cuda_fakes.collect_graphs(monkeypatch)
    assert train(tmp_path / "plain", f"{flags} --no-cpu-graphs", 3, script) == 0 and not graphs
    assert train(tmp_path / "replayed", flags, 3, script) == 0 and not capsys.readouterr().err
    assert is_same_run(tmp_path / "plain", tmp_path / "replayed")
    assert len(graphs) == 5 and all(graph.optimised_call_count for graph in graphs)
