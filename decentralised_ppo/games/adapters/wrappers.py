"""Construct an environment in the wrapper for its API."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace

import gymnasium

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.env_wrapper import EnvWrapper
from decentralised_ppo.games.adapters.global_rng import GlobalRngState, preserve_global_rng
from decentralised_ppo.games.adapters.gymnasium_wrapper import GymnasiumEnvWrapper
from decentralised_ppo.games.adapters.pettingzoo_wrappers import AECEnvWrapper, ParallelEnvWrapper
from decentralised_ppo.games.interface import GameSpec
from decentralised_ppo.games.registry import find_env, open_env, wrap_env_errors


def open_wrapped_env(spec: GameSpec) -> EnvWrapper:
    env = open_env(spec.env_id, ({"N": 2} if spec.env_id == "simple_spread" else {}) | spec.env_kwargs)
    if hasattr(env, "agent_iter"):
        if spec.adapter_rules == 1:
            raise Stop(f"--env-id {spec.env_id} is turn-based, which needs --adapter-rules 2")
        if spec.frame_skip > 1:
            raise Stop(f"--env-id {spec.env_id} is turn-based, so no action can be repeated; leave out --frame-skip")
        return AECEnvWrapper(env, spec)
    if isinstance(env, gymnasium.Env) and not hasattr(env, "possible_agents"):
        return GymnasiumEnvWrapper(env, spec)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise Stop(f"--env-id {spec.env_id} makes a {type(env).__name__}, which is not a PettingZoo or Gymnasium environment")
    return ParallelEnvWrapper(env, spec)


@contextmanager
def isolate_probe(env_id: str) -> Iterator[None]:
    """Isolate an inspection of the environment in this process: suppress its warnings and preserve the global generators.

    Its module is imported under a fixed seed, so any random numbers that the import draws are the same in every run.
    """
    with wrap_env_errors(env_id), preserve_global_rng(), warnings.catch_warnings(action="ignore"):
        with GlobalRngState(1):
            importlib.import_module(find_env(env_id)[1].split(":")[0])
        yield


@contextmanager
def open_probe_env(spec: GameSpec) -> Iterator[EnvWrapper]:
    """Yield an environment that has been reset, so that its spaces are defined."""
    if spec.env_id == "simple_spread_v2":  # no current library has it, but its spaces are those of simple_spread
        spec = replace(spec, env_id="simple_spread")
    # Closing an environment may quit pygame, which would close the window of one that the caller is using.
    pygame_in_use = "pygame" in sys.modules and sys.modules["pygame"].display.get_init()
    with isolate_probe(spec.env_id), GlobalRngState(1):
        wrapper = open_wrapped_env(spec)
        with nullcontext() if pygame_in_use else closing(wrapper):
            wrapper.reset(1)
            yield wrapper
