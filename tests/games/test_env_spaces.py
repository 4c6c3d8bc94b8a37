"""The frames made from each kind of observation, and the actions sent for each kind of action space."""

import itertools
from contextlib import closing

import numpy as np
import pettingzoo
import pygame
import pytest
import supersuit
import torch
from env_support import make_atari
from gymnasium import spaces
from mpe2.simple_spread import simple_spread
from numpy.testing import assert_allclose, assert_array_equal
from training_support import make_argv, pixel
from user_envs import Configurable

from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec, make_games
from decentralised_ppo.games.adapters.actions import ActionCodec
from decentralised_ppo.games.adapters.space_adapter import has_image_observations, make_space_adapters_by_name
from decentralised_ppo.games.adapters.sync_vector_env import SyncVectorEnv

RANDOM = np.random.default_rng(0)
PLANES = RANDOM.integers(256, size=(4, 44, 60), dtype=np.uint8)  # a size that is neither resized nor padded


def make_byte_space(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def get_frame_and_seat(space, observation, pixels=True, rules=2, **overrides):
    """Return the first agent's frame and `Seat`, after asserting that the vector environment and the adapter agree."""
    Configurable.case = {"space": space, "observation": observation} | overrides
    spec = GameSpec("user_envs:Configurable", adapter_rules=rules, pixels=pixels)
    with closing(SyncVectorEnv(spec)) as envs:
        envs.reset([1])
        step = envs.step(torch.zeros(1, 2, dtype=torch.long))
    translator = make_space_adapters_by_name(spec)["a"]
    assert translator.make_seat(0) == envs.seats(step)[0] and step.score.tolist() == [[1, 1]]
    assert_array_equal(
        translator.preprocess_observation(Configurable.case.get("observation_of_a", observation)), step.frames[0][0]
    )
    return step.frames[0][0].numpy(), translator.make_seat(0)


@pytest.mark.parametrize(
    ("image", "planes"),
    [
        (PLANES[0], PLANES[:1]),
        (PLANES[:3], PLANES[:3]),
        (PLANES[:3].transpose(1, 2, 0), PLANES[:3]),
        (PLANES.transpose(1, 2, 0), PLANES),
        (PLANES.reshape(2, 2, 44, 60).transpose(0, 2, 3, 1), PLANES),
    ],
)
def test_an_image_keeps_its_planes_in_any_layout(image, planes):
    frame, seat = get_frame_and_seat(make_byte_space(*image.shape), image)
    assert frame.dtype == np.uint8 and seat.image_shape == planes.shape
    assert_array_equal(frame, planes)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 255), (-1, 1)])
def test_a_float_image_is_scaled_by_its_bounds(low, high):
    frame, _ = get_frame_and_seat(spaces.Box(low, high, PLANES.shape), np.float32(low + PLANES / 255 * (high - low)))
    assert frame.dtype == np.float32
    assert_allclose(frame, PLANES / 255, atol=1e-6)


def test_a_large_image_is_averaged_down_and_a_small_one_is_repeated():
    large = RANDOM.integers(256, size=(168, 252, 3), dtype=np.uint8)
    assert_allclose(
        get_frame_and_seat(make_byte_space(168, 252, 3), large)[0],
        large.reshape(84, 2, 84, 3, 3).mean((1, 3)).transpose(2, 0, 1),
        atol=1,
    )
    small = RANDOM.integers(256, size=(9, 12), dtype=np.uint8)
    assert_array_equal(get_frame_and_seat(make_byte_space(9, 12), small)[0][0], np.kron(small, np.ones((4, 3))))


@pytest.mark.parametrize("side", [3, 7, 24, 50, 83])
def test_the_encoder_sees_the_last_pixel_of_any_size(side):
    image = np.zeros((side, side), np.uint8)
    image[-1, -1] = 255
    frame, seat = get_frame_and_seat(make_byte_space(side, side), image)
    encoder = pixel.Encoder(pixel.parse_args(make_argv("--frame-stack 1")), seat, torch.Generator().manual_seed(0))
    assert encoder(torch.from_numpy(frame)[None, None]).any(), "its biases are 0, so a black image gives 0"


