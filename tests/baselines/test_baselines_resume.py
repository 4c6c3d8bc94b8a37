"""Stopping and resuming a baseline, with and without its replay buffer."""

import errno
import json
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from baseline_support import BATCH, evaluate_matches, open_team, read_networks, train_baseline
from case_selection import mark_exhaustive_except
from training_support import read_error_line, signal_during

from decentralised_ppo.storage.run_config import read_config
from decentralised_ppo.storage.run_directory import list_snapshot_files, read_checkpoint

pytestmark = pytest.mark.slow
RUN, UNINTERRUPTED, BUFFER = Path("run"), Path("whole"), Path("run/replay.pt")


def assert_same_run(one, other):
    torch.testing.assert_close(read_networks(one), read_networks(other), rtol=0, atol=0)
    assert (one / "episodes.csv").read_bytes() == (other / "episodes.csv").read_bytes()


@pytest.mark.parametrize(
    "algorithm, flags",
    mark_exhaustive_except(
        [(name, "") for name in ("mappo", "rmappo", "commnet", "dron", "qmix", "maddpg")] + [("dqn", "--buffer-size 100")],
        ("rmappo", ""),
        ("qmix", ""),
        ("dqn", "--buffer-size 100"),
    ),
)
def test_a_resume_after_a_signal_or_stop_at_is_exact(algorithm, flags):
    with signal_during(3):
        assert train_baseline(algorithm, RUN, flags, updates=8) == 128 + signal.SIGTERM
    for _ in range(2):  # the second has nothing to do, and must leave the buffer alone
        assert train_baseline(algorithm, RUN, f"{flags} --stop-at {6 * BATCH}", updates=8) == 0
    assert train_baseline(algorithm, RUN, flags, updates=8) == 0
    assert train_baseline(algorithm, UNINTERRUPTED, flags, updates=8) == 0
    assert_same_run(RUN, UNINTERRUPTED)
    assert read_config(RUN)["inexact_resumes"] == [] and not BUFFER.exists()


def test_a_stopped_run_can_be_made_longer_unless_it_followed_its_length(capsys):
    assert train_baseline("drqn", RUN, f"--stop-at {3 * BATCH}", updates=4) == 0
    assert train_baseline("drqn", RUN, updates=8) == 0 and train_baseline("drqn", UNINTERRUPTED, updates=8) == 0
    assert_same_run(RUN, UNINTERRUPTED)
    assert train_baseline("dqn", "dqn") == 0 and train_baseline("dqn", "dqn", updates=4) == 1
    assert "cannot be made longer" in read_error_line(capsys)


def test_only_the_rows_in_use_are_saved_and_they_are_not_copied():
    assert train_baseline("maddpg", RUN, f"--stop-at {BATCH}", updates=2500) == 0
    assert BUFFER.stat().st_size < 1000 * BATCH  # a timestep takes 566 bytes, and there is room for 100,000
    with open_team("maddpg") as team:
        team.run_update(0)
    assert team.replay.state()["items"]["obs"].data_ptr() == team.replay.items.obs.data_ptr()


