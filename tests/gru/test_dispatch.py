"""A kernel runs only while a network's code and layers are the stock ones."""

import copy
import importlib.util
import pickle

import cuda_fakes
import pytest
import torch
import torch.nn.functional as F
from gru_support import compare_with_nn_gru, get_initial_state, get_initial_state_name, make_network
from torch import nn
from torch.nn.modules import module as torch_module
from torch.testing import assert_close
from training_support import ROOT, pixel, ram

from decentralised_ppo.baselines.networks import GRU
from decentralised_ppo.gru import dispatch, enable_kernel, frozen, kernel_may_stand_in
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.storage.code_hash import is_stock_class, is_stock_function

RELEASED_SCRIPT = ROOT / "tests/data/release_0_5_1/scripts/ppo_decentralised_ram.txt"
RELEASED_SOURCE = RELEASED_SCRIPT.read_text("utf-8")


def make_inputs():
    generator = torch.Generator().manual_seed(1)
    x, state = torch.randn(5, 3, 4, generator=generator), torch.randn(3, 8, generator=generator)
    return x, state, torch.rand(5, 3, generator=generator) < 0.7


def make_small_network(dtype=None, network_type=ram.Network):
    return make_network(4, 8, torch.Generator().manual_seed(0), dtype, network_type)


def uses_kernel(network):
    return network.unroll(*make_inputs())[0].grad_fn.name() == "UnrollBackward"


def compute_results(network):
    outputs, states = network.unroll(*make_inputs())
    outputs.square().sum().backward()
    with torch.no_grad(), frozen([network]):
        acting_results = network.unroll(*make_inputs())
    return outputs, states, acting_results, {name: parameter.grad for name, parameter in network.named_parameters()}


class Leaky(ram.Network):
    def cell(self, x, state):
        return 0.999 * super().cell(x, state)  # far within bfloat16's rounding


class HalfGradient(ram.Network):
    def cell(self, x, state):
        return super().cell(x, 0.5 * state + 0.5 * state.detach())  # the same values


class DropoutFromZero(ram.Network):
    probability = 0.0

    def cell(self, x, state):
        return super().cell(F.dropout(x, self.probability), state)


class OtherWhileActing(ram.Network):
    def cell(self, x, state):
        return super().cell(x, state) * (1 if torch.is_grad_enabled() else 0.9)


class GainFromOne(ram.Network):
    def __init__(self, *inputs):
        super().__init__(*inputs)
        self.gain = nn.Parameter(torch.ones(()))

    def cell(self, x, state):
        return super().cell(x, state) * self.gain


class LateDetach(ram.Network):
    @kernel_may_stand_in
    def unroll(self, x, state, keep):
        outputs, states = ram.Network.unroll.__wrapped__(self, x, state, keep)
        return torch.cat([outputs[:240], outputs[240:].detach()]), states


class SideOutput(ram.Network):
    @kernel_may_stand_in
    def unroll(self, x, state, keep):
        outputs, self.last_states = ram.Network.unroll.__wrapped__(self, x, state, keep)
        return outputs, self.last_states


class DecoratedCell(ram.Network):
    cell = torch.no_grad()(ram.Network.cell)


@pytest.mark.parametrize(
    "network_type", [Leaky, HalfGradient, DropoutFromZero, OtherWhileActing, GainFromOne, LateDetach, SideOutput, DecoratedCell]
)
def test_edited_code_gets_no_kernel(network_type):
    network = make_small_network(network_type=network_type)
    assert dispatch.EDITED in enable_kernel(network, torch.float32, 8) and network.kernel_dtype is None


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def double_output(module, inputs, output):
    return 2 * output


def double_first(module, tensors, *_):
    return (None if tensors[0] is None else 2 * tensors[0],)


def learn_initial_state(network):
    setattr(network, get_initial_state_name(network), nn.Parameter(get_initial_state(network)))