def test_images_and_vectors_share_one_flat_frame():
    space = spaces.Dict(rgb=make_byte_space(44, 60, 3), depth=spaces.Box(0, 2, (44, 60)), goal=spaces.Discrete(3))
    space["action_mask"] = spaces.MultiBinary(3)
    observation = {"rgb": PLANES[1:].transpose(1, 2, 0), "depth": PLANES[0] / 127.5, "goal": 1, "action_mask": [1, 1, 0]}
    frame, seat = get_frame_and_seat(space, observation)
    images, vectors = seat.split(torch.from_numpy(frame)[None, None])
    order = [0, 1, 2, 3] if next(iter(space)) == "depth" else [1, 2, 3, 0]
    assert_allclose(images[0], PLANES[order] / 255, atol=1e-6)
    assert vectors.tolist() == [[0, 1, 0]]


def test_an_agent_may_see_a_vector_while_another_sees_an_image():
    frame, seat = get_frame_and_seat(make_byte_space(44, 60), PLANES[0], space_of_a=spaces.Discrete(2), observation_of_a=1)
    assert seat.split(torch.from_numpy(frame)[None, None])[1].tolist() == [[0, 1]]
    assert has_image_observations(GameSpec("user_envs:Configurable", adapter_rules=2))


def test_rules_1_keep_the_grey_frame_and_the_cast():
    image = np.zeros((168, 168, 3), np.uint8)
    image[:84, :, 1] = 255
    frame, seat = get_frame_and_seat(make_byte_space(168, 168, 3), image, rules=1)
    assert seat.image_shape == (1, 84, 84) and (frame[:42] == 150).all() and not frame[42:].any()
    assert get_frame_and_seat(make_byte_space(2), [0.9, 1.9], pixels=False, rules=1)[0].tolist() == [0, 1]


def test_a_vector_is_never_cast_and_is_flattened_as_gymnasium_does():
    assert get_frame_and_seat(make_byte_space(3), [0.5, -1, 300], pixels=False)[0].tolist() == [0.5, -1, 300]
    inner = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Text(3)])
    space = spaces.Dict(z=spaces.Box(0, 1, (2, 2)), a=spaces.Discrete(3, start=-1), m=inner, seed=0)
    observation = space.sample()
    assert_array_equal(get_frame_and_seat(space, observation, pixels=False)[0], spaces.flatten(space, observation))


@pytest.mark.parametrize(
    ("space", "observation", "pixels", "cause"),
    [
        (spaces.Discrete(3), -1, False, "of -1, which is not in its space"),
        (spaces.Discrete(3), 0.5, False, "of 0.5, which is not in its space"),
        (spaces.MultiDiscrete([2, 2]), [2, 0], False, "not in its space"),
        (spaces.Dict(x=spaces.Discrete(2)), {}, False, r"observation\['x'\] that is missing"),
        (spaces.Sequence(spaces.Discrete(2)), (0,), False, "not a Gymnasium space of a fixed size"),
        (make_byte_space(44, 60), PLANES[0] / 255, True, "float64 values from 0 to 1.*whole numbers from 0 to 255"),
        (make_byte_space(44, 60), PLANES[0] + np.int64(1), True, "int64 values from 1 to 256"),
        (make_byte_space(44, 60, 4), PLANES, True, r"shape \(4, 44, 60\), and its space has shape \(44, 60, 4\)"),
        (make_byte_space(44, 60), 0 * PLANES[0], True, "only blank frames"),
        (make_byte_space(44, 60), PLANES[0], False, "ppo_decentralised_pixel.py"),
        (make_byte_space(5), PLANES[0, 0, :5], True, "ppo_decentralised_ram.py"),
    ],
)
def test_an_observation_that_would_be_misread_is_refused(space, observation, pixels, cause):
    with pytest.raises(Stop, match=cause):
        get_frame_and_seat(space, observation, pixels)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Discrete(3, start=-1), [-1, 0, 1]),
        (spaces.MultiDiscrete([3, 2], start=[1, 0]), itertools.product([1, 2, 3], [0, 1])),
        (spaces.MultiBinary(3), itertools.product([0, 1], repeat=3)),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2, start=5)]), [(0, 5), (0, 6), (1, 5), (1, 6)]),
        (spaces.Dict(go=spaces.Discrete(2), message=spaces.Discrete(1)), [{"go": 0, "message": 0}, {"go": 1, "message": 0}]),
    ],
)
def test_indices_cover_every_joint_action_once(space, expected):
    actions = ActionCodec(space, "")
    actual = [actions.decode_action(index) for index in range(actions.count)]
    assert all(map(space.contains, actual))
    assert [tuple(action) if isinstance(action, np.ndarray) else action for action in actual] == list(expected)


