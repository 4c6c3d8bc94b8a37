"""A failure of the tracker, the terminal or a memory allocation loses no training, and prints no traceback."""

import os
import shlex
import signal
import sys
import threading
from unittest.mock import Mock

import pytest
import torch
import training_support
from forked_process import limit_address_space
from training_support import (
    BATCH,
    count_logged_updates,
    ram,
    read_error_line,
    read_run_config,
    signal_during,
    start_training_process,
    train,
    train_until,
    wait_until,
)

from decentralised_ppo.training import tracking


def read_status(run_directory):
    return read_run_config(run_directory)["status"]


def read_saved_update(run_directory):
    return torch.load(run_directory / "checkpoint.pt")["update"]


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", fake := Mock(__spec__=Mock()))
    return fake


@pytest.mark.parametrize("call", ["init", "log", "finish"])
@pytest.mark.slow
def test_a_tracker_failure_does_not_affect_training(call, wandb, tmp_path, capsys):
    getattr(wandb if call == "init" else wandb.init.return_value, call).side_effect = BrokenPipeError("its service died")
    assert train(tmp_path, "--track", 3) == 0 and read_status(tmp_path) == "finished" and read_saved_update(tmp_path) == 3
    assert "Weights & Biases failed (BrokenPipeError: its service died)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_blocked_tracker_does_not_delay_the_checkpoint(wandb, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "SIGNAL_TIMEOUT_SECONDS", 0.01)
    release = threading.Event()
    wandb.init.return_value.log.side_effect = lambda _: release.wait(60)
    train_until(3, tmp_path, "--track")
    assert wandb.init.return_value.log.call_count == 1
    assert read_saved_update(tmp_path) == 3
    assert read_status(tmp_path) == "interrupted"
    release.set()


@pytest.mark.slow
def test_the_tracker_uses_a_step_metric_that_can_repeat(wandb, tmp_path):
    assert train(tmp_path, "--track") == 0
    run = wandb.init.return_value
    run.define_metric.assert_called_once_with("*", step_metric="global_step")
    assert [(call.args[0]["global_step"], call.kwargs) for call in run.log.call_args_list] == [(BATCH, {}), (2 * BATCH, {})]


@pytest.mark.slow
def test_the_real_tracker_mirrors_a_run_and_a_signal_to_the_group_saves_it(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    monkeypatch.setattr(training_support, "ENV", training_support.ENV | offline)
    process = start_training_process(run := tmp_path / "run", "--track --wandb-project-name my-project --no-cpu-graphs", 10**6)
    expected = (b"my-project", b"charts/episodic_return-player0", b"reco_neg")
    wait_until(
        lambda: any(all(text in path.read_bytes() for text in expected) for path in run.glob("wandb/offline-*/*.wandb")),
        process,
    )
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM, output
    assert read_saved_update(run) == count_logged_updates(run) and read_status(run) == "interrupted"


@pytest.mark.slow
def test_sighup_with_a_closed_stdout_saves_the_run(tmp_path):
    process = start_training_process(tmp_path, updates=10**6)
    wait_until(lambda: count_logged_updates(tmp_path) > 1, process)
    process.stdout.close()
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 128 + signal.SIGHUP
    assert read_saved_update(tmp_path) == count_logged_updates(tmp_path) and read_status(tmp_path) == "interrupted"


@pytest.mark.slow
def test_sighup_is_ignored_under_nohup(tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signal_during(1, signal.SIGHUP):
            assert train(tmp_path) == 0 and count_logged_updates(tmp_path) == 2
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.slow
def test_exceeding_the_memory_limit_names_the_flags(tmp_path):
    flags = "--num-envs 4096 --num-steps 256 --frame-stack 64 --total-timesteps 2e6"
    process = start_training_process(tmp_path / "run", flags, preexec_fn=limit_address_space)
    (line,) = process.communicate()[0].splitlines()
    assert process.returncode == 1 and line.startswith("error: ran out of memory") and "--num-envs (4,096)" in line


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "the GPU's memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "the GPU's memory"),
        (MemoryError(), "ran out of memory"),
    ],
)
def test_running_out_of_memory_in_an_update_marks_the_run(error, expected_message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ram.Agent, "train_minibatch", lambda *_: Mock(side_effect=error)())
    assert train(tmp_path) == 1
    assert expected_message in (line := read_error_line(capsys))
    assert "raise --num-minibatches (2)" in line
    assert read_status(tmp_path) == "failed"


@pytest.mark.slow
def test_printed_commands_can_be_pasted(tmp_path, capsys):
    run = tmp_path / "my run's $HOME"
    train_until(1, run, updates=3)
    assert train(run, f"--stop-at {2 * BATCH}", 3) == train(run, updates=3) == 0
    pasted = [
        line.rpartition(flag)[2]
        for line in capsys.readouterr().out.splitlines()
        for flag in ("--run-dir ", "--logdir ")
        if flag in line
    ]
    assert [shlex.split(each) for each in pasted] == [[str(run)]] * 3