def spoil_buffer_file(fault):
    if fault == "missing":  # as after a hard kill
        BUFFER.unlink()
    elif fault == "from an earlier stop":
        shutil.copy("earlier.pt", BUFFER)
    else:
        with zipfile.ZipFile(BUFFER) as archive:
            largest = max(archive.infolist(), key=lambda part: part.file_size)
        data = bytearray(BUFFER.read_bytes())
        data[largest.header_offset + largest.file_size // 2] ^= 1
        BUFFER.write_bytes(data)


@pytest.mark.parametrize("algorithm, fault", [("dron", "missing"), ("qmix", "from an earlier stop"), ("maddpg", "damaged")])
def test_a_lost_buffer_is_refilled_before_learning_and_the_run_records_it(algorithm, fault, capsys):
    assert train_baseline(algorithm, RUN, f"--stop-at {2 * BATCH}", updates=8) == 0
    shutil.copy(BUFFER, "earlier.pt")
    assert train_baseline(algorithm, RUN, f"--stop-at {4 * BATCH}", updates=8) == 0
    spoil_buffer_file(fault)
    assert train_baseline(algorithm, RUN, f"--stop-at {5 * BATCH}", updates=8) == 0
    (resume,) = read_config(RUN)["inexact_resumes"]
    assert resume["timesteps"] == 160 and "refilled with 160 timesteps" in resume["why"]
    assert resume["why"] in capsys.readouterr().out
    assert torch.load(BUFFER)["items"]["actions"].shape[:2].numel() == 5 * BATCH
    assert train_baseline(algorithm, RUN, updates=8) == 0
    # The refill counts for nothing: the gradient steps and the episodes are as many as an unbroken run's.
    assert read_checkpoint(RUN)["gradient_steps"] == 8 * BATCH // 20
    assert np.loadtxt("run/episodes.csv", delimiter=",", skiprows=1)[:, 0].tolist() == np.repeat([100, 200, 300], 4).tolist()


def test_a_refill_plays_no_more_than_the_buffer_holds_and_changes_no_weight_or_memory():
    flags = f"--buffer-size {2 * BATCH} --run-dir run"
    assert train_baseline("drqn", RUN, flags, updates=6) == 0
    checkpoint = read_checkpoint(RUN)
    with open_team("drqn", flags) as team:
        assert "refilled with 80 timesteps" in team.restore(checkpoint)
    torch.testing.assert_close(team.networks.state_dict(), read_networks(RUN), rtol=0, atol=0)
    assert torch.equal(team.players.state, read_checkpoint(RUN)["players"]["state"])


def test_a_disk_too_full_for_the_buffer_costs_no_training(monkeypatch, capsys):
    save = torch.save

    def save_if_small(state, file):
        if "items" in state:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, file)

    monkeypatch.setattr(torch, "save", save_if_small)
    assert train_baseline("dqn", RUN, f"--stop-at {2 * BATCH}") == 0
    assert "a resume will refill it" in capsys.readouterr().err and not list(RUN.glob("replay*"))
    assert read_config(RUN)["status"] == "stopped" and read_checkpoint(RUN)["update"] == 2


def test_rmappos_critic_forgets_episodes_that_a_resume_restarted():
    with open_team("rmappo") as team:
        team.run_update(0)
        assert team.critic.state.all()
        team.step = team.games.reset([1, 2, 3, 4])
        assert not team.make_batch(team.rollout()[0]).critic_states[0].any()


@pytest.mark.parametrize("algorithm", mark_exhaustive_except(["rmappo", "qmix"], "rmappo"))
def test_init_from_takes_the_weights_and_nothing_else(algorithm, capsys):
    assert train_baseline(algorithm, "first") == 0
    assert train_baseline(algorithm, RUN, "--init-from first --seed 2 --num-envs 8 --learning-rate 1e-12", updates=2) == 0
    weights = [{name: x for name, x in read_networks(run).items() if name.endswith("weight")} for run in (Path("first"), RUN)]
    torch.testing.assert_close(*weights)
    assert read_checkpoint(RUN)["update"] == 1
    assert train_baseline("maddpg", "other", "--init-from first") == 1 and "do not fit" in read_error_line(capsys)


def test_a_snapshot_is_the_policy_of_a_run_stopped_there():
    assert train_baseline("maddpg", UNINTERRUPTED, "--snapshots 2", updates=4) == 0
    assert train_baseline("maddpg", RUN, f"--stop-at {2 * BATCH}", updates=4) == 0
    files = list_snapshot_files(UNINTERRUPTED)
    assert list(files) == [2 * BATCH, 4 * BATCH]
    playing = {name: weight for name, weight in read_networks(RUN).items() if not name.startswith(("critic", "target"))}
    torch.testing.assert_close(read_checkpoint(UNINTERRUPTED, files[2 * BATCH])["networks"], playing, rtol=0, atol=0)


def test_a_commnet_run_from_before_its_normalisation_resumes_and_plays_without_it(capsys):
    assert train_baseline("commnet", RUN, f"--norm-messages False --stop-at {2 * BATCH}", updates=4) == 0
    config, checkpoint = json.loads((RUN / "config.json").read_text()), read_checkpoint(RUN)
    del config["settings"]["norm_messages"], checkpoint["settings"]["norm_messages"]
    (RUN / "config.json").write_text(json.dumps(config))
    torch.save(checkpoint, RUN / "checkpoint.pt")
    assert evaluate_matches("run --episodes 2")  # evaluation refuses a policy that does not act as the saved one did
    assert train_baseline("commnet", "warm", "--init-from run") == 1 and "--norm-messages False" in capsys.readouterr().err
    assert (
        train_baseline("commnet", RUN, updates=4) == 0
        and train_baseline("commnet", UNINTERRUPTED, "--norm-messages False", updates=4) == 0
    )
    assert_same_run(RUN, UNINTERRUPTED)
