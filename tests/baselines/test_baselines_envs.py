"""The `lee_` environments, against the PettingZoo environments that they wrap."""

import numpy as np
import pytest
import torch
from case_selection import mark_exhaustive_except
from env_support import make_atari
from training_support import train

from decentralised_ppo.games import GameSpec, lee_atari, make_games
from decentralised_ppo.games.provenance import compute_env_hash
from decentralised_ppo.games.registry import find_env
from decentralised_ppo.storage.run_config import read_config


@pytest.mark.parametrize("communicates, expected", [(False, -35.4), (True, -18)])
def test_simple_reference_returns_with_and_without_communication(communicates, expected):
    """Scripted agents move to the landmark that their partner names, or to the centroid of the three."""
    env, total = make_games(GameSpec("lee_simple_reference", num_envs=2000)), 0
    step = env.reset(list(range(2000)))
    for _ in range(25):
        observations = np.stack(step.frames, 1)
        messages = observations[..., 11:14] * communicates
        weights = messages + (1 - messages.sum(-1, keepdims=True)) / 3
        direction = (weights[..., None] * observations[..., 2:8].reshape(-1, 2, 3, 2)).sum(2) - 0.4 * observations[
            ..., :2
        ]  # corrected for its velocity
        actions = np.stack(
            [np.full(direction.shape[:2], 0.1), -direction[..., 0], direction[..., 0], -direction[..., 1], direction[..., 1]],
            -1,
        ).argmax(-1)
        step = env.step(torch.from_numpy(5 * observations[..., 8:11].argmax(-1) + actions))
        total += step.score.sum(1).mean()
    assert total == pytest.approx(expected, abs=0.5)


def run_reference_episode(name, noop_count, actions):
    """Step PettingZoo's environment by frames. Return each step's last RAM, and each frame's rewards [steps, 4, 2]."""
    env = make_atari(name, obs_type="ram")
    env.reset()
    frames = [env.step(dict(zip(env.agents, pair))) for pair in [(0, 0)] * noop_count + actions.repeat(4, 0).tolist()]
    rewards = np.array([list(frame[1].values()) for frame in frames[noop_count:]]).reshape(-1, 4, 2)
    return np.array([frame[0]["first_0"] for frame in frames[noop_count - 1 :: 4]]), rewards


def run_episode(env, actions, seed=None):
    observations, rewards = [env.reset(seed=seed)[0]["first_0"]], []
    for pair in actions:
        by_agent, reward, terminated, truncated, _ = env.step(dict(zip(env.agents, pair)))
        observations.append(by_agent["second_0"]), rewards.append(list(reward.values()))
    assert not env.agents and all(truncated.values()) and not any(terminated.values())
    return np.rint(255 * np.array(observations)), np.array(rewards)


ACTIONS = np.random.default_rng(0).integers(6, size=(200, 2))


@pytest.mark.slow
def test_pong_matches_pettingzoo_after_60_frames_for_200_steps_of_4():
    expected, frames = run_reference_episode("pong", 60, ACTIONS)
    env = lee_atari.Pong(sticky=0)
    for _ in range(2):  # the second episode starts from the cached state, after other steps
        observations, rewards = run_episode(env, ACTIONS)
        assert (observations == expected).all() and (rewards == frames.sum(1)).all() and rewards.any()


@pytest.mark.slow
def test_space_invaders_rewards_only_kills_individually_or_as_a_team():
    expected, frames = run_reference_episode("space_invaders", 130, ACTIONS)
    kills = np.where(frames == 200, 0, frames).any(1)
    assert (frames == 200).any() and kills.any(0).all() and frames.max() == 200
    for reward, expected_rewards in (("individual", kills), ("team", kills | kills[:, ::-1])):
        observations, rewards = run_episode(lee_atari.SpaceInvaders(sticky=0, reward=reward), ACTIONS)
        assert (observations == expected).all() and (rewards == expected_rewards).all()


def test_a_kill_in_the_frame_of_a_partners_loss_still_counts():
    assert lee_atari.SpaceInvaders(reward="individual").compute_rewards(np.array([[215, 0], [0, 200]])).tolist() == [15, 0]


@pytest.mark.slow
def test_actions_stick_independently_with_probability_a_quarter(monkeypatch):
    env, ale_actions = lee_atari.Pong(), []
    act = env.ale.act
    monkeypatch.setattr(env.ale, "act", lambda actions: (ale_actions.append(actions), act(actions))[1])
    actions = np.tile([[2, 2], [3, 3]], (100, 1))
    first, again, other = (run_episode(env, actions, seed)[0] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()
    repeated = np.array(ale_actions[800:]).reshape(400, 4, 2) != env.action_mapping[np.tile(actions, (2, 1))][:, None]
    assert repeated.mean((0, 2))[:2] == pytest.approx([1 / 4, 1 / 16], abs=0.04)  # a frame can stick only after one that stuck
    assert repeated[:, 0].all(1).mean() == pytest.approx(1 / 16, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_arguments, agent_count",
    mark_exhaustive_except([("simple_tag", 4), ("space_invaders --env-kwargs reward=individual", 2), ("pong", 2)], ("pong", 2)),
)
def test_the_ram_script_trains_on_them(env_arguments, agent_count, tmp_path):
    assert train(tmp_path, f"--env-id lee_{env_arguments} --num-envs 1", updates=1) == 0
    assert len(read_config(tmp_path)["agents"]) == agent_count


@pytest.mark.parametrize("env_id", ["lee_pong", "lee_space_invaders", "lee_simple_reference", "lee_simple_tag"])
def test_each_name_is_canonical_and_has_no_source_hash(env_id):
    assert find_env(env_id.upper().replace("_", "-"))[0] == env_id and compute_env_hash(env_id) is None
    assert find_env(f"my_package:space/{env_id}")[0] == f"my_package:space/{env_id}"
