"""The EnvPool adapter, against EnvPool stepped directly through its documented interface."""

import gc
import io
import os
import sys
from contextlib import closing

import envpool
import numpy as np
import pytest
import torch
from gymnasium import spaces

from benchmarks import envpool_overhead
from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec, game_seeds, make_games
from decentralised_ppo.games.adapters import envpool_replay
from decentralised_ppo.games.adapters.observations import ImagePreprocessor, VectorPreprocessor, iterate_leaves
from decentralised_ppo.games.adapters.space_adapter import has_image_observations
from decentralised_ppo.games.registry import has_shaped_reward

OVERCOOKED, SMAX, HANABI = "JaxMARL/overcooked/cramped_room", "JaxMARL/HeuristicEnemySMAX/3m", "PettingZoo/Classic/Hanabi-v5"
SEEDS = [11, 12, 13]
exhaustive, slow = pytest.mark.exhaustive, pytest.mark.slow


def open_envs(task, env_kwargs=None, num_envs=3, **fields):
    spec = GameSpec(f"envpool:{task}", env_kwargs or {}, adapter_rules=2, num_envs=num_envs, action_heads=True, **fields)
    return closing(make_games(spec))


def sample_actions(envs, step, generator):
    noise = [torch.rand(len(step.done), *envs.action_shape, count, generator=generator) for count in envs.num_actions]
    return torch.stack([(each + (step.masks[index] if step.masks else 0)).argmax(-1) for index, each in enumerate(noise)], 1)


