"""A copy of a script does what is written in it: each worked edit of docs/extending.md, and others that people make."""

import itertools
import json
import shutil

import cuda_fakes
import pandas as pd
import pytest
import torch
from case_selection import mark_exhaustive_except
from script_editing import SOURCE, make_edited_copy
from torch.testing import assert_close
from training_support import is_same_run, open_team, ram, read_error_line, read_run_config, read_weights, train, train_until

import plot_results
from decentralised_ppo.evaluation.cli import main as evaluate
from scripts.apply_edit import read_documented_edit

pytestmark = pytest.mark.slow

INITIAL_STATE = "        self.initial_hidden_state = nn.Buffer(torch.zeros(hidden_size)"
LAYER = "        self.extra = nn.Linear(self.features, self.features)\n"
# Each edit's replacements and flags; whether the kernel may stay; and whether the stock script can still play its agents.
EDITS = {
    "regulariser": (*read_documented_edit("Add a regulariser"), True, True),
    "schedule": (*read_documented_edit("Schedule ξ"), True, True),
    "loss": (*read_documented_edit("Add a loss, with a flag and a metric"), True, True),
    "annealed": (*read_documented_edit("Anneal a coefficient"), True, True),
    "float_rate": ([("self.parameters, lr, eps", "self.parameters, 0.1, betas=(0.5, 0.9), eps")], "", True, True),
    "lstm": (*read_documented_edit("Use another cell"), False, False),
    "initial_hidden_state": (*read_documented_edit("Learn the initial hidden state"), False, False),
    "output_tanh": (
        [("outputs.append(torch.tanh(hidden_state))", "outputs.append(torch.relu(hidden_state))")],
        "",
        False,
        False,
    ),
    "cell_tanh": ([("new = torch.tanh(", "new = nn.functional.softsign(")], "", False, False),
    "linear": (
        [
            (
                "        self.obs_normaliser = RunningMeanStd(input_size",
                LAYER + "        self.obs_normaliser = RunningMeanStd(input_size",
            ),
            ("relu())\n        return x\n", "relu())\n        return self.extra(x)\n"),
        ],
        "",
        True,
        False,
    ),
    "layer_norm": (
        [
            (INITIAL_STATE, "        self.norm = nn.LayerNorm(hidden_size)\n" + INITIAL_STATE),
            ("self.head(x),", "self.head(self.norm(x)),"),
        ],
        "",
        True,
        False,
    ),
}


def read_metrics(directory):
    return pd.read_csv(directory / "updates.csv").drop(columns="seconds")


def get_flags(edit, precision="float32"):
    own_flags = "" if edit == "stock" else EDITS[edit][1]
    return f"--regulariser base --learning-rate 0.01 --precision {precision} {own_flags}"


class Study:
    """The stock script and each copy. A run is trained when a test first asks for it."""

    def __init__(self, directory):
        self.directory = directory
        self.scripts = {name: make_edited_copy(edit[0], directory / f"{name}.py") for name, edit in EDITS.items()}

    def get_run(self, name, precision="float32"):
        if not (run := self.directory / precision / name).exists():
            assert train(run, get_flags(name, precision), 3, self.scripts.get(name, ram)) == 0
        return run


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("edits"))


# Every documented edit, and one that the kernel survives but the stock script cannot play.
DEFAULT_EDITS = ["regulariser", "schedule", "loss", "annealed", "lstm", "initial_hidden_state", "layer_norm"]


