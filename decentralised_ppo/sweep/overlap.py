"""The pool for --mps, which overlaps as many runs on each GPU as fit. Slurm jobs pickle this module by value."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from decentralised_ppo.common.signals import is_stop_requested
from decentralised_ppo.sweep.gpu_memory import GpuMemory
from decentralised_ppo.sweep.mps import UnavailableError, connect_to_mps, identify_gpu
from decentralised_ppo.sweep.pool import Connection, Job, Pool


class MpsPool(Pool):
    """Without `check_memory` it keeps `concurrency` runs training, regardless of GPU memory."""

    def __init__(
        self,
        runs: Sequence[Job],
        concurrency: int,
        threads: int,
        gpus: Sequence[str],
        check_memory: bool = True,
        log_message: Callable[[str], None] = print,
    ) -> None:
        super().__init__(runs, concurrency, threads, gpus)
        self.check_memory, self.log_message = check_memory, log_message
        self.connections: dict[str, Connection] = {}  # of the GPUs that are under MPS
        self.max_runs = dict.fromkeys(gpus, 1 if check_memory else concurrency)
        self.memories: dict[str, GpuMemory] = {}
        self.mib_by_kind: dict[str, float] = {}

    @contextmanager
    def prepare_gpus(self) -> Iterator[None]:
        with ExitStack() as exit_stack:
            if min(self.concurrency, len(self.waiting)) > len(self.gpus):  # otherwise no GPU is shared
                outcomes = {gpu: self.prepare_gpu(gpu, exit_stack) for gpu in self.gpus if not is_stop_requested()}
                if not is_stop_requested():  # Ctrl-C also kills the queries, so the outcomes would be wrong
                    for outcome in dict.fromkeys(outcomes.values()):
                        self.log_message(f"On GPU {', '.join(gpu for gpu in outcomes if outcomes[gpu] == outcome)}, {outcome}.")
            yield

    def prepare_gpu(self, gpu: str, exit_stack: ExitStack) -> str:
        """Set up MPS and memory tracking for `gpu`, where they are available. Return a description of the outcome."""
        try:
            name, max_clients = identify_gpu(gpu)
            memory = GpuMemory(name, self.mib_by_kind) if self.check_memory else None
        except UnavailableError as cause:
            if not self.check_memory:
                return f"runs take turns, since CUDA cannot be queried ({cause})"
            return f"one run trains at a time, since its memory cannot be read ({cause}); --jobs sets another number"
        if memory:
            self.memories[gpu], self.max_runs[gpu] = memory, max_clients
        try:
            self.connections[gpu] = connect_to_mps(name, exit_stack)
        except UnavailableError as cause:
            if memory and memory.status.exclusive:
                self.max_runs[gpu] = 1
            return f"runs take turns, since MPS is not available ({cause})"
        daemon_description = (
            "a daemon of this sweep's own" if self.connections[gpu].inherited_fds else "the daemon that was already running"
        )
        return f"runs overlap under MPS, with {daemon_description}"

    def get_connection(self, gpu: str) -> Connection:
        return self.connections.get(gpu) or super().get_connection(gpu)

    def get_available_gpus(self, run: Job) -> Sequence[str]:
        below_limit = [gpu for gpu in self.gpus if self.count_runs(gpu) < self.max_runs[gpu]]
        return [gpu for gpu in below_limit if gpu not in self.memories or self.memories[gpu].has_capacity(run)]

    def start_run(self, run: Job, gpu: str | None) -> None:
        super().start_run(run, gpu)
        if gpu in self.memories:
            self.memories[gpu].add_run(run)

    def start_waiting_runs(self) -> None:
        if self.waiting:
            for memory in self.memories.values():
                memory.update_status(self.running)
        super().start_waiting_runs()
