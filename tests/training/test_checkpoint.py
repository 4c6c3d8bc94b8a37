"""A checkpoint holds all the state that a script can reach, or the first save fails and names the attribute."""

import io
import json
import random
import shutil
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from forked_process import run_forked
from torch import nn
from training_support import BATCH, ENV, ROOT, is_same_run, read_error_line, read_run_config, train

from decentralised_ppo.baselines import dqn
from decentralised_ppo.errors import Stop
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.storage.run_directory import read_checkpoint
from decentralised_ppo.training.checkpointing.frames import get_live_variables
from decentralised_ppo.training.checkpointing.graph import ObjectGraph
from decentralised_ppo.training.checkpointing.names import NameResolver
from decentralised_ppo.training.checkpointing.nodes import NodeReader
from decentralised_ppo.training.checkpointing.restore import GraphRestorer

RELEASE_DIRECTORY = ROOT / "tests/data/release_0_5_1"
RELEASE_FLAGS = json.loads((RELEASE_DIRECTORY / "commands.json").read_text())["runs"]
FROZEN_SOURCE = (RELEASE_DIRECTORY / "scripts/ppo_decentralised_ram.txt").read_text("utf-8")

# ------------------------------------------------ The object graph alone ------------------------------------------------


def make_graph(root):
    return ObjectGraph(NodeReader(NameResolver({}), [], saves_gradients=True), {"root": root})


def restore_graph(source_graph, root, device="cpu", restores_constants=True):
    """Pass `source_graph` through a file into the newly constructed `root`, and return the graph of `root`."""
    torch.save(source_graph.serialise(), file := io.BytesIO())
    saved, graph = torch.load(io.BytesIO(file.getvalue()), weights_only=True), make_graph(root)
    GraphRestorer(graph, saved, "cpu", torch.device(device), restores_constants).restore()
    return graph


Pair = namedtuple("Pair", "value label")


@dataclass(frozen=True)
class FrozenHolder:
    value: object


class SlotHolder:
    __slots__ = ("value", "unset")

    def __init__(self, value):
        self.value = value


class ListSubclass(list):
    pass


class Holder:
    def get_value(self):
        return self.value


def attach(owner, value):
    owner.value = value
    return owner


def make_closure(value):
    return lambda: value


def make_function_with_default(value):
    return lambda default=value: default


def get_attribute(owner):
    return owner.value


# For each kind of container, a function that wraps a value and one that reads it back.
CONTAINERS = {
    "list": (lambda value: [0, value], lambda owner: owner[1]),
    "tuple": (lambda value: (value, 1), lambda owner: owner[0]),
    "dict": (lambda value: {"it's": value}, lambda owner: owner["it's"]),
    "tuple key": (lambda value: {(1, "a"): value, 2: None}, lambda owner: owner[1, "a"]),
    "OrderedDict": (lambda value: OrderedDict(b=0, a=value), lambda owner: list(owner.values())[1]),
    "defaultdict": (lambda value: defaultdict(list, a=value), lambda owner: [*owner["new"], owner["a"]][0]),
    "deque": (lambda value: deque([0, value], maxlen=2), lambda owner: owner[owner.maxlen - 1]),
    "set": (lambda value: {attach(Holder(), value)}, lambda owner: next(iter(owner)).value),
    "object key": (lambda value: {attach(Holder(), value): 0}, lambda owner: next(iter(owner)).value),
    "namedtuple": (lambda value: Pair(value, "label"), get_attribute),
    "dataclass": (FrozenHolder, get_attribute),
    "slots": (SlotHolder, get_attribute),
    "namespace": (lambda value: SimpleNamespace(value=value), get_attribute),
    "list subclass": (lambda value: attach(ListSubclass([1]), value), get_attribute),
    "module": (lambda value: attach(nn.Dropout(), value), get_attribute),
    "parameter": (lambda value: attach(nn.Parameter(torch.zeros(1)), value), get_attribute),
    "closure": (make_closure, lambda owner: owner()),
    "default argument": (make_function_with_default, lambda owner: owner()),
    "method": (lambda value: attach(Holder(), value).get_value, lambda owner: owner()),
    "partial": (lambda value: partial(dict, value=value), lambda owner: owner()["value"]),
    "object array": (lambda value: np.array([attach(Holder(), value)]), lambda owner: owner[0].value),
}


