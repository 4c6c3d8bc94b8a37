"""Resumable EnvPool environments. Shapes: N environments, n of which are in a call.

EnvPool can neither save nor reseed a pool, but the same seeds and calls repeat it. So each pool records its calls, and a resume
replays them. To bound the replay, an old pool is replaced: each environment moves to a newly seeded one when its episode ends.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from decentralised_ppo.games.adapters.envpool_task import EnvPoolTask, Rows
from decentralised_ppo.games.interface import derive_seed

MAX_POOL_CALLS = 4096  # changing this changes the episodes of a seed


class RecordedPool:
    """One pool of N environments, and its calls so far."""

    def __init__(self, task: EnvPoolTask, seeds: list[int], generation: int) -> None:
        self.task, self.generation = task, generation
        self.pool = task.make_pool([derive_seed(seed, generation) for seed in seeds])
        self.calls: list[tuple[np.ndarray, np.ndarray | None]] = []

    def call_envs(self, env_ids: np.ndarray, actions: np.ndarray | None = None) -> list[np.ndarray]:
        self.calls.append((env_ids, actions))
        return self.task.call_pool(self.pool, env_ids, actions)

    def get_state(self) -> dict[str, Any]:
        env_ids = [env_ids for env_ids, _ in self.calls]
        actions = [np.zeros(0, self.task.action_spec.dtype) if actions is None else actions for _, actions in self.calls]
        return {"generation": self.generation, "env_ids": pack_arrays(env_ids), "actions": pack_arrays(actions)}


def pack_arrays(arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    return [torch.from_numpy(np.concatenate(arrays, axis=None)), torch.tensor([array.size for array in arrays])]


def unpack_arrays(values: torch.Tensor, sizes: torch.Tensor) -> list[np.ndarray]:
    return np.split(values.numpy(), sizes.cumsum(0)[:-1].tolist())


def scatter_rows(destination: Rows, env_ids: np.ndarray, rows: Rows) -> None:
    index = slice(env_ids[0], env_ids[0] + 1) if len(env_ids) == 1 else env_ids  # a slice is several times faster
    for key, values in rows.items():
        destination[key][index] = values


class ReplayablePools:
    """N environments in one pool, or in two while they move. `reset` returns `reset_keys`, and `step` also `step_keys`."""

    def __init__(self, task: EnvPoolTask, reset_keys: Sequence[str], step_keys: Sequence[str]) -> None:
        self.task = task
        indices = {key: index for index, key in enumerate(task.shapes)}
        self.reset_layout = [(key, indices[key], task.get_row_shape(key)) for key in reset_keys]
        self.step_layout = self.reset_layout + [(key, indices[key], task.get_row_shape(key)) for key in step_keys]
        self.pools: list[RecordedPool] = []

    def select_rows(self, arrays: list[np.ndarray], layout: list[tuple[str, int, tuple[int, ...]]]) -> Rows:
        rows = {key: arrays[index].reshape(shape) for key, index, shape in layout}
        if len(self.task.agents) == self.task.player_count:
            return rows
        return {key: values[:, self.task.agent_players] if values.shape[1] > 1 else values for key, values in rows.items()}

    def start_episodes(self, seeds: list[int]) -> Rows:
        self.seeds, self.pools = list(seeds), [RecordedPool(self.task, seeds, 0)]
        self.has_moved = np.ones(len(seeds), bool)  # whether an environment is in the last pool
        return self.reset(np.arange(len(seeds), dtype=np.int32))

    def reset(self, env_ids: np.ndarray) -> Rows:
        if len(self.pools) == 1 and len(self.pools[0].calls) >= MAX_POOL_CALLS:
            self.pools.append(RecordedPool(self.task, self.seeds, self.pools[0].generation + 1))
            self.has_moved[:] = False
        if len(self.pools) == 2:
            self.has_moved[env_ids] = True
            if self.has_moved.all():
                del self.pools[0]
        return self.select_rows(self.pools[-1].call_envs(env_ids), self.reset_layout)

    def step(self, env_ids: np.ndarray, actions: np.ndarray) -> Rows:
        """`env_ids` [n] must be in ascending order. The caller must not change either array afterwards."""
        if len(self.pools) == 1:
            return self.select_rows(self.pools[0].call_envs(env_ids, actions), self.step_layout)
        has_moved = self.has_moved[env_ids]
        parts = [
            self.select_rows(pool.call_envs(env_ids[is_member], actions[is_member]), self.step_layout)
            for pool, is_member in zip(self.pools, (~has_moved, has_moved))
            if is_member.any()
        ]
        order = has_moved.argsort(stable=True).argsort()
        return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}

    def get_pool(self, env_index: int) -> Any:
        return self.pools[-1 if self.has_moved[env_index] else 0].pool

    def get_state(self) -> dict[str, Any]:
        return {"seeds": self.seeds, "has_moved": self.has_moved.tolist(), "pools": [pool.get_state() for pool in self.pools]}

    def restore(self, state: dict[str, Any]) -> Rows:
        """Replay new pools to `state`, and return the latest `reset_keys` of all N environments."""
        self.seeds, self.has_moved, self.pools = state["seeds"], np.array(state["has_moved"]), []
        latest: Rows = {}
        for saved in state["pools"]:
            self.pools.append(pool := RecordedPool(self.task, self.seeds, saved["generation"]))
            for env_ids, actions in zip(unpack_arrays(*saved["env_ids"]), unpack_arrays(*saved["actions"])):
                rows = self.select_rows(pool.call_envs(env_ids, actions if actions.size else None), self.reset_layout)
                latest = latest or {key: values[:1].repeat(len(self.seeds), 0) for key, values in rows.items()}
                scatter_rows(latest, env_ids, rows)
        return latest
