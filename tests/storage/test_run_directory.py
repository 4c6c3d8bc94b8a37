"""What a run writes, and that nothing of it is lost or overwritten."""

import fcntl
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from case_selection import mark_exhaustive_except
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from training_support import (
    BATCH,
    ENV,
    FIVE_ENVS,
    count_logged_updates,
    is_same_run,
    make_argv,
    pixel,
    ram,
    read_error_line,
    read_run_config,
    read_weights,
    start_training_process,
    train,
    train_until,
    wait_until,
)

from decentralised_ppo.common.signals import STOP_SIGNALS
from decentralised_ppo.storage.run_directory import RunDirectory

TOY_FLAGS = "--env-id toy_envs --num-steps 8 --update-epochs 1 --no-cpu-graphs"  # a recording takes longer than these tests do


def read_files(run_directory):
    return {path.name: path.read_bytes() for path in run_directory.iterdir()}


def read_event_steps(run_directory):
    """Return the steps as stored, without the deduplication that TensorBoard's reader does."""
    loaders = [LegacyEventFileLoader(str(path)) for path in sorted(run_directory.glob("events.*"))]
    return [event.step for loader in loaders for event in loader.Load() if event.summary.value and "charts/SPS" in str(event)]


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    assert train(run_directory := tmp_path_factory.mktemp("unbroken"), updates=6) == 0
    return run_directory


@pytest.fixture(scope="module")
def interrupted_template(tmp_path_factory):
    train_until(3, run_directory := tmp_path_factory.mktemp("interrupted"))
    return run_directory


@pytest.fixture
def interrupted_run(interrupted_template, tmp_path):
    return shutil.copytree(interrupted_template, tmp_path / "a run")


@pytest.mark.slow
def test_the_files_have_the_documented_contents(uninterrupted_run):
    saved, episodes, updates = (
        read_run_config(uninterrupted_run),
        pd.read_csv(uninterrupted_run / "episodes.csv"),
        pd.read_csv(uninterrupted_run / "updates.csv"),
    )
    assert (saved["format"], saved["status"], saved["agents"], saved["device"]) == (
        1,
        "finished",
        ["agent_0", "agent_1"],
        "cpu",
    )
    assert saved["settings"]["xi"] == [-0.001, -0.001] and torch.__version__.startswith(saved["versions"]["torch"])
    assert list(episodes) == ["step", "length", "return_agent_0", "return_agent_1", "score_agent_0", "score_agent_1"]
    assert episodes.step.tolist() == np.repeat(np.arange(100, 800, 100), 4).tolist() and (episodes.length == 25).all()
    assert list(updates)[:4] == ["step", "seconds", "entropy_agent_0", "entropy_agent_1"]
    assert updates.step.tolist() == list(range(BATCH, 7 * BATCH, BATCH)) and updates.seconds.is_monotonic_increasing
    curves = EventAccumulator(str(uninterrupted_run)).Reload()

    def get_values(tag):
        return [event.value for event in curves.Scalars(tag)]

    assert get_values("losses/omega-player1") == pytest.approx(updates.omega_agent_1.tolist())
    assert get_values("charts/episodic_return-player0")[0] == pytest.approx(episodes.return_agent_0[:4].mean())
    assert get_values("charts/team_score")[0] == pytest.approx((episodes.score_agent_0 + episodes.score_agent_1)[:4].mean())
    assert get_values("charts/learning_rate") == pytest.approx([2.5e-4 * left / 6 for left in range(6, 0, -1)])


