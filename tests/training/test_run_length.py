"""--stop-at, extending a run, --init-from and --snapshots."""

import shutil

import pandas as pd
import pytest
import torch
from script_editing import make_edited_copy
from training_support import (
    BATCH,
    ROOT,
    count_logged_updates,
    is_same_run,
    read_error_line,
    read_run_config,
    read_weights,
    train,
    train_until,
)

from scripts.apply_edit import read_documented_edit


def read_files(run_directory):
    return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def complete_run(tmp_path_factory):
    assert train(run_directory := tmp_path_factory.mktemp("whole"), "--snapshots 3", 7) == 0
    return run_directory


@pytest.mark.slow
def test_a_stopped_and_resumed_run_equals_an_uninterrupted_one(complete_run, tmp_path, capsys):
    assert train(tmp_path, f"--stop-at {2 * BATCH + 5}", 7) == 0
    assert (read_run_config(tmp_path)["status"], read_run_config(tmp_path)["stopped_at"], count_logged_updates(tmp_path)) == (
        "stopped",
        2 * BATCH,
        2,
    )
    assert (complete_run / "episodes.csv").read_bytes().startswith((tmp_path / "episodes.csv").read_bytes())
    before = read_files(tmp_path)
    for same_or_lower in (2 * BATCH, BATCH):
        assert train(tmp_path, f"--stop-at {same_or_lower}", 7) == 0 and read_files(tmp_path) == before
    assert "already reached --stop-at" in capsys.readouterr().out
    train_until(3, tmp_path, f"--stop-at {5 * BATCH}", 7)
    assert (read_run_config(tmp_path)["status"], read_run_config(tmp_path)["stopped_at"]) == ("interrupted", 2 * BATCH)
    assert train(tmp_path, f"--stop-at {5 * BATCH}", 7) == 0 and read_run_config(tmp_path)["stopped_at"] == 5 * BATCH
    assert train(tmp_path, updates=7) == 0
    assert read_run_config(tmp_path)["status"] == "finished"
    assert is_same_run(tmp_path, complete_run)


def test_a_stop_past_the_end_finishes_the_run(tmp_path):
    assert train(tmp_path, "--stop-at 1e9") == 0
    assert read_run_config(tmp_path)["status"] == "finished"
    assert count_logged_updates(tmp_path) == 2


@pytest.mark.slow
def test_without_annealing_a_finished_run_can_be_made_longer(tmp_path):
    for run_directory, updates in (("longer", 2), ("longer", 4), ("whole", 4)):
        assert train(tmp_path / run_directory, "--no-anneal-lr", updates) == 0
    assert is_same_run(tmp_path / "longer", tmp_path / "whole")
    assert read_run_config(tmp_path / "longer")["settings"] == read_run_config(tmp_path / "whole")["settings"]


CUSTOM_SCHEDULE = [
    ("            if args.anneal_lr:\n", "            learning_rate /= 1 + update / args.num_updates\n            if False:\n")
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replacements", "flags"),
    [
        ([], ""),
        (read_documented_edit("Schedule ξ")[0], "--no-anneal-lr --regulariser eased"),
        (CUSTOM_SCHEDULE, "--no-anneal-lr"),
    ],
    ids=["annealing", "a schedule of ξ", "a copy's own schedule"],
)
def test_a_run_that_followed_its_length_cannot_be_made_longer(replacements, flags, tmp_path, capsys):
    script, run = make_edited_copy(replacements, tmp_path / "mine.py"), tmp_path / "run"
    assert train(run, flags, 2, script) == 0
    before = read_files(run)
    assert train(run, flags, 4, script) == 1
    assert "--stop-at" in (line := read_error_line(capsys)) and "--init-from" in line and read_files(run) == before


@pytest.mark.slow
def test_a_run_cannot_be_made_shorter(tmp_path, capsys):
    train_until(3, tmp_path, "--no-anneal-lr")
    assert train(tmp_path, "--no-anneal-lr", 2) == 1 and "--stop-at ends a run early" in read_error_line(capsys)


@pytest.mark.slow
def test_snapshots_hold_the_actors_at_even_points(complete_run, tmp_path):
    assert sorted(int(path.stem) // BATCH for path in complete_run.glob("snapshots/*")) == [2, 4, 7]
    assert train(tmp_path, f"--stop-at {4 * BATCH}", 7) == 0
    snapshot_weights, checkpoint_weights = (
        torch.load(path)["agents"][1]["actor"]
        for path in (complete_run / f"snapshots/{4 * BATCH}.pt", tmp_path / "checkpoint.pt")
    )
    torch.testing.assert_close(snapshot_weights, checkpoint_weights, rtol=0, atol=0)


@pytest.mark.slow
def test_init_from_loads_the_weights_and_a_resume_does_not_need_the_origin(complete_run, tmp_path):
    origin = shutil.copytree(complete_run, tmp_path / "seed_5")
    flags = f"--env-id simple_spread_v2 --seed 5 --learning-rate 1e-30 --init-from {tmp_path}/seed_{{seed}}"
    train_until(1, tmp_path / "new", flags)
    shutil.rmtree(origin)
    assert train(tmp_path / "new", flags, 6) == 0
    torch.testing.assert_close(read_weights(tmp_path / "new"), read_weights(complete_run), rtol=0, atol=1e-20)
    record = read_run_config(tmp_path / "new")["init_from"]
    assert (record["run"], record["id"], record["timesteps"]) == (str(origin), read_run_config(complete_run)["id"], 7 * BATCH)
    assert pd.read_csv(tmp_path / "new/updates.csv").step[0] == BATCH


@pytest.mark.slow
def test_runs_that_start_from_the_seeds_of_one_setting_share_their_settings(complete_run, tmp_path):
    assert train(tmp_path / "seed", "--seed 2", 7) == train(tmp_path / "rate", "--learning-rate 0.1", 7) == 0
    names = []
    for index, origin in enumerate((complete_run, tmp_path / "seed", tmp_path / "rate")):
        assert train(tmp_path / str(index), f"--init-from {origin}", 1) == 0
        names.append(read_run_config(tmp_path / str(index))["settings"]["init_from"])
    assert names[0] == names[1] != names[2]


@pytest.mark.slow
def test_a_released_run_can_be_started_from(tmp_path):
    assert train(tmp_path / "new", f"--actor-size 4 --critic-size 4 --init-from {ROOT}/tests/data/format_1/simple_spread") == 0


@pytest.mark.parametrize("flags", ["--actor-size 8", "--env-kwargs N=3", "--env-id simple_reference", "--norm-obs"])
def test_incompatible_weights_are_refused_before_a_directory_is_created(flags, complete_run, tmp_path, capsys):
    assert train(tmp_path / "new", f"{flags} --init-from {complete_run}") == 1
    assert "do not fit" in read_error_line(capsys) and not (tmp_path / "new").exists()
