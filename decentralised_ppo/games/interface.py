"""The vector environment interface. Shapes: N environments, A agents, K actions, S stacked frames, T steps.

An action is one index below K. Where `Games.action_shape` is (P,), it is one index for each of P heads, and so actions are
[N, A, P], and each agent's masks are [N, P, K]. The masks then also remove the padding of a head with fewer than K actions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class GameSpec:
    """The arguments of `make_games`: which environment to construct, how many copies, and on which device."""

    env_id: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    frame_skip: int = 1
    adapter_rules: int = 1
    pixels: bool = False  # whether the learner takes images
    num_envs: int = 1
    threads: int = 1
    rom_path: str | None = None
    device: torch.device = torch.device("cpu")  # for environments that are implemented in torch
    action_bins: int = 11  # levels of each dimension of a continuous action
    action_heads: bool = False  # whether the learner can take one head for each part of an action
    shaping_timesteps: int = 0  # the timesteps over which a shaped reward falls to 0; with 0 there is none
    with_state: bool = False  # whether steps should have the environment's global state, for a central critic
    composite_spaces: str | None = None  # whether a Gymnasium environment's Tuple or Dict spaces are a "team" or "single"


class Step(NamedTuple):
    """The result of a step of N environments. An environment whose episode ended has already been reset."""

    frames: list[Any]  # per agent [N, ...]: the current observation; uint8 values are divided by 255
    present: Any  # [N, A] bool: the agent acts in the next step
    score: Any  # [N, A] float32: the unclipped reward, which an agent may receive without having acted
    keep: Any  # [N, A] bool: the agent has acted and its episode continues, so it keeps its hidden state
    done: Any  # [N] bool: the environment's episode ended
    masks: list[Any] | None = None  # per agent [N, K] bool: the legal actions of the next step
    cut: Any = None  # [N, A] bool: truncated by a time limit, so its value is bootstrapped
    last_frames: list[Any] | None = None  # like `frames`: the final observation, where `cut` is true
    shaping: Any = None  # [N, A] float32: a shaped reward, already annealed, which is learned from but is not in the score
    state: Any = None  # [N, D] float32: the global state, if `GameSpec.with_state` is set and the environment has one
    last_state: Any = None  # like `state`: the final one, where any agent's `cut` is true

    @staticmethod
    def from_shared_episode(frames: list[Any], score: np.ndarray, done: np.ndarray) -> Step:
        """Build a step of environments in which all agents start and end their episodes at the same time."""
        present = np.ones(score.shape, bool)
        return Step(frames, present, score, present & ~done[:, None], done)

    @staticmethod
    def join(steps: Sequence[Step], combine: Callable[[Any], Any]) -> Step:
        """Apply `combine`, such as np.array or np.concatenate, to each field of `steps`."""
        return Step._make(
            None if part[0] is None else [combine(x) for x in zip(*part)] if isinstance(part[0], list) else combine(part)
            for part in zip(*steps)
        )

    def to(self, device: torch.device | str) -> Step:
        move = partial(torch.as_tensor, device=device)
        return Step._make(x if x is None else [move(y) for y in x] if isinstance(x, list) else move(x) for x in self)


class View(NamedTuple):
    """One agent's slice of a `Step`."""

    frame: Tensor  # [N, ...]
    keep: Tensor  # [N] bool: false at its first action of an episode
    mask: Tensor | None  # [N, K] bool: the legal actions, if the environment provides a mask
    moving: Tensor | None  # [N] bool: it is this agent's turn, in turn-based environments

    def to(self, device: torch.device) -> View:
        return self if self.frame.device == device else View._make(x if x is None else x.to(device) for x in self)


