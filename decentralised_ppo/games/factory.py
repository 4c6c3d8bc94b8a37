"""Select the fastest implementation of an environment."""

from decentralised_ppo.games.foraging import make_foraging_env
from decentralised_ppo.games.interface import Games, GameSpec
from decentralised_ppo.games.native_envs import make_native_env
from decentralised_ppo.games.particles import make_particle_env


def make_games(spec: GameSpec) -> Games:
    if envs := make_particle_env(spec) or make_foraging_env(spec) or make_native_env(spec):
        return envs
    from decentralised_ppo.games.adapters.subprocess_vector_env import SubprocessVectorEnv  # Gymnasium is slow to import

    return SubprocessVectorEnv(spec)
