"""A vector environment that steps any environment in worker processes."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import batched
from typing import Any

import numpy as np

from decentralised_ppo.errors import Stop
from decentralised_ppo.games.adapters.env_shard import EnvShard
from decentralised_ppo.games.adapters.probe import EnvDescription, EnvProbe
from decentralised_ppo.games.adapters.sharded_vector_env import ShardedVectorEnv
from decentralised_ppo.games.adapters.worker_process import WorkerProcess, close_workers
from decentralised_ppo.games.interface import GameSpec

MAX_PROCESS_COUNT = 128  # for one environment each; the trainer holds four descriptors for a worker
MIN_PROBE_TIMEOUT_SECONDS = 10.0  # a second instance may wait for a lock that the first one holds


class SubprocessVectorEnv(ShardedVectorEnv):
    """Any environment, in --threads worker processes, or in one process each if its instances may share state."""

    shard_type = EnvShard
    needs_own_process = False

    def __init__(self, spec: GameSpec) -> None:
        super().__init__(spec)
        if self.needs_own_process and spec.num_envs > MAX_PROCESS_COUNT:
            raise Stop(
                f"--env-id {spec.env_id} needs a process for each environment, since it has global state or does not follow "
                f"the seed of reset; lower --num-envs to {MAX_PROCESS_COUNT} or less"
            )
        worker_count = spec.num_envs if self.needs_own_process else min(spec.threads, spec.num_envs)
        self.slices = [slice(shard[0], shard[-1] + 1) for shard in np.array_split(np.arange(spec.num_envs), worker_count)]
        self.workers: list[WorkerProcess] = []

    def probe_env(self) -> EnvDescription:
        """A library's environment is only described. Any other must show that two instances can share a process."""
        is_user_env, start_time = not self.modules.is_library_env, time.monotonic()
        with closing(WorkerProcess(self.spec.env_id, EnvProbe(self.spec, self.modules))) as worker:
            description: EnvDescription = worker.call_method("describe_env", is_user_env)
            if is_user_env:
                self.data_files, self.needs_own_process = worker.call_method("list_data_files", None), True
                timeout_seconds = MIN_PROBE_TIMEOUT_SECONDS + 10 * (time.monotonic() - start_time)
                with suppress(Stop):  # a second instance raised an error, crashed or hung
                    self.needs_own_process = not worker.call_method("play_interleaved", None, timeout_seconds)
                    self.data_files = worker.call_method("list_data_files", None)
        return description

    def start_workers(self) -> None:
        self.close()
        spins = 1 < self.spec.threads >= len(self.slices)  # only with a core to spare for each
        shard = self.shard_type(self.spec, self.modules, self.declared_agents)
        try:
            for _ in self.slices:
                self.workers.append(WorkerProcess(self.spec.env_id, shard, spins))
        except OSError as error:
            flag = "--num-envs" if self.needs_own_process else "--threads"
            raise Stop(f"cannot start {len(self.slices)} worker processes ({error.strerror}); lower {flag}") from error

    def call_shards(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        if not self.workers or (self.needs_own_process and method in ("reset", "restore")):
            self.start_workers()  # only a new process has none of an earlier instance's globals
        replies = []
        for batch in batched(zip(self.workers, self.slices), self.spec.threads, strict=False):
            for worker, env_slice in batch:
                worker.send_call(method, inputs[env_slice])
            replies += [worker.receive_reply() for worker, _ in batch]
        return replies

    def close(self) -> None:
        workers, self.workers = self.workers, []
        close_workers(workers)
