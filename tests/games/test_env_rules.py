"""Which agents act, receive rewards and continue their episodes, in each API. The expected steps are literals."""

from contextlib import closing

import numpy as np
import pettingzoo
import pytest
import torch
from numpy.testing import assert_array_equal

from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec
from decentralised_ppo.games.adapters.sync_vector_env import RenderedEnv, SyncVectorEnv


def trace_steps(env_id, count, kwargs=None, rules=2, skip=1, actions=(1, 2, 0), **fields):
    """Return for each step: who is present, who keeps its hidden state, the scores, the truncated frames, and `done`."""
    with closing(SyncVectorEnv(GameSpec(env_id, kwargs or {}, skip, rules, **fields))) as envs:
        assert envs.take_turns == (rules == 2)
        names, first = [name[-1] for name in envs.agents], envs.reset([1])
        steps = [envs.step(torch.tensor([actions[: len(names)]])) for _ in range(count)]

    def join_names(flags):
        return "".join(name for name, flag in zip(names, flags[0]) if flag)

    def get_truncated_frames(step):
        return (
            {name: step.last_frames[names.index(name)][0, 0].item() for name in join_names(step.cut)}
            if step.last_frames
            else {}
        )

    assert not first.keep.any() and all(mask.any() for step in steps for mask in step.masks)
    return [
        (join_names(step.present), join_names(step.keep), step.score[0].tolist(), get_truncated_frames(step), step.done.item())
        for step in steps
    ]


def trace_scripted_steps(steps, count=None, **options):
    return trace_steps("user_envs:Scripted", count or len(steps) - 1, {"steps": steps}, **options)


EARLY_EXIT = [{}, {"truncated": "b", "listed": "a"}, {"observed": "a", "listed": "a", "rewards": {"b": 3}}]
EARLY_EXIT += [{"observed": "a", "listed": "", "terminated": "a", "rewards": {"a": 5, "b": 5}}]


def test_an_agent_that_has_left_is_rewarded_and_is_truncated_when_the_episode_ends():
    assert trace_scripted_steps(EARLY_EXIT) == [
        ("a", "ab", [0, 0], {}, False),
        ("a", "ab", [0, 3], {}, False),
        ("ab", "", [5, 5], {"b": 2}, True),
    ]


def test_rules_1_end_an_agent_as_it_leaves_and_drop_its_later_rewards():
    assert trace_scripted_steps(EARLY_EXIT, rules=1) == [
        ("a", "a", [0, 0], {"b": 2}, False),
        ("a", "a", [0, 0], {}, False),
        ("ab", "", [5, 0], {}, True),
    ]


@pytest.mark.parametrize("listed", ["ab", "acting"])
def test_a_waiting_agent_keeps_its_hidden_state_and_sends_no_action(listed):
    steps = [
        {"observed": "a"},
        {"observed": "b", "echo": True},
        {"observed": "a", "echo": True},
        {"observed": "b", "rewards": {"b": 7}},
    ]
    steps = [step | ({"listed": step["observed"]} if listed == "acting" else {}) for step in steps]
    assert trace_scripted_steps(steps) == [
        ("b", "a", [11, 0], {}, False),
        ("a", "ab", [0, 12], {}, False),
        ("b", "ab", [0, 7], {}, False),
    ]


def test_an_agent_with_no_legal_action_waits_and_is_sent_action_0():
    assert trace_scripted_steps([{"masked": "b"}, {"masked": "ab", "echo": True}, {"echo": True}, {"echo": True}]) == [
        ("", "a", [11, 10], {}, False),
        ("ab", "a", [10, 10], {}, False),
        ("ab", "ab", [11, 12], {}, False),
    ]


def test_an_agent_that_rejoins_starts_a_new_episode():
    assert trace_scripted_steps([{}, {"truncated": "b", "listed": "a"}, {"rewards": {"b": 1}}, {}]) == [
        ("a", "ab", [0, 0], {}, False),
        ("ab", "a", [0, 1], {"b": 2}, False),
        ("ab", "ab", [0, 0], {}, False),
    ]


@pytest.mark.parametrize(("ending", "cut"), [("terminated", {}), ("truncated", {"a": 3, "b": 2})])
def test_all_ends_an_episode_and_truncates_a_waiting_agent_at_its_last_observation(ending, cut):
    assert trace_scripted_steps([{}, {}, {"observed": "a", ending: ["__all__"]}])[1] == ("ab", "", [0, 0], cut, True)