def make_optimiser():
    network = nn.Linear(1, 1)
    nn.init.ones_(network.weight), nn.init.ones_(network.bias)
    adam = torch.optim.Adam(network.parameters(), 0.1)
    return network, adam, torch.optim.lr_scheduler.ExponentialLR(adam, 0.5)


def step_optimiser(state):
    network, adam, scheduler = state
    network(torch.ones(1)).square().sum().backward()  # the gradients accumulate
    adam.step(), scheduler.step()
    return network.weight.item()


def make_views(values):
    return values, values[1:]


def step_views(views):
    views[1][0] += views[0][1] + 1
    return float(views[0][1])


def make_counter():
    count = 0

    def increment():
        nonlocal count
        count += 1
        return count

    return increment


def step_number(owner):
    owner.value = owner.value * 3 + 1
    return repr(owner.value)


def step_sequence(values):
    values.append(len(values))
    return sum(values)


# For each kind of state, a constructor, and a function that advances it and returns a value that depends on its history.
STATES = {
    "float": (lambda: attach(Holder(), 0.1), step_number),
    "NumPy scalar": (lambda: attach(Holder(), np.float32(0.1)), step_number),
    "reassigned tensor": (lambda: attach(Holder(), torch.ones(2, dtype=torch.bfloat16)), step_number),
    "tensor view": (lambda: make_views(torch.zeros(3)), step_views),
    "array view": (lambda: make_views(np.zeros(3)), step_views),
    "array of a tensor": (lambda: (tensor := torch.zeros(3), tensor.numpy()[1:]), step_views),
    "list": (list, step_sequence),
    "bytearray": (bytearray, step_sequence),
    "set": (set, lambda values: values.add(len(values)) or sum(values)),
    "Counter": (Counter, lambda counts: counts.update("ab") or counts.total()),
    "iterator": (lambda: iter(range(100)), next),
    "nonlocal": (make_counter, lambda increment: increment()),
    "random": (lambda: random.Random(1).random, lambda draw: draw()),
    "NumPy generator": (lambda: np.random.default_rng(1), lambda generator: generator.random()),
    "RandomState": (lambda: np.random.RandomState(1), lambda generator: generator.normal()),
    "torch generator": (lambda: torch.Generator().manual_seed(1), lambda generator: torch.rand((), generator=generator).item()),
    "optimiser": (make_optimiser, step_optimiser),
}


@pytest.mark.parametrize("state_kind", STATES)
def test_state_in_random_containers_continues_as_if_uninterrupted(state_kind):
    make_state, step_state = STATES[state_kind]
    generator = random.Random(state_kind)

    def run_steps(container_kinds, creation_step, resume_steps, restores_constants):
        def create_state(root):
            root.state = make_state()
            for kind in container_kinds:
                root.state = CONTAINERS[kind][0](root.state)
            root.alias = [root.state, root]

        def construct_root():
            root = Holder()
            if creation_step is None:
                create_state(root)
            return root

        graph, results = make_graph(root := construct_root()), []
        for step in range(6):
            if step in resume_steps:
                graph = restore_graph(graph, root := construct_root(), restores_constants=restores_constants)
            if step == creation_step:
                create_state(root)
            if hasattr(root, "state"):
                assert root.alias[0] is root.state and root.alias[1] is root
                state = root.state
                for kind in reversed(container_kinds):
                    state = CONTAINERS[kind][1](state)
                results.append(step_state(state))
        return results

    for _ in range(12):
        case = generator.choices(list(CONTAINERS), k=generator.randint(0, 3)), generator.choice([None, None, 0, 1])
        expected = run_steps(*case, resume_steps=[], restores_constants=True)
        assert len(set(expected)) == len(expected)  # so a lost step cannot go undetected
        assert run_steps(*case, generator.sample(range(2, 6), 2), generator.random() < 0.5) == expected, case


