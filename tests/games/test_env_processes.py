"""Simulators with process-global state, and with subprocesses of their own."""

import json
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from training_support import count_logged_updates, start_training_process, wait_until

from decentralised_ppo.common.signals import record_signals
from decentralised_ppo.errors import Interrupted, Stop
from decentralised_ppo.games import GameSpec, make_games
from decentralised_ppo.games.adapters import env_shard, env_wrapper, subprocess_vector_env
from decentralised_ppo.games.adapters.sync_vector_env import RenderedEnv
from decentralised_ppo.training import check_env

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="these tests read /proc")]


def make_spec(name, num_envs=2, **kwargs):
    return GameSpec(f"simulator_envs:{name}", kwargs, adapter_rules=2, num_envs=num_envs)


def collect_observations(envs, seeds, count):
    envs.reset(seeds)
    return torch.cat([envs.step(torch.zeros(len(seeds), 2, dtype=torch.long)).frames[0] for _ in range(count)], 1).tolist()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for_exit(pids):
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("shape", ["global", "class", "hidden", "refuses", "crashes"])
def test_instances_that_share_state_get_a_process_each(shape):
    with closing(make_games(make_spec("SharedSimulator", shape=shape))) as envs:
        for _ in range(2):  # the second reset needs new processes
            assert collect_observations(envs, [1, 2], 5) == [[1, 2, 3, 0, 1]] * 2
        assert envs.restore(envs.state())


def test_a_second_instance_that_blocks_is_detected(monkeypatch):
    monkeypatch.setattr(subprocess_vector_env, "MIN_PROBE_TIMEOUT_SECONDS", 0)
    with closing(make_games(make_spec("SharedSimulator", shape="blocks"))) as envs:
        assert collect_observations(envs, [1, 2], 2) == [[1, 2]] * 2


def test_state_in_compiled_code_is_detected():
    with closing(make_games(make_spec("LibcRandom"))) as pair, closing(make_games(make_spec("LibcRandom", 1))) as single:
        assert collect_observations(pair, [5, 6], 6)[0] == collect_observations(single, [5], 6)[0]


@pytest.mark.parametrize(("env_id", "kwargs"), [("simulator_envs:Clock", {}), ("rware:rware-tiny-2ag-v2", {"max_steps": 9})])
def test_independent_instances_share_a_process(env_id, kwargs):
    with closing(make_games(GameSpec(env_id, kwargs, adapter_rules=2, num_envs=2))) as envs:
        envs.reset([1, 2])
        assert len(envs.workers) == 1


def test_the_process_count_is_limited():
    with pytest.raises(Stop, match="lower --num-envs to 128"):
        make_games(make_spec("SharedSimulator", 129, shape="global"))


def test_a_shared_simulator_is_filmed_in_its_own_process():
    with closing(RenderedEnv(make_spec("SharedSimulator", shape="refuses"))) as env:
        assert collect_observations(env, [1], 5) == [[1, 2, 3, 0, 1]]
        assert env.render()[0, 0, 0] == 1 and env.last_image[0, 0, 0] == 4 and "SIMULATOR_OWNER" not in os.environ


@pytest.mark.parametrize("shape", ["restart", "multiprocessing", "close"])
def test_an_env_can_terminate_its_children_and_is_closed(shape, tmp_path):
    start_time = time.monotonic()
    with closing(make_games(make_spec("Subprocesses", shape=shape, directory=str(tmp_path)))) as envs:
        collect_observations(envs, [1, 2], 5)
        pids = os.listdir(tmp_path)
        assert len(pids) == 2 and all(map(is_running, pids)) and envs.restore(envs.state())
    assert not os.listdir(tmp_path) and time.monotonic() - start_time < 50, "a child lives for 60 seconds"


def test_a_signal_to_every_process_spares_the_worker_and_counts_as_an_interruption(tmp_path):
    with closing(make_games(make_spec("Subprocesses", 1, shape="close", directory=str(tmp_path)))) as envs, record_signals():
        envs.reset([1])
        for pid in (os.getpid(), envs.workers[0].pid):
            os.kill(pid, signal.SIGTERM)
        assert envs.step(torch.ones(1, 2, dtype=torch.long)).score.sum() == 2
        os.kill(simulator_pid := int(*os.listdir(tmp_path)), signal.SIGTERM)
        wait_for_exit([simulator_pid])
        with pytest.raises(Interrupted, match="its last checkpoint is kept"):
            envs.step(torch.ones(1, 2, dtype=torch.long))


@pytest.mark.parametrize("shape", ["never_stopped", "close_hangs"])
def test_no_simulator_outlives_a_close_that_does_not_stop_it(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(env_wrapper, "CLOSE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(env_shard, "SHORT_CLOSE_TIMEOUT_SECONDS", 0.1)
    with closing(make_games(make_spec("Subprocesses", shape=shape, directory=str(tmp_path)))) as envs:
        envs.reset([1, 2])
    pids = list(filter(str.isdigit, os.listdir(tmp_path)))
    assert len(pids) == 3 + 2, "the probe's instances, and the two for training"
    assert shape == "never_stopped" or all((tmp_path / f"closing_{pid}").exists() for pid in pids)
    wait_for_exit(pids)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.exhaustive), signal.SIGKILL])
def test_a_signal_to_the_process_group_closes_the_envs_and_saves_if_it_can(number, tmp_path):
    (pid_directory := tmp_path / "pids").mkdir()
    flags = f"--env-id simulator_envs:Subprocesses --env-kwargs shape=close directory={pid_directory} --threads 2"
    with start_training_process(tmp_path / "run", f"{flags} --no-cpu-graphs", updates=10_000) as trainer:
        wait_until(lambda: count_logged_updates(tmp_path / "run"), trainer)
        pids = os.listdir(pid_directory)
        os.killpg(trainer.pid, number)
        output = trainer.communicate()[0]
    wait_for_exit(pids)
    assert len(pids) == 4 and not os.listdir(pid_directory)
    if number != signal.SIGKILL:
        assert trainer.returncode == 128 + number and "Saved at timestep" in output
        assert json.loads((tmp_path / "run/config.json").read_text())["status"] == "interrupted"


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        ("simulator_envs:SharedSimulator --env-kwargs shape=refuses", 0, "one process for each environment"),
        ("simulator_envs:NestedActions --env-kwargs shape=hybrid --action-bins 5", 0, "3 heads of up to 5 each"),
        ("simulator_envs:Composite --composite-spaces team", 0, "info      health has a mean of 1.5"),
        ("simulator_envs:Composite", 1, "--composite-spaces"),
        ("simulator_envs:Undeclared --env-kwargs shape=more", 1, "agent c"),
        ("simulator_envs:Clock --env-kwargs shape=huge_reward", 1, "scale it down"),
        ("stag_hunt", 0, "info      optimal"),
    ],
)
def test_the_check_reports_what_training_will_do(arguments, status, phrase, capsys):
    assert check_env.main([*arguments.split(), "--seconds", "0.2"]) == status
    assert phrase in capsys.readouterr()[status]