class Seat(NamedTuple):
    """One agent's index and name, with the shape of its observations and its number of actions."""

    number: int
    name: str
    frame_shape: tuple[int, ...]
    frame_dtype: torch.dtype
    num_actions: int
    image_shape: tuple[int, ...] = ()  # (planes, height, width) of the image in a frame, if the learner takes images
    action_shape: tuple[int, ...] = ()  # as `Games.action_shape`

    @property
    def logits_shape(self) -> tuple[int, ...]:
        """(K,), or (P, K) for an action of P parts."""
        return (*self.action_shape, self.num_actions)

    @property
    def vector_size(self) -> int:
        """The number of values in a frame outside its image. A frame that has both is flat, with the image first."""
        return math.prod(self.frame_shape) - (math.prod(self.image_shape) if self.image_shape else 0)

    def split(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Split `obs` [B, S, ...] into images [B, S × planes, height, width] and vectors [B, S × vector_size]."""
        images, vectors = obs.flatten(2).split([math.prod(self.image_shape), self.vector_size], 2)
        return images.reshape(len(obs), -1, *self.image_shape[1:]), vectors.flatten(1)


class Games:
    """A vector environment of N copies. Each `Step` holds new tensors on `device`, which the caller may keep."""

    agents: list[str]
    num_actions: list[int]
    image_shapes: list[tuple[int, ...]] | None = None  # per agent; by default a frame of two axes is one grey plane
    device = torch.device("cpu")
    tensor_code = False  # whether `step` can be recorded in a CUDA graph, once it has its `rng_draws`
    take_turns = False  # whether an agent can wait, or receive rewards, while it is not present
    action_shape: tuple[int, ...] = ()  # (P,) if every agent has P heads, one for each part of its action
    data_files: Sequence[Path] = ()  # the files that a user's environment reads, which are part of its hash
    # Called inside `step` for every episode that ends, with the environment's index and the numbers in its last `info`.
    # An environment that never has such numbers need not call it.
    info_listener: Callable[[int, dict[str, float]], None] | None = None

    def reset(self, seeds: list[int]) -> Step:
        raise NotImplementedError

    def step(self, actions: Tensor) -> Step:  # actions: [N, A]
        raise NotImplementedError

    def sample_rng_draws(self, count: int) -> Any:
        """Sample the random numbers of the next `count` steps, as tensors, for use in a CUDA graph."""

    @contextmanager
    def use_rng_draws(self, rng_draws: Any) -> Iterator[None]:
        """Make the steps inside the context take their random numbers from `rng_draws`."""
        yield

    def enable_fusion(self, fuser: Any) -> None:
        """Under --fused, switch to a faster implementation of `step`, which `fuser` compiles or captures."""

    def state(self) -> Any:
        """Return what `restore` needs to resume exactly, as tensors and plain values, or None if that is unavailable."""

    def restore(self, state: Any) -> bool:
        """Load `state`, and return whether that succeeded. If it did not, the environments must be reset."""
        raise NotImplementedError

    def make_preprocessor(self) -> Any:
        """Return an `ObservationPreprocessor` that converts the library's observations to this class's frames."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    def views(self, step: Step) -> list[View]:
        absent = [None] * len(step.frames)
        moving = step.present.unbind(1) if self.take_turns else absent
        return list(map(View, step.frames, step.keep.unbind(1), step.masks or absent, moving))

    def seats(self, step: Step) -> list[Seat]:
        shapes = self.image_shapes or [(1, *frames.shape[1:]) if frames.dim() == 3 else () for frames in step.frames]
        return [
            Seat(index, name, tuple(frames.shape[1:]), frames.dtype, self.num_actions[index], shapes[index], self.action_shape)
            for index, (name, frames) in enumerate(zip(self.agents, step.frames))
        ]


def game_seeds(seed: int, count: int, start: int = 0) -> list[int]:
    """Return `count` seeds that no two environments or runs share. ALE reads 0 as the clock and wraps at 32 bits."""
    return (np.random.SeedSequence(seed, spawn_key=(0, start)).generate_state(count) % (2**31 - 1) + 1).tolist()


def derive_seed(env_seed: int, index: int) -> int:
    """Return an environment's seed for its episode or pool `index`. Index 0 has `env_seed` itself."""
    return game_seeds(env_seed, 1, index)[0] if index else env_seed