@pytest.mark.parametrize("mask", [([1, 0, 1], [0, 1]), [1, 0, 1, 0, 1], [0, 1, 0, 0, 0, 1], [[0, 1], [0, 0], [0, 1]]])
def test_a_joint_action_takes_a_mask_of_its_parts_or_of_its_combinations(mask):
    actions = ActionCodec(spaces.MultiDiscrete([3, 2]), "")
    assert [actions.decode_action(index).tolist() for index in np.flatnonzero(actions.flatten_mask(mask))] == [[0, 1], [2, 1]]


def test_a_joint_action_has_a_limit():
    assert ActionCodec(spaces.MultiBinary(12), "").count == 4096
    with pytest.raises(Stop, match="8,192 combinations, and the limit is 4,096"):
        ActionCodec(spaces.MultiBinary(13), "")


def make_wrapped_pistonball(wrappers):
    env = pettingzoo.make("parallel", "butterfly/pistonball", continuous=False, n_pistons=4)
    env = supersuit.resize_v1(env, 44, 44)
    for name, arguments in wrappers:
        env = getattr(supersuit, name)(env, *arguments)
    return env


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrappers",
    [
        [("color_reduction_v0", ["B"]), ("frame_stack_v1", [4])],
        [("frame_stack_v2", [2]), ("agent_indicator_v0", []), ("pad_observations_v0", []), ("pad_action_space_v0", [])],
        [("dtype_v0", ["float32"])],
        [("dtype_v0", ["float32"]), ("normalize_obs_v0", [])],
    ],
)
def test_supersuits_images_arrive_whole(wrappers):
    reference = make_wrapped_pistonball(wrappers)
    reference.reset(seed=1)
    with closing(SyncVectorEnv(GameSpec(f"{__name__}:make_wrapped_pistonball", {"wrappers": wrappers}, 1, 2, True))) as envs:
        envs.reset([1])
        for action in (0, 2, 2):
            frame = envs.step(torch.full((1, 4), action)).frames[3][0].numpy()
            observation = reference.step(dict.fromkeys(reference.agents, action))[0]["piston_3"]
    top = 1 if frame.dtype == np.uint8 else reference.observation_space("piston_3").high.max()
    assert_allclose(frame, observation.transpose(2, 0, 1) / top, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "make_reference", "tolerance"),
    [
        (GameSpec("simple_spread"), lambda: simple_spread.parallel_env(N=2), 1e-6),
        (GameSpec("pong"), lambda: make_atari("pong", obs_type="ram"), 0),
        (GameSpec("pong", pixels=True), lambda: make_atari("pong", obs_type="grayscale_image"), 0),
        (GameSpec("pong", pixels=True), lambda: make_atari("pong", obs_type="rgb_image"), 1),
        (
            GameSpec("cooperative_pong", pixels=True),
            lambda: pettingzoo.make("parallel", "butterfly/cooperative_pong", render_mode="rgb_array"),
            1,
        ),
    ],
)
def test_a_space_adapter_gives_the_frames_of_a_batched_env(spec, make_reference, tolerance):
    reference, by_name = make_reference(), make_space_adapters_by_name(spec)
    reference.reset(seed=3)
    with closing(make_games(spec)) as envs:
        envs.reset([3])
        for _ in range(5):
            step = envs.step(torch.tensor([[1, 2]]))
            observation = reference.step(
                {each.agent: each.decode_action(index) for each, index in zip(by_name.values(), (1, 2))}
            )[0]
    for seat, frames in zip(envs.seats(step), step.frames):
        assert by_name[seat.name].make_seat(seat.number) == seat
        assert_allclose(
            by_name[seat.name].preprocess_observation(observation[seat.name]).astype(float), frames[0], atol=tolerance, rtol=0
        )


def test_making_space_adapters_leaves_the_callers_window_open(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with closing(pettingzoo.make("parallel", "butterfly/knights_archers_zombies", render_mode="human")) as own:
        own.reset(seed=1)
        own.render()
        make_space_adapters_by_name(GameSpec("knights_archers_zombies", adapter_rules=2))
        assert pygame.display.get_surface() is not None
