"""The batched particle environments, against mpe2."""

import importlib
import json
from contextlib import closing

import cuda_fakes
import numpy as np
import pytest
import torch
from env_support import save_and_load
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils._pytree import tree_leaves
from training_support import ROOT, collect_episodes, is_same_run, open_team, train, train_until

from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec, make_games
from decentralised_ppo.games.particles import ParticleEnv, factory
from decentralised_ppo.gru import dispatch
from decentralised_ppo.storage.migrations import migrate_env_state

SEEDS = [3, 14, 15]
NAMES = ["simple_spread", "simple_reference", "simple_speaker_listener", "simple_adversary", "simple_tag"]


def make_envs(name, kwargs=None, skip=1, count=3, **spec_fields):
    return make_games(GameSpec(name, kwargs or {}, skip, num_envs=count, **spec_fields))


@pytest.fixture
def torch_backend(monkeypatch):
    """Select the backend as a GPU does."""
    monkeypatch.setattr(factory, "prefers_torch", lambda device: True)


def take_random_steps(envs, count, seed=0, num_envs=3):
    actions = np.random.default_rng(seed).integers(envs.num_actions, size=(count, num_envs, len(envs.agents)))
    return [envs.step(torch.from_numpy(each)) for each in actions]


def assert_same_steps(steps, expected, atol=0.0):
    for step, other in zip(steps, expected, strict=True):
        torch.testing.assert_close(step._replace(masks=None), other._replace(masks=None), rtol=0, atol=atol)


class ReferenceEnv:
    """An mpe2 environment, with a policy that usually moves towards a target, so that agents collide, catch and succeed."""

    def __init__(self, name, kwargs, seed):
        module = importlib.import_module(f"mpe2.{name}.{name}")
        self.env = module.parallel_env(**({"N": 2} if name == "simple_spread" else {}) | kwargs)
        self.names, self.world = self.env.possible_agents, self.env.unwrapped.world
        self.num_actions = [self.env.action_space(name).n for name in self.names]
        self.observations, self.random = self.env.reset(seed=seed)[0], np.random.default_rng(seed)
        self.to_landmarks = name == "simple_spread" and kwargs.get("terminate_on_success")

    def choose_actions(self):
        actions = self.random.integers(self.num_actions)
        targets = self.world.landmarks if self.to_landmarks else [self.world.agents[-1]] * (len(self.names) - 1)
        for agent_index, (agent, target) in enumerate(zip(self.world.agents, targets)):
            x, y = target.state.p_pos - agent.state.p_pos - 0.3 * agent.state.p_vel
            if self.num_actions[agent_index] == 5 and self.random.random() < 0.8:
                actions[agent_index] = 1 + (x > 0) if abs(x) > abs(y) else 3 + (y > 0)
        return actions

    def repeat_actions(self, actions, skip):
        """Return the summed rewards, whether the episode ended, and whether it was truncated."""
        total = np.zeros(len(self.names))
        for _ in range(skip):
            self.observations, rewards, _, truncated, _ = self.env.step(dict(zip(self.names, actions.tolist())))
            total += [rewards[name] for name in self.names]
            if not self.env.agents:
                break
        return total, not self.env.agents, all(truncated.values())

    def assert_observations_equal(self, frames, env_index):
        for name, own in zip(self.names, frames, strict=True):
            assert own.dtype == torch.float32 and own[env_index].shape == self.observations[name].shape
            assert_allclose(own[env_index], self.observations[name], rtol=0, atol=1e-6, err_msg=name)

    def has_collision(self):
        entities = [entity for entity in self.world.entities if entity.collide]
        pairs = [(first, second) for first in entities for second in entities if first is not second and first.movable]
        return any(np.linalg.norm(a.state.p_pos - b.state.p_pos) < a.size + b.size for a, b in pairs)


