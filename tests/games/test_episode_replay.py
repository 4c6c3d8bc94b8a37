"""A seed reproduces its episodes, and a replay restores an environment's state."""

import json
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from case_selection import mark_exhaustive
from env_support import save_and_load
from training_support import is_same_run, train, train_until

from decentralised_ppo.games import GameSpec, game_seeds, make_games
from decentralised_ppo.games.adapters import episode_replay
from decentralised_ppo.games.adapters.sync_vector_env import SyncVectorEnv

FORAGING = "lbforaging:Foraging-5x5-4p-1f-v3"


def take_random_steps(envs, step, count):
    """Take `count` random steps. Return the last one, and all their values concatenated: [N, values]."""
    generator, values = torch.Generator().manual_seed(0), [step.keep]
    for _ in range(count):
        step = envs.step(
            torch.stack([(torch.rand(mask.shape, generator=generator) + mask).argmax(1) for mask in step.masks], 1)
        )
        values += [*step.frames, step.score, step.present, step.keep]
        values += (
            []
            if step.cut is None
            else [step.cut, *(last * step.cut[:, [agent_index]] for agent_index, last in enumerate(step.last_frames))]
        )
    return step, torch.cat(values, 1)


def check_resume(spec, count):
    """Whether `restore` succeeds in new environments. If so, assert that they continue as the originals do."""
    with closing(SyncVectorEnv(spec)) as first, closing(SyncVectorEnv(spec)) as second:
        step, _ = take_random_steps(first, first.reset(game_seeds(1, spec.num_envs)), count)
        if not second.restore(save_and_load(first.state())):
            return False
        assert torch.equal(take_random_steps(first, step, 30)[1], take_random_steps(second, step, 30)[1])
        assert first.restore(save_and_load(second.state())), "and they can be saved again"
        return True


@pytest.mark.slow
@pytest.mark.parametrize("source", ["numpy", "python", "torch"])
def test_global_generators_follow_each_env_seed_with_any_worker_count(source):
    def collect_values(threads, seeds):
        with closing(make_games(GameSpec("user_envs:Dice", {"source": source}, 1, 2, num_envs=4, threads=threads))) as envs:
            return take_random_steps(envs, envs.reset(seeds), 16)[1]

    one_worker, two_workers, other = (
        collect_values(1, [1, 2, 3, 4]),
        collect_values(2, [1, 2, 3, 4]),
        collect_values(2, [5, 6, 7, 8]),
    )
    assert torch.equal(one_worker, two_workers)
    assert all(len(column.unique()) == 8 for column in torch.cat([one_worker, other]).T[2:5]), (
        "no two environments draw the same numbers"
    )
    assert len(one_worker[0].unique()) > 16 * 4, "and no two steps"


def test_a_sync_vector_env_preserves_the_global_generators():
    def draw_numbers(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draw_numbers(lambda: None) == draw_numbers(lambda: check_resume(GameSpec("user_envs:Dice", adapter_rules=2), 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "kwargs", "rules", "count"),
    [
        ("toy_envs:Ragged", {}, 2, 0),
        ("toy_envs:Ragged", {}, 2, 14),
        ("toy_envs:Ragged", {}, 2, 17),
        ("toy_envs:Ragged", {}, 1, 17),
        ("user_envs:Dice", {"source": "python"}, 2, 17),
        ("user_envs:Relay", {}, 2, 13),
        ("leduc_holdem", {}, 2, 20),
        ("rware:rware-tiny-2ag-v2", {"max_steps": 12}, 2, 30),
        ("simple_crypto", {"max_cycles": 6}, 1, 20),
        *mark_exhaustive(("collect_treasure", {"max_cycles": 6}, 1, 20), ("lee_pong", {"max_steps": 9}, 1, 20)),
    ],
)
def test_a_replay_restores_the_state(env_id, kwargs, rules, count):
    assert check_resume(GameSpec(env_id, kwargs, adapter_rules=rules, num_envs=2), count)


@pytest.mark.slow
def test_a_reset_that_depends_on_the_last_episode_needs_warm_up_episodes(monkeypatch):
    spec = GameSpec(FORAGING, {"max_episode_steps": 4}, adapter_rules=2, num_envs=8)
    assert check_resume(spec, 50)
    monkeypatch.setattr(episode_replay, "AttributeTracker", lambda *_: None)  # as if compiled code held the state
    assert check_resume(spec, 50)
    monkeypatch.setattr(episode_replay, "MAX_WARM_UP_STEPS", 0)
    assert not check_resume(spec, 50)


def test_restore_fails_for_a_nondeterministic_env():
    assert not check_resume(GameSpec("user_envs:Dice", {"source": "system"}, adapter_rules=2), 3)


def test_restore_fails_if_only_the_rewards_differ():
    spec = GameSpec("user_envs:Scripted", {"steps": [{}, {"rewards": {"a": 1}}, {}]}, adapter_rules=2)
    with (
        closing(SyncVectorEnv(spec)) as first,
        closing(SyncVectorEnv(replace(spec, env_kwargs={"steps": [{}, {}, {}]}))) as edited,
    ):
        take_random_steps(first, first.reset([1]), 2)
        assert first.restore(first.state()) and not edited.restore(first.state())


@pytest.mark.slow
def test_the_state_does_not_grow_with_the_run(monkeypatch):
    monkeypatch.setattr(episode_replay, "STEP_TIME_PER_ANCHOR_TIME", 0)
    with closing(SyncVectorEnv(GameSpec("toy_envs", adapter_rules=2))) as envs:
        take_random_steps(envs, envs.reset([1]), 502)
        assert len(envs.state()[0]["actions"]) == 8 * 5 + 2
    monkeypatch.setattr(episode_replay, "MAX_REPLAY_STEPS", 20)
    monkeypatch.setattr(episode_replay, "MAX_WARM_UP_STEPS", 10)
    with closing(SyncVectorEnv(GameSpec("toy_envs", {"length": 25}, adapter_rules=2))) as envs:
        step, _ = take_random_steps(envs, envs.reset([1]), 20)
        assert envs.restore(envs.state())
        step, _ = take_random_steps(envs, step, 1)
        assert envs.state() is None
        take_random_steps(envs, step, 6)
        assert envs.restore(envs.state()), "the next episode can be replayed again"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_arguments", "exact"),
    [("tictactoe", True), ("user_envs:Dice --env-kwargs source=system", False), *mark_exhaustive(("user_envs:Dice", True))],
)
def test_a_run_resumes_exactly_or_records_that_it_did_not(env_arguments, exact, tmp_path):
    flags = f"--env-id {env_arguments} --update-epochs 1"
    train_until(1, tmp_path / "parts", f"{flags} --threads 2", updates=2)
    assert train(tmp_path / "parts", f"{flags} --threads 1") == train(tmp_path / "whole", f"{flags} --threads 2") == 0
    assert is_same_run(tmp_path / "parts", tmp_path / "whole") == exact
    assert bool(json.loads((tmp_path / "parts/config.json").read_text())["inexact_resumes"]) != exact
