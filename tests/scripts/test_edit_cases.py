"""What is written is what runs: with a CPU's graphs, with the fakes of CUDA graphs, and on a GPU if there is one."""

import gc
import json
import random
import threading
import time
from functools import cache

import cuda_fakes
import pandas as pd
import pytest
import torch
from case_selection import mark_exhaustive_except
from edit_cases import EVALUATION_EDITS, RESUME_EDITS, TRAINING_EDITS, edit_actor_loss, edit_agent_init, insert_after
from script_editing import RELEASED_SOURCE, make_edited_copy
from training_support import is_same_run, open_team, ram, read_error_line

from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.games.particles import factory
from decentralised_ppo.training import Run, hardware

pytestmark = pytest.mark.slow

FLAGS = "--recipe tuned --threads 1 --precision float32 --num-envs 4 --num-steps 10 --bptt-steps 5 --num-minibatches 2"
FLAGS += " --update-epochs 2 --encoder-size 8 --actor-size 8 --critic-size 8 --total-timesteps 280 --env-kwargs N=1"
FLAGS += " --learning-rate 0.03"  # so that every edit changes the metrics by more than the tolerance
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
BACKENDS = [*mark_exhaustive_except(["cpu", "fake"], "cpu"), pytest.param("gpu", marks=NEEDS_GPU)]


def make_copy(replacements, directory):
    return make_edited_copy(replacements, directory / "edited.py", RELEASED_SOURCE)


def train(script, run_directory, backend, flags="", use_graphs=True, use_kernel=True):
    """Returns the run's logged metrics, and its graphs."""
    gc.collect()
    with pytest.MonkeyPatch.context() as patch:
        graphs = cuda_fakes.collect_graphs(patch)
        if backend == "fake":
            cuda_fakes.use_cuda_kernel(patch)
            patch.setattr(factory, "prefers_torch", lambda device: True)  # so that a whole rollout is one graph
            if use_graphs:
                cuda_fakes.fake_cuda_graphs(patch)
        if not use_kernel:
            patch.setattr(hardware, "enable_kernel", lambda *_: "the test turns it off")
        flags += " --cuda --no-fused" if backend == "gpu" else " --no-cuda"
        flags += "" if use_graphs else " --no-cpu-graphs --no-cuda-graphs"
        assert script.main([*f"{FLAGS} {flags}".split(), "--run-dir", str(run_directory)]) == 0
    return pd.read_csv(run_directory / "updates.csv").drop(columns="seconds"), graphs


def is_close(actual, expected):
    return ((actual - expected).abs() <= 1e-4 + 1e-3 * expected.abs()).all(axis=None)


def list_cases(names, *default_cases):
    """Return each of `names` on each backend. On a GPU all run, and elsewhere all but `default_cases` are exhaustive."""
    cases = mark_exhaustive_except([(name, backend) for backend in ("cpu", "fake") for name in names], *default_cases)
    return cases + [pytest.param(name, "gpu", marks=NEEDS_GPU) for name in names]


@pytest.fixture(scope="module")
def get_stock_metrics(tmp_path_factory):
    @cache
    def train_stock_script(backend):
        directory = tmp_path_factory.mktemp("stock")
        metrics, graphs = train(make_copy([], directory), directory / "run", backend)
        # The rollout or a step, the critic's pass and a minibatch.
        assert sum(graph.optimised_call_count > 0 for graph in graphs) == 3
        return metrics

    return train_stock_script


@pytest.mark.parametrize(
    ("name", "backend"),
    list_cases(
        TRAINING_EDITS,
        *[(name, "cpu") for name in ("attribute_on_parameter", "hook_on_recurrent_layer", "side_output_of_unroll")],
        ("annealed_args", "fake"),
    ),
)
def test_an_edit_trains_as_it_does_with_no_fast_path(name, backend, get_stock_metrics, tmp_path):
    script = make_copy(TRAINING_EDITS[name], tmp_path)
    actual, _ = train(script, tmp_path / "fast", backend)
    expected, _ = train(script, tmp_path / "plain", backend, use_graphs=False, use_kernel=False)
    assert is_close(actual, expected)
    if name == "tensor_from_list":  # it computes the stock script's norm in another way, and must not repeat one value
        assert actual.critic_grad_norm_agent_0.is_unique
    else:
        assert not is_close(actual, get_stock_metrics(backend))


