"""Runs and studies that releases 0.6.0 and 0.7.0 wrote, which every later release must open. Never regenerate them.

Each run was stopped after two of four updates. `finished/` holds what that release logged when it resumed them. The runs
take the tuned recipe's defaults of that release. The script `edited` adds a counter to the agents.
"""

import json
import shutil

import pandas as pd
import pytest
from training_support import ROOT, count_logged_updates, ram

import plot_results
from decentralised_ppo.baselines import mappo
from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.sweep.cli import main as sweep

pytestmark = pytest.mark.slow

DATA = ROOT / "tests/data"
COMMANDS = {name: json.loads((DATA / name / "commands.json").read_text()) for name in ("release_0_6_0", "release_0_7_0")}


def unpack_run(release, name, directory):
    shutil.unpack_archive(DATA / release / "runs.zip", directory)
    return directory / name


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in COMMANDS for name in COMMANDS[release]["runs"]])
def test_a_stored_run_evaluates_and_resumes_as_its_release_did(release, name, tmp_path):
    run_directory = unpack_run(release, name, tmp_path)
    script, flags = mappo if name == "baseline" else ram, []
    if name == "edited":
        script = load_script(shutil.copy(DATA / release / "scripts/edited.txt", tmp_path / "edited.py"))
        flags = ["--trust-scripts"]
    assert evaluate([str(run_directory), "--episodes", "1", "--out", str(tmp_path / "evaluation.json"), *flags]) == 0
    assert script.main([*COMMANDS[release]["runs"][name].split(), "--run-dir", str(run_directory)]) == 0
    for log in ("episodes.csv", "updates.csv"):
        actual, expected = (pd.read_csv(directory / log) for directory in (run_directory, DATA / release / "finished" / name))
        columns = expected.columns.difference(["seconds"])
        pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-3, atol=1e-5, check_dtype=False)
    config = read_config(run_directory)
    assert len(config["code"]) == len(config["game_hashes"] or [None]) == 1 and not config["inexact_resumes"]


def test_runs_of_both_releases_plot(tmp_path):
    run_directories = [str(unpack_run(release, "ram", tmp_path / release)) for release in COMMANDS]
    assert not plot_results.main([*run_directories, "--out", str(tmp_path / "report")])
    assert pd.read_csv(tmp_path / "report/runs.csv").status.tolist() == ["stopped"] * 2


@pytest.mark.parametrize("release", COMMANDS)
def test_a_stored_study_keeps_its_recipe_for_its_runs_and_for_new_seeds(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(DATA / release / "study.zip", tmp_path / "study")
    (stopped_log,) = tmp_path.glob("study/**/updates.csv")
    content, settings = stopped_log.read_bytes(), read_config(stopped_log.parent)["settings"]
    (command,) = COMMANDS[release]["study"]
    assert sweep(command.replace("--seeds 1 -- ", "--seeds 1 2 --out study -- ").split()) == 0
    logs = sorted(tmp_path.glob("study/**/updates.csv"))
    assert stopped_log.read_bytes().startswith(content) and [count_logged_updates(log.parent) for log in logs] == [4, 4]
    assert [read_config(log.parent)["settings"] for log in logs] == [settings, settings | {"seed": 2}]
