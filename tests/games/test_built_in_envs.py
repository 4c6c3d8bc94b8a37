"""Each built-in environment, against the PettingZoo and SuperSuit pipeline."""

import numpy as np
import pettingzoo
import pytest
import supersuit as ss
import torch
from case_selection import mark_exhaustive
from env_support import make_atari
from mpe2.simple_tag import simple_tag
from numpy.testing import assert_allclose, assert_array_equal
from training_support import collect_episodes, open_envs, open_team, pixel

from decentralised_ppo.games import game_seeds
from decentralised_ppo.games.adapters.images import to_greyscale_84


def assert_matches_reference(team, make_reference, rollouts, atol=0.0, prepare=np.asarray):
    """Repeat the actions of `team` in reference environments, and compare the buffers with them. Return the episodes."""
    args, names = team.args, team.games.agents
    references = [make_reference() for _ in range(args.num_envs)]
    observations = [reference.reset(seed=seed)[0] for reference, seed in zip(references, game_seeds(args.seed, args.num_envs))]
    episodes, expected, totals = [], [], np.zeros((args.num_envs, 1 + len(names)))
    for _ in range(rollouts):
        episodes += collect_episodes(team)
        buffers = dict(zip(names, (agent.buffer for agent in team.agents)))
        for t, n in np.ndindex(args.num_steps, args.num_envs):
            active_agents = list(references[n].agents)
            assert active_agents == [name for name in names if buffers[name].present[t, n]]
            for name in active_agents:
                assert_allclose(buffers[name].obs[t, n].numpy(), prepare(observations[n][name]), rtol=0, atol=atol)
            observations[n], rewards, terminated, truncated, _ = references[n].step(
                {name: buffers[name].actions[t, n].item() for name in active_agents}
            )
            totals[n] += [1, *(rewards.get(name, 0) for name in names)]
            for name in active_agents:
                assert buffers[name].rewards[t, n].item() == pytest.approx(rewards[name], abs=1e-5)
                assert buffers[name].keep[t + 1, n] == (not (terminated[name] or truncated[name]))
            if all(terminated[name] or truncated[name] for name in active_agents):
                expected.append([(t + 1) * args.num_envs, *totals[n]])
                observations[n], totals[n] = references[n].reset()[0], 0
    assert_allclose([episode[: 2 + len(names)] for episode in episodes], expected, atol=1e-3)
    return np.array(episodes)


def unstack_frames(flat):
    return np.reshape(flat, (4, -1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kwargs", "env_count", "rollouts"),
    [
        ("space_invaders", {}, 1, 4),
        ("boxing", {"max_cycles": 402}, 2, 1),
        ("wizard_of_wor", {"max_cycles": 3000}, 1, 3),
        *mark_exhaustive(("space_invaders", {}, 2, 4), ("pong", {}, 1, 8), ("boxing", {}, 1, 8)),
    ],
)
def test_atari_matches_pettingzoo(name, kwargs, env_count, rollouts):
    def make_reference():
        env = ss.frame_skip_v0(make_atari(name, obs_type="ram", **kwargs), 4)
        return ss.frame_stack_v1(env if name in ("pong", "boxing") else ss.clip_reward_v0(env), 4)

    pairs = " ".join(f"{key}={value}" for key, value in kwargs.items())
    with open_team(
        f"--env-id {name} --num-envs {env_count} --num-steps 256 --threads {env_count} --env-kwargs {pairs}"
    ) as team:
        episodes = assert_matches_reference(team, make_reference, rollouts, prepare=unstack_frames)
        assert len(episodes) >= 1 and bool(team.agents[0].buffer.cuts) == bool(kwargs)
    if name == "wizard_of_wor":
        assert team.agents[0].buffer.present.sum() != team.agents[1].buffer.present.sum(), "one agent must have left early"
    if name == "space_invaders":
        assert episodes[:, 4:].sum() > 200 + episodes[:, 2:4].sum(), "scores are unclipped"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reset_count"), [("space_invaders", 4), *mark_exhaustive(("space_invaders", 25), ("pong", 25))]
)
def test_the_cached_initial_state_equals_a_reset(name, reset_count):
    reference, random = make_atari(name, obs_type="ram"), np.random.default_rng(0)
    reference.reset(seed=5)
    with open_envs(f"--env-id {name} --num-envs 1 --frame-skip 1") as envs:
        envs.reset([6])
        assert envs.initial_state
        for _ in range(reset_count):
            assert_array_equal(envs.reset_emulator(0), reference.reset()[0]["first_0"])
            for actions in random.integers(6, size=(random.integers(30), 2)).repeat(10, 0):
                observations = reference.step(dict(zip(reference.agents, actions)))[0]["first_0"]
                assert_array_equal(envs.step(torch.tensor(actions[None])).frames[0][0], observations)


