"""Helpers that train and evaluate the baselines, and environments whose optimal return is known."""

import importlib
import json
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from toy_envs import Toy

from decentralised_ppo.baselines import FAMILY_BY_ALGORITHM
from decentralised_ppo.evaluation.cli import main as evaluate
from decentralised_ppo.games import make_games
from decentralised_ppo.storage.run_directory import read_checkpoint
from decentralised_ppo.training import Hardware

ALGORITHMS = list(FAMILY_BY_ALGORITHM)
SMALL_FLAGS = {
    "mappo": "--num-steps 10 --bptt-steps 5 --update-epochs 2 --num-minibatches 2",
    "dqn": "--hidden-sizes 32 32 --minibatch-size 32 --learning-starts 40 --train-every 20",
    "qmix": "--minibatch-size 8 --learning-starts 40 --train-every 20 --target-every 3",
    "coma": "--num-minibatches 2 --target-every 3",
    "maddpg": "--minibatch-size 32 --learning-starts 40 --train-every 20",
}
BATCH = 4 * 10
FAST_LEARNING_FLAGS = {  # for a run of a few thousand timesteps
    "mappo": "--num-envs 16 --update-epochs 4 --num-minibatches 1 --learning-rate 3e-3",
    "dqn": "--num-envs 16 --epsilon-decay 0.999",
    "qmix": "--num-envs 16 --num-steps 6 --minibatch-size 32 --epsilon-timesteps 2000 --target-every 10 --learning-rate 2e-3",
    "coma": "--num-envs 16 --num-steps 6 --num-minibatches 4 --epsilon-timesteps 2000 --learning-rate 1e-3",
    "maddpg": "--num-envs 16 --minibatch-size 64 --tau 0.1 --learning-starts 500",
}


class Cues(Toy):
    """Each agent sees one of three cues. A step later both get 0.5 for each action that was the correct cue.

    So the best team return is 2, random play gets 2/3, and the reward is delayed by a step. With `wait`, blank steps
    come between the cue and the answer, which needs memory. With `swap`, the partner's cue counts, which needs a message.
    """

    def __init__(self, wait=0, swap=False):
        super().__init__(length=wait + 2)
        self.wait, self.swap = wait, swap

    def observation_space(self, agent):
        return Box(0, 1, (6,), np.float32)

    def reset(self, seed=None, options=None):
        self.cues, self.correct_count = {}, 0
        return super().reset(seed)

    def observe(self, agent):
        if not self.time:
            self.cues[agent] = self.random.integers(3)
        shown = self.cues[agent] if not self.time else 3 + self.correct_count
        return np.eye(6, dtype=np.float32)[shown] * (not 0 < self.time <= self.wait)

    def reward(self, agent, action):
        if self.time == self.wait:
            self.correct_count += action == self.cues[{"a": "b", "b": "a"}[agent] if self.swap else agent]
        return self.correct_count / 2 * (self.time > self.wait)

    def leaves(self, agent):
        return self.time == self.length


class Duel(Toy):
    """The higher action takes the difference from the lower."""

    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, {"a": actions["a"] - actions["b"], "b": actions["b"] - actions["a"]}, *rest


class Relay(Toy):
    """The agents are rewarded on alternate steps."""

    def reward(self, agent, action):
        return float(self.time % 2 == (agent == "a"))


def import_family(algorithm):
    return importlib.import_module(f"decentralised_ppo.baselines.{FAMILY_BY_ALGORITHM[algorithm]}")


def make_argv(algorithm, flags="", device="--no-cuda"):
    common = f"--algorithm {algorithm} {device} --precision float32 --num-envs 4 --num-steps 10"
    return f"{common} {SMALL_FLAGS[FAMILY_BY_ALGORITHM[algorithm]]} {flags}".split()


@contextmanager
def open_team(algorithm, flags="", device="--no-cuda"):
    args = import_family(algorithm).parse_args(make_argv(algorithm, flags, device))
    hardware = Hardware(args)
    with closing(make_games(args.game_spec(hardware.device))) as envs:
        yield import_family(algorithm).Team(args, envs, hardware)


def train_baseline(algorithm, run_directory, flags="", updates=3, device="--no-cuda"):
    return import_family(algorithm).main(
        [*make_argv(algorithm, f"--total-timesteps {updates * BATCH} {flags}", device), "--run-dir", str(run_directory)]
    )


def read_networks(run_directory):
    return read_checkpoint(run_directory)["networks"]


def evaluate_matches(flags):
    """Evaluate into the current directory, and return each match by its lineup."""
    assert evaluate([*flags.split(), "--out", "evaluation.json"]) == 0
    matches = json.loads(Path("evaluation.json").read_text())["matches"]
    return {tuple(match["seats"]): match for match in matches}
