"""The ways in which environments give rewards, agents, masks, metrics and a global state."""

import json
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from training_support import read_error_line, train

from decentralised_ppo.errors import Stop
from decentralised_ppo.evaluation import cli as evaluation
from decentralised_ppo.games import GameSpec, make_games
from decentralised_ppo.games.adapters.sync_vector_env import SyncVectorEnv


def open_envs(name, shape=None, kwargs=None, make=SyncVectorEnv, **fields):
    kwargs = ({"shape": shape} if shape else {}) | (kwargs or {})
    return closing(make(GameSpec(f"simulator_envs:{name}", kwargs, adapter_rules=2, **fields)))


def take_steps(envs, count, actions=(1, 2), seeds=(1,)):
    """Return the reset and `count` steps after it."""
    return [envs.reset(list(seeds)), *(envs.step(torch.tensor([actions] * len(seeds))) for _ in range(count))]


def record_infos(envs):
    infos = []
    envs.info_listener = lambda env_index, info: infos.append((env_index, info))
    return infos


@pytest.mark.parametrize("shape", ["standard", "last_only", "rewards_only", "never_zeroed", "stale_rewards", "bonus_in_last"])
def test_an_aec_env_gives_each_reward_once_however_it_keeps_them(shape):
    with open_envs("Turns", shape) as envs:
        scores = torch.cat([step.score for step in take_steps(envs, 8)[1:]])
    assert scores[:4].sum(0).tolist() == scores[4:].sum(0).tolist() == [1 + 3 + 100, 2 + 4 + 100]
    assert scores[:2, 0].sum() == 1, "a move's reward arrives before its agent moves again"


def test_an_overridden_last_decides_the_rewards():
    with open_envs("TurnsWithOwnLast", "last_only") as envs:
        assert sum(step.score for step in take_steps(envs, 4)).tolist() == [[208, 212]]


@pytest.mark.parametrize("shape", ["more", "spawned"])
def test_an_undeclared_agent_is_named(shape):
    with open_envs("Undeclared", shape) as envs, pytest.raises(Stop, match="agent c, which possible_agents did not list"):
        take_steps(envs, 2, seeds=[2])


@pytest.mark.parametrize(("shape", "scores"), [("fewer", [0, 2]), ("reordered", [1, 2])])
def test_every_instance_has_the_first_ones_agents(shape, scores):
    with open_envs("Undeclared", shape, num_envs=2) as envs:
        assert take_steps(envs, 1, seeds=[1, 2])[1].score.tolist() == [[1, 2], scores]


@pytest.mark.parametrize("shape", ["terminated", "truncated"])
def test_an_automatic_reset_ends_the_episode(shape):
    with open_envs("Autoreset", shape) as envs:
        infos, steps = record_infos(envs), take_steps(envs, 8)[1:]
    assert [step.done.item() for step in steps] == [False, False, False, True] * 2
    assert sum(step.score for step in steps[:4]).tolist() == [[2, 8]] and infos == [(0, {"time": 4})] * 2
    if shape == "truncated":
        assert steps[3].cut.tolist() == [[False, True]] and steps[3].last_frames[1].item() == 4


def test_an_agent_that_rejoins_as_the_last_one_ends_continues_the_episode():
    with open_envs("Autoreset", "handover") as envs:
        assert not any(step.done for step in take_steps(envs, 6)[1:])


@pytest.mark.parametrize("shape", ["dict", "list", "flat", "by_agent", "padded", "by_index"])
def test_masks_are_read_from_methods(shape):
    with open_envs("MaskMethods", shape) as envs:
        for time, step in enumerate(take_steps(envs, 3, (0, 0))):
            assert [mask[0].nonzero().tolist() for mask in step.masks] == [[[time % 3]], [[time % 2]]]


def test_a_mask_method_is_read_for_the_agent_whose_turn_it_is():
    with open_envs("TurnsWithMask") as envs:
        for time, step in enumerate(take_steps(envs, 3)):
            assert step.masks[time % 2][0].nonzero().tolist() == [[time % 3]]


@pytest.mark.parametrize(("choice", "masks"), [("single", [[0, 0, 1, 0, 0, 0]]), ("team", [[1, 0], [0, 0, 1]])])
def test_a_mask_method_is_found_inside_gymnasiums_wrappers(choice, masks):
    with open_envs("MaskedSingle-v0", "multi_discrete", composite_spaces=choice) as envs:
        assert [mask[0].tolist() for mask in envs.reset([1]).masks] == masks


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", ["hybrid", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("dict", "tuple", "binary", "heads"))]
)
def test_training_takes_no_action_that_a_nested_mask_forbids(shape, tmp_path):
    assert train(tmp_path, f"--env-id simulator_envs:NestedActions --env-kwargs shape={shape} --threads 1") == 0
    assert pd.read_csv(tmp_path / "episodes.csv").return_a.tolist() == [4] * 64


