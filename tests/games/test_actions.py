"""The encoding of actions, against Gymnasium's own `contains` and masked `sample`."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from mpe2 import simple_spread_v4

from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec, make_games
from decentralised_ppo.games.adapters.actions import make_action_codecs
from decentralised_ppo.games.particles.vector_env import ParticleEnv


def make_codecs(*action_spaces, bin_count=3, has_heads=True):
    spec = GameSpec("", action_bins=bin_count, action_heads=has_heads)
    return make_action_codecs(spec, {f"agent {index}": space for index, space in enumerate(action_spaces)})


def list_legal_actions(codec, mask):
    if not codec.action_shape:
        return [codec.decode_action(index) for index in np.flatnonzero(mask)]
    return [codec.decode_action(list(indices)) for indices in itertools.product(*map(np.flatnonzero, mask))]


def to_set(space, actions):
    return {tuple(spaces.flatten(space, action).tolist()) for action in actions}


def int8(*values):
    return np.array(values, np.int8)


def test_a_box_is_cut_into_even_levels_that_include_its_bounds():
    space = spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))
    (codec,) = make_codecs(space)
    actions = list_legal_actions(codec, codec.full_mask)
    assert codec.full_mask.shape == (2, 3) and all(map(space.contains, actions))
    assert to_set(space, actions) == set(itertools.product([-2, 0, 2], [0, 0.5, 1]))


def test_an_integer_box_has_no_repeated_level():
    (codec,) = make_codecs(spaces.Box(1, 3, (1,), np.int32), bin_count=11)
    assert [action.tolist() for action in list_legal_actions(codec, codec.full_mask)] == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("space", "expected_shape"),
    [
        (spaces.Discrete(5000), (5000,)),
        (spaces.MultiBinary(12), (4096,)),
        (spaces.MultiBinary(13), (13, 2)),
        (spaces.MultiBinary(100), (100, 2)),
        (spaces.Box(0, 1, (1,)), (3,)),
        (spaces.Dict(tool=spaces.Discrete(4), move=spaces.Box(0, 1, (2, 2))), (5, 4)),
    ],
)
def test_only_continuous_and_large_spaces_have_heads(space, expected_shape):
    (codec,) = make_codecs(space)
    assert codec.full_mask.shape == expected_shape
    assert space.contains(codec.decode_action((codec.full_mask.sum(-1) - 1).tolist()))


def test_a_team_shares_one_head_count_and_a_discrete_agent_keeps_its_joint_head():
    team = [spaces.MultiDiscrete([2, 3], start=[1, 5]), spaces.Box(0, 1, (2,)), spaces.Box(0, 1, (3,))]
    codecs = make_codecs(*team)
    assert [codec.full_mask.sum(1).tolist() for codec in codecs] == [[6, 1, 1], [3, 3, 1], [3, 3, 3]]
    for space, codec, expected_count in zip(team, codecs, [6, 9, 27]):
        actions = list_legal_actions(codec, codec.full_mask)
        assert all(map(space.contains, actions)) and len(to_set(space, actions)) == expected_count


NESTED_MASKS = [
    (spaces.MultiBinary(3), int8(2, 1, 0)),
    (spaces.MultiBinary((2, 2)), int8([2, 1], [0, 2])),
    (spaces.MultiBinary(14), int8(2, 2, *[0, 1] * 6)),
    (spaces.MultiDiscrete([3, 2]), (int8(1, 0, 1), int8(0, 1))),
    (spaces.MultiDiscrete([[2, 3], [2, 2]]), ((int8(1, 1), int8(0, 1, 1)), (int8(1, 0), int8(0, 1)))),
    (spaces.Dict(move=spaces.Discrete(3), tool=spaces.Discrete(2)), {"tool": int8(0, 1), "move": int8(1, 1, 0)}),
    (spaces.Tuple([spaces.Discrete(2), spaces.Dict(bits=spaces.MultiBinary(2))]), (None, {"bits": int8(2, 1)})),
    (spaces.Tuple([spaces.Discrete(3)]), (int8(0, 1, 1),)),
]


@pytest.mark.parametrize(("space", "mask"), NESTED_MASKS)
def test_a_nested_mask_allows_what_gymnasium_samples(space, mask):
    (codec,) = make_codecs(space)
    space.seed(0)
    expected = to_set(space, [space.sample(mask) for _ in range(60)])
    assert to_set(space, list_legal_actions(codec, codec.flatten_mask(mask))) == expected


def test_a_head_with_no_legal_action_leaves_no_legal_action():
    (codec,) = make_codecs(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]))
    assert not codec.flatten_mask((int8(0, 0), None)).any()
    mask = codec.flatten_mask((int8(0, 1), None))
    assert codec.is_legal(mask, [1, 2]) and not codec.is_legal(mask, [0, 2])


@pytest.mark.parametrize(
    ("space", "has_heads", "message"),
    [
        (spaces.Box(-np.inf, np.inf, (2,)), True, "unbounded"),
        (spaces.Box(0, np.finfo(np.float32).max, (2,)), True, "unbounded"),
        (spaces.Text(3), True, "a Text action space"),
        (spaces.Box(0, 1, (30_000,)), True, "30,000 heads"),
        (spaces.Box(0, 1, (8,)), False, "6,561 combinations"),
    ],
)
def test_a_space_that_cannot_be_encoded_is_refused(space, has_heads, message):
    with pytest.raises(Stop, match=message):
        make_codecs(space, has_heads=has_heads)


@pytest.mark.parametrize("mask", [{"other": int8(1, 1)}, {"tool": int8(1, 1, 1, 1, 1)}, int8(1)])
def test_a_mask_that_does_not_fit_is_refused(mask):
    (codec,) = make_codecs(spaces.Dict(move=spaces.Discrete(3), tool=spaces.Discrete(2)))
    with pytest.raises(Stop, match="action_mask"):
        codec.flatten_mask(mask)


@pytest.mark.parametrize("agent_count", [2, 3])
def test_continuous_simple_spread_matches_mpe2(agent_count):
    kwargs = {"N": agent_count, "continuous_actions": True}
    envs = make_games(GameSpec("simple_spread", kwargs, action_bins=5, action_heads=True))
    reference, rng = simple_spread_v4.parallel_env(**kwargs), np.random.default_rng(0)
    assert isinstance(envs, ParticleEnv) and envs.seats(envs.reset([7]))[0].logits_shape == (5, 5)
    reference.reset(seed=7)
    for actions in rng.integers(5, size=(24, agent_count, 5)):
        step = envs.step(torch.from_numpy(actions[None]))
        observations, rewards, *_ = reference.step(dict(zip(reference.agents, np.float32(actions / 4))))
        np.testing.assert_allclose(torch.cat(step.frames), list(observations.values()), atol=1e-5)
        np.testing.assert_allclose(step.score[0], list(rewards.values()), atol=1e-5)
