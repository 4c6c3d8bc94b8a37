"""A thread pool for many short rounds of compiled jobs, whose workers spin between rounds.

With a passive wait policy, each of OpenMP's threads sleeps twice in a round, and the round cannot end until the last has woken.
Here a worker polls for the next round, and any free thread claims a pending job. So no round waits for a thread that is asleep
or descheduled. A polling worker yields its core to any other runnable thread.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numba import extending, types

from decentralised_ppo.common.jit import jit

DONE, PENDING, RUNNING = range(3)  # a job's status
STATUS_WIDTH = 16  # in int64s, so that each status has its own cache line
MAX_SPIN_COUNT = 20_000  # polls before a worker sleeps: enough to outlast a step's inference, and not an update

intrinsic: Any = extending.intrinsic  # it drops a function's first parameter, which mypy cannot follow
sched_yield = ctypes.CFUNCTYPE(ctypes.c_int)(("sched_yield", ctypes.CDLL(None)))


@intrinsic
def load_atomic(_: Any, status: Any) -> Any:
    """Return status[0], atomically."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(context.make_array(status)(context, builder, values[0]).data, "seq_cst", 8)

    return types.int64(status), generate


@intrinsic
def compare_and_swap(_: Any, status: Any, old: Any, new: Any) -> Any:
    """Atomically set status[0] to `new` if it is `old`, and return whether it was. This publishes earlier writes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = context.make_array(status)(context, builder, values[0]).data
        return builder.extract_value(builder.cmpxchg(address, values[1], values[2], "seq_cst"), 1)

    return types.boolean(status, types.int64, types.int64), generate


@cache
def compile_loops(job: Callable[..., None]) -> tuple[Callable[..., None], Callable[..., None]]:
    """Compile the loops that run `job` on the calling thread and on a worker."""

    @jit
    def run_pending_jobs(statuses: Any, first_job: int, arrays: Any) -> None:
        for offset in range(len(statuses)):  # its own shard first, whose memory is in its core's cache
            n = (first_job + offset) % len(statuses)
            if load_atomic(statuses[n]) == PENDING and compare_and_swap(statuses[n], PENDING, RUNNING):
                job(n, *arrays)
                compare_and_swap(statuses[n], RUNNING, DONE)

    @jit
    def run_round(statuses: Any, first_job: int, arrays: Any) -> None:
        for n in range(len(statuses)):
            compare_and_swap(statuses[n], DONE, PENDING)
        run_pending_jobs(statuses, first_job, arrays)
        for n in range(len(statuses)):
            while load_atomic(statuses[n]) != DONE:
                sched_yield()

    @jit
    def run_worker(statuses: Any, first_job: int, arrays: Any) -> None:
        spin_count = 0
        while spin_count < MAX_SPIN_COUNT:
            if load_atomic(statuses[first_job]) == PENDING:
                run_pending_jobs(statuses, first_job, arrays)
                spin_count = 0
            spin_count += 1
            sched_yield()

    return run_round, run_worker


class SpinPool:
    """A call with arrays [N, ...] runs the compiled `job(n, *arrays)` for each n. The shapes may not change."""

    def __init__(self, job: Callable[..., None], job_count: int, thread_count: int) -> None:
        thread_count = min(thread_count, job_count)
        self.run_round, self.run_worker = compile_loops(job)
        self.statuses = np.full((job_count, STATUS_WIDTH), DONE, np.int64)
        self.pool = ThreadPoolExecutor(max(thread_count - 1, 1))
        # Keyed by the first job of each worker's shard.
        self.helpers: dict[int, Future[None] | None] = {
            shard * job_count // thread_count: None for shard in range(1, thread_count)
        }
        self.shared: tuple[np.ndarray, ...] = ()  # the workers hold these arrays between rounds

    def __call__(self, *arrays: np.ndarray) -> None:
        self.shared = self.shared or tuple(np.empty(array.shape, array.dtype) for array in arrays)
        for shared, array in zip(self.shared, arrays, strict=True):
            np.copyto(shared, array)
        for first_job, worker in self.helpers.items():
            if worker is None or worker.done():
                if worker:
                    worker.result()  # propagates its exception
                self.helpers[first_job] = self.pool.submit(self.run_worker, self.statuses, first_job, self.shared)
        self.run_round(self.statuses, 0, self.shared)
        for shared, array in zip(self.shared, arrays):
            np.copyto(array, shared)

    def close(self) -> None:
        self.pool.shutdown()
