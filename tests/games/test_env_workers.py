"""An environment that hangs or is slow in its worker process."""

import json
import multiprocessing
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from training_support import open_envs, read_error_line, start_training_process, train, wait_until

from decentralised_ppo.common.signals import record_signals
from decentralised_ppo.games.adapters import worker_process

pytestmark = pytest.mark.slow


def format_hanging_flags(directory, after, seconds):
    return f"--env-id user_envs:Hanging --env-kwargs directory={directory} after={after} seconds={seconds} --threads 1"


def test_after_a_signal_a_hung_env_is_named_and_the_last_checkpoint_is_kept(tmp_path, monkeypatch, capsys):
    (pid_directory := tmp_path / "pids").mkdir()
    monkeypatch.setattr(worker_process, "SHUTDOWN_TIMEOUT_SECONDS", 0.5)
    is_stop_requested = worker_process.is_stop_requested

    def signal_once_it_hangs():
        if any(pid_directory.iterdir()) and not is_stop_requested():
            signal.raise_signal(signal.SIGTERM)
        return is_stop_requested()

    monkeypatch.setattr(worker_process, "is_stop_requested", signal_once_it_hangs)
    assert (
        train(tmp_path / "run", f"{format_hanging_flags(pid_directory, 40, 600)} --checkpoint-seconds 0")
        == 128 + signal.SIGTERM
    )
    assert "--env-id user_envs:Hanging has not finished a step" in read_error_line(capsys)
    assert json.loads((tmp_path / "run/config.json").read_text())["status"] == "interrupted"
    assert torch.load(tmp_path / "run/checkpoint.pt")["update"] == 1 and not multiprocessing.active_children()


def test_the_shutdown_timeout_restarts_at_each_env_step(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_process, "SHUTDOWN_TIMEOUT_SECONDS", 1.0)
    with open_envs(f"{format_hanging_flags(tmp_path, 0, 0.1)} --num-envs 16") as envs, record_signals():
        envs.reset(list(range(1, 17)))
        signal.raise_signal(signal.SIGTERM)
        assert envs.step(torch.ones(16, 2, dtype=torch.long)).score.sum() == 32


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process that its parent has died")
def test_a_hung_worker_ends_with_a_trainer_that_is_killed(tmp_path):
    (pid_directory := tmp_path / "pids").mkdir()
    with start_training_process(tmp_path / "run", format_hanging_flags(pid_directory, 3, 60)) as trainer:
        wait_until(lambda: any(pid_directory.iterdir()), trainer)
        (worker,) = (pid_file.name for pid_file in pid_directory.iterdir())
        assert is_running(worker)
        trainer.kill()
    deadline = time.monotonic() + 10
    while is_running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.01)
