"""The batched Foraging, against the library's own steps under the adapter."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from decentralised_ppo.games import GameSpec, foraging, make_games
from decentralised_ppo.games.adapters.subprocess_vector_env import SubprocessVectorEnv
from decentralised_ppo.games.adapters.sync_vector_env import SyncVectorEnv

SEEDS = [3, 1000, 2**31 - 1, 77]
SPEC = GameSpec("lbforaging:Foraging-8x8-7p-4f-v3", adapter_rules=2, num_envs=len(SEEDS))


def sample_actions(step_count, agent_count):
    """Half of the actions are loads, so that teams eat food too."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(10, (step_count, len(SEEDS), agent_count), generator=generator).clamp(max=foraging.LOAD_ACTION)


@pytest.mark.parametrize("variant", ["10x10-3p-3f", "5x5-9p-4f", "5x5-6p-2f-coop", "2s-8x8-7p-4f"])
def test_steps_equal_the_librarys(variant):
    spec = replace(SPEC, env_id=f"lbforaging:Foraging-{variant}-v3", with_state=True)
    with closing(make_games(spec)) as envs, closing(SyncVectorEnv(spec)) as library:
        assert isinstance(envs, foraging.Foraging)
        actual, expected, rewards = envs.reset(SEEDS), library.reset(SEEDS), []
        assert (envs.seats(actual), envs.take_turns) == (library.seats(expected), library.take_turns)
        for actions in sample_actions(160, len(envs.agents)):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            actual, expected = envs.step(actions), library.step(actions)
            rewards.append(expected.score)
    assert ((torch.stack(rewards) > 0).sum(-1) > (variant != "10x10-3p-3f")).any()  # several agents ate in one step


@pytest.mark.parametrize("make_original", [make_games, SyncVectorEnv])
def test_a_restored_state_continues_exactly(make_original):
    original, restored, actions = make_original(SPEC), make_games(SPEC), sample_actions(140, 7)
    original.reset(SEEDS)
    for step_actions in actions[:70]:
        original.step(step_actions)
    assert restored.restore(original.state())
    for step_actions in actions[70:]:
        torch.testing.assert_close(restored.step(step_actions), original.step(step_actions), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [{"env_kwargs": {"penalty": 0.1}}, {"frame_skip": 2}, {"adapter_rules": 1}, {"composite_spaces": "single"}],
    ids=str,
)
def test_other_settings_use_the_library(change):
    assert foraging.make_foraging_env(replace(SPEC, **change)) is None


def test_an_edited_library_takes_its_own_steps(monkeypatch):
    monkeypatch.setattr(foraging, "SOURCE_HASH", "0" * 16)
    with closing(make_games(SPEC)) as envs:
        assert isinstance(envs, SubprocessVectorEnv)