def iterate_steps(envs, step, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        actions = sample_actions(envs, step, generator)
        yield actions, (step := envs.step(actions))


def to_lists(step):
    return [[each.tolist() for each in part] if isinstance(part, list) else part is None or part.tolist() for part in step]


class DirectEnv:
    """One environment in a pool of its own, which starts each episode with EnvPool's step that only resets."""

    def __init__(self, task, seed, env_kwargs):
        self.pool = envpool.make_gymnasium(task, num_envs=1, env_seed=[seed], **env_kwargs)
        self.observation, self.info = self.pool.reset()

    def step(self, actions):
        if "current_player" in self.info:
            actions = actions[self.info["current_player"]]
        final = self.pool.step(actions)
        latest = self.pool.step(actions) if final[2] | final[3] else final
        self.observation, self.info = latest[0], latest[4]
        return final

    def get_mask(self, player):
        for masks in (self.info["players"].get("action_mask"), self.info.get("action_mask")):
            if masks is not None:
                return masks[player].astype(bool)
        return self.info["legal_action_mask"][0] if "legal_action_mask" in self.info else None


def get_expected_frame(space, observation, player, pixels=False):
    """The frame that the adapter of Python environments would give."""
    preprocessor = (ImagePreprocessor if pixels else VectorPreprocessor)(list(iterate_leaves(space, "")))
    is_dict = isinstance(observation, dict)
    return preprocessor.preprocess({key: rows[player] for key, rows in observation.items()} if is_dict else observation[player])


@pytest.mark.parametrize(
    ("task", "env_kwargs", "pixels"),
    [
        (OVERCOOKED, {"max_episode_steps": 25}, False),
        (SMAX, {}, False),
        (SMAX, {"max_episode_steps": 7}, False),
        (HANABI, {}, False),
        ("TicTacToe-v1", {}, False),
        ("MPE2/SimpleSpeakerListener-v4", {}, False),
        ("JaxMARL/storm", {"num_inner_steps": 20}, False),
        ("Taxi-v3", {"max_episode_steps": 20}, False),
        ("CartPole-v1", {}, False),
        ("MiniGrid-Empty-5x5-v0", {"max_episode_steps": 20}, True),
        ("MarlGrid-3AgentCluttered11x11-v0", {"max_episode_steps": 5}, True),
        pytest.param("PettingZoo/Butterfly/CooperativePong-v6", {"max_episode_steps": 20}, True, marks=[slow, exhaustive]),
        pytest.param("JaxMARL/HeuristicEnemySMAX/2s3z", {"max_episode_steps": 35}, False, marks=exhaustive),
        pytest.param("JaxMARL/coin_game", {"num_outer_steps": 2}, False, marks=exhaustive),
    ],
)
def test_steps_equal_those_of_envpool(task, env_kwargs, pixels):
    references = [DirectEnv(task, seed, env_kwargs) for seed in SEEDS]
    space, episode_count = references[0].pool.observation_space, 0
    with open_envs(task, env_kwargs, pixels=pixels, threads=2, with_state=True) as envs:
        assert envs.take_turns == (task in (HANABI, "TicTacToe-v1"))
        has_acted = np.zeros((3, len(envs.agents)), bool)
        previous = envs.reset(SEEDS)
        for actions, step in iterate_steps(envs, previous, 40):
            has_acted |= previous.present.numpy()
            for n, reference in enumerate(references):
                last_observation, rewards, terminated, truncated, last_info = reference.step(actions[n].numpy())
                assert step.score[n].tolist() == rewards.tolist() and step.done[n] == (terminated | truncated)[0]
                expected_cut = has_acted[n] & truncated & ~terminated
                assert expected_cut.tolist() == (step.cut[n].tolist() if step.last_frames else [False] * len(rewards))
                has_acted[n] &= not step.done[n]
                assert step.keep[n].tolist() == has_acted[n].tolist()
                for key in {"world_state", "state"} & last_info.keys():
                    assert step.state[n].tolist() == reference.info[key][0].tolist()
                    assert not expected_cut.any() or step.last_state[n].tolist() == last_info[key][0].tolist()
                for player, frames in enumerate(step.frames):
                    size = reference.info["players"].get("obs_size", [None] * len(rewards))[player]
                    if expected_cut[player]:
                        expected = get_expected_frame(space, last_observation, player, pixels)[:size]
                        assert np.array_equal(step.last_frames[player][n], expected)
                    assert step.present[n, player] == (reference.info.get("current_player", [player])[0] == player)
                    if not step.present[n, player]:
                        assert not frames[n].any() and step.masks[player][n].all()
                        continue
                    assert np.array_equal(frames[n], get_expected_frame(space, reference.observation, player, pixels)[:size])
                    if (expected_mask := reference.get_mask(player)) is not None:
                        legal = step.masks[player][n].nonzero()[:, 0] if step.masks else torch.arange(envs.num_actions[player])
                        assert legal.tolist() == np.flatnonzero(expected_mask).tolist()
            previous, episode_count = step, episode_count + step.done.sum()
    assert episode_count >= 3


@pytest.mark.parametrize(
    ("task", "env_kwargs", "action_shape", "low", "high"),
    [
        ("Pendulum-v1", {}, (), -2, 2),
        ("PettingZoo/SISL/Multiwalker-v10", {}, (4,), -1, 1),
        ("MPE2/SimpleSpeakerListener-v4", {"continuous_actions": True}, (5,), 0, 1),
    ],
)
def test_a_continuous_action_is_one_of_evenly_spaced_levels(task, env_kwargs, action_shape, low, high):
    reference = DirectEnv(task, 5, env_kwargs)
    with open_envs(task, env_kwargs, num_envs=1, action_bins=5) as envs:
        assert envs.action_shape == action_shape and set(envs.num_actions) == {5}
        for actions, step in iterate_steps(envs, envs.reset([5]), 10):
            values = low + (high - low) * actions[0].numpy().reshape(len(envs.agents), -1) / 4
            observation, rewards, *_ = reference.step(values)
            assert step.score[0].tolist() == rewards.tolist() and step.frames[-1][0].tolist() == observation[-1].tolist()
        if "Speaker" in task:  # it has three dimensions
            assert step.masks[0][0].sum(1).tolist() == [5, 5, 5, 1, 1] and step.masks[1].all()


@slow
@exhaustive
def test_packed_observations_are_unpacked():
    task, total = "DmcCmuHumanoidRunWalls-v1", 0
    reference = DirectEnv(task, 5, {})
    with open_envs(task, num_envs=1, pixels=True, action_bins=3) as envs:
        for actions, step in iterate_steps(envs, envs.reset([5]), 8):
            observation, rewards, *_ = reference.step(actions[0].numpy() - 1.0)
            assert step.score.item() == np.float32(rewards[0])
            assert np.array_equal(step.frames[0][0], get_expected_frame(reference.pool.observation_space, observation, 0, True))
            total += rewards[0]
    assert total


@pytest.mark.parametrize("task", ["RobotWarehouse-v0", "Jumanji/LevelBasedForaging-v0"])
def test_a_team_that_is_one_player_is_not_centralised_by_default(task):
    with pytest.raises(Stop, match="--composite-spaces single"):
        open_envs(task)


@pytest.mark.parametrize(("task", "sizes", "action_shape"), [("Tetris-v0", (4, 10), ()), ("Connector-v2", (5,) * 10, (10,))])
def test_an_action_of_several_integers_has_its_mask(task, sizes, action_shape):
    reference = DirectEnv(task, 5, {})
    with open_envs(task, num_envs=1, composite_spaces="single") as envs:
        assert envs.action_shape == action_shape
        for actions, step in iterate_steps(envs, envs.reset([5]), 10):
            choices = actions[0, 0].numpy() if action_shape else np.unravel_index(actions.item(), sizes)
            assert step.score[0].tolist() == reference.step(np.array([choices]))[1].tolist()
            assert step.masks[0].flatten().tolist() == reference.observation["action_mask"].ravel().tolist()


def test_a_dead_unit_earns_its_teams_reward_and_a_win_is_reported():
    reported, expected, dead_rewards = [], [], 0
    with open_envs(SMAX, {"enemy_shoots": False}) as passive_envs, open_envs(SMAX) as envs:
        for each in (passive_envs, envs):
            each.info_listener = lambda *report: reported.append(report)
            step = each.reset(SEEDS)
            for _ in range(60):
                masks = torch.stack(step.masks, 1)
                step = each.step((masks * torch.tensor([0, 2, 0, 0, 1, 5, 4, 3])).argmax(-1))  # attack, or else go east
                assert step.present.all() and (step.score == step.score[:, :1]).all()
                dead_rewards += step.score[masks.sum(-1) == 1].sum()
                # JaxMARL's own test of a win is that the last reward includes the bonus of 1.
                expected += [(n, {"battle_won": float(step.score[n, 0] >= 1)}) for n in range(3) if step.done[n]]
    assert reported == expected and {metrics["battle_won"] for _, metrics in reported} == {0, 1} and dead_rewards > 0


@slow
def test_a_terminated_agent_with_no_mask_has_one_action_and_a_blank_observation():
    task, env_kwargs, dead_count = "PettingZoo/Butterfly/KnightsArchersZombies-v11", {"spawn_delay": 2}, 0
    reference = DirectEnv(task, 5, env_kwargs)
    with open_envs(task, env_kwargs, num_envs=1) as envs:
        for actions, step in iterate_steps(envs, envs.reset([5]), 300):
            assert step.score[0].tolist() == reference.step(actions[0].numpy())[1].tolist()
            is_dead = reference.info["players"]["terminated"].tolist()
            assert [not frames.any() for frames in step.frames] == is_dead and step.present.all()
            assert [int(mask.sum()) for mask in step.masks] == [1 if dead else 6 for dead in is_dead]
            if (dead_count := dead_count + sum(is_dead)) > 5:
                break
    assert dead_count


def test_the_numbers_in_the_last_info_are_reported():
    reported, expected = [], []
    with open_envs(HANABI, {"max_life_tokens": 60}, num_envs=1) as envs:
        envs.info_listener, total = lambda _, metrics: reported.append(metrics), 0
        for _, step in iterate_steps(envs, envs.reset([5]), 200):
            total += step.score[0, 0].item()
            if step.done:
                expected, total = [*expected, {"score": total}], 0
    assert len(expected) > 1 and expected[0]["score"] > 0
    reference = DirectEnv("LevelBasedForaging-v0", 5, {})
    with open_envs("LevelBasedForaging-v0", num_envs=1, composite_spaces="single") as envs:
        envs.info_listener = lambda _, metrics: reported.append(metrics)
        for actions, step in iterate_steps(envs, envs.reset([5]), 100):
            info = reference.step(np.array([np.unravel_index(actions.item(), (6, 6))]))[4]
            expected += [{"percent_eaten": info["percent_eaten"].item()}] * step.done.item()
    assert reported == expected and "percent_eaten" in reported[-1]


@slow
def test_the_shaped_reward_falls_linearly_and_is_not_in_the_score():
    references = [DirectEnv(OVERCOOKED, seed, {}) for seed in SEEDS]
    totals = np.zeros(2)  # of the unweighted shaped reward, during the schedule and after it
    with open_envs(OVERCOOKED, shaping_timesteps=600) as envs:
        first = envs.reset(SEEDS)
        assert first.shaping.tolist() == [[0, 0]] * 3
        for t, (actions, step) in enumerate(iterate_steps(envs, first, 400)):
            results = [reference.step(each.numpy()) for reference, each in zip(references, actions)]
            shaped = np.array([result[4]["shaped_reward"] for result in results])
            assert np.allclose(step.shaping, shaped * max(1 - t / 200, 0)) and step.shaping.dtype == torch.float32
            assert step.score.tolist() == [result[1].tolist() for result in results]
            totals[t // 200] += shaped.sum()
    assert totals.all()
    with open_envs(OVERCOOKED) as envs:
        assert envs.reset(SEEDS).shaping is None


def test_exactly_the_tasks_with_a_shaped_reward_are_given_a_schedule():
    for task in (each for each in envpool.list_all_envs() if each.startswith("JaxMARL/")):
        assert has_shaped_reward(f"envpool:{task}") == ("info:shaped_reward" in envpool.make_spec(task).state_array_spec), task


def test_a_frame_skip_sums_rewards_until_an_episode_ends_or_an_action_is_masked():
    references, repeat_counts = [DirectEnv(SMAX, seed, {}) for seed in SEEDS], set()
    with open_envs(SMAX, frame_skip=3) as envs:
        for actions, step in iterate_steps(envs, envs.reset(SEEDS), 30):
            for n, reference in enumerate(references):
                rewards = []
                for _ in range(3):
                    _, reward, terminated, truncated, info = reference.step(actions[n].numpy())
                    rewards.append(reward)
                    if terminated | truncated or not info["players"]["action_mask"][range(3), actions[n]].all():
                        break
                repeat_counts.add(len(rewards))
                assert step.score[n].tolist() == sum(rewards).tolist() and step.done[n] == (terminated | truncated)[0]
                assert [frames[n].tolist() for frames in step.frames] == reference.observation.tolist()
    assert repeat_counts == {1, 2, 3}


@slow
def test_melting_pot_keeps_its_pixels_and_its_bots_are_not_agents():
    reference = DirectEnv("MeltingPot/coins_0", 5, {})
    assert reference.info["players"]["bot_id"][0] < 0 <= reference.info["players"]["bot_id"][1]
    with open_envs("MeltingPot/coins_0", num_envs=1, pixels=True) as envs:
        first = envs.reset([5])
        (seat,) = envs.seats(first)
        assert (seat.image_shape, seat.vector_size) == ((3, 92, 92), 1)
        for t, (actions, step) in enumerate(iterate_steps(envs, first, 20)):
            observation, rewards, *_ = reference.step(np.array([actions.item(), t % 7]))  # the bot ignores its action
            images, vectors = seat.split(step.frames[0][:, None])
            assert np.array_equal(images[0, :, :88, :88].permute(1, 2, 0), observation["RGB"][0] / np.float32(255))
            assert vectors.item() == observation["COLLECTIVE_REWARD"][0] and step.score.item() == rewards[0]


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("task", "fields"), [(SMAX, {"frame_skip": 2}), (HANABI, {}), (OVERCOOKED, {"shaping_timesteps": 900})]
)
@slow
def test_a_restore_is_exact_and_its_replay_is_bounded(task, fields, monkeypatch):
    monkeypatch.setattr(envpool_replay, "MAX_POOL_CALLS", 40)
    env_kwargs, pool_counts, metrics = {"max_episode_steps": 30}, set(), ([], [])
    with open_envs(task, env_kwargs, **fields) as envs, open_envs(task, env_kwargs, threads=2, **fields) as restored:
        step = envs.reset(SEEDS)
        envs.info_listener, restored.info_listener = (lambda *report, log=log: log.append(report) for log in metrics)
        for seed in range(14):
            state = save_and_load(envs.state())
            pool_counts.add(len(state["pools"]))
            assert sum(len(pool["env_ids"][1]) for pool in state["pools"]) < 120
            assert restored.restore(state)
            for actions, step in iterate_steps(envs, step, 9, seed):  # noqa: B020
                assert to_lists(restored.step(actions)) == to_lists(step)
    assert state["pools"][0]["generation"] >= 1 and metrics[0] == metrics[1] and (task == OVERCOOKED or pool_counts == {1, 2})


def test_an_environment_moves_to_a_new_pool_only_between_its_episodes(monkeypatch):
    monkeypatch.setattr(envpool_replay, "MAX_POOL_CALLS", 40)
    references, generations = [DirectEnv(SMAX, seed, {}) for seed in SEEDS], [0, 0, 0]
    with open_envs(SMAX) as envs:
        for actions, step in iterate_steps(envs, envs.reset(SEEDS), 120):
            newest = envs.state()["pools"][-1]["generation"]
            for n in range(3):
                assert step.score[n].tolist() == references[n].step(actions[n].numpy())[1].tolist()
                if step.done[n] and generations[n] < newest:
                    references[n], generations[n] = DirectEnv(SMAX, game_seeds(SEEDS[n], 1, newest)[0], {}), newest
                assert [frames[n].tolist() for frames in step.frames] == references[n].observation.tolist()
    assert min(generations) >= 2


def test_a_restore_that_cannot_be_exact_fails_and_keeps_the_shaping_schedule():
    with open_envs(SMAX) as envs, open_envs(SMAX) as restored:
        list(iterate_steps(envs, envs.reset(SEEDS), 5))
        assert not restored.restore(envs.state() | {"seeds": [1, 2, 3]})
        assert not restored.restore(envs.state() | {"version": "1.3.0"})
        restored.reset(SEEDS)
        assert restored.state()["timesteps"] == 15


@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
def test_replaced_and_closed_pools_end_their_threads(monkeypatch):
    monkeypatch.setattr(envpool_replay, "MAX_POOL_CALLS", 10)
    gc.collect()
    before = set(os.listdir("/proc/self/task"))
    with open_envs("CartPole-v1") as envs:
        list(iterate_steps(envs, envs.reset(SEEDS), 200))
        assert set(os.listdir("/proc/self/task")) - before
    assert len(set(os.listdir("/proc/self/task")) - before) <= 1  # a joined thread can be listed for a moment


def test_drawing_shows_the_current_state_and_the_last_one():
    pool = envpool.make_gymnasium(OVERCOOKED, num_envs=1, env_seed=[5], max_episode_steps=6, render_mode="rgb_array")
    pool.reset()
    with open_envs(OVERCOOKED, {"max_episode_steps": 6}, num_envs=1) as envs:
        for actions, step in iterate_steps(envs, envs.reset([5]), 6):
            pool.step(actions[0].numpy())
            assert np.array_equal(envs.last_image if step.done else envs.draw(), pool.render()[0])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("JaxMARL/overcooked/cramped_rom", {}, "try envpool:JaxMARL/overcooked/cramped_room"),
        ("hanabi", {}, f"try envpool:{HANABI}"),
        ("", {}, "is not a task"),
        (OVERCOOKED, {"env_kwargs": {"layuot": "coord_ring"}}, "layuot"),
        (OVERCOOKED, {"env_kwargs": {"layout": "nowhere"}}, "with its --env-kwargs"),
        (OVERCOOKED, {"env_kwargs": {"max_episode_steps": "long"}}, "wrong type.*max_episode_steps=400"),
        (OVERCOOKED, {"env_kwargs": {"seed": 3}}, "use --seed"),
        (HANABI, {"frame_skip": 2}, "leave out --frame-skip"),
        (SMAX, {"pixels": True}, "ppo_decentralised_ram.py"),
        ("MarlGrid-3AgentCluttered11x11-v0", {}, "ppo_decentralised_pixel.py"),
        ("deep-sea-treasure-v0", {}, "2 objectives"),
    ],
)
def test_bad_input_gets_one_short_line(task, options, message):
    with pytest.raises(Stop, match=message) as error:
        open_envs(task, **options)
    assert "\n" not in str(error.value) and len(str(error.value)) < 500


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(Stop, match=r"pip install .*\[envpool\]"):
        open_envs(OVERCOOKED)


def test_the_script_is_chosen_by_the_observation_space():
    assert isinstance(envpool.make_spec("MarlGrid-3AgentCluttered11x11-v0").observation_space, spaces.Box)
    assert has_image_observations(GameSpec("envpool:MarlGrid-3AgentCluttered11x11-v0"))
    assert not any(has_image_observations(GameSpec(env_id)) for env_id in (f"envpool:{OVERCOOKED}", "climbing"))


def test_the_overhead_benchmark_prints_a_row_for_each_task(capsys):
    assert envpool_overhead.main(["--tasks", SMAX, HANABI, "--num-envs", "2", "--steps", "30", "--repeats", "1"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == [f"| `{SMAX}`", f"| `{HANABI}`"] and all(float(row[3]) > 0 for row in rows)
