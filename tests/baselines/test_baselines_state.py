"""What the baselines take from a step besides observations and scores: the global state and the shaped reward."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from baseline_support import BATCH, evaluate_matches, open_team, read_networks, train_baseline
from gymnasium.spaces import Box
from toy_envs import Toy
from training_support import read_error_line

from decentralised_ppo.games.particles.vector_env import NumPyParticleEnv
from decentralised_ppo.storage.run_config import read_config

pytestmark = pytest.mark.slow
CLOCK = "--env-id test_baselines_state:Clock"
RUN = Path("run")


class Clock(Toy):
    """The global state is the episode's step count, which no agent observes, and a constant."""

    state_space = Box(0, 9, (2,), np.float32)

    def state(self):
        return np.array([self.time, 7], np.float32)


@pytest.mark.parametrize(
    "algorithm, network_name", [("mappo", "critic"), ("qmix", "mixer"), ("coma", "critic"), ("maddpg", "critic")]
)
def test_the_critic_reads_the_state_and_bootstraps_from_the_final_one(algorithm, network_name):
    states_by_network = {network_name: [], "target": []}
    with open_team(algorithm, CLOCK) as team:
        steps = team.rollout()[0]
    for name, states in states_by_network.items():
        for module in team.networks[name].modules() if name in team.networks else ():
            if type(module).__name__ == "MLP":
                module.register_forward_pre_hook(lambda _, inputs, states=states: states.append(inputs[0][..., -2:]))
    assert steps.global_state[:, 0, 0].tolist() == [[time, 7] for time in range(5)] * 2
    assert steps.next_global_state[:, 0, 0].tolist() == [[time, 7] for time in range(1, 6)] * 2
    team.learn(steps)
    times = [{int(time) for x in states for time in x[x[..., 1] == 7][:, 0]} for states in states_by_network.values()]
    assert times[0] >= {0, 1, 2, 3, 4} and 5 in times[0 if algorithm == "mappo" else 1]
    assert team.args.global_state is True and steps.obs.shape[-1] < 13  # the policy's input has no state


def test_standardise_obs_covers_the_state():
    with open_team("mappo", f"{CLOCK} --standardise-obs True") as team:
        states = team.rollout()[0].global_state[:5, 0, 0]
    assert states.T.tolist() == [pytest.approx((np.arange(5) - 2) / 2**0.5, rel=0.01), [0] * 5]


def test_a_run_with_the_state_resumes_exactly_and_evaluates(capsys):
    assert train_baseline("maddpg", RUN, f"{CLOCK} --stop-at {2 * BATCH}") == 0
    assert train_baseline("maddpg", RUN, CLOCK) == 0 and train_baseline("maddpg", "whole", CLOCK) == 0
    torch.testing.assert_close(read_networks(RUN), read_networks(Path("whole")), rtol=0, atol=0)
    assert evaluate_matches("run --episodes 2")[0, 0]["length"]["mean"] == 5
    assert train_baseline("maddpg", "warm", f"{CLOCK} --global-state False --init-from run") == 1
    assert "--global-state True; pass that too" in read_error_line(capsys)


def test_a_run_that_began_without_the_state_keeps_to_that():
    assert train_baseline("mappo", RUN, f"{CLOCK} --global-state False --stop-at {BATCH}") == 0
    assert train_baseline("mappo", RUN, CLOCK) == 0 and train_baseline("mappo", "stateless", "--env-id toy_envs") == 0
    torch.testing.assert_close(read_networks(RUN), read_networks(Path("stateless")), rtol=0, atol=0)
    assert [read_config(path)["settings"]["global_state"] for path in (RUN, Path("stateless"))] == [False, False]


@pytest.mark.parametrize(
    "algorithm, flags, message", [("dqn", CLOCK, "DQN has neither"), ("mappo", "--env-id toy_envs", "toy_envs has none")]
)
def test_global_state_is_refused_where_it_cannot_apply(algorithm, flags, message, capsys):
    assert train_baseline(algorithm, RUN, f"{flags} --global-state True") == 1
    assert message in read_error_line(capsys) and not RUN.exists()


def test_the_shaped_reward_is_learned_from_unclipped_and_is_not_in_the_score(monkeypatch):
    step, shaping = NumPyParticleEnv.step, torch.tensor([3.0, 5]).expand(4, 2)
    monkeypatch.setattr(NumPyParticleEnv, "step", lambda *arguments: step(*arguments)._replace(shaping=shaping))
    with open_team("ppo", "--clip-rewards True") as team:
        steps, outcomes = team.rollout()
    assert torch.equal(steps.rewards, outcomes.scores.clamp(-1, 1) + shaping)
    assert train_baseline("ppo", RUN) == 0
    episode = next(csv.DictReader((RUN / "episodes.csv").read_text().splitlines()))
    differences = [float(episode[f"return_agent_{index}"]) - float(episode[f"score_agent_{index}"]) for index in range(2)]
    assert differences == pytest.approx([25 * 3, 25 * 5], abs=0.01)
