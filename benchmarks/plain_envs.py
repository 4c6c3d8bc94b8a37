"""The plain port's environments: PettingZoo's own, behind SuperSuit's wrappers and its vector environment."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import supersuit as ss
from mpe2.all_modules import mpe_environments
from supersuit.vector import MakeCPUAsyncConstructor

from benchmarks.common import FRAME_STACK
from decentralised_ppo.games.roms import get_rom_directory

ATARI = ("space_invaders", "boxing", "pong")
MPE = {name.removeprefix("mpe/").rpartition("_v")[0]: module for name, module in mpe_environments.items()}


def make_env(env_id: str) -> Any:
    """Return one wrapped parallel environment. Raise ValueError if the plain port does not support `env_id`."""
    if env_id in ATARI:
        module = import_module(f"pettingzoo.atari.{env_id}.{env_id}")
        env = module.parallel_env(obs_type="ram", auto_rom_install_path=get_rom_directory())
        env = ss.frame_skip_v0(env, 4)  # without CleanRL's max_observation, which corrupts RAM
    elif env_id == "cooperative_pong":
        module = import_module("pettingzoo.butterfly.cooperative_pong.cooperative_pong")
        env = module.parallel_env(render_mode="rgb_array")  # with no render mode, every frame is black
        env = ss.resize_v1(ss.color_reduction_v0(env, mode="B"), 84, 84)
    elif env_id in MPE:
        env = MPE[env_id].parallel_env(**({"N": 2} if env_id == "simple_spread" else {}))
        spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents]
        if any(pair != spaces[0] for pair in spaces):
            raise ValueError(f"the plain port needs agents with equal observations and actions, which {env_id} lacks")
    else:
        raise ValueError(
            f"the plain port supports {', '.join(ATARI)}, cooperative_pong and mpe2's environments, not {env_id!r}"
        )
    if env_id in ("simple_spread", "space_invaders"):
        env = ss.clip_reward_v0(env)  # after the frame skip, so that a whole step's reward is within ±1
    return ss.frame_stack_v1(env, FRAME_STACK)


def make_seeded_env(env_id: str, seed: int) -> Any:
    env = ss.pettingzoo_env_to_vec_env_v1(make_env(env_id))
    env.reset(seed=seed)
    return env


def make_vector_env(env_id: str, num_envs: int, seed: int, workers: int) -> Any:
    """Return a vector environment with one row per agent, grouped by environment. Reset it without a seed.

    This is what `concat_vec_envs_v1` builds, but with each environment seeded here: its own seeds repeat across workers.
    """
    example = make_seeded_env(env_id, seed)
    env_seeds = np.random.SeedSequence(seed).generate_state(num_envs) >> 1
    env_factories = [partial(make_seeded_env, env_id, int(env_seed)) for env_seed in env_seeds]
    return MakeCPUAsyncConstructor(min(workers, num_envs))(env_factories, example.observation_space, example.action_space)