@pytest.mark.parametrize(("name", "backend"), list_cases(RESUME_EDITS, ("lr_scheduler", "cpu"), ("frozen_once", "cpu")))
def test_an_edit_resumes_as_if_it_had_not_stopped(name, backend, tmp_path):
    script = make_copy(RESUME_EDITS[name], tmp_path)
    expected, _ = train(script, tmp_path / "unbroken", backend, use_graphs=False)
    train(script, tmp_path / "resumed", backend, "--stop-at 160")
    actual, _ = train(script, tmp_path / "resumed", backend)
    assert actual.equals(expected) and is_same_run(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_edit_that_shows_late_in_an_episode_is_played_or_refused(backend, tmp_path, capsys):
    replacements = [
        (old, new.replace("zeros(num_games)", "zeros(num_games, device=actor.first_state.device)"))
        for old, new in EVALUATION_EDITS["late_change_in_player"]
    ]
    train(make_copy(replacements, tmp_path), tmp_path / "run", backend)
    capsys.readouterr()
    argv = [str(tmp_path / "run"), "--episodes", "4", "--out"]
    assert evaluate([*argv, str(tmp_path / "stock.json")]) == 1 and "--trust-scripts" in read_error_line(capsys)
    assert evaluate([*argv, str(tmp_path / "trusted.json"), "--trust-scripts"]) == 0
    assert json.loads((tmp_path / "trusted.json").read_text())["matches"][0]["episodes"] == 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_change_during_a_rollout_are_played(backend, tmp_path):
    decay = insert_after(
        "                agent.buffer.add(t, choice)", "                agent.actor.input.weight.data.mul_(0.9)"
    )
    script = make_copy([decay], tmp_path)
    actual, _ = train(script, tmp_path / "fast", backend, "--total-timesteps 160")
    expected, _ = train(script, tmp_path / "plain", backend, "--total-timesteps 160", use_graphs=False, use_kernel=False)
    assert is_close(actual, expected)


def test_networks_that_share_parameters_never_learn_concurrently(tmp_path):
    script = make_copy([edit_agent_init("        self.critic.encoder = self.actor.encoder")], tmp_path)
    for copy, is_serial in ((ram, False), (script, True)):
        with open_team("--recipe tuned --threads 2", copy) as team:
            team.collect_rollout() if copy is ram else team.rollout()
            thread_ids = team.hardware.branch(lambda _: time.sleep(0.1) or threading.get_ident(), range(2), threads=True)
            assert (len(set(thread_ids)) == 1) == is_serial


# Each kind of container as three expressions: one that makes it, one that reads its value, and one that sets that to 0.5.
CONTAINERS = {
    "list": ("[0.0]", "box[0]", "box.__setitem__(0, 0.5)"),
    "growing list": ("[0.0]", "box[-1]", "box.append(0.5)"),
    "dict": ("{}", "box.get('beta', 0.0)", "box.update(beta=0.5)"),
    "defaultdict": ("collections.defaultdict(float)", "box['beta']", "box.update(beta=0.5)"),
    "deque": ("collections.deque([0.0], maxlen=1)", "box[0]", "box.append(0.5)"),
    "set": ("{0.0}", "max(box)", "box.add(0.5)"),
    "list in a tuple": ("((0, [0.0]),)", "box[0][1][0]", "box[0][1].__setitem__(0, 0.5)"),
    "namespace": ("types.SimpleNamespace(beta=0.0)", "box.beta", "setattr(box, 'beta', 0.5)"),
    "slots": ("Slotted()", "box.beta", "setattr(box, 'beta', 0.5)"),
    "property": ("Slotted()", "box.doubled", "setattr(box, 'beta', 0.25)"),
    "class": ("type('Settings', (), {'beta': 0.0})", "box.beta", "setattr(box, 'beta', 0.5)"),
    "module": ("types.ModuleType('settings')", "getattr(box, 'beta', 0.0)", "setattr(box, 'beta', 0.5)"),
    "closure": ("make_closure()", "box()", "setattr(box.__closure__[0], 'cell_contents', 0.5)"),
    "default argument": ("lambda beta=0.0: beta", "box()", "setattr(box, '__defaults__', (0.5,))"),
    "partial": ("partial(lambda beta: beta, beta=0.0)", "box()", "box.keywords.update(beta=0.5)"),
    "nn.Module": ("nn.LeakyReLU(0.0)", "-box(-entropy.new_ones(()))", "setattr(box, 'negative_slope', 0.5)"),
    "tensor": ("torch.zeros(())", "box", "box.fill_(0.5)"),
    "NumPy array": ("np.zeros(1)", "float(box[0])", "box.fill(0.5)"),
    "array.array": ("array.array('d', [0.0])", "box[0]", "box.__setitem__(0, 0.5)"),
    "bytearray": ("bytearray(1)", "box[0] / 2", "box.__setitem__(0, 1)"),
    "threading.local": ("threading.local()", "box.__dict__.get('beta', 0.0)", "setattr(box, 'beta', 0.5)"),
    "context variable": ("contextvars.ContextVar('beta', default=0.0)", "box.get()", "box.set(0.5)"),
    "file": ("Path(args.run_dir + '.txt')", "0.5 * box.exists()", "box.touch()"),
}
DEFINITIONS = """
import array, collections, contextvars, threading, types
from pathlib import Path
import numpy as np

class Slotted:
    __slots__ = ("beta",)
    doubled = property(lambda self: 2 * self.beta)
    def __init__(self):
        self.beta = 0.0

def make_closure(beta=0.0):
    return lambda: beta
"""
MINIBATCH_LOOP = "            for chunks in order.view(args.num_minibatches, -1):  # Algorithm 2: for each minibatch"


@pytest.mark.parametrize("seed", mark_exhaustive_except(range(len(CONTAINERS)), 0, 1))
def test_a_value_that_changes_at_a_random_minibatch_takes_effect_there(seed, tmp_path, monkeypatch):
    """The seeds draw each kind of container once. The reference keeps the same value in a tensor, and uses no graph."""
    monkeypatch.setattr(Run, "save_checkpoint", lambda run, occasion: None)  # a checkpoint refuses some of these
    generator = random.Random(seed)
    kind = random.Random(0).sample(sorted(CONTAINERS), len(CONTAINERS))[seed]
    backend, minibatch_index = generator.choice(["cpu", "fake"]), generator.randrange(4, 12)

    def train_with(make, read, change, use_graphs):
        replacements = [
            insert_after("from torch import Tensor, nn", DEFINITIONS),
            edit_agent_init(f"        self.box, self.minibatch_count = {make}, 0"),
            edit_actor_loss(f"        box = self.box\n        loss = loss - ({read}) * mean(entropy, chose)"),
            insert_after(
                MINIBATCH_LOOP,
                "                box, self.minibatch_count = self.box, self.minibatch_count + 1\n"
                f"                if self.minibatch_count == {minibatch_index + 1}:\n"
                f"                    {change}",
            ),
        ]
        script = make_copy(replacements, tmp_path)
        return train(script, tmp_path / str(use_graphs), backend, "--total-timesteps 120", use_graphs)[0]

    assert train_with(*CONTAINERS[kind], use_graphs=True).equals(train_with(*CONTAINERS["tensor"], use_graphs=False)), kind