@pytest.mark.slow
def test_a_seed_repeats_its_run_and_another_does_not(uninterrupted_run, tmp_path):
    assert train(tmp_path / "again", "--threads 2", 6) == train(tmp_path / "other", "--seed 2", 6) == 0
    assert is_same_run(uninterrupted_run, tmp_path / "again")
    assert not torch.equal(read_weights(uninterrupted_run), read_weights(tmp_path / "other"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "env_id"),
    mark_exhaustive_except(
        [(ram, "simple_spread"), (ram, "space_invaders"), (pixel, "cooperative_pong")], (ram, "simple_spread")
    ),
)
def test_a_run_killed_at_random_times_equals_an_uninterrupted_one(script, env_id, tmp_path):
    flags = f"--env-id {env_id} --precision auto --update-epochs 1"
    flags += " --num-envs 2 --num-steps 64" * (env_id != "simple_spread")
    flags += " --env-kwargs max_cycles=1000" * (env_id == "space_invaders")
    flags += " --frame-stack 1 --encoder-size 16" * (script is pixel)
    generator, killed_run, updates = random.Random(env_id), tmp_path / "broken", 20
    assert train(tmp_path / "unbroken", flags, updates, script) == 0
    for interval in (0, 0.2):  # the first is usually killed while saving, the second with logs past its checkpoint
        target = count_logged_updates(killed_run) + generator.randint(3, 6)
        process = start_training_process(killed_run, f"{flags} --checkpoint-seconds {interval}", updates, script)
        wait_until(lambda target=target: count_logged_updates(killed_run) >= target, process)
        time.sleep(generator.uniform(0, 0.02))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert torch.load(killed_run / "checkpoint.pt", weights_only=True)["update"] > 0
    assert train(killed_run, flags, updates, script) == 0
    assert is_same_run(killed_run, tmp_path / "unbroken") and len(pd.read_csv(killed_run / "episodes.csv")) > 4
    assert (
        read_event_steps(killed_run)
        == pd.read_csv(killed_run / "updates.csv").step.tolist()
        == [*range(BATCH, (updates + 1) * BATCH, BATCH)]
    )
    assert [event.step for event in EventAccumulator(str(killed_run)).Reload().Scalars("charts/SPS")] == read_event_steps(
        killed_run
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "env_id"),
    mark_exhaustive_except(
        [*FIVE_ENVS[1:], (pixel, "space_invaders"), (ram, "simple_spread_v2")],
        *[(ram, "space_invaders"), (pixel, "cooperative_pong")],
    ),
)
def test_other_built_in_envs_resume_exactly(script, env_id, tmp_path):
    flags = f"--env-id {env_id} --num-envs 2 --num-steps 64 --update-epochs 1"
    flags += " --num-steps 8 --total-timesteps 48 --frame-stack 2 --encoder-size 8" * (script is pixel)
    train_until(2, tmp_path / "broken", flags, 3, script)
    assert train(tmp_path / "broken", flags, 3, script) == train(tmp_path / "unbroken", flags, 3, script) == 0
    assert is_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", mark_exhaustive_except(STOP_SIGNALS, signal.SIGTERM, signal.SIGUSR2, signal.SIGINT))
def test_a_signal_to_the_whole_group_saves_the_run(signal_number, tmp_path, capsys):
    process = start_training_process(tmp_path, f"{TOY_FLAGS} --threads 2", 10**5)
    wait_until(lambda: count_logged_updates(tmp_path) > 1, process)
    assert train(tmp_path, TOY_FLAGS, 10**5) == 1
    assert "in use by another live process" in read_error_line(capsys)
    os.killpg(process.pid, signal_number)
    output = process.communicate()[0]
    assert process.returncode == 128 + signal_number
    assert "Traceback" not in output
    assert read_run_config(tmp_path)["status"] == "interrupted"
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["update"] == count_logged_updates(tmp_path)
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.slow
def test_a_run_that_had_loaded_the_compiler_ends_quietly(tmp_path):
    code = "import sys, torch._dynamo, ppo_decentralised_ram as ram; sys.exit(ram.main())"
    command = [sys.executable, "-c", code, *make_argv(f"--total-timesteps {BATCH}", "--run-dir", tmp_path)]
    result = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_workers_and_the_lock_die_with_a_killed_run(tmp_path, capsys):
    process = start_training_process(tmp_path, f"{TOY_FLAGS} --threads 3 --checkpoint-seconds 0", 10**5)
    wait_until(lambda: count_logged_updates(tmp_path) > 2, process)
    process.kill()
    process.communicate(timeout=60)  # returns once every worker has closed the pipe
    train_until(count_logged_updates(tmp_path) + 3, tmp_path, TOY_FLAGS, 10**5)
    assert "Resuming from timestep" in capsys.readouterr().out
    assert (pd.read_csv(tmp_path / "episodes.csv").length == 5).all()