CHANGES = {
    "forward hook": lambda net: net.recurrent.register_forward_hook(double_output),
    "forward pre-hook": lambda net: net.input.register_forward_pre_hook(double_first),
    "backward hook": lambda net: net.recurrent.register_full_backward_hook(double_first),
    "backward pre-hook": lambda net: net.recurrent.register_full_backward_pre_hook(double_first),
    "global forward hook": lambda net: torch_module.register_module_forward_hook(double_output),
    "global forward pre-hook": lambda net: torch_module.register_module_forward_pre_hook(double_first),
    "global backward hook": lambda net: torch_module.register_module_full_backward_hook(double_first),
    "global backward pre-hook": lambda net: torch_module.register_module_full_backward_pre_hook(double_first),
    "parametrisation": lambda net: nn.utils.parametrize.register_parametrization(net.recurrent, "weight", Doubled()),
    "layer subclass": lambda net: setattr(net.input, "__class__", DoubledLinear),
    "wrapped layer": lambda net: setattr(net, "input", nn.Sequential(net.input, nn.Tanh())),
    "no bias": lambda net: setattr(net.recurrent, "bias", None),
    "instance forward": lambda net: setattr(net.input, "forward", lambda x: 2 * F.linear(x, net.input.weight)),
    "instance cell": lambda net: setattr(net, "cell", lambda x, state: 0.5 * ram.Network.cell(net, x, state)),
    "class cell": lambda net: setattr(net, "__class__", type("Halved", (ram.Network,), {"cell": halve_cell})),
    "learned initial state": learn_initial_state,
    "scalar initial state": lambda net: setattr(net, get_initial_state_name(net), torch.tensor(0.5)),
}


def halve_cell(network, x, state):
    return 0.5 * ram.Network.cell(network, x, state)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_kernel_was_selected_runs_as_written_and_is_logged_once(change, capsys):
    results, networks = [], [make_small_network(torch.float32), make_small_network(torch.float32), make_small_network()]
    assert uses_kernel(networks[0])
    keys = set(vars(networks[0]))
    for network in networks:
        handle = CHANGES[change](network)
        try:
            results.append(compute_results(network))
        finally:
            if isinstance(handle, torch.utils.hooks.RemovableHandle):
                handle.remove()
    assert_close(results[0], results[2], rtol=0, atol=0)
    (line,) = capsys.readouterr().err.splitlines()
    assert "runs as written" in line and set(vars(networks[0])) - keys <= {"cell"}
    assert uses_kernel(networks[0]) == ("hook" in change)


def test_a_patched_linear_class_runs_as_written(monkeypatch):
    network = make_small_network(torch.float32)
    monkeypatch.setattr(nn.Linear, "forward", lambda layer, x: 2 * F.linear(x, layer.weight, layer.bias))
    assert_close(compute_results(network), compute_results(make_small_network()), rtol=0, atol=0)


def test_a_hook_that_is_there_from_the_start_gets_no_kernel():
    network = make_small_network()
    CHANGES["forward hook"](network)
    assert "`recurrent` has a hook" in enable_kernel(network, torch.float32, 4) and not uses_kernel(network)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("x", "state"), [((2, 3, 5), (3, 8)), ((2, 3, 4), (3, 7)), ((2, 3, 4), (2, 8)), ((3, 3, 4), (3, 8))])
def test_a_wrong_shape_reaches_no_kernel(x, state, fused):
    network = make_small_network(torch.float32)
    network.kernel_fused = fused
    with pytest.raises((RuntimeError, IndexError), match="shapes cannot be multiplied|must match the size|out of bounds"):
        network.unroll(torch.zeros(x), torch.zeros(state), torch.ones(2, 3, dtype=torch.bool))


