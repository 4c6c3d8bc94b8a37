"""A run starts without TorchDynamo, and torch's optimizers and torch.compile work as before."""

import subprocess
import sys

import pytest
import torch

from decentralised_ppo.graphs.operation_tracer import OperationTracer
from decentralised_ppo.policies.script_loading import ROOT
from decentralised_ppo.training.optimizers import remove_dynamo_wrappers

PROGRAM = """
import sys, ppo_decentralised_ram as script
flags = "--recipe tuned --num-envs 2 --total-timesteps 8192 --stop-at 256 --threads 1 --no-cuda --run-dir"
assert script.main([*flags.split(), sys.argv[1]]) == 0 and "torch._dynamo" not in sys.modules
"""


@pytest.mark.slow
def test_a_run_with_graphs_does_not_import_dynamo(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "run"], cwd=ROOT, check=True)


def test_an_existing_optimizer_keeps_its_hooks_and_steps_without_gradient_tracking():
    weight, calls = torch.ones(1, requires_grad=True), []
    optimizer = torch.optim.Adam([weight], lr=0.25)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    remove_dynamo_wrappers.__wrapped__()
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == pytest.approx(0.75) and calls == [1] and torch.is_grad_enabled()


@pytest.mark.slow
def test_torch_compile_does_not_compile_the_tracer():
    graphs = []
    compiled = torch.compile(lambda x: x.sin() + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.zeros(2)
    with OperationTracer(x.device) as tracer:
        result = compiled(x)
    assert result.tolist() == [1, 1] and not graphs and tracer.allocated_bytes == 16