def assert_matches_mpe2(name, kwargs, skip, frames=56):
    """Take the same actions in both implementations, and compare every field of every step."""
    envs, references = make_envs(name, kwargs, skip), [ReferenceEnv(name, kwargs, seed) for seed in SEEDS]
    assert isinstance(envs, ParticleEnv)
    assert (envs.agents, envs.num_actions) == (references[0].names, references[0].num_actions)
    first = envs.reset(SEEDS)
    assert first.present.all() and first.done.all() and not first.keep.any() and not first.score.any()
    for env_index, reference in enumerate(references):
        reference.assert_observations_equal(first.frames, env_index)
    endings, collision_count = [], 0
    for _ in range(-(-frames // skip)):
        actions = np.array([reference.choose_actions() for reference in references])
        step = envs.step(torch.from_numpy(actions))
        assert step.present.all() and step.present.shape == step.keep.shape == actions.shape
        for env_index, reference in enumerate(references):
            rewards, done, truncated = reference.repeat_actions(actions[env_index], skip)
            assert_allclose(step.score[env_index], rewards, rtol=1e-6, atol=1e-6)
            assert step.done[env_index] == done and (step.keep[env_index] != done).all()
            cut = truncated and name != "simple_spread"
            assert (step.cut[env_index] == cut).all() if step.cut is not None else not cut
            if cut:
                reference.assert_observations_equal(step.last_frames, env_index)
            collision_count += reference.has_collision()
            if done:
                endings.append(truncated)
                reference.observations = reference.env.reset()[0]
            reference.assert_observations_equal(step.frames, env_index)
    assert len(endings) >= 2 * len(SEEDS)
    if name in ("simple_spread", "simple_tag") and len(envs.agents) > 1 and not references[0].to_landmarks:
        assert collision_count >= 3, "the episodes must hold collisions"
    if kwargs.get("terminate_on_success"):
        assert any(endings) and not all(endings), "some episodes must succeed, and some run out of time"
    return envs


CAPTURABLE = [
    ({}, 1),
    ({"N": 1, "max_cycles": 1}, 1),
    ({"N": 3, "continuous_actions": False, "render_mode": "rgb_array"}, 1),
    ({"N": 5, "local_ratio": 0.2, "max_cycles": 12}, 3),
    ({"N": 3, "curriculum": True, "local_ratio": 0.9}, 5),
]
ON_THE_HOST = [
    ("simple_spread", {"local_ratio": 1}, 2),
    ("simple_spread", {"terminate_on_success": True, "max_cycles": 14}, 1),
    ("simple_spread", {"N": 1, "terminate_on_success": True, "max_cycles": 11}, 3),
    ("simple_spread", {"N": 4, "num_agent_neighbors": 2, "num_landmark_neighbors": 6}, 1),
    ("simple_spread", {"N": 4, "num_agent_neighbors": 1, "radius": 0.8, "knn_mode": "masked"}, 1),
    ("simple_reference", {}, 1),
    ("simple_reference", {"local_ratio": 0.1, "max_cycles": 10}, 4),
    ("simple_speaker_listener", {}, 1),
    ("simple_speaker_listener", {"max_cycles": 7}, 2),
    ("simple_adversary", {}, 1),
    ("simple_adversary", {"N": 1, "max_cycles": 3}, 4),
    ("simple_adversary", {"N": 4, "radius": 1, "num_landmark_neighbors": 2}, 2),
    ("simple_tag", {}, 1),
    ("simple_tag", {"num_good": 3, "num_adversaries": 2, "num_obstacles": 4, "curriculum": True}, 2),
    ("simple_tag", {"num_adversaries": 1, "num_obstacles": 0, "radius": 0.7}, 1),
    ("simple_tag", {"terminate_on_success": True, "max_cycles": 14}, 3),
    ("simple_tag", {"num_good": 2, "num_agent_neighbors": 3}, 1),
    ("simple_tag", {"num_good": 2, "num_landmark_neighbors": 1}, 1),
    ("simple_tag", {"num_good": 2, "num_agent_neighbors": 2, "radius": 1.2, "knn_mode": "masked"}, 1),
]


@pytest.mark.slow
@pytest.mark.parametrize(("kwargs", "skip"), CAPTURABLE, ids=str)
@pytest.mark.parametrize("tensors", [False, True], ids=["numpy", "torch"])
def test_spread_matches_mpe2(kwargs, skip, tensors, monkeypatch):
    monkeypatch.setattr(factory, "prefers_torch", lambda device: tensors)
    assert assert_matches_mpe2("simple_spread", kwargs, skip).tensor_code == tensors


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kwargs", "skip"), ON_THE_HOST, ids=str)
def test_an_uncapturable_env_matches_mpe2_on_the_host(name, kwargs, skip, torch_backend):
    assert not assert_matches_mpe2(name, kwargs, skip).tensor_code


def test_prey_that_leave_the_screen_are_penalised_as_in_mpe2():
    envs, reference = make_envs("simple_tag", {"max_cycles": 50}, count=1), ReferenceEnv("simple_tag", {"max_cycles": 50}, 1)
    envs.reset([1])
    actions = np.array([0, 0, 0, 2])
    penalties = np.array([-envs.step(torch.from_numpy(actions[None])).score[0, 3] for _ in range(50)])
    assert_allclose(penalties, [-reference.repeat_actions(actions, 1)[0][3] for _ in range(50)], rtol=1e-6)
    assert ((penalties > 0) & (penalties < 1)).any() and ((penalties > 1) & (penalties < 10)).any() and penalties[-1] == 10


@pytest.mark.parametrize("tensors", [False, True], ids=["numpy", "torch"])
def test_simple_spread_v2_matches_pettingzoo_1_22_3(tensors, monkeypatch):
    monkeypatch.setattr(factory, "prefers_torch", lambda device: tensors)
    recorded = np.load(ROOT / "tests/data/simple_spread_v2.npz")
    assert (np.hypot(*recorded["seen"][..., 8:10].T) < 0.3).sum() > 50, "the recording must hold collisions"
    envs = make_envs("simple_spread_v2", count=4)
    step = envs.reset(recorded["seeds"].tolist())
    for observations, actions, rewards, done in zip(*(recorded[name] for name in ("seen", "actions", "rewards", "done"))):
        assert_allclose(torch.cat(step.frames, 1), observations, atol=1e-6)
        step = envs.step(torch.tensor(actions).long())
        assert_allclose(step.score, rewards, atol=1e-6)
        assert_array_equal(step.done, done[:, 0])
        assert step.cut is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["simple_spread", "lee_simple_reference", "lee_simple_tag"])
def test_a_rollout_is_what_it_is_through_the_adapter(name):
    flags = f"--env-id {name} --frame-skip 2 --clip-rewards True --threads 1"
    with open_team(flags) as fast, open_team(f"{flags} --env-kwargs benchmark_data=False") as adapted:
        assert isinstance(fast.games, ParticleEnv) and not isinstance(adapted.games, ParticleEnv)
        episodes = collect_episodes(fast)
        assert len(episodes) == 8
        assert_allclose(episodes, collect_episodes(adapted), atol=1e-4)
        for actual, expected in zip(fast.agents, adapted.agents, strict=True):
            assert (actual.buffer.cuts is None) == (name == "simple_spread"), "only its time limit is not bootstrapped"
            for part in ("obs", "actions", "rewards", "keep", "present", "masks", "cuts"):
                torch.testing.assert_close(getattr(actual.buffer, part), getattr(expected.buffer, part))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("simple_spread", {"n": 3}, "'n'"),
        ("simple_spread", {"num_envs": 3}, "'num_envs'"),
        ("simple_spread", {"N": 2.5}, "integer"),
        ("simple_spread", {"local_ratio": 2}, "local_ratio"),
        ("simple_reference", {"radius": 1}, "'radius'"),
        ("simple_adversary", {"curriculum": True}, "'curriculum'"),
        ("simple_tag", {"knn_mode": "nearest"}, "knn_mode"),
        ("simple_spread_v2", {"N": 3}, "takes no --env-kwargs"),
    ],
)
def test_an_argument_that_mpe2_would_refuse_is_refused(name, kwargs, message):
    with pytest.raises(Stop, match=message):
        make_envs(name, kwargs)


