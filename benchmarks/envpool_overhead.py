"""The CPU time of a timestep through the EnvPool adapter, as a multiple of EnvPool's own.

Both take random legal actions, which are chosen in an untimed pass. The timed passes alternate, and each ratio is the median
over rounds. EnvPool spends an environment's step after each episode on the reset, and those steps are not timesteps.
"""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import tyro

from decentralised_ppo.errors import command
from decentralised_ppo.games import GameSpec, game_seeds
from decentralised_ppo.games.adapters.envpool_envs import EnvPoolEnvs
from decentralised_ppo.games.adapters.space_adapter import has_image_observations

TimedPass = Callable[[], float]  # returns the CPU seconds of a timestep


@dataclass
class Args:
    tasks: tuple[str, ...] = (
        "JaxMARL/overcooked/cramped_room",
        "JaxMARL/HeuristicEnemySMAX/3m",
        "JaxMARL/HeuristicEnemySMAX/2s3z",
        "PettingZoo/Classic/Hanabi-v5",
        "JaxMARL/coin_game",
        "MeltingPot/coins",
    )
    """tasks with discrete actions"""
    num_envs: tuple[int, ...] = (16, 32)
    steps: int = 500
    """in each pass"""
    repeats: int = 5
    """rounds of passes"""


def time_steps(step: Callable[[Any], Any], actions: list[Any]) -> float:
    start = time.process_time()
    for action in actions:
        step(action)
    return time.process_time() - start


def prepare_adapter_pass(envs: EnvPoolEnvs, seeds: list[int], step_count: int) -> TimedPass:
    envs.info_listener = lambda env_index, metrics: None
    generator, step, actions = torch.Generator().manual_seed(0), envs.reset(seeds), []
    for _ in range(step_count):
        masks = step.masks or [torch.ones(len(seeds), count) for count in envs.num_actions]
        actions.append(torch.cat([torch.multinomial(mask.float(), 1, generator=generator) for mask in masks], 1))
        step = envs.step(actions[-1])

    def run_pass() -> float:
        envs.reset(seeds)
        return time_steps(envs.step, actions) / (step_count * len(seeds))

    return run_pass


def prepare_envpool_passes(envs: EnvPoolEnvs, seeds: list[int], step_count: int) -> list[TimedPass]:
    """Return a pass with actions as an array, and one with dicts that spare EnvPool from inferring each row's environment."""
    generator, pool, arrays, dicts = np.random.default_rng(0), envs.task.make_pool(seeds), [], []
    info, timestep_count = pool.reset()[1], 0
    for _ in range(step_count):
        players = info["players"]
        priorities = generator.random((len(players["env_id"]), pool.action_space.n))
        actions = (priorities + players.get("action_mask", 0)).argmax(1).astype(np.int32)
        if envs.take_turns:
            actions = actions[players["id"] == info["current_player"][players["env_id"]]]
            dicts.append({"action": actions, "players": {"env_id": info["env_id"]}})
        else:
            dicts.append({"players": {"env_id": players["env_id"], "action": actions}})
        arrays.append(actions)
        info = pool.step(actions)[4]
        timestep_count += int(np.count_nonzero(info["elapsed_step"]))

    def run_pass(actions: list[Any]) -> float:
        pool = envs.task.make_pool(seeds)
        pool.reset()
        return time_steps(pool.step, actions) / int(timestep_count)

    return [partial(run_pass, arrays), partial(run_pass, dicts)]


@command
def main(argv: list[str] | None = None) -> int:
    args = tyro.cli(Args, args=argv, description=__doc__)
    print("| task | environments | adapter, timesteps a CPU second | × `step(array)` | × `step(dict)` |\n|---|---|---|---|---|")
    for task in args.tasks:
        env_id = f"envpool:{task}"
        pixels = has_image_observations(GameSpec(env_id))
        for env_count in args.num_envs:
            with closing(EnvPoolEnvs(GameSpec(env_id, pixels=pixels, num_envs=env_count, shaping_timesteps=10**9))) as envs:
                seeds = game_seeds(1, env_count)
                passes = [prepare_adapter_pass(envs, seeds, args.steps), *prepare_envpool_passes(envs, seeds, args.steps)]
                seconds = np.array([[run_pass() for run_pass in passes] for _ in range(args.repeats)])
            rate = 1 / np.median(seconds[:, 0])
            array_ratio, dict_ratio = np.median(seconds[:, :1] / seconds[:, 1:], 0)
            print(f"| `{task}` | {env_count} | {rate:,.0f} | {array_ratio:.2f} | {dict_ratio:.2f} |", flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
