"""Evaluation of variants of an environment, of its own metrics, and of actions with several heads."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from evaluation_support import evaluate, get_means, run_fixture, set_logits  # noqa: F401
from training_support import read_error_line, train

from decentralised_ppo import load_policy
from decentralised_ppo.evaluation.cli import main
from decentralised_ppo.evaluation.match_runner import Episode
from decentralised_ppo.evaluation.results import summarise_info

TOY = "--env-id toy_envs --clip-rewards True"
SHORT = "--num-envs 1 --num-steps 16 --update-epochs 1 --total-timesteps 16"


@pytest.mark.slow
def test_env_kwargs_replace_the_runs_own_and_are_recorded(run, capsys):
    set_logits(run(TOY), [0, 0, 99], [0, 99, 0])
    original = evaluate("runs --episodes 2")
    assert (original["env_kwargs"], original["env_overrides"]) == ({}, {})
    run(f"{TOY} --env-kwargs length=3")
    variant = evaluate("runs --episodes 2 --env-kwargs length=7 --cross-play --no-random")
    assert variant["env_kwargs"] == variant["env_overrides"] == {"length": 7}
    assert [player["settings"]["env_kwargs"] for player in variant["players"]] == [{}, {"length": 3}]
    assert len(variant["matches"]) == 4 and get_means(variant["matches"][0]["scores"]) == [14, 7]
    assert 'toy_envs with {"length": 7}' in capsys.readouterr().out
    assert evaluate("runs/1 --episodes 1 --env-kwargs fault=none")["env_kwargs"] == {"length": 3, "fault": "none"}


@pytest.mark.slow
def test_a_variant_with_other_spaces_is_refused(run, capsys):
    run()
    assert main(["runs", "--env-kwargs", "N=3"]) == 1
    assert "do not fit simple_spread with these --env-kwargs" in read_error_line(capsys)


@pytest.mark.slow
def test_each_head_plays_its_level_and_the_last_info_is_reported(run, capsys):
    dials = f"--env-id evaluation_envs:Dials {SHORT} --no-recurrent"
    set_logits(run(f"{dials} --action-bins 3"), [0, 99, 0, 0, 0, 99], [99, 0, 0, 0, 99, 0])
    matches = evaluate("runs --cross-play --episodes 100 --max-matches 0")["matches"]
    assert get_means(matches[0]["scores"]) == [5 * (10 * 0.5 + 1), 5 * 0.5]
    assert get_means(matches[1]["scores"]) == pytest.approx([5 * 11 * 0.5] * 2, abs=3)  # random play
    assert {key: estimate["mean"] for key, estimate in matches[0]["info"].items()} == {"elapsed": 5, "is_success": 1}
    assert re.search(r"elapsed +is_success\n +0-0 +5.00 ± 0.00 +1.00 ± 0.00", capsys.readouterr().out)
    run(f"{dials} --action-bins 4")
    assert main(["runs", "--cross-play"]) == 1
    assert "action_bins is 3 and 4" in read_error_line(capsys)


@pytest.mark.slow
def test_only_an_edit_to_a_data_file_is_warned_of(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("prize.txt").write_text("1")
    assert train("run", f"--env-id evaluation_envs:PrizeFile {SHORT}") == 0
    before = evaluate("run --episodes 1")
    with warnings.catch_warnings(action="error", category=UserWarning):
        load_policy("run")
    assert before["players"][0]["game_hashes"] == [before["game_hash"]] and "warning" not in capsys.readouterr().err
    Path("prize.txt").write_text("2")
    assert evaluate("run --episodes 1")["game_hash"] != before["game_hash"] and "has changed" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="has changed"):
        load_policy("run")


def test_a_metric_is_estimated_over_the_episodes_that_have_it():
    infos = [{"won": 1.0, "gap": 2.0}, {"won": 0.0, "gap": np.nan}, {"won": 1.0, "never": np.inf}, {"won": 1.0}]
    estimates = summarise_info([Episode(1, np.zeros(1), np.zeros(1), info, bytes([n])) for n, info in enumerate(infos)])
    half_width = 3.1824 * 0.5 / 2
    assert estimates == {
        "gap": {"mean": 2, "low": None, "high": None, "episodes": 1},
        "won": pytest.approx({"mean": 0.75, "low": 0.75 - half_width, "high": 0.75 + half_width, "episodes": 4}, rel=1e-3),
    }