@pytest.mark.slow
def test_an_atari_time_limit_reports_the_true_last_observation():
    reference = make_atari("boxing", obs_type="ram", max_cycles=6)
    first = reference.reset(seed=1)[0]["first_0"]
    last = [reference.step({"first_0": 3, "second_0": 3})[0]["first_0"] for _ in range(6)][-1]
    with open_envs("--env-id boxing --num-envs 1 --env-kwargs max_cycles=6") as envs:
        envs.reset([1])
        step = [envs.step(torch.tensor([[3, 3]])) for _ in range(2)][-1]
    assert step.cut.all() and (first != last).any()
    assert_array_equal(step.last_frames[0][0], last)
    assert_array_equal(step.frames[0][0], first)


@pytest.mark.slow
def test_atari_screens_match_pettingzoo():
    def make_reference():
        env = ss.frame_skip_v0(
            ss.max_observation_v0(make_atari("space_invaders", obs_type="grayscale_image", max_cycles=300), 2), 4
        )
        small = ss.observation_lambda_v0(ss.clip_reward_v0(env), lambda image, space: to_greyscale_84(image))
        return ss.frame_stack_v1(small, 4)

    with open_team("--env-id space_invaders --num-envs 1 --encoder-size 1 --env-kwargs max_cycles=300", pixel) as team:
        assert len(assert_matches_reference(team, make_reference, 3, prepare=lambda stack: stack.transpose(2, 0, 1))) == 1


def test_shrinking_keeps_a_single_pixel_of_any_colour():
    random = np.random.default_rng(0)
    for _ in range(50):
        image = np.zeros((400, 300, 3), np.uint8)
        image[y := random.integers(400), x := random.integers(300), random.integers(3)] = 255
        assert np.abs(np.argwhere(to_greyscale_84(image))[0] - [y * 84 / 400, x * 84 / 300]).max() < 1.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kwargs", "rollouts"),
    [({}, 1), ({"max_cycles": 40, "bounce_randomness": True, "cake_paddle": False}, 1), *mark_exhaustive(({}, 8))],
)
def test_cooperative_pong_matches_pettingzoo(kwargs, rollouts):
    def make_reference():
        env = pettingzoo.make("parallel", "butterfly/cooperative_pong", render_mode="rgb_array", **kwargs)
        return ss.frame_stack_v1(ss.resize_v1(ss.color_reduction_v0(env, "B"), 84, 84), 4)

    pairs = " ".join(f"{key}={value}" for key, value in kwargs.items())
    with open_team(f"--num-envs 2 --num-steps {48 if kwargs else 128} --encoder-size 1 --env-kwargs {pairs}", pixel) as team:
        lengths = assert_matches_reference(
            team, make_reference, rollouts, atol=1, prepare=lambda stack: stack.transpose(2, 0, 1).astype(int)
        )[:, 1]
        assert team.agents[0].buffer.obs[:, :, -1].flatten(2).amax(2).min() == 255, "no frame is black"
        assert not team.agents[0].buffer.cuts, "its time limit is not bootstrapped"
    assert lengths.max() == 40 if kwargs else lengths.max() > 80, "the ball must have been returned"


@pytest.mark.slow
@pytest.mark.parametrize("threads", [*mark_exhaustive(1), 3])
def test_heterogeneous_agents_match_mpe2(threads):
    with open_team(f"--env-id simple_tag --threads {threads}") as team:
        episodes = assert_matches_reference(
            team, lambda: ss.frame_stack_v1(simple_tag.parallel_env(), 4), 2, prepare=unstack_frames
        )
        assert len(episodes) == 8
        assert team.agents[0].buffer.cuts[0].tolist() == [50 - 32 - 1] * 4


def test_frame_skip_sums_rewards_and_clips_afterwards():
    with open_team("--env-id toy_envs --frame-skip 2 --clip-rewards True") as team:
        episodes, buffer = np.array(collect_episodes(team)), team.agents[0].buffer
    first = buffer.actions[:3, 0]  # five frames: repeated for two, two and one
    assert episodes[0, 1] == 3 and episodes[0, 4] == first @ torch.tensor([2, 2, 1]) and episodes[0, 2] == (first > 0).sum()


def test_frame_skip_never_repeats_an_action_that_has_become_masked():
    with open_team("--env-id toy_envs:Ragged --frame-skip 3") as team:  # the environment checks each action
        lengths = np.array(collect_episodes(team))[:, 1]
    assert 3 <= lengths.min() < lengths.max() <= 7


@pytest.mark.slow
def test_different_seeds_share_no_initial_state():
    starts = set()
    with open_envs("--num-envs 16") as envs:
        for seed in range(20):
            starts |= {frame.numpy().tobytes() for frame in envs.reset(game_seeds(seed, 16)).frames[0]}
    assert len(starts) == 20 * 16
    with open_team("--env-id toy_envs --threads 2") as first, open_team("--env-id toy_envs --threads 2 --seed 2") as second:
        assert len(torch.cat([first.step.frames[0], second.step.frames[0]]).unique(dim=0)) == 8