def test_a_frame_skip_ends_when_an_agent_that_did_not_move_is_to_move():
    steps = [{"observed": "a"}, {"observed": "a", "echo": True}, {"echo": True}, *[{"echo": True}] * 3]
    assert trace_scripted_steps(steps, 2, skip=3) == [("ab", "a", [22, 0], {}, False), ("ab", "ab", [33, 36], {}, False)]


@pytest.mark.parametrize("step", [{"observed": "a"}, {"masked": "a"}])
def test_rules_1_cannot_wait(step):
    with pytest.raises(Stop, match="needs --adapter-rules 2"):
        trace_scripted_steps([{}, step], rules=1)


def test_an_aec_env_steps_past_an_agent_that_has_ended():
    assert trace_steps("user_envs:Relay", 6) == [
        ("b", "a", [0, 0, 1], {}, False),
        ("c", "ab", [2, 0, 0], {}, False),
        ("a", "abc", [0, 0, 0], {}, False),
        ("c", "abc", [0, 0, 4], {}, False),
        ("a", "", [5, 0, 0], {"a": 6, "c": 6}, True),
        ("b", "a", [0, 0, 1], {}, False),
    ]


@pytest.mark.parametrize(("options", "advice"), [({"rules": 1}, "--adapter-rules 2"), ({"skip": 2}, "leave out --frame-skip")])
def test_an_aec_env_rejects_incompatible_flags(options, advice):
    with pytest.raises(Stop, match=f"turn-based.*{advice}"):
        trace_steps("tictactoe", 1, **options)


@pytest.mark.parametrize("name", ["tictactoe", "connect_four", "leduc_holdem"])
def test_a_classic_env_matches_pettingzoos_own_loop(name):
    reference, random = pettingzoo.make("aec", f"classic/{name}"), np.random.default_rng(0)
    with closing(SyncVectorEnv(GameSpec(name, adapter_rules=2))) as envs:
        for seed in range(1, 9):
            reference.reset(seed=seed)
            step, scores, totals = envs.reset([seed]), np.zeros(2), dict.fromkeys(reference.agents, 0)
            for agent in reference.agent_iter():
                observation, reward, terminated, truncated, _ = reference.last()
                totals[agent] += reward
                action = None if terminated or truncated else int(random.choice(np.flatnonzero(observation["action_mask"])))
                reference.step(action)
                if action is not None:
                    agent_index = envs.agents.index(agent)
                    assert step.present[0].tolist() == [agent_index == 0, agent_index == 1]
                    assert_array_equal(step.frames[agent_index][0], observation["observation"].ravel())
                    assert_array_equal(step.masks[agent_index][0], observation["action_mask"])
                    step = envs.step(torch.tensor([[action, action]]))
                    scores += step.score[0].numpy()
            assert step.done and scores.tolist() == list(totals.values())


@pytest.mark.parametrize("env_id", ["user_envs:Pair", "user_envs:Pair-v0"])
def test_tuples_of_spaces_are_a_team_only_with_a_list_of_rewards(env_id):
    assert trace_steps(env_id, 3) == [
        ("1", "01", [1, 20], {}, False),
        ("1", "01", [1, 20], {}, False),
        ("01", "", [1, 20], {"1": 0}, True),
    ]
    single_agent_steps = trace_steps(env_id, 3, {"team": False}, actions=[5], composite_spaces="single")
    assert single_agent_steps == [("0", "0", [21], {}, False), ("0", "0", [21], {}, False), ("0", "", [21], {"0": 3}, True)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("old_step", r"four values from step; that is the old API.*terminations, truncations, infos\) from step"),
        ("old_reset", r"two values from reset; that is the old API. Return \(observations, infos\)"),
        ("two_rewards", "gave a a reward of 2 values, and a reward must be one number"),
        ("one_reward", "rewards as a float; give a dict by agent"),
        ("short", r"gave b an observation of shape \(2,\), and its space has shape \(3,\)"),
        ("package", "needs a package that is not installed.*a_package_that_is_not_installed"),
    ],
)
def test_an_api_violation_is_named_in_the_error(fault, cause):
    with pytest.raises(Stop, match=cause):
        trace_steps("user_envs:Faulty", 1, {"fault": fault})


def test_a_rendered_env_keeps_the_final_image_of_an_episode():
    with closing(RenderedEnv(GameSpec("user_envs:Relay", adapter_rules=2))) as env:
        pixels = [(env.step(torch.zeros(1, 3, dtype=torch.long)), env.render()[0, 0, 0])[1] for _ in range(5)]
        assert pixels == [1, 2, 3, 4, 0] and env.last_image[0, 0, 0] == 5
