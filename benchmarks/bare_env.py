"""An environment with no learner and no adapter, stepped with random actions: an upper bound on the speed of training on it."""

from dataclasses import dataclass
from itertools import cycle
from math import nan
from typing import Any

import gymnasium
import tyro
from pettingzoo import ParallelEnv

from benchmarks import common
from decentralised_ppo.errors import Stop, command
from decentralised_ppo.games.registry import open_env

SAMPLE_COUNT = 997  # actions are sampled in advance, since sampling can cost a tenth of a step
STEPS_PER_LOG_ROW = 200


@dataclass
class Args(common.RunArgs):
    env_id: str = "simple_spread"
    """a PettingZoo parallel environment or a Gymnasium environment, with no action masks"""


def sample_actions(env: Any) -> list[Any]:
    if isinstance(env, gymnasium.Env):
        return [env.action_space.sample() for _ in range(SAMPLE_COUNT)]
    spaces = {agent: env.action_space(agent) for agent in env.possible_agents}
    return [{agent: space.sample() for agent, space in spaces.items()} for _ in range(SAMPLE_COUNT)]


def step_env(env: Any, actions: Any) -> bool:
    """Apply `actions`, and return whether the episode has ended."""
    if isinstance(env, gymnasium.Env):
        _, _, terminated, truncated, _ = env.step(actions)
        return bool(terminated or truncated)
    env.step({agent: actions[agent] for agent in env.agents})
    return not env.agents


@command
def main(argv: list[str] | None = None) -> int:
    args = tyro.cli(Args, args=argv, description=__doc__)
    env = open_env(args.env_id, {"N": 2} if args.env_id == "simple_spread" else {})
    if not isinstance(env, gymnasium.Env | ParallelEnv):
        raise Stop(f"--bare needs an environment whose agents act simultaneously, and {args.env_id} is turn-based")
    env.reset(seed=args.seed)
    log = common.RunLogger(args.run_dir, "cpu", "no networks")
    for timestep, actions in zip(range(1, args.total_timesteps + 1), cycle(sample_actions(env))):
        if step_env(env, actions):
            env.reset()
        if timestep % STEPS_PER_LOG_ROW == 0:
            log.record_update(timestep, nan)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