@pytest.mark.slow
def test_the_lock_excludes_a_process_that_uses_flock(interrupted_run, capsys):
    """Release 0.5.1 locks the file in this way."""
    with (interrupted_run / "lock").open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert train(interrupted_run, updates=6) == 1 and "in use by another live process" in read_error_line(capsys)
        fcntl.flock(file, fcntl.LOCK_UN)
        with (
            closing(RunDirectory(interrupted_run, read_run_config(interrupted_run))) as directory,
            pytest.raises(BlockingIOError),
        ):
            assert directory.acquire_lock()
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_finished_run_is_not_modified(uninterrupted_run, capsys):
    before = read_files(uninterrupted_run)
    assert train(uninterrupted_run, "--threads 2 --exp-name other --checkpoint-seconds 1 --xi 0.001 0.001", 6) == 0
    assert "already finished" in capsys.readouterr().out and read_files(uninterrupted_run) == before


def test_other_settings_are_refused_by_name(interrupted_run, capsys):
    before = read_files(interrupted_run)
    assert train(interrupted_run, "--gamma 0.9 --seed 3", 6) == 1
    assert "--seed was 1, not 3; --gamma was 0.99, not 0.9" in read_error_line(capsys)
    assert read_files(interrupted_run) == before


def flip_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


CORRUPTIONS = {
    "flipped": flip_byte,
    "cut": lambda path: os.truncate(path, path.stat().st_size - 9),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("name", ["checkpoint.pt", "episodes.csv", "updates.csv", "config.json"])
@pytest.mark.parametrize("damage", CORRUPTIONS)
def test_a_damaged_file_is_named_and_nothing_is_touched(name, damage, interrupted_run, capsys):
    if (name, damage) == ("config.json", "flipped"):
        (interrupted_run / name).write_text("[]")
    else:
        CORRUPTIONS[damage](interrupted_run / name)
    before = read_files(interrupted_run)
    assert train(interrupted_run, updates=6) == 1
    assert name in read_error_line(capsys) and read_files(interrupted_run) == before


@pytest.mark.slow
def test_logs_past_the_checkpoint_are_truncated(interrupted_run, uninterrupted_run):
    for path in [*interrupted_run.glob("*.csv"), *interrupted_run.glob("events.*")]:
        path.write_bytes(path.read_bytes() + b"400,25,-1")
    (interrupted_run / "checkpoint.pt.tmp").write_bytes(b"half a checkpoint")
    (interrupted_run / "notes.txt").write_text("mine")
    (interrupted_run / "config.json").write_text((interrupted_run / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    assert train(interrupted_run, updates=6) == 0
    assert is_same_run(interrupted_run, uninterrupted_run)
    assert read_event_steps(interrupted_run) == read_event_steps(uninterrupted_run)
    assert (interrupted_run / "notes.txt").read_text() == "mine" and not (interrupted_run / "checkpoint.pt.tmp").exists()


@pytest.mark.slow
def test_another_runs_checkpoint_is_refused(interrupted_run, tmp_path, capsys):
    train(tmp_path / "other", "--seed 2")
    shutil.copy(tmp_path / "other/checkpoint.pt", interrupted_run)
    assert train(interrupted_run, updates=6) == 1
    assert "checkpoint.pt belongs to a run with other settings" in read_error_line(capsys)


@pytest.mark.slow
@pytest.mark.parametrize(("size_limit", "name"), [(100_000, "checkpoint.pt"), (3_500, "csv")])
def test_a_full_disk_names_the_file_and_keeps_the_last_good_state(size_limit, name, interrupted_run, uninterrupted_run, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))  # writes past it fail part-way, as on a full disk
    try:
        status = train(interrupted_run, updates=6)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert (line := read_error_line(capsys)).count(name) or "events.out" in line
    assert str(interrupted_run) in line
    assert train(interrupted_run, updates=6) == 0 and is_same_run(interrupted_run, uninterrupted_run)


def test_a_run_dir_that_is_a_file_is_refused(tmp_path, capsys):
    (tmp_path / "run").write_text("mine")
    assert train(tmp_path / "run") == 1
    assert str(tmp_path / "run") in read_error_line(capsys) and (tmp_path / "run").read_text() == "mine"


@pytest.mark.slow
def test_auto_precision_may_change_between_starts(tmp_path, monkeypatch):
    for native, stop in ((True, 1), (False, 2)):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda native=native: native)
        train_until(stop, tmp_path, "--precision auto")
        assert read_run_config(tmp_path)["precision"] == ("bfloat16" if native else "float32")
        assert count_logged_updates(tmp_path) == stop
