"""The environments that have a `Games` class of their own, and so need no `EnvAdapter`."""

from decentralised_ppo.games.interface import Games, GameSpec
from decentralised_ppo.games.matrix import MATRIX_GAMES, MatrixGame
from decentralised_ppo.games.registry import is_atari, is_envpool


def make_native_env(spec: GameSpec) -> Games | None:
    """Return None for any other environment. Most imports are deferred, since Numba and Gymnasium are slow to import."""
    if spec.env_id in MATRIX_GAMES:
        return MatrixGame(spec)
    if is_envpool(spec.env_id):
        from decentralised_ppo.games.adapters.envpool_envs import EnvPoolEnvs

        return EnvPoolEnvs(spec)
    if spec.env_id == "cooperative_pong" and spec.pixels:
        from decentralised_ppo.games.cooperative_pong import CooperativePong

        return CooperativePong(spec)
    if is_atari(spec.env_id):
        from decentralised_ppo.games.atari import Atari

        return Atari(spec)
    return None