@pytest.mark.parametrize("name", NAMES)
def test_the_pixel_script_is_refused(name):
    with pytest.raises(Stop, match="ppo_decentralised_ram.py"):
        make_envs(name, pixels=True)


def test_an_import_path_selects_mpe2s_own_env():
    with closing(make_envs("mpe2.simple_spread_v4", count=1)) as envs:
        assert not isinstance(envs, ParticleEnv) and len(envs.agents) == 3


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tensors", [False, True], ids=["numpy", "torch"])
def test_later_steps_do_not_modify_a_returned_step_or_state(name, tensors, monkeypatch):
    monkeypatch.setattr(factory, "prefers_torch", lambda device: tensors)
    envs, kept = make_envs(name, {"max_cycles": 2}), []
    envs.reset(SEEDS)
    for seed in range(5):
        parts = tree_leaves([take_random_steps(envs, 1, seed), envs.state()])
        kept += [(part, part.clone()) for part in parts if isinstance(part, torch.Tensor)]
    assert all(torch.equal(part, copy) for part, copy in kept)


@pytest.mark.parametrize(
    ("name", "kwargs"), [*((name, {}) for name in NAMES), ("simple_tag", {"terminate_on_success": True, "num_adversaries": 30})]
)
def test_a_restored_copy_continues_exactly(name, kwargs):
    envs, copy = make_envs(name, kwargs), make_envs(name, kwargs)
    envs.reset(SEEDS)
    copy.reset([1, 1, 1])
    take_random_steps(envs, 33)
    assert len(set(envs.frame_counts)) > 1 or not kwargs, "episodes that end early must have desynchronised the environments"
    assert copy.restore(save_and_load(envs.state()))
    assert_same_steps(take_random_steps(copy, 45), take_random_steps(envs, 45))