@pytest.mark.parametrize(
    ("edit", "precision"),
    mark_exhaustive_except(
        itertools.product(EDITS, ["float32", "bfloat16"]),
        *[(edit, "float32") for edit in DEFAULT_EDITS],
        ("linear", "bfloat16"),
    ),
)
def test_an_edit_takes_effect_and_survives_a_resume(edit, precision, study, tmp_path):
    directory, scripts = study.directory, study.scripts
    run, stock = study.get_run(edit, precision), study.get_run("stock", precision)
    assert read_run_config(run)["gru"] == ("kernel" if EDITS[edit][2] else "plain")
    assert (read_metrics(run).actor_grad_norm_agent_0 / read_metrics(stock).actor_grad_norm_agent_0 - 1).abs().max() > 1e-5
    assert (run / "script.py").read_bytes() == (directory / f"{edit}.py").read_bytes()
    train_until(2, tmp_path, get_flags(edit, precision), 3, scripts[edit])
    assert train(tmp_path, get_flags(edit, precision), 3, scripts[edit]) == 0
    assert is_same_run(run, tmp_path) and read_metrics(run).equals(read_metrics(tmp_path))


@pytest.mark.parametrize("precision", mark_exhaustive_except(["float32", "bfloat16"], "float32"))
def test_what_each_edit_adds_is_learned_or_logged(precision, study):
    for edit, key in (("initial_hidden_state", "initial_hidden_state"), ("layer_norm", "norm.bias")):
        assert torch.load(study.get_run(edit, precision) / "checkpoint.pt")["agents"][0]["actor"][key].abs().min() > 0
    run = study.get_run("loss", precision)
    assert (read_metrics(run).logit_loss_agent_1 > 0).all() and read_run_config(run)["settings"]["logit_coef"] == 0.1
    unshifted = read_metrics(study.get_run("regulariser", precision))
    assert unshifted.clipfrac_agent_0.equals(unshifted.unshifted_clipfrac_agent_0)
    assert (unshifted.regulariser_loss_agent_0 > 0).all()
    eased = read_metrics(study.get_run("schedule", precision))
    fell = eased.entropy_agent_0[1] < eased.entropy_agent_0[0]
    assert eased.xi_agent_0.tolist() == pytest.approx([0.05, 0.05 * 2 / 3, 0.05 / 3 * (0.5 if fell else 1)])
    assert eased.regulariser_loss_agent_0.tolist() == pytest.approx(eased.xi_agent_0 * (eased.entropy_agent_0 - 0.17), rel=1e-4)


@pytest.mark.parametrize("edit", mark_exhaustive_except(EDITS, *DEFAULT_EDITS, "output_tanh"))
def test_a_copys_agents_are_played_by_their_own_code_or_not_at_all(edit, study, tmp_path, capsys):
    command = [str(study.get_run(edit)), "--episodes", "4", "--out"]
    assert evaluate([*command, str(tmp_path / "trusted.json"), "--trust-scripts"]) == 0
    capsys.readouterr()
    status = evaluate([*command, str(tmp_path / "stock.json")])
    if EDITS[edit][3]:
        trusted, stock = (json.loads((tmp_path / f"{name}.json").read_text())["matches"] for name in ("trusted", "stock"))
        assert status == 0 and trusted == stock
    else:
        assert status == 1 and "--trust-scripts" in read_error_line(capsys)


def test_each_copy_is_reported_apart(study, tmp_path):
    for name in ("stock", "lstm", "output_tanh"):  # their settings are all the same
        shutil.copytree(study.get_run(name), tmp_path / "runs" / name)
    assert not plot_results.main([str(tmp_path / "runs"), "--out", str(tmp_path / "report")])
    summary = pd.read_csv(tmp_path / "report/summary.csv")
    assert summary.seeds.tolist() == [1, 1, 1] and summary.final_improvement.notna().sum() == 2


@pytest.mark.parametrize("edit", mark_exhaustive_except(["schedule", "loss", "initial_hidden_state", "layer_norm"], "schedule"))
def test_an_edit_holds_under_cuda_graphs(edit, study, tmp_path, monkeypatch):
    cuda_fakes.use_cuda_kernel(monkeypatch)
    graphs = cuda_fakes.fake_cuda_graphs(monkeypatch)
    assert train(tmp_path, get_flags(edit), 3, study.scripts[edit]) == 0 and graphs
    pd.testing.assert_frame_equal(read_metrics(tmp_path), read_metrics(study.get_run(edit)), rtol=1e-2, atol=1e-5)


