"""Convert observations to frames and masks, and action indices to an environment's own actions.

Training, evaluation and saved policies all use a `SpaceAdapter`, or a batched environment that gives the same frames.
"""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.actions import ActionCodec, make_action_codecs
from decentralised_ppo.games.adapters.envpool_envs import EnvPoolEnvs
from decentralised_ppo.games.adapters.envpool_task import EnvPoolTask
from decentralised_ppo.games.adapters.images import get_image_size, is_picture, is_screen
from decentralised_ppo.games.adapters.observations import (
    ArrayPreprocessor,
    BlankImagePreprocessor,
    CastingPreprocessor,
    GreyscalePreprocessor,
    ImagePreprocessor,
    ObservationLeaf,
    ObservationPreprocessor,
    VectorPreprocessor,
    iterate_leaves,
    remove_mask,
)
from decentralised_ppo.games.adapters.wrappers import EnvWrapper, open_probe_env
from decentralised_ppo.games.interface import GameSpec, Seat
from decentralised_ppo.games.matrix import MATRIX_GAMES
from decentralised_ppo.games.native_envs import make_native_env
from decentralised_ppo.games.registry import check_observation_type, is_atari, is_envpool


class SpaceAdapter:
    """Converts one agent's observations and actions. `agent` is the environment's key for it, which need not be a str."""

    def __init__(self, agent: Any, preprocessor: ObservationPreprocessor, actions: ActionCodec) -> None:
        self.agent, self.preprocessor, self.actions = agent, preprocessor, actions
        self.name, self.num_actions, self.blank = str(agent), actions.count, preprocessor.blank
        self.decode_action = actions.decode_action  # from an index to the environment's own action

    def preprocess_observation(self, observation: Any) -> np.ndarray:
        """Return a new array, of the same shape and dtype as `blank`."""
        return self.check_finite(self.preprocess_unchecked(observation))

    def preprocess_unchecked(self, observation: Any) -> np.ndarray:
        """`frame` without `check_finite`, for a caller that checks a batch of frames at once, which is faster."""
        return self.preprocessor.preprocess(remove_mask(observation))

    def check_finite(self, frames: np.ndarray) -> np.ndarray:
        if frames.dtype != np.uint8 and not np.isfinite(frames).all():
            raise Stop(f"{self.actions.error_prefix} an observation with NaN or infinity")
        return frames

    def get_action_mask(self, observation: Any, info: Any = None) -> np.ndarray:
        """Return the legal actions, [K] bool. If there are none, the agent waits, and the environment gets its action 0."""
        for container in (observation, info):
            if isinstance(container, dict) and container.get("action_mask") is not None:
                return self.actions.flatten_mask(container["action_mask"])
        return self.actions.full_mask

    def make_seat(self, agent_index: int) -> Seat:
        dtype = torch.uint8 if self.blank.dtype == np.uint8 else torch.float32
        image_shape, action_shape = self.preprocessor.image_shape, self.actions.action_shape
        return Seat(agent_index, self.name, self.blank.shape, dtype, self.num_actions, image_shape, action_shape)


def format_error_prefix(spec: GameSpec, agent: Any) -> str:
    return f"--env-id {spec.env_id} gave {agent}"


def make_preprocessor(spec: GameSpec, agent: Any, space: Any) -> ObservationPreprocessor:
    space = remove_mask(space)
    leaves = list(iterate_leaves(space, format_error_prefix(spec, agent)))
    if spec.pixels and spec.adapter_rules > 1:
        has_image = any(get_image_size(leaf.space) for leaf in leaves)
        return ImagePreprocessor(leaves) if has_image else BlankImagePreprocessor(leaves)
    check_observation_type(spec.env_id, spec.pixels, images=is_screen(space))
    if spec.pixels:
        return GreyscalePreprocessor()
    if spec.adapter_rules == 1 and space.dtype != np.float32:
        return CastingPreprocessor(ObservationLeaf((), space, format_error_prefix(spec, agent)))
    return ArrayPreprocessor(leaves[0]) if isinstance(space, spaces.Box) else VectorPreprocessor(leaves)


def make_space_adapters(spec: GameSpec, wrapper: EnvWrapper) -> list[SpaceAdapter]:
    """Return an adapter for each agent of `wrapper`, which must have been reset."""
    declared = wrapper.get_spaces()
    codecs = make_action_codecs(spec, {format_error_prefix(spec, agent): pair[1] for agent, pair in declared.items()})
    space_adapters = [
        SpaceAdapter(agent, make_preprocessor(spec, agent, pair[0]), codec)
        for (agent, pair), codec in zip(declared.items(), codecs, strict=True)
    ]
    if not space_adapters:
        raise Stop(f"--env-id {spec.env_id} has no agents; list them in possible_agents")
    if all(isinstance(space_adapter.preprocessor, BlankImagePreprocessor) for space_adapter in space_adapters):
        check_observation_type(spec.env_id, spec.pixels, images=False)
    return space_adapters


def make_space_adapters_by_name(spec: GameSpec) -> dict[str, SpaceAdapter]:
    """Return an adapter for each agent of any environment, by name and in order of agent index."""
    envs = make_native_env(replace(spec, num_envs=1, threads=1))
    if envs is None:
        with open_probe_env(spec) as wrapper:
            return {space_adapter.name: space_adapter for space_adapter in make_space_adapters(spec, wrapper)}
    with closing(envs):
        if isinstance(envs, EnvPoolEnvs):
            return dict(zip(envs.agents, map(SpaceAdapter, envs.agents, envs.row_preprocessors, envs.codec.codecs)))
        preprocessor = envs.make_preprocessor()
        return {
            agent: SpaceAdapter(agent, preprocessor, ActionCodec(spaces.Discrete(count), format_error_prefix(spec, agent)))
            for agent, count in zip(envs.agents, envs.num_actions)
        }


def get_declared_spaces(spec: GameSpec) -> dict[str, tuple[Any, Any]]:
    """Return each agent's observation space and action space. Atari's need a ROM, and a matrix game declares none."""
    if is_atari(spec.env_id) or spec.env_id in MATRIX_GAMES:
        return {}
    if is_envpool(spec.env_id):
        return EnvPoolTask(spec).get_spaces()
    with open_probe_env(spec) as wrapper:
        return {str(agent): pair for agent, pair in wrapper.get_spaces().items()}


def has_image_observations(spec: GameSpec) -> bool:
    """Whether the pixel script suits the environment better than the RAM script, which would flatten its images."""
    if is_atari(spec.env_id):
        return bool(spec.env_kwargs.get("obs_type", "ram") != "ram")
    return any(
        is_picture(leaf.space) and holds_pixels(leaf.space)
        for agent, (space, _) in get_declared_spaces(spec).items()
        for leaf in iterate_leaves(space, format_error_prefix(spec, agent))
    )


def holds_pixels(space: Any) -> bool:
    """A table with a row for each entity also has two long axes, but is unbounded or has negative values."""
    return len(space.shape) > 2 or not isinstance(space, spaces.Box) or (space.low.min() == 0 and space.high.max() <= 255)
