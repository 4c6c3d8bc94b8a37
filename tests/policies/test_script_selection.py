"""Evaluation plays a run through its own acting code, or refuses. Snapshots and changed environments are here too."""

import json
import math
import shlex
import shutil
import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import pytest
import torch
from evaluation_support import (
    edit_actors,
    edit_config,
    evaluate,
    get_means,
    run_fixture,  # noqa: F401
    train_baseline,
    write_edited_copy,
)
from training_support import BATCH, ROOT, pixel, ram, read_error_line, train

from decentralised_ppo.baselines import mappo
from decentralised_ppo.evaluation.cli import main
from decentralised_ppo.policies import saved_run
from decentralised_ppo.policies.builder import make_args
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.training.flags import describe_args

TOY = "--env-id toy_envs --threads 1"
GREEDY = "--actions greedy --episodes 2 --num-envs 2"
CHOICE = "return PolicyOutput((logits + noise).argmax(-1), logits,"
ALWAYS_2 = (CHOICE, "return PolicyOutput(torch.full((len(logits),), 2), logits,")  # which scores 10
ALWAYS_1 = (CHOICE, "return PolicyOutput(torch.full((len(logits),), 1), logits,")
RELU = ("outputs.append(torch.tanh(hidden_state))", "outputs.append(torch.relu(hidden_state))")
OWN_FLAG = ("    critic_size: Size", "    bonus: tuple[float, ...] = (0.0, 0.0, 0.0)\n    critic_size: Size")
INIT_END = "persistent=False)  # [H]\n"  # of `Network.__init__`
ENCODER_INIT = "  # the size of its output\n"
OUTPUT = "return self.head(x), hidden_states"
MARK_EXECUTION = ("import torch\nfrom", "import torch\nopen('executed', 'w').close()\nfrom")


def edit_agent_init(statement):
    anchor = "        self.schedule_state: dict[str, Any] = {}\n"
    return anchor, f"{anchor}        {statement}\n"


def train_copy(name, *edits, flags="", updates=1):
    """Trains runs/NAME with NAME.py."""
    assert train(Path("runs", name), f"{TOY} {flags}", updates, load_script(write_edited_copy(f"{name}.py", *edits))) == 0
    return Path("runs", name)


def get_scores(flags):
    return [get_means(match["scores"]) for match in evaluate(f"{flags} {GREEDY}")["matches"]]


def get_refusal(capsys, flags):
    capsys.readouterr()
    before = set(Path().rglob("*.json"))
    assert main([*flags.split(), *GREEDY.split()]) == 1
    assert set(Path().rglob("*.json")) == before
    return read_error_line(capsys)


@pytest.mark.slow
def test_a_copy_that_acts_as_the_stock_script_needs_no_flag_and_is_never_executed(run, capsys):
    regulariser = ('    "base": Reg', '    "mine": Regulariser(compute_entropy, xi=0.1, shift=False),\n    "base": Reg')
    extra_head = edit_agent_init("self.actor.extra = nn.Linear(1, 1)")
    run_directory = train_copy(
        "mine", OWN_FLAG, regulariser, extra_head, MARK_EXECUTION, flags="--regulariser mine --bonus 1 2 3"
    )
    Path("executed").unlink()
    result = evaluate(f"runs {GREEDY}")
    assert not Path("executed").exists()
    assert result["matches"] == evaluate(f"runs {GREEDY} --script mine.py")["matches"]
    (player,), config = result["players"], json.loads((run_directory / "config.json").read_text())
    assert (player["script_name"], player["code"], player["snapshot"]) == ("mine.py", config["code"], False)
    assert "from mine.py" in capsys.readouterr().out


@pytest.mark.slow
def test_a_changed_actor_is_refused_until_its_script_is_named_or_trusted(run, capsys):
    run(TOY)
    biased = [(INIT_END, f"{INIT_END}        self.bonus = encoder.bonus[:output_size] + ()\n"), OWN_FLAG, MARK_EXECUTION]
    biased += [(ENCODER_INIT, f"{ENCODER_INIT}        self.bonus = args.bonus\n")]
    biased += [(OUTPUT, "return self.head(x) + torch.tensor(self.bonus), hidden_states")]
    train_copy("biased", *biased, flags="--bonus 0 0 50")
    Path("executed").unlink()
    line = get_refusal(capsys, "runs")  # a search does not pass over it
    assert all(part in line for part in ("runs/biased", "biased.py", "--script PATH", "--trust-scripts"))
    assert not Path("executed").exists()
    assert "relu.py: its acting code differs" in get_refusal(capsys, f"runs --script {write_edited_copy('relu.py', RELU)}")
    assert get_scores("runs/biased --script relu.py biased.py") == [[10, 10]]
    assert get_scores("runs/biased --trust-scripts") == [[10, 10]]
    assert Path("executed").exists()

    result = evaluate(f"runs --cross-play --no-random --trust-scripts {GREEDY}")
    by_seats = {tuple(match["seats"]): get_means(match["scores"]) for match in result["matches"]}
    assert by_seats[0, 0] != [10, 10]
    assert (by_seats[0, 1], by_seats[1, 0]) == ([by_seats[0, 0][0], 10], [10, by_seats[0, 0][1]])


