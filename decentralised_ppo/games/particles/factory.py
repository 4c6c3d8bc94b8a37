"""The environments and arguments that the particle world supports, and the choice of its backend."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.interface import GameSpec
from decentralised_ppo.games.particles.arrays import NumPyBackend, TorchBackend
from decentralised_ppo.games.particles.scenarios import (
    Adversary,
    ContinuousSpread,
    Reference,
    SpeakerListener,
    Spread,
    SpreadV2,
    Tag,
)
from decentralised_ppo.games.particles.vector_env import NumPyParticleEnv, ParticleEnv, TorchParticleEnv
from decentralised_ppo.games.particles.visibility import Visibility
from decentralised_ppo.games.registry import check_observation_type

MAX_CYCLES = 25
SCENARIOS: dict[str, Any] = {
    "simple_spread": Spread,
    "simple_spread_v2": SpreadV2,
    "simple_reference": Reference,
    "simple_speaker_listener": SpeakerListener,
    "simple_adversary": Adversary,
    "simple_tag": Tag,
    "lee_simple_reference": Reference,
    "lee_simple_tag": Tag,
}


def is_count(value: Any, minimum: int = 1) -> bool:
    return type(value) is int and value >= minimum


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


# The supported values of each argument. Any other is passed to mpe2, which accepts or rejects it.
ARGUMENT_VALIDATORS: dict[str, Callable[[Any], bool]] = {
    "N": is_count,
    "num_good": is_count,
    "num_adversaries": is_count,
    "num_obstacles": lambda value: is_count(value, minimum=0),
    "local_ratio": lambda value: is_number(value) and 0 <= value <= 1,
    "curriculum": lambda value: type(value) is bool,
    "terminate_on_success": lambda value: type(value) is bool,
    "num_agent_neighbors": lambda value: value is None or is_count(value),
    "num_landmark_neighbors": lambda value: value is None or is_count(value),
    "radius": lambda value: value is None or (is_number(value) and value > 0),
    "knn_mode": lambda value: value in ("compact", "masked"),
    "max_cycles": is_count,
    "continuous_actions": lambda value: type(value) is bool,
    "render_mode": lambda value: value in (None, "rgb_array"),
}
COMMON_ARGUMENTS = {"max_cycles", "continuous_actions", "render_mode"}  # every environment has them, and no scenario needs them


def supports_arguments(scenario: Any, kwargs: dict[str, Any]) -> bool:
    known = {*inspect.signature(scenario).parameters, *COMMON_ARGUMENTS}
    if "visibility" in known:
        known |= set(inspect.signature(Visibility).parameters)
    return all(
        name in known and name in ARGUMENT_VALIDATORS and ARGUMENT_VALIDATORS[name](value) for name, value in kwargs.items()
    )


def prefers_torch(device: torch.device) -> bool:
    return device.type != "cpu"


def make_particle_env(spec: GameSpec) -> ParticleEnv | None:
    """Return None if the particle world does not support the environment or one of its arguments."""
    scenario = SCENARIOS.get(spec.env_id)
    if scenario is None:  # as for an import path into mpe2, which thus reaches mpe2's own code
        return None
    check_observation_type(spec.env_id, spec.pixels, images=False)
    if scenario is SpreadV2 and (spec.env_kwargs or spec.frame_skip != 1):
        raise Stop("--env-id simple_spread_v2 takes no --env-kwargs or --frame-skip; simple_spread takes both")
    is_continuous = spec.env_kwargs.get("continuous_actions") is True
    if not supports_arguments(scenario, spec.env_kwargs) or (is_continuous and not (scenario is Spread and spec.action_heads)):
        return None
    max_cycles = spec.env_kwargs.get("max_cycles", MAX_CYCLES)
    kwargs = {name: value for name, value in spec.env_kwargs.items() if name not in COMMON_ARGUMENTS}
    if is_continuous:
        world = ContinuousSpread(NumPyBackend(), spec.num_envs, spec.action_bins, **kwargs)
        return NumPyParticleEnv(world, max_cycles, spec.frame_skip, truncates=False)
    world = scenario(NumPyBackend(), spec.num_envs, **kwargs)
    truncates = not isinstance(world, Spread)  # Spread's time limit is part of the task, as in the dissertation
    # A CUDA graph cannot branch on truncations, or on episodes that end early or within a step.
    capturable = not truncates and not world.terminate_on_success and max_cycles % spec.frame_skip == 0
    if prefers_torch(spec.device) and capturable and world.visibility.is_full:
        return TorchParticleEnv(scenario(TorchBackend(spec.device), spec.num_envs, **kwargs), max_cycles, spec.frame_skip)
    return NumPyParticleEnv(world, max_cycles, spec.frame_skip, truncates)
