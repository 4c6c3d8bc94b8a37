"""The baselines in environments where an agent waits for its turn, or gets a reward after it has left."""

from pathlib import Path

import numpy as np
import pytest
import torch
from baseline_support import FAST_LEARNING_FLAGS, evaluate_matches, open_team, train_baseline
from case_selection import mark_exhaustive_except
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv
from toy_envs import Toy

from decentralised_ppo.baselines import FAMILIES


class LateReward(ParallelEnv):
    """`a` names a cue, then `b` names another, then `a` makes a move that does not matter, and only that step pays.

    Each gets half a point for each right answer, so the best team return is 2, and random play gets 2/3. `a` is paid after a
    wait, and `b` after it has left. The last thing that `a` sees is how many answers were right.
    """

    metadata = {"name": "late_reward"}
    possible_agents = ["a", "b"]
    action_space = Toy.action_space

    def observation_space(self, agent):
        return Box(0, 1, (6,), np.float32)

    def start_turn(self):
        self.mover, self.cue = "aba"[self.time], self.random.integers(3)
        return {self.mover: np.eye(6, dtype=np.float32)[self.cue if self.time < 2 else 3 + self.correct_count]}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.time, self.correct_count = ["a", "b"], 0, 0
        return self.start_turn(), {}

    def step(self, actions):
        self.correct_count += int(self.time < 2 and actions[self.mover] == self.cue)
        self.time += 1
        ended = {"a": self.time == 3, "b": self.time >= 2}
        self.agents = [agent for agent in self.agents if not ended[agent]]
        rewards = dict.fromkeys("ab", self.correct_count / 2 * (self.time == 3))
        return self.start_turn() if self.agents else {}, rewards, ended, {}, {}


ENV_FLAGS = "--env-id test_baselines_turns:LateReward"


def test_a_waiting_agent_has_no_choice_and_sees_its_last_move():
    with open_team("ppo", f"{ENV_FLAGS} --agent-indicator False --num-steps 6") as team:
        steps = team.rollout()[0]
    seen, waits, held = steps.obs[:, 0].split([6, 1, 3], -1)  # one environment: [T, A, ...]
    actions = torch.eye(3)[steps.actions[:, 0]]
    assert waits[..., 0].tolist() == [[0, 1], [1, 0], [0, 1]] * 2
    assert steps.masks[:, 0].sum(-1).tolist() == [[3, 1], [1, 3], [3, 1]] * 2
    assert steps.keep[:, 0].tolist() == [[1, 1], [1, 1], [0, 0]] * 2 and steps.present.all()
    for t, agent_index in ((1, 0), (2, 1), (4, 0), (5, 1)):
        assert seen[t, agent_index].any() and torch.equal(seen[t, agent_index], seen[t - 1, agent_index])
        assert torch.equal(held[t, agent_index], actions[t - 1, agent_index])
    assert not seen[3, 1].any() and not held[3].any() and not held[2, 0].any()  # before its first move, and once it moves
    assert torch.equal(steps.next_obs[:2], steps.obs[1:3])


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", mark_exhaustive_except(FAMILIES, "qmix"))
def test_each_learns_from_a_reward_after_a_wait_or_after_leaving(algorithm, full_random_play):
    # Rollouts of 5 steps separate many answers from their rewards. DQN has 300 gradient steps, so its target must follow fast.
    flags = {"qmix": "", "dqn": "--num-steps 5 --tau 0.1"}.get(algorithm, "--num-steps 5")
    assert train_baseline(algorithm, "run", f"{ENV_FLAGS} {FAST_LEARNING_FLAGS[algorithm]} {flags} --total-timesteps 6000") == 0
    assert evaluate_matches("run --actions greedy")[0, 0]["team_return"]["mean"] == 2
    assert np.loadtxt(Path("run/episodes.csv"), delimiter=",", skiprows=1)[:48, 2:4].sum(1).mean() < 1