def test_objects_are_restored_in_place_after_being_swapped_resized_or_deleted():
    def construct_root():
        return SimpleNamespace(first=nn.Linear(1, 1), second=nn.Linear(2, 2), obsolete=1, output=io.FileIO("/dev/null"))

    graph = make_graph(source := construct_root())
    source.first, source.second = source.second, source.first
    source.first.bias.data = torch.arange(5.0)
    source.first.eval().requires_grad_(False)
    del source.obsolete
    root = construct_root()
    first, bias, output = root.first, root.second.bias, root.output
    restore_graph(graph, root)
    assert root.second is first and root.first.bias is bias and root.output is output and not hasattr(root, "obsolete")
    assert bias.tolist() == [0, 1, 2, 3, 4] and not bias.requires_grad and not root.first.training
    assert torch.equal(first.weight, source.second.weight) and first.weight.requires_grad and first.training
    output.close(), source.output.close()


def test_a_long_chain_of_objects_is_restored():
    graph = make_graph(source := SimpleNamespace(chain=None))
    for index in range(1500):
        source.chain = (index, source.chain)
    restore_graph(graph, root := SimpleNamespace(chain=None))
    assert root.chain[0] == 1499 and root.chain[1][1][0] == 1497


@pytest.mark.parametrize(("restores_constants", "expected"), [(True, (1, Path("a"))), (False, (2, Path("b")))])
def test_a_constant_follows_the_script_only_if_the_conditions_changed(restores_constants, expected):
    graph = make_graph(source := SimpleNamespace(constant=1, path=Path("a"), variable=1))
    source.variable = 7
    restore_graph(graph, root := SimpleNamespace(constant=2, path=Path("b"), variable=2), restores_constants=restores_constants)
    assert (root.constant, root.path, root.variable) == (*expected, 7)


def test_a_tensor_created_during_the_run_moves_to_the_new_device():
    graph = make_graph(source := SimpleNamespace())
    source.network = nn.Linear(2, 3)
    restore_graph(graph, root := SimpleNamespace(), device="meta")
    assert root.network.weight.is_meta and root.network.weight.shape == (3, 2) and root.network.weight.requires_grad


class ResumableStream:
    def __init__(self):
        self.load_state_dict({"position": 0})

    def __next__(self):
        self.position = next(self.values)
        return self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position, self.values = state["position"], (value for value in range(state["position"] + 1, 9))


def test_a_state_dict_covers_what_a_checkpoint_cannot_read():
    graph = make_graph(source := ResumableStream())
    assert [next(source), next(source)] == [1, 2]
    restore_graph(graph, root := ResumableStream())
    assert next(root) == 3