@pytest.mark.slow
def test_a_trusted_script_is_checked_too(run, capsys):
    run_directory = train_copy("relu", RELU)
    for content, cause in (
        (write_edited_copy("other.py", ALWAYS_1).read_text(), "script.py: it acts differently"),
        ("1 +", "SyntaxError"),
    ):
        (run_directory / "script.py").write_text(content)
        line = get_refusal(capsys, "runs --trust-scripts")
        assert cause in line and "--trust-scripts" not in line
    assert "it takes images" in get_refusal(capsys, f"runs --script {pixel.__file__}")
    assert "--script nowhere.py is not a file" in get_refusal(capsys, "runs --script nowhere.py")


@pytest.mark.slow
def test_an_actor_may_hold_more_than_its_weights(run):
    bias = "50 * (torch.arange(output_size) == encoder.agent_index + 1)"
    fixed = f"{INIT_END}        self.fixed = torch.randn(output_size, generator=generator) + {bias}\n"
    index_edit = (ENCODER_INIT, f"{ENCODER_INIT}        self.agent_index = seat.number\n")
    train_copy("fixed", index_edit, (INIT_END, fixed), (OUTPUT, "return self.head(x) + self.fixed, hidden_states"))
    assert get_scores("runs --trust-scripts") == [[5, 10]]


def change_after(step_count):
    """An edit to `Player` that no probe can see, if `step_count` is more than the probe's steps."""
    return (
        ("        self.actor = actor\n", "        self.actor, self.age = actor, torch.zeros(num_envs)\n"),
        (
            CHOICE,
            "self.age.copy_(self.age * view.keep + 1)\n"
            f"        return PolicyOutput(1 + (self.age > {step_count}).long(), logits,",
        ),
    )


@pytest.mark.slow
def test_an_edit_that_no_probe_shows_is_played_by_its_own_code_or_not_at_all(run, capsys):
    train_copy("late", *change_after(8), flags="--env-kwargs length=12")
    other_script = write_edited_copy("later.py", *change_after(10))
    line = get_refusal(capsys, f"runs --script {other_script} {ram.__file__}")
    assert "later.py: its acting code differs" in line and "ram.py: its acting code differs" in line
    write_edited_copy("other_loss.py", *change_after(8), ("self.ent_coef * entropy", "2 * self.ent_coef * entropy"))
    for fix in ("--script later.py late.py", "--script other_loss.py", "--trust-scripts"):
        assert get_scores(f"runs {fix}") == [[8 * 1 + 4 * 2] * 2] and not capsys.readouterr().err


@pytest.mark.slow
def test_snapshots_of_two_versions_that_no_probe_distinguishes_are_not_played_silently(run, capsys):
    train_copy("mine", *change_after(8), flags=f"--snapshots 2 --stop-at {BATCH}", updates=2)
    train_copy("mine", *change_after(9), flags="--snapshots 2", updates=2)
    assert "name only one" in get_refusal(capsys, f"runs --snapshots {BATCH} --trust-scripts")
    assert get_scores(f"runs --snapshots {BATCH} --script mine.py") and "changed during training" in capsys.readouterr().err
    assert get_scores("runs --trust-scripts") and not capsys.readouterr().err


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("self.actor.head.register_forward_hook(lambda module, inputs, output: output)", "hooks of actor.head"),
        pytest.param(
            "self.player = type('Noisy', (Player,), {})(self.actor, args, seat, args.num_envs)",
            "Noisy, not Player",
            marks=pytest.mark.exhaustive,
        ),
        ("type(self.player).reset = lambda player: None", "a method of its actor or player"),
    ],
)
@pytest.mark.slow
def test_a_change_that_make_actor_does_not_rebuild_is_refused_with_the_fix(statement, cause, run, capsys):
    train_copy("mine", edit_agent_init(statement))
    for flags in ("", "--script mine.py", "--trust-scripts"):
        line = get_refusal(capsys, f"runs {flags}")
        assert cause in line and "make_actor" in line and "mine.py" in line


