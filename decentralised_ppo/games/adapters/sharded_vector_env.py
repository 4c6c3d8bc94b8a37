"""The base class of vector environments that step any environment through an `EnvAdapter`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.games.adapters.env_shard import join_steps
from decentralised_ppo.games.adapters.probe import EnvDescription
from decentralised_ppo.games.adapters.wrappers import isolate_probe
from decentralised_ppo.games.interface import Games, GameSpec, Step
from decentralised_ppo.games.provenance import describe_env_modules


class ShardedVectorEnv(Games):
    """N adapted environments, in one or more shards."""

    def __init__(self, spec: GameSpec) -> None:
        self.spec, self.take_turns = spec, spec.adapter_rules > 1
        with isolate_probe(spec.env_id):  # which imports the environment once for all workers
            self.modules = describe_env_modules(spec.env_id)
        self.declared_agents, self.num_actions, self.action_shape, self.image_shapes = self.probe_env()
        self.agents = list(map(str, self.declared_agents))

    def probe_env(self) -> EnvDescription:
        raise NotImplementedError

    def call_shards(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """Call `method` of each shard with its slice of `inputs`, and return each shard's result."""
        raise NotImplementedError

    def concatenate_steps(self, steps: Sequence[Step]) -> Step:
        return (steps[0] if len(steps) == 1 else join_steps(steps, np.concatenate)).to(self.device)

    def reset(self, seeds: list[int]) -> Step:
        return self.concatenate_steps(self.call_shards("reset", seeds))

    def step(self, actions: Tensor) -> Step:
        steps, metrics = zip(*self.call_shards("step", actions.tolist()))
        step = self.concatenate_steps(steps)
        if self.info_listener and any(metrics):
            episodes = (episode for shard in metrics for episode in shard)
            for env_index, episode in zip(np.flatnonzero(step.done.numpy()).tolist(), episodes, strict=True):
                self.info_listener(env_index, episode)
        return step

    def state(self) -> Any:
        states = [state for shard in self.call_shards("get_state", [None] * self.spec.num_envs) for state in shard]
        return [state | {"actions": torch.from_numpy(state["actions"])} for state in states] if all(states) else None

    def restore(self, state: Any) -> bool:
        if not (isinstance(state, list) and len(state) == self.spec.num_envs):  # a batched implementation saved it
            return False
        return all(self.call_shards("restore", [each | {"actions": each["actions"].cpu().numpy()} for each in state]))
