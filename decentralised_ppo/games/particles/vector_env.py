"""A particle world as a vector environment: its episodes, its frame skip and its saved state."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.games.interface import Games, Step
from decentralised_ppo.games.particles.world import FRAME_SECONDS, NO_MESSAGE, World

COMPILED_STEP_CHECK_COUNT = 32  # enough for agents to collide, and for an episode of the usual length to end


class ParticleEnv(Games):
    """The base of the NumPy and torch implementations. They save the same state, so a run can change device."""

    frames_per_second = 1 / FRAME_SECONDS

    def __init__(self, world: World, max_cycles: int, frame_skip: int) -> None:
        self.world, self.max_cycles, self.frame_skip = world, max_cycles, frame_skip
        self.agents, self.num_actions = [agent.name for agent in world.agents], world.num_actions
        self.action_shape = world.action_shape
        self.frame_counts = np.zeros(world.num_envs, int)  # [N]: the number of frames of each episode so far

    def reset(self, seeds: list[int]) -> Step:
        self.generators = [np.random.default_rng(seed) for seed in seeds]
        self.reset_envs(np.arange(len(seeds)))
        score = np.zeros((len(seeds), len(self.agents)), np.float32)
        return Step.from_shared_episode(self.observe(), score, np.ones(len(seeds), bool)).to(self.device)

    def reset_envs(self, env_indices: np.ndarray) -> None:
        """Begin a new episode in each of the environments `env_indices`."""
        world, generators = self.world, [self.generators[index] for index in env_indices.tolist()]
        initial_states, world.goals[:, env_indices] = world.sample_initial_states(generators)
        world.state[..., world.backend.from_numpy(env_indices)] = world.backend.from_numpy(initial_states)
        world.messages[:, env_indices] = NO_MESSAGE
        world.update_distances()
        self.frame_counts[env_indices] = 0

    def observe(self) -> list[Tensor]:
        backend = self.world.backend
        return [
            frames
            for components in self.world.observe()
            for frames in backend.to_batch_first(backend.concatenate(components, 1)).unbind()
        ]

    def draw(self) -> np.ndarray:
        """Render environment 0 as an RGB image."""
        from decentralised_ppo.games.particles.rendering import render_world  # training has no need of Pillow

        return render_world(self.world)

    def get_state_arrays(self) -> dict[str, Tensor]:
        """Return views of the world's arrays, each [N, ...]."""
        world = self.world
        arrays = {"position": world.position, "landmarks": world.landmark_position, "velocity": world.velocity}
        arrays |= {"goals": world.goals} if world.num_goals else {}
        return {name: torch.as_tensor(array).movedim(-1, 0) for name, array in arrays.items()}

    def state(self) -> Any:
        arrays = {name: array.to("cpu", copy=True) for name, array in self.get_state_arrays().items()}
        generators = [generator.bit_generator.state for generator in self.generators]
        return arrays | {"time": self.frame_counts.tolist(), "generators": generators}

    def restore(self, state: Any) -> bool:
        for name, array in self.get_state_arrays().items():
            array.copy_(torch.as_tensor(state[name], dtype=array.dtype))
        for generator, saved in zip(self.generators, state["generators"], strict=True):
            generator.bit_generator.state = saved
        self.frame_counts[:] = state["time"]
        self.world.messages[:] = NO_MESSAGE  # the next frame replaces them before they are observed
        self.world.update_distances()
        return True