def test_a_file_opened_during_the_run_is_refused_by_path():
    graph = make_graph(root := SimpleNamespace(files={}))
    with io.FileIO("/dev/null") as root.files["log"], pytest.raises(Stop, match=r"root.files\['log'\] holds a FileIO"):
        graph.serialise()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"weight": torch.zeros(3), "count": 0}, r"root.weight has shape \[3\], not \[2\]"),
        ({"count": 0}, "the script has no root.weight"),
        ({"weight": None, "count": 0}, "the script has no root.weight"),
        ({"weight": torch.zeros(2), "count": 0, "bias": torch.zeros(1)}, "the checkpoint has no root.bias"),
        ({"weight": torch.zeros(2), "renamed_count": 0}, "the script has no root.count"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_an_error(attributes, message):
    graph = make_graph(source := SimpleNamespace(weight=torch.zeros(2), count=0))
    source.count += 1
    with pytest.raises(ValueError, match=message):
        restore_graph(graph, SimpleNamespace(**attributes), restores_constants=False)


def test_only_variables_that_a_later_statement_can_read_are_live():
    def yield_live_names():
        for _ in range(2):
            yield set(get_live_variables(sys._getframe(1)))

    def run_loop():
        total, conditional, in_handler, unused = 0, 0, 0, 0  # noqa: F841
        for names in yield_live_names():
            temporary = len(names)
            if temporary > 99:
                conditional = temporary
            try:
                total += conditional
            except ValueError:
                print(in_handler)
        return names

    assert run_loop() - {"names"} == {"total", "conditional", "in_handler"}


# ---------------------------------------------------- Edited scripts ----------------------------------------------------

ANCHORS = {
    "imports": "from torch import Tensor, nn\n",
    "network_init": "        self.head = linear(size, outputs, gain, generator)\n",
    "forward": "        hidden, states = self.unroll(x, state, keep)\n",
    "buffer_init": "        self.shift = zeros(T, N)  # Algorithm 2's stored log-prob is logprobs + shift\n",
    "agent_init": "        self.schedule_memory: dict[str, Any] = {}\n",
    "update": '        del figures["xi_zeta"]\n',
    "before_loop": "        team = Team(args, run.games, run.hardware)\n",
    "loop": "            figures = team.update(learning_rate)\n",
}


def write_script(path, source=FROZEN_SOURCE, **insertions):
    """Load a copy of release 0.5.1's script, with each text of `insertions` inserted after its anchor."""
    for name, text in insertions.items():
        assert source.count(ANCHORS[name]) == 1
        source = source.replace(ANCHORS[name], ANCHORS[name] + text.strip("\n") + "\n")
    path.write_text(source, "utf-8")
    return load_script(path, interface=())


def read_updates(run_directory):
    return pd.read_csv(run_directory / "updates.csv").drop(columns="seconds")


STATEFUL_EDITS = {
    "imports": """
import random
import numpy as np
import pandas as pd
from torch.utils.tensorboard import SummaryWriter
FORWARD_COUNT, HISTORY, ACTIVITY = 0, [], torch.zeros(())
@torch.no_grad()
def count_uses(uses=[]):
    uses.append(None)
    return len(uses)
def count_call(agent, *_):
    agent.call_count += 1
""",
    "network_init": """
        self.dropout, self.penalty = nn.Dropout(0.0), torch.zeros(())
        self.gain = nn.Buffer(torch.ones(()), persistent=False)
""",
    "forward": """
        global FORWARD_COUNT
        FORWARD_COUNT += 1
        ACTIVITY.add_(random.random())
        self.penalty = hidden.square().mean()
        hidden = self.dropout(hidden) * self.gain
""",
    "buffer_init": "        self.visits = zeros(K)",
    "agent_init": """
        self.obsolete = True
        self.table = pd.DataFrame({"reward": [0.0]})
        self.actor.head.register_forward_hook(count_call.__get__(self))
        self.call_count = 0
""",
    "update": """
        buffer.visits += buffer.actions.flatten().bincount(minlength=len(buffer.visits))
        Agent.update_count = getattr(Agent, "update_count", 0) + 1
        self.table.loc[len(self.table)] = buffer.rewards.sum().item()
        self.actor.dropout.p += 0.05
        self.actor.gain *= 0.9
        HISTORY.append(np.random.random())
        figures |= {"visits": buffer.visits[0], "class": Agent.update_count, "table": self.table.reward.sum()}
        figures |= {"calls": self.call_count, "global": FORWARD_COUNT + sum(HISTORY), "activity": ACTIVITY.clone()}
        figures |= {"obsolete": hasattr(self, "obsolete"), "uses": count_uses()}
""",
    "before_loop": """
        bonus = nn.Linear(1, 1)
        optimiser = torch.optim.SGD(bonus.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 / (1 + step))
        global_step, previous_rewards = 0, 0.0
        writer = SummaryWriter(f"{args.run_dir}_writer")
""",
    "loop": """
            global_step += args.batch_size
            args.ent_coef *= 2
            bonus(torch.ones(1)).square().sum().backward()
            optimiser.step()
            scheduler.step()
            writer.add_scalar("bonus", bonus.bias.item(), global_step)
            with open(f"{args.run_dir}_notes.txt", "a") as notes:
                notes.write("update")
            if update == 0:
                first_agent = team.agents[0]
                del first_agent.obsolete
                first_agent.critic.head.register_forward_hook(lambda module, inputs, output, scale=0.5: output * scale)
                first_agent.actor.head.weight.register_hook(lambda gradient: -gradient)
                first_agent.adam.param_groups[0]["betas"] = (0.5, 0.9)
                team.agents[1].actor.eval()
            figures[0] |= {"bonus": bonus.bias.item(), "global_step": global_step, "previous": previous_rewards}
            previous_rewards = outcomes.rewards.sum()
""",
}


@pytest.mark.slow
def test_a_script_with_state_everywhere_resumes_as_if_uninterrupted(tmp_path):
    def train_copy(name, flags):  # each start loads its own module, as a new process would
        script = write_script(tmp_path / f"copy_{len(list(tmp_path.glob('*.py')))}.py", **STATEFUL_EDITS)
        assert train(tmp_path / name, f"--threads 1 {flags}", 4, script) == 0

    train_copy("expected", "")
    train_copy("actual", f"--stop-at {BATCH}")
    train_copy("actual", f"--stop-at {3 * BATCH} --checkpoint-seconds 0 --snapshots 4")
    train_copy("actual", "")
    expected = read_updates(tmp_path / "expected")
    pd.testing.assert_frame_equal(read_updates(tmp_path / "actual"), expected, check_exact=True)
    assert is_same_run(tmp_path / "actual", tmp_path / "expected")
    assert read_run_config(tmp_path / "actual")["settings"]["ent_coef"] == 0.01
    assert expected.global_step_agent_0.tolist() == [BATCH, 2 * BATCH, 3 * BATCH, 4 * BATCH]
    assert expected.obsolete_agent_0.tolist() == [1, 0, 0, 0] and expected.bonus_agent_1.isna().all()


@pytest.mark.slow
def test_state_in_a_helper_module_resumes_in_another_process(tmp_path, monkeypatch):
    (tmp_path / "tally.py").write_text(
        "class Tally:\n    total = 0\n\ndef add(x):\n    Tally.total += x\n    return Tally.total\n"
    )
    edits = {
        "imports": "class Note(NamedTuple):\n    value: int",
        "loop": """
            from tally import add
            team.notes = [*getattr(team, "notes", []), Note(add(update + 1))]
            figures[0]["total"] = sum(note.value for note in team.notes)
""",
    }
    script = write_script(tmp_path / "my_copy.py", **edits)
    argv = ["--no-cuda", "--num-envs", "1", "--recipe", "tuned", "--total-timesteps", "192", "--run-dir", str(tmp_path / "run")]
    assert script.main([*argv, "--stop-at", "128"]) == 0
    for name in ("tally", script.__name__):  # or the child would inherit their state
        monkeypatch.delitem(sys.modules, name)
    result = run_forked([sys.executable, tmp_path / "my_copy.py", *argv], env=ENV)
    assert result.returncode == 0, result.stderr
    assert read_updates(tmp_path / "run").total_agent_0.tolist() == [1, 1 + 3, 1 + 3 + 6]


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"agent_init": "        self.rates = {'a': (x for x in [1])}"}, "team.agents[0].rates['a'] holds a generator"),
        (
            {"before_loop": "        rates = (x for x in [1])", "loop": "            next(rates)"},
            "main().rates holds a generator",
        ),
        (
            {"source": FROZEN_SOURCE.replace("update in run.updates(team)", "_, update in enumerate(run.updates(team))")},
            "enumerate",
        ),
    ],
)
def test_what_cannot_be_saved_is_named_before_any_training(edits, message, tmp_path, capsys):
    assert train(tmp_path / "run", script=write_script(tmp_path / "my_copy.py", **edits)) == 1
    assert message in read_error_line(capsys) and not (tmp_path / "run/updates.csv").exists()


