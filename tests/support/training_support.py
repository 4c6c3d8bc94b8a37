"""Ways to run the training scripts that many tests share."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
from forked_process import ForkedPopen

import ppo_decentralised_pixel as pixel
import ppo_decentralised_ram as ram
from decentralised_ppo.games import make_games
from decentralised_ppo.training import Hardware, Run
from decentralised_ppo.training.logs import EpisodeStatistics

ROOT = Path(__file__).resolve().parents[2]
SMALL = "--no-cuda --recipe source --num-envs 4 --num-steps 32 --bptt-steps 8 --num-minibatches 2 --update-epochs 2"
SMALL += " --actor-size 24 --critic-size 16 --precision float32"
BATCH = 4 * 32
ENV = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests/support")])}
FIVE_ENVS = [(ram, "simple_spread"), (ram, "space_invaders"), (ram, "pong"), (ram, "boxing"), (pixel, "cooperative_pong")]


def make_argv(flags, *more):
    return [*SMALL.split(), *flags.split(), *map(str, more)]


@contextmanager
def open_envs(flags, script=ram):
    with closing(make_games(script.parse_args(make_argv(flags)).game_spec())) as envs:
        yield envs


@contextmanager
def open_team(flags="", script=ram):
    args = script.parse_args(make_argv(f"--no-cpu-graphs {flags}"))  # a recording takes longer than a few updates do
    hardware = Hardware(args)
    with closing(make_games(args.game_spec(hardware.device))) as envs:
        team = script.Team(args, envs, hardware)
        team.episode_statistics = EpisodeStatistics(args.num_envs, len(team.agents))
        yield team


def add_biases(agents):
    """With no bias, black pixels sit on the ReLU's kink, where rounding decides the gradient."""
    for parameter in (each for agent in agents for each in agent.parameters if each.dim() == 1):
        parameter.data += 0.01


def collect_episodes(team):
    """A rollout's episodes."""
    return team.episode_statistics.add(0, team.collect_rollout())


def collect_advantages(team):
    """A rollout with its advantages, and no update."""
    episodes = collect_episodes(team)
    for agent in team.agents:
        agent.estimate_advantages()
    return episodes


def train(run_directory, flags="", updates=2, script=ram):
    """Runs a script's `main` in this process, and returns its exit status."""
    return script.main(make_argv(f"--total-timesteps {updates * BATCH} {flags}", "--run-dir", run_directory))


@contextmanager
def signal_during(update, number=signal.SIGTERM):
    """Sends this process a signal during that update of any run, counted from 1."""
    log = Run.log

    def signal_and_log(run, *arguments):
        if run.update + 1 == update:
            signal.raise_signal(number)
        return log(run, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "log", signal_and_log)
        yield


def train_until(stop, run_directory, flags="", updates=6, script=ram):
    """Trains in this process, and sends it SIGTERM during update number `stop`."""
    with signal_during(stop):
        assert train(run_directory, flags, updates, script) == 128 + signal.SIGTERM


def start_training_process(run_directory, flags="", updates=2, script=ram, **options):
    """Starts a script as a user would, in a process group of its own."""
    command = [
        sys.executable,
        script.__file__,
        *make_argv(f"--total-timesteps {updates * BATCH} {flags}", "--run-dir", run_directory),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return ForkedPopen(command, env=ENV, text=True, start_new_session=True, **pipes, **options)


def read_run_config(run_directory):
    return json.loads((run_directory / "config.json").read_text())


def count_logged_updates(run_directory):
    path = run_directory / "updates.csv"
    return path.read_bytes().count(b"\n") - 1 if path.exists() else 0


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None or condition(), process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def read_weights(run_directory):
    agents = torch.load(run_directory / "checkpoint.pt", weights_only=True)["agents"]
    return torch.cat([value.flatten() for agent in agents for net in ("actor", "critic") for value in agent[net].values()])


def is_same_run(first, second):
    episodes = [(run_directory / "episodes.csv").read_bytes() for run_directory in (first, second)]
    return torch.equal(read_weights(first), read_weights(second)) and episodes[0] == episodes[1]


def read_error_line(capsys):
    """What a refused command printed, which must be one line."""
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 1 and lines[0].startswith("error: "), lines
    return lines[0]
