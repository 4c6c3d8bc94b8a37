"""Runs, a study and scripts that release 0.5.1 wrote, which every later release must open. Never regenerate them.

Each run was stopped after two of four updates. `finished/` holds what that release logged when it resumed them.
`commands.json` holds the flags of each run and the three commands of the study. The script `edited` adds a layer to the
networks and a counter to the agents.
"""

import json
import shutil

import pandas as pd
import pytest
from case_selection import mark_exhaustive_except
from sweep_support import train_in_process
from training_support import ROOT, count_logged_updates, pixel, ram, read_run_config

import plot_results
from decentralised_ppo.baselines import mappo
from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.sweep.cli import main as sweep

pytestmark = pytest.mark.slow

DATA_DIRECTORY = ROOT / "tests/data/release_0_5_1"
COMMANDS = json.loads((DATA_DIRECTORY / "commands.json").read_text())
CURRENT_SCRIPTS = {"ram": ram, "turns": ram, "pixel": pixel, "baseline": mappo}
FROZEN_SCRIPTS = {"ram": "ppo_decentralised_ram", "pixel": "ppo_decentralised_pixel", "baseline": "mappo", "edited": "edited"}


def copy_frozen_script(name, directory):
    return shutil.copy(DATA_DIRECTORY / f"scripts/{name}.txt", directory / f"{name}.py")


def assert_logs_match_release(run_directory, name, is_frozen=True):
    for log in ("episodes.csv", "updates.csv"):
        actual, expected = (
            pd.read_csv(directory / log).drop(columns="seconds", errors="ignore")
            for directory in (run_directory, DATA_DIRECTORY / "finished" / name)
        )
        if name == "ram" and log == "updates.csv" and not is_frozen:  # `adaptive` has no Ω, which is no longer logged
            expected.loc[2:, ["omega_agent_0", "at_bound_agent_0"]] = None
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-5, check_dtype=False)


def assert_evaluates(run_directory, output_path, timesteps, *flags):
    assert evaluate([str(run_directory), "--episodes", "1", "--out", str(output_path), *map(str, flags)]) == 0
    assert json.loads(output_path.read_text())["players"][0]["timesteps"] == timesteps


@pytest.fixture(scope="module")
def stored_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release_0_5_1")
    shutil.unpack_archive(DATA_DIRECTORY / "runs.zip", directory)
    return directory


@pytest.mark.parametrize("name", COMMANDS["runs"])
def test_a_stored_run_evaluates_resumes_and_plots(name, stored_runs, tmp_path):
    run_directory = shutil.copytree(stored_runs / name, tmp_path / "run")
    script = CURRENT_SCRIPTS.get(name) or load_script(copy_frozen_script(name, tmp_path))
    flags = ["--trust-scripts"] * (name == "edited")
    assert_evaluates(run_directory, tmp_path / "stopped.json", read_run_config(run_directory)["stopped_at"], *flags)
    assert script.main([*COMMANDS["runs"][name].split(), "--run-dir", str(run_directory)]) == 0
    assert_logs_match_release(run_directory, name, is_frozen=False)
    assert len(read_run_config(run_directory)["code"]) == 1 and not read_run_config(run_directory)["inexact_resumes"]
    assert not plot_results.main([str(run_directory), "--out", str(tmp_path / "report")])
    assert pd.read_csv(tmp_path / "report/runs.csv").status.tolist() == ["finished"]


@pytest.mark.parametrize("name", ["ram", "pixel", "baseline"])
def test_a_frozen_script_resumes_a_stored_run(name, stored_runs, tmp_path):
    run_directory = shutil.copytree(stored_runs / name, tmp_path / "run")
    script = load_script(copy_frozen_script(FROZEN_SCRIPTS[name], tmp_path), interface=())
    assert script.main([*COMMANDS["runs"][name].split(), "--run-dir", str(run_directory)]) == 0
    assert_logs_match_release(run_directory, name)


@pytest.mark.parametrize("name", FROZEN_SCRIPTS)
def test_a_frozen_script_trains_resumes_and_evaluates(name, stored_runs, tmp_path):
    """What these scripts import is the public interface. Never edit them to make this pass."""
    script_path = copy_frozen_script(FROZEN_SCRIPTS[name], tmp_path)
    script, stop_at = load_script(script_path, interface=()), read_run_config(stored_runs / name)["stopped_at"]
    argv = [*COMMANDS["runs"][name].split(), "--run-dir", str(tmp_path / "run")]
    assert script.main([*argv, "--stop-at", str(stop_at)]) == script.main(argv) == 0
    assert_logs_match_release(tmp_path / "run", name)
    assert_evaluates(tmp_path / "run", tmp_path / "evaluation.json", 2 * stop_at, "--script", script_path)


@pytest.mark.parametrize("in_process", mark_exhaustive_except([True, False], True))
def test_a_stored_study_finishes_in_its_own_run_directories(in_process, tmp_path, monkeypatch):
    if in_process:
        monkeypatch.setattr("decentralised_ppo.sweep.cli.run_locally", train_in_process)
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(DATA_DIRECTORY / "study.zip", tmp_path / "study")
    copy_frozen_script("edited", tmp_path)
    logs_before = {path: path.read_bytes() for path in tmp_path.glob("study/**/updates.csv")}
    for command in COMMANDS["study"]:
        command = command.replace("scripts.baselines.games:", "lee_")
        assert sweep(command.replace(" -- ", " --out study -- ").split()) == 0
    assert len(logs_before) == 4 and set(tmp_path.glob("study/**/updates.csv")) == set(logs_before)
    for path, content in logs_before.items():
        assert path.read_bytes().startswith(content) and count_logged_updates(path.parent) == 4