@pytest.mark.slow
def test_a_closure_that_would_lose_its_variable_is_refused(tmp_path, capsys):
    script = write_script(tmp_path / "my_copy.py", loop="            team.get_rate = lambda: learning_rate")
    assert train(tmp_path / "run", updates=1, script=script) == 1
    assert "team.get_rate holds a function" in (line := read_error_line(capsys)) and "variable learning_rate" in line


@pytest.mark.slow
def test_an_edit_between_starts_changes_constants_and_cannot_add_or_drop_state(tmp_path, capsys):
    def resume(name, update_count, agent_init, increment="self.count += self.increment * SCALE", scale=1):
        edits = {"imports": f"SCALE = {scale}", "update": f"        {increment}\n        figures['count'] = self.count"}
        script = write_script(tmp_path / f"{name}.py", agent_init=f"        {agent_init}", **edits)
        return train(tmp_path / "run", f"--stop-at {update_count * BATCH}", 4, script)

    assert resume("first", 1, "self.count, self.increment = 0, 1") == 0
    assert resume("added", 2, "self.count, self.increment, self.total = 0, 1, 0") == 1
    assert "the checkpoint has no team.agents[0].total" in read_error_line(capsys)
    assert resume("dropped", 2, "self.increment = 1") == 1
    assert "the script has no team.agents[0].count" in read_error_line(capsys)
    assert resume("edited", 2, "self.count, self.increment = 0, 10", scale=2) == 0
    assert read_updates(tmp_path / "run").count_agent_0.tolist() == [1, 21]