def test_a_regulariser_that_does_not_choose_is_shifted_with_a_warning(tmp_path, capsys):
    """The recipe as it was first released."""
    replacements = [(old, new.replace(", shift=False", "")) for old, new in EDITS["regulariser"][0]]
    with open_team("--regulariser tsallis_neg", make_edited_copy(replacements, tmp_path / "mine.py")) as team:
        team.collect_rollout(), team.update(0.0)
        assert_close(team.agents[0].buffer.shift[-1], torch.full([4], 0.001 * (1 - 5 * 0.2**3 - 0.17)), rtol=1e-3, atol=0)
    assert "tsallis_neg shifts the log-probs" in capsys.readouterr().err


KEPT = """
        import collections
        import numpy as np

        self.calls, self.recent, self.draws = 0, collections.deque(maxlen=2), np.random.default_rng(1)
        self.totals, self.table, self.last = np.zeros(2), collections.defaultdict(float), None
        self.ticks = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)]), 1, gamma=1)
"""
USED = """
        import random

        import numpy as np

        self.calls += 1
        self.ticks.last_epoch += 1
        metrics["ticks"] = self.ticks.last_epoch
        self.recent.append(np.float32(self.draws.random() + np.random.random() + random.random() + torch.rand(()).item()))
        self.totals += sum(map(float, self.recent))
        self.table[self.calls % 2] += self.totals[0]
        metrics["mine"] = self.table[self.calls % 2] + (0 if self.last is None else self.last.item())
        self.last = buffer.rewards.sum()
"""
START, END = "        self.schedule_state: dict[str, Any] = {}\n", '        del metrics["xi_zeta"]\n'


def test_whatever_a_copy_keeps_on_its_agents_is_restored(tmp_path):
    script = make_edited_copy([(START, START + KEPT), (END, END + USED)], tmp_path / "mine.py")
    train_until(3, tmp_path / "broken", script=script)
    assert train(tmp_path / "whole", updates=6, script=script) == train(tmp_path / "broken", updates=6, script=script) == 0
    assert read_metrics(tmp_path / "broken").equals(read_metrics(tmp_path / "whole"))
    assert read_metrics(tmp_path / "whole").mine_agent_0.is_unique


def test_a_script_that_changes_during_a_run_is_recorded_or_refused(study, tmp_path, capsys):
    train_until(1, run := tmp_path / "run", get_flags("lstm"))
    before = read_weights(run)
    capsys.readouterr()
    assert train(run, get_flags("lstm"), 6, study.scripts["layer_norm"]) == 1
    assert "does not fit this script" in read_error_line(capsys) and torch.equal(before, read_weights(run))
    train_until(
        2, run, get_flags("lstm"), script=make_edited_copy([("Independent recurrent", "# My own")], tmp_path / "same.py")
    )
    assert read_run_config(run)["code"] == ["stock-1"] and "has changed" not in capsys.readouterr().out
    assert train(run, get_flags("lstm"), 6, study.scripts["cell_tanh"]) == 0
    assert len(read_run_config(run)["code"]) == 2
    assert len(read_run_config(run)["script_hashes"]) == 3
    assert "has changed" in capsys.readouterr().out
    assert SOURCE in [path.read_text("utf-8") for path in run.glob("script.*.py")]


def test_a_module_that_a_copy_imports_is_part_of_its_code(tmp_path):
    script, codes = make_edited_copy([("import math\n", "import math\nimport my_cells\n")], write_helper(tmp_path, 1)), []
    for index in (1, 2):
        write_helper(tmp_path, index)
        assert train(tmp_path / str(index), updates=1, script=script) == 0
        codes.append(read_run_config(tmp_path / str(index))["code"])
    assert codes[0] != codes[1]


def write_helper(directory, value):
    (directory / "my_cells.py").write_text(f"GAIN = {value}\n")
    return directory / "mine.py"
