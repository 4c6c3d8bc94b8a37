"""Vector environments that step any environment in this process."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from decentralised_ppo.games.adapters.env_shard import EnvShard, RenderedShard
from decentralised_ppo.games.adapters.global_rng import preserve_global_rng
from decentralised_ppo.games.adapters.probe import EnvDescription, EnvProbe
from decentralised_ppo.games.adapters.sharded_vector_env import ShardedVectorEnv
from decentralised_ppo.games.adapters.subprocess_vector_env import SubprocessVectorEnv
from decentralised_ppo.games.interface import GameSpec
from decentralised_ppo.games.registry import wrap_env_errors


def call_in_this_process(shard: EnvShard, method: str, *arguments: Any) -> Any:
    with wrap_env_errors(shard.spec.env_id), preserve_global_rng():
        return getattr(shard, method)(*arguments)


class SyncVectorEnv(ShardedVectorEnv):
    """An environment whose instances share no state."""

    def __init__(self, spec: GameSpec) -> None:
        super().__init__(spec)
        self.shard = EnvShard(spec, self.modules, self.declared_agents)

    def probe_env(self) -> EnvDescription:
        with closing(EnvProbe(self.spec, self.modules)) as probe:
            return call_in_this_process(probe, "describe_env", False)

    def call_shards(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        return [call_in_this_process(self.shard, method, inputs)]

    def close(self) -> None:
        call_in_this_process(self.shard, "close")


class RenderedEnv(SubprocessVectorEnv):
    """One environment that renders RGB images, with no display unless the environment needs one.

    It runs in this process unless it needs its own, since macOS does not let a forked process open a window.
    """

    shard_type = RenderedShard

    def __init__(self, spec: GameSpec) -> None:
        for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")
        super().__init__(replace(spec, num_envs=1, env_kwargs=spec.env_kwargs | {"render_mode": "rgb_array"}))
        self.shard = RenderedShard(self.spec, self.modules, self.declared_agents)
        self.reset([1])
        self.frame_rate: float = self.call_shards("get_frame_rate", [None])[0]

    def call_shards(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if self.needs_own_process:
            return super().call_shards(method, inputs)
        return [call_in_this_process(self.shard, method, inputs)]

    @property
    def last_image(self) -> np.ndarray | None:
        """The latest episode's final image. A step shows only the next episode's start."""
        return self.call_shards("get_last_image", [None])[0]

    def render(self) -> np.ndarray:
        """Return an image [height, width, 3] uint8."""
        return self.call_shards("render", [None])[0]

    def close(self) -> None:
        super().close()
        call_in_this_process(self.shard, "close")