class NumPyParticleEnv(ParticleEnv):
    """Any scenario, in NumPy. If `truncates`, the time limit is a truncation, and otherwise it is part of the task."""

    def __init__(self, world: World, max_cycles: int, frame_skip: int, truncates: bool) -> None:
        super().__init__(world, max_cycles, frame_skip)
        self.truncates = truncates
        self.all_agents = np.ones((world.num_envs, len(self.agents)), bool)

    def step_frame(self, actions: np.ndarray) -> np.ndarray:
        self.world.move(actions)
        self.frame_counts += 1
        return self.world.compute_rewards()

    def compute_dones(self) -> np.ndarray:
        return (self.frame_counts >= self.max_cycles) | self.world.has_succeeded()

    def repeat_actions(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Repeat `actions` for a step's frames. Return the summed rewards [A, N], and which episodes ended [N]."""
        world = self.world
        rewards, done = self.step_frame(actions), self.compute_dones()
        for _ in range(self.frame_skip - 1):
            if done.all():
                break
            final_state = world.state[..., done]
            rewards += self.step_frame(actions) * ~done
            if done.any():  # those environments keep their final state, while the others continue
                world.state[..., done] = final_state
                world.update_distances()
            done = self.compute_dones()
        return rewards, done

    def step(self, actions: Tensor) -> Step:
        rewards, done = self.repeat_actions(actions.cpu().numpy().T)
        keep, cut, last_frames = self.all_agents.copy(), None, None
        if np.count_nonzero(done):
            if self.truncates and (truncated := done & ~self.world.has_succeeded()).any():
                cut, last_frames = torch.from_numpy(self.all_agents & truncated[:, None]), self.observe()
            keep[done] = False
            self.reset_envs(np.flatnonzero(done))
        present, score = torch.from_numpy(self.all_agents.copy()), self.world.backend.to_batch_first(rewards)
        return Step(self.observe(), present, score, torch.from_numpy(keep), torch.from_numpy(done), None, cut, last_frames)


class TorchParticleEnv(ParticleEnv):
    """Spread in torch, for a CUDA graph. All episodes last the same whole number of steps, and none is bootstrapped."""

    tensor_code = True

    def __init__(self, world: World, max_cycles: int, frame_skip: int) -> None:
        super().__init__(world, max_cycles, frame_skip)
        self.device = world.state.device
        self.present = torch.ones(world.num_envs, len(self.agents), dtype=torch.bool, device=self.device)
        self.draws: Iterator[tuple[Tensor, ...]] | None = None
        self.fast_advance: Callable[..., tuple[list[Tensor], Tensor]] = self.advance

    def enable_fusion(self, fuser: Any) -> None:
        self.fast_advance = fuser.compile(self.advance, COMPILED_STEP_CHECK_COUNT)

    def sample_rng_draws(self, count: int) -> tuple[Tensor, ...]:
        """Return whether each step is terminal [T], the initial states [E, rows, xy, N], and each step's index in E [T]."""
        frames = self.frame_counts[0] + self.frame_skip * np.arange(1, count + 1)
        ends = frames % self.max_cycles == 0
        max_episode_count = math.ceil(count * self.frame_skip / self.max_cycles)  # a graph's inputs must always have one shape
        initial_states = np.zeros((max_episode_count, *self.world.state.shape))
        for initial_state in initial_states[: ends.sum()]:
            initial_state[:] = self.world.sample_initial_states(self.generators)[0]
        self.frame_counts[:] = frames[-1] % self.max_cycles
        return tuple(map(self.world.backend.from_numpy, (ends, initial_states, np.maximum(ends.cumsum() - 1, 0))))

    @contextmanager
    def use_rng_draws(self, rng_draws: tuple[Tensor, ...]) -> Iterator[None]:
        ends, initial_states, state_indices = rng_draws
        done = ends[:, None].repeat(1, self.world.num_envs)  # [T, N]
        self.draws = zip(done, self.present & ~done[..., None], initial_states[state_indices])
        try:
            yield
        finally:
            self.draws = None

    def step(self, actions: Tensor) -> Step:
        if self.draws is None:
            with self.use_rng_draws(self.sample_rng_draws(1)):
                return self.step(actions.to(self.device))
        done, keep, initial_state = next(self.draws)
        frames, score = self.fast_advance(actions, done, initial_state)
        return Step(frames, self.present, score, keep, done)

    def advance(self, actions: Tensor, done: Tensor, initial_state: Tensor) -> tuple[list[Tensor], Tensor]:
        """Step, and then reset the environments that are `done` to `initial_state`. Return the frames and the scores."""
        world = self.world
        world.move(actions.T)
        rewards = world.compute_rewards()
        for _ in range(self.frame_skip - 1):
            world.move(actions.T)
            rewards += world.compute_rewards()
        torch.where(done, initial_state, world.state, out=world.state)
        world.update_distances()
        return self.observe(), world.backend.to_batch_first(rewards)