def test_a_state_that_requires_a_gradient_gets_it():
    x, state, keep = make_inputs()
    networks = make_small_network(torch.float32), make_small_network()
    actual, expected = (torch.autograd.grad(net.unroll(x, state.requires_grad_(), keep)[0].sum(), state) for net in networks)
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kernel", ["cpu", "cuda", "fused"])
def test_a_penalty_on_the_gradients_has_the_gradient_of_the_code_as_written(kernel, monkeypatch):
    def compute_penalty_gradients(network):
        weights = [*network.input.parameters(), *network.recurrent.parameters()]
        gradients = torch.autograd.grad(network.unroll(*make_inputs())[0].square().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), weights)

    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: kernel != "cpu")
    network = make_small_network(torch.float32)
    network.kernel_fused = kernel == "fused" and bool(cuda_fakes.interpret_triton(monkeypatch))
    assert_close(compute_penalty_gradients(network), compute_penalty_gradients(make_small_network()), rtol=1e-3, atol=1e-3)


def test_weights_are_packed_once_only_while_frozen_and_a_copy_keeps_its_kernel():
    network, inputs = make_small_network(torch.float32), make_inputs()
    with torch.no_grad():
        with frozen([network]):
            before = network.unroll(*inputs)[0]
            network.recurrent.weight.mul_(2)
            assert torch.equal(network.unroll(*inputs)[0], before)
            copies = copy.deepcopy(network), pickle.loads(pickle.dumps(network))
        after = network.unroll(*inputs)[0]
        assert not torch.equal(after, before) and all(torch.equal(each.unroll(*inputs)[0], after) for each in copies)
    assert all(map(uses_kernel, copies))


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_a_baselines_gru_gets_the_kernel_and_resets_to_zero(is_on_gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: is_on_gpu)
    network = GRU(4, 8, 3, 1.0, torch.Generator().manual_seed(0))
    assert enable_kernel(network, torch.float32, 4) is None
    network.unused_zeros = nn.Buffer(torch.zeros(8))  # what `compare_with_nn_gru` resets to
    compare_with_nn_gru(network, *make_inputs(), 1e-5)


@pytest.mark.slow
def test_torch_compile_traces_the_check_in_one_graph_and_sees_a_later_hook(monkeypatch, request):
    cuda_fakes.interpret_triton(monkeypatch)
    request.addfinalizer(torch.compiler.reset)
    network, graphs = make_small_network(torch.float32), []
    network.kernel_fused = True
    compiled = torch.compile(network.unroll, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        assert_close(compiled(*make_inputs()), make_small_network().unroll(*make_inputs()))
        CHANGES["forward hook"](network)
        assert_close(compiled(*make_inputs()), network.unroll(*make_inputs()))
    assert ["gru_forward" in code for code in graphs] == [True, False]


def import_file(path, source):
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location("script_under_test", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_stock_scripts_of_today_and_of_a_release_are_stock():
    for script in (ram, pixel, load_script(RELEASED_SCRIPT)):
        assert all(map(is_stock_class, (script.Team, script.Agent, script.Player, script.Network, script.Encoder)))
        assert is_stock_function(script.make_actor)
    assert not any(map(is_stock_class, (Leaky, nn.Linear))) and not any(map(is_stock_function, (len, None, double_output)))


def make_released_actor(script):
    return script.make_actor(
        script.Args(frame_stack=1, actor_size=8), script.Seat(0, "a", (4,), torch.float32, 3), torch.Generator()
    )


def test_identity_is_that_of_the_loaded_code_and_ignores_comments(tmp_path, monkeypatch):
    commented = RELEASED_SOURCE.replace("One step of the GRU", "A step").replace(
        "        reset = ", "        # Gate\n        reset = "
    )
    script = import_file(tmp_path / "commented.py", commented)
    assert is_stock_class(script.Network) and dispatch.select_kernel(make_released_actor(script), torch.float32) is None
    monkeypatch.setattr(script.Player, "act", lambda *_: None)
    assert not is_stock_class(script.Player)

    script = import_file(path := tmp_path / "edited.py", RELEASED_SOURCE.replace("(1 - update) * new", "(2 - update) * new"))
    path.write_text(RELEASED_SOURCE, "utf-8")
    assert not is_stock_function(script.Network.cell) and not is_stock_class(script.Network) and is_stock_class(script.Player)
    assert dispatch.select_kernel(make_released_actor(script), torch.float32) == dispatch.EDITED