@pytest.mark.slow
def test_an_attribute_that_training_changed_is_restored_in_the_runs_own_code(run, capsys):
    hook = "self.head.register_forward_hook(lambda module, inputs, output: output + self.bonus * torch.arange(output_size))"
    train_copy(
        "bonus", (INIT_END, f"{INIT_END}        self.bonus = 0.0\n        {hook}\n"), edit_agent_init("self.actor.bonus = 50.0")
    )
    assert get_scores("runs/bonus --script bonus.py") == [[10, 10]]
    train_copy("tagged", edit_agent_init("self.actor.encoder.features = 0"))
    assert "the run changed actor.encoder.features" in get_refusal(capsys, "runs/tagged")
    assert get_scores("runs/tagged --script tagged.py")


@pytest.mark.slow
def test_a_module_of_the_users_is_part_of_the_acting_code(run, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_actions.py").write_text("ACTION = 2\n")
    edits = (
        ("import torch\nfrom", "import torch\nimport my_actions\nfrom"),
        (CHOICE, ALWAYS_2[1].replace("2)", "my_actions.ACTION)")),
    )
    train_copy("mine", *edits)
    write_edited_copy("other_loss.py", *edits, ("self.ent_coef * entropy", "2 * self.ent_coef * entropy"))
    assert get_scores("runs --script other_loss.py") == [[10, 10]] and not capsys.readouterr().err
    Path("my_actions.py").write_text("ACTION = 2\nLATE_ACTION = 1\n")
    assert get_scores("runs --script mine.py") and "the module my_actions" in capsys.readouterr().err


class Activation(Enum):
    TANH = 1
    RELU = 2


@dataclass
class OwnArgs(ram.Args):
    activation: Activation = Activation.TANH
    sizes: tuple[int, ...] = (1,)
    limit: float = 1.0
    table: Path = Path("a")


def test_a_copys_flags_come_back_from_json_in_their_own_types():
    trained = OwnArgs(
        activation=Activation.RELU, sizes=(2, 3), limit=math.inf, table=Path("b"), cuda=False, precision="float32"
    )
    assert make_args(saved_run.SavedRun(Path(), describe_args(trained), 0), OwnArgs) == trained


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_snapshot_plays_through_the_script_of_its_time(run, capsys):
    train_copy("mine", ALWAYS_1, flags=f"--snapshots 2 --stop-at {BATCH}", updates=2)
    (player,) = evaluate(f"runs --script mine.py {GREEDY}")["players"]
    assert player["status"] == "stopped"
    assert "stopped by --stop-at; saved at 128 of 256 timesteps" in capsys.readouterr().out
    train_copy("mine", ALWAYS_2, flags="--snapshots 2", updates=2)
    assert get_scores("runs --snapshots all --trust-scripts") == [[5, 5], [10, 10]]
    assert "snapshots/128.pt" in get_refusal(capsys, "runs --snapshots all --script mine.py")


@pytest.mark.slow
def test_a_snapshot_plays_as_a_run_stopped_there(run, capsys):
    fast = "--learning-rate 0.01 --update-epochs 1 --num-minibatches 1"
    run(f"{fast} --snapshots 2", updates=8), run(f"{fast} --stop-at {4 * BATCH}", updates=8)
    end, middle = (match | {"seats": 0} for match in evaluate(f"runs {GREEDY}")["matches"])
    result = evaluate(f"runs --snapshots all {GREEDY}")
    assert "skipped: runs/1 has no snapshots" in capsys.readouterr().err
    assert [(player["snapshot"], player["timesteps"]) for player in result["players"]] == [(True, 512), (True, 1024)]
    assert [match | {"seats": 0} for match in result["matches"]] == [middle, end] and middle != end
    assert [player["timesteps"] for player in evaluate(f"runs/0 --snapshots 5e2 512 {GREEDY}")["players"]] == [512]
    assert len(evaluate(f"runs/0 --snapshots all --cross-play --no-random {GREEDY}")["matches"]) == 4
    assert "its nearest is at 1,024" in get_refusal(capsys, "runs/0 --snapshots 2000")
    assert "--snapshots K" in get_refusal(capsys, "runs/1 --snapshots all")
    assert "expected all" in get_refusal(capsys, "runs/0 --snapshots some")


@pytest.mark.slow
def test_a_released_run_of_an_edited_script_plays_only_through_a_named_one(run, capsys):
    run_directory = shutil.copytree(ROOT / "tests/data/format_1/simple_spread", Path("runs/old"))
    stock = get_scores("runs")
    edit_config(run_directory, script_hashes=["0" * 64])
    line = get_refusal(capsys, "runs --trust-scripts")
    assert line.endswith(f"If the edit left the actor alone, give --script {shlex.quote(ram.__file__)}")
    assert get_scores(f"runs --script {ram.__file__}") == stock
    assert "cannot be checked" in capsys.readouterr().err
    assert get_scores(f"runs --script {write_edited_copy('two.py', ALWAYS_2)}") != stock
    assert "name only one" in get_refusal(capsys, f"runs --script two.py {ram.__file__}")


@pytest.mark.slow
def test_a_stock_script_that_was_edited_in_place_does_not_play_earlier_runs(run, capsys, monkeypatch):
    run()
    edit_actors(run(), lambda seat, actor: None)  # which takes its probes away
    monkeypatch.setitem(saved_run.STOCK_FILES, "ppo_decentralised_ram", write_edited_copy("ppo_decentralised_ram.py", RELU))
    assert all("its acting code differs" in get_refusal(capsys, directory) for directory in ("runs/0", "runs/1"))
    assert len(get_scores("runs/0 --trust-scripts")) == 1


@pytest.mark.slow
def test_a_copy_of_a_baseline_is_checked_like_any_other(run, capsys):
    greedy = write_edited_copy("greedy.py", ("\n\ndef parse_args", "\n\nTeam.greedy = True\n\n\ndef parse_args"), of=mappo)
    flags = f"{TOY} --algorithm mappo --bptt-steps 5"
    train_baseline("runs/stock", mappo, flags)
    train_baseline("runs/greedy", load_script(greedy, ("Args", "Team")), flags)
    assert "mappo.py: its acting code differs" in get_refusal(capsys, "runs")
    for fix in ("--trust-scripts", "--script greedy.py"):
        sampled = evaluate(f"runs {fix} --episodes 2 --num-envs 2")["matches"]
        assert [
            get_means(match["scores"]) == greedy_scores for match, greedy_scores in zip(sampled, get_scores(f"runs {fix}"))
        ] == [
            True,
            False,
        ]


@pytest.mark.slow
def test_each_shape_of_actor_is_built_once(run, monkeypatch):
    run(), run("--seed 2 --regulariser base --learning-rate 0.01"), run("--actor-size 8")
    shapes, orthogonal = [], torch.nn.init.orthogonal_
    monkeypatch.setattr(torch.nn.init, "orthogonal_", lambda weight, *more: shapes.append(orthogonal(weight, *more).shape))
    evaluate("runs --cross-play --episodes 1 --max-matches 2")
    assert len(shapes) == len(set(shapes)) == 6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_runs_with_different_adapter_rules_do_not_cross_play(run, capsys):
    run(f"{TOY} --adapter-rules 1"), run(TOY)
    assert "adapter_rules is 1 and 2" in get_refusal(capsys, "runs --cross-play")


@pytest.mark.slow
def test_a_later_environments_refusal_comes_before_any_play(run, capsys):
    run()
    train_copy("relu", RELU)
    assert "runs/relu" in get_refusal(capsys, "runs")


@pytest.mark.slow
def test_a_change_to_the_environments_source_is_logged_and_recorded(run, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_env(body):
        Path("changing_game.py").write_text(f"from toy_envs import *\nclass parallel_env(Toy):\n    {body}\n")
        sys.modules.pop("changing_game", None)

    write_env("pass")
    assert train(Path("runs/0"), "--env-id changing_game --threads 1", 1) == 0
    same = evaluate(f"runs {GREEDY}")
    assert same["players"][0]["game_hashes"] == [same["game_hash"]] and "warning" not in capsys.readouterr().err
    write_env("def reward(self, agent, action): return 7")
    changed = evaluate(f"runs {GREEDY}")
    assert "the source or data of changing_game has changed since it trained runs/0" in capsys.readouterr().err
    assert changed["game_hash"] != same["game_hash"] and changed["players"] == same["players"]
    write_env("def action_space(self, agent): return spaces.Discrete(4)")
    assert "do not fit changing_game" in get_refusal(capsys, "runs")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('cat > /dev/null; for last; do :; done; echo half > "$last"; echo No space left >&2; exit 1', "No space left"),
        ('cat > /dev/null; for last; do :; done; echo half > "$last"; echo Error closing file >&2', "Error closing file"),
        ("exit 3", "exit status 3"),
        ("cat > /dev/null", "ended early"),
        (None, "did not start"),
    ],
)
@pytest.mark.slow
def test_a_failing_ffmpeg_is_an_error_and_leaves_no_video(run, capsys, monkeypatch, body, cause):
    run()
    if body:
        Path("ffmpeg").write_text(f"#!/bin/sh\n{body}\n")
        Path("ffmpeg").chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(Path("ffmpeg").resolve()))
    assert main(["runs", "--episodes", "1", "--video", "play.mp4"]) == 1
    shown = capsys.readouterr()
    assert shown.err.startswith("error: ") and cause in shown.err and shown.err.count("\n") == 1
    assert "play.mp4" not in shown.out and not Path("play.mp4").exists()
