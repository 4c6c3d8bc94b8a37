"""Predicts from earlier runs whether a GPU has the memory for one more. Slurm jobs pickle this module by value."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from decentralised_ppo.sweep.mps import UnavailableError, run_command
from decentralised_ppo.sweep.pool import Job

POLL_SECONDS = 0.5
# A run that is short of memory may fail, or fall back on other kernels and give different results, so a margin is kept.
SAFETY_FACTOR = 1.25  # on a run's measured memory
MIN_RUN_MIB = 512  # lower bound on a run's measured memory
RESERVED_FRACTION = 0.1  # of the GPU's memory
WARM_UP_POLLS = 3  # a run has allocated all its memory once its timestep has advanced in this many polls


class GpuStatus(NamedTuple):
    free_mib: int
    total_mib: int
    exclusive: bool  # whether its compute mode admits only one process, or one MPS server


def read_status(name: str) -> GpuStatus:
    query = ["--query-gpu=memory.free,memory.total,compute_mode", "--format=csv,noheader,nounits"]
    output = run_command(["nvidia-smi", f"--id={name}", *query], {}).strip()
    try:
        free, total, mode = output.split(", ")
        return GpuStatus(int(free), int(total), mode != "Default")
    except ValueError as error:
        raise UnavailableError(f"nvidia-smi printed {output!r}") from error


class GpuMemory:
    """Tracks one GPU. The first run of each kind starts alone, and the drop in free memory is that kind's requirement."""

    def __init__(self, name: str, mib_by_kind: dict[str, float]) -> None:
        self.name, self.mib_by_kind = name, mib_by_kind  # the dict is shared by all GPUs
        self.status, self.poll_time = read_status(name), time.monotonic()
        self.runs: set[Job] = set()
        self.starting: dict[Job, list[int]] = {}  # the timesteps observed for each run that is still allocating
        self.measured_run: Job | None = None
        self.initial_free_mib = self.min_free_mib = 0.0  # during the measurement, excluding the sweep's other runs

    def get_free_mib_without_others(self) -> float:
        """Count the other runs' memory as free, so that one which exits does not mask the measured run's allocation."""
        return self.status.free_mib + sum(self.mib_by_kind[run.kind] for run in self.runs if run is not self.measured_run)

    def has_capacity(self, run: Job) -> bool:
        if not self.runs:
            return True
        if self.measured_run or (run.kind not in self.mib_by_kind and self.starting):
            return False
        # An unmeasured kind is assumed to need as much as the largest so far, and at least a third of the GPU.
        required_mib = self.mib_by_kind.get(run.kind) or max(*self.mib_by_kind.values(), self.status.total_mib / 3)
        pending_mib = sum(self.mib_by_kind[other.kind] for other in self.starting)
        return self.status.free_mib - SAFETY_FACTOR * (required_mib + pending_mib) >= RESERVED_FRACTION * self.status.total_mib

    def add_run(self, run: Job) -> None:
        if run.kind not in self.mib_by_kind:
            self.measured_run = run
            self.initial_free_mib = self.min_free_mib = self.get_free_mib_without_others()
        self.runs.add(run)
        self.starting[run] = [run.read_timestep()]

    def update_status(self, running: Collection[Job]) -> None:
        if self.runs.issubset(running) and time.monotonic() - self.poll_time < POLL_SECONDS:
            return
        self.runs.intersection_update(running)
        for run, steps in list(self.starting.items()):
            if run.read_timestep() != steps[-1]:
                steps.append(run.read_timestep())
            if run not in self.runs or len(steps) > WARM_UP_POLLS:
                del self.starting[run]
        # Memory is read after the timesteps, so that it includes all allocations of a run that has left `starting`.
        with suppress(UnavailableError):  # keep the previous reading
            self.status = read_status(self.name)
        self.poll_time = time.monotonic()
        if self.measured_run:
            run = self.measured_run
            self.min_free_mib = min(self.min_free_mib, self.get_free_mib_without_others())
            if run not in self.starting:
                self.measured_run = None
                if run in self.runs or run.is_finished():  # a failed run may not have allocated everything
                    self.mib_by_kind[run.kind] = max(self.initial_free_mib - self.min_free_mib, MIN_RUN_MIB)