@pytest.mark.slow
def test_a_stock_checkpoint_omits_the_rollout_and_keeps_its_weights_by_name(tmp_path):
    script = write_script(tmp_path / "stock.py")
    for step_count in (32, 128):
        assert train(tmp_path / str(step_count), f"--num-steps {step_count} --total-timesteps 512", script=script) == 0
    short_size, long_size = ((tmp_path / name / "checkpoint.pt").stat().st_size for name in ("32", "128"))
    assert abs(long_size - short_size) < 1000  # the observations alone would add 147,000 bytes
    checkpoint = torch.load(tmp_path / "32/checkpoint.pt", weights_only=True)
    assert checkpoint["agents"][0].keys() >= {"actor", "critic", "probe"} and "head.bias" in checkpoint["agents"][0]["critic"]
    assert not [
        word for word in ('".kernel_dtype', '".kernel_cell', '".autocast', '".grad"') if word in checkpoint["objects"]["nodes"]
    ]


@pytest.mark.slow
def test_attributes_that_a_baselines_copy_adds_are_restored(tmp_path):
    subclass = """
class CountingTeam(Team):
    def learn(self, steps):
        self.replay.add_count = getattr(self.replay, "add_count", 0) + 1
        self.total_reward = getattr(self, "total_reward", 0) + steps.rewards.sum()
        return super().learn(steps) | {"total": self.total_reward + self.replay.add_count}

Team = CountingTeam

def parse_args("""
    script = write_script(tmp_path / "my_dqn.py", Path(dqn.__file__).read_text("utf-8").replace("\ndef parse_args(", subclass))
    flags = (
        "--no-cuda --num-envs 2 --num-steps 10 --total-timesteps 80 --learning-starts 20 --train-every 10 --hidden-sizes 4 4"
    )
    for name, stop_at in (("expected", 80), ("actual", 40), ("actual", 80)):
        assert script.main([*flags.split(), "--stop-at", str(stop_at), "--run-dir", str(tmp_path / name)]) == 0
    pd.testing.assert_frame_equal(read_updates(tmp_path / "actual"), read_updates(tmp_path / "expected"), check_exact=True)
    assert read_updates(tmp_path / "actual").total_agent_0.is_unique
    assert ".priorities" not in read_checkpoint(tmp_path / "actual")["objects"]["nodes"]


# ------------------------------------------------- Runs of release 0.5.1 -------------------------------------------------


@pytest.fixture
def released_run(tmp_path):
    shutil.unpack_archive(RELEASE_DIRECTORY / "runs.zip", tmp_path / "runs")
    return tmp_path / "runs/ram"


def resume_released_run(run_directory, script):
    return script.main([*RELEASE_FLAGS["ram"].split(), "--run-dir", str(run_directory)])


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"agent_init": "        self.count = 0"}, "the checkpoint has no Agent.count"),
        ({"source": FROZEN_SOURCE.replace("self.critic_state", "self.critic_memory")}, "the script has no Agent.critic_state"),
    ],
)
def test_a_released_checkpoint_that_does_not_fit_is_an_error(edits, message, released_run, tmp_path, capsys):
    assert resume_released_run(released_run, write_script(tmp_path / "my_copy.py", **edits)) == 1
    assert message in read_error_line(capsys)