def test_a_state_moves_between_the_host_and_a_gpus_code(request):
    host = make_envs("simple_spread", {"N": 3})
    request.getfixturevalue("torch_backend")
    tensors = make_envs("simple_spread", {"N": 3})
    host.reset(SEEDS)
    tensors.reset([1, 1, 1])
    for saving, restoring in ((host, tensors), (tensors, host)):
        take_random_steps(saving, 13)
        restoring.restore(save_and_load(saving.state()))
        assert_same_steps(take_random_steps(restoring, 30), take_random_steps(saving, 30), atol=1e-6)


@pytest.mark.parametrize("name", ["simple_spread", "simple_reference"])
def test_a_state_that_an_earlier_release_saved_carries_on_as_it_did_there(name):
    """Each state is from a checkpoint of version 0.2.1, and the expected values are that version's next steps."""
    recorded = json.loads((ROOT / "tests/data/released_particle_states.json").read_text())[name]
    envs = make_envs(name, count=2)
    envs.reset([1, 1])
    assert envs.restore(migrate_env_state(recorded["state"]))
    steps = [envs.step(torch.tensor(actions)) for actions in recorded["actions"]]
    assert any(step.done.all() for step in steps)
    assert_allclose(sum(step.score for step in steps), recorded["total_score"], rtol=1e-5)
    assert_allclose(torch.stack(steps[-1].frames), recorded["final_frames"], atol=1e-6)


def train_in_two_parts(directory, flags, stop=2, updates=4):
    train_until(stop, directory, flags, updates=updates)
    assert train(directory, flags, updates=updates) == 0


@pytest.mark.slow
def test_an_interrupted_run_resumes_exactly(tmp_path):
    flags = "--env-id simple_speaker_listener --frame-skip 2 --update-epochs 1"
    assert train(tmp_path / "whole", flags, updates=4) == 0
    train_in_two_parts(tmp_path / "parts", flags)
    assert is_same_run(tmp_path / "whole", tmp_path / "parts")


def test_spread_steps_without_reading_the_device():
    envs = make_envs("simple_spread", {"N": 3, "max_cycles": 4}, skip=2, device=torch.device("meta"))
    steps = [envs.reset(SEEDS), *take_random_steps(envs, 3)]
    assert envs.tensor_code and all(part.is_meta for part in tree_leaves(steps) if part is not None)


@pytest.mark.parametrize("name", ["simple_spread", "simple_spread_v2"])
def test_a_recorded_step_of_spread_has_few_operations(name, torch_backend):
    envs, actions = make_envs(name), torch.zeros(3, 2, dtype=torch.long)
    envs.reset(SEEDS)
    with envs.use_rng_draws(envs.sample_rng_draws(1)), cuda_fakes.Graph() as graph:
        envs.step(actions)
    assert 0 < sum(not operation.is_view for operation, *_ in graph.operations) <= 25


@pytest.mark.slow
def test_a_rollout_recorded_as_one_graph_trains_exactly_as_running_it(tmp_path, monkeypatch, torch_backend):
    """Rollouts of 8 steps hold two or three ends of these episodes, at different steps each time."""
    flags = "--env-id simple_spread --env-kwargs max_cycles=6 --frame-skip 2 --update-epochs 1 --num-minibatches 1"
    flags += " --num-steps 8 --bptt-steps 4 --total-timesteps 160"
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # it packs weights, which a GPU does not
    assert train(tmp_path / "plain", flags) == 0
    graphs = cuda_fakes.fake_cuda_graphs(monkeypatch)
    train_in_two_parts(tmp_path / "graphs", flags, stop=1)  # two rollouts are checked, one recorded, one replayed
    frames = [sum(operation == torch.ops.aten.softplus.default for operation, *_ in graph.operations) for graph in graphs]
    assert max(frames) == 8 * 2, "one graph holds every frame of a rollout"
    assert is_same_run(tmp_path / "plain", tmp_path / "graphs")


@pytest.mark.parametrize("name", NAMES)
def test_an_image_shows_each_entity_at_its_position_in_mpe2(name, torch_backend):
    envs, reference = make_envs(name), ReferenceEnv(name, {}, SEEDS[0])
    envs.reset(SEEDS)
    image = envs.draw()
    assert image.shape == (480, 480, 3) and image.dtype == np.uint8
    assert envs.frames_per_second == reference.env.metadata["render_fps"]
    rows, columns = np.indices(image.shape[:2]) + 0.5
    points = np.stack([columns - 240, 240 - rows], -1) / 160
    outside = np.min(
        [np.linalg.norm(points - entity.state.p_pos, axis=-1) - entity.size for entity in reference.world.entities], 0
    )
    blank = (image == 255).all(-1)
    assert blank[outside > 0.05].all() and not blank[outside < -0.02].any()