@pytest.mark.parametrize("shape", ["tuple", "dict", "multi_discrete"])
def test_composite_spaces_with_one_reward_need_a_choice(shape):
    with pytest.raises(Stop, match="--composite-spaces team .* --composite-spaces single"):
        open_envs("Composite", shape)
    with open_envs("Composite", shape, composite_spaces="team") as envs:
        step = take_steps(envs, 1)[1]
        assert [frames.tolist() for frames in step.frames] == [[[1]], [[2]]] and step.score.tolist() == [[21, 21]]
    with open_envs("Composite", shape, composite_spaces="single") as envs:
        step = take_steps(envs, 1, [5])[1]
        assert [frames.tolist() for frames in step.frames] == [[[1, 2]]] and step.score.tolist() == [[21]]


@pytest.mark.parametrize(
    ("kwargs", "agents"),
    [({"n_agents": 2}, ["left", "right"]), ({"dict_reward": True}, ["left", "right"]), ({"n_agents": 1}, ["agent_0"])],
)
def test_an_env_can_declare_whose_its_spaces_are(kwargs, agents):
    with open_envs("Composite", "dict", kwargs) as envs:
        assert envs.agents == agents


def test_a_team_needs_composite_spaces():
    with pytest.raises(Stop, match="--composite-spaces team needs"):
        SyncVectorEnv(GameSpec("CartPole-v1", composite_spaces="team"))


@pytest.mark.slow
def test_a_run_that_trained_one_agent_without_the_choice_resumes_and_evaluates(tmp_path, capsys):
    flags, run_directory = "--env-id simulator_envs:Composite --threads 1", tmp_path / "run"
    assert train(run_directory, flags) == 1 and "--composite-spaces" in read_error_line(capsys) and not run_directory.exists()
    assert train(run_directory, f"{flags} --composite-spaces single --stop-at 128") == 0
    config, checkpoint = json.loads((run_directory / "config.json").read_text()), torch.load(run_directory / "checkpoint.pt")
    del config["settings"]["composite_spaces"], checkpoint["settings"]["composite_spaces"]
    (run_directory / "config.json").write_text(json.dumps(config))
    torch.save(checkpoint, run_directory / "checkpoint.pt")
    assert train(run_directory, flags) == 0
    assert evaluation.main([str(run_directory), "--episodes", "2", "--out", str(tmp_path / "result.json")]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["agents"] == ["agent_0"]


@pytest.mark.parametrize("threads", [1, 2])
def test_workers_report_each_episodes_last_infos(threads):
    with open_envs("Metrics", make=make_games, num_envs=2, threads=threads) as envs:
        infos = record_infos(envs)
        take_steps(envs, 5, seeds=[7, 8])
    assert infos == [(1, {"time": 3, "won": 0.5, "episode_seed": 8}), (0, {"time": 3.5, "won": 0.5, "episode_seed": 7})]


@pytest.mark.parametrize(
    ("name", "shape", "fields", "expected"),
    [
        ("Clock", None, {}, {}),
        ("Turns", None, {}, {"last_move": 3.5}),
        ("Composite", None, {"composite_spaces": "team"}, {"won": 1, "health": 1.5}),
        ("Metrics", "many", {}, {f"key_{index}": index for index in range(64)}),
    ],
)
def test_the_metrics_of_each_api(name, shape, fields, expected):
    with open_envs(name, shape, **fields) as envs:
        infos = record_infos(envs)
        take_steps(envs, 4, seeds=[2])
    assert infos == [(0, expected)]


def test_steps_have_the_global_state_and_the_final_one_of_a_truncated_episode():
    with open_envs("Metrics", make=make_games, num_envs=2, threads=2, with_state=True) as envs:
        steps = take_steps(envs, 4, seeds=[1, 2])
    assert steps[3].state.tolist() == [[3, 1, 1], [3, 0, 0]] and steps[3].last_state is None
    assert steps[4].state[:, 0].tolist() == [4, 0] and steps[4].last_state[1].tolist() == [4, 0, 0]
    assert steps[4].state.dtype == torch.float32


@pytest.mark.parametrize(("name", "with_state"), [("Metrics", False), ("Clock", True)])
def test_there_is_no_state_unless_it_is_requested_and_implemented(name, with_state):
    with open_envs(name, with_state=with_state) as envs:
        assert all(step.state is None and step.last_state is None for step in take_steps(envs, 5))


def test_the_state_of_a_library_env_is_its_own():
    from mpe2.simple_push import simple_push

    reference = simple_push.parallel_env()
    reference.reset(seed=3)
    with closing(SyncVectorEnv(GameSpec("simple_push", with_state=True))) as envs:
        assert_array_equal(envs.reset([3]).state[0], np.float32(reference.state()))
