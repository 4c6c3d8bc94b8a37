"""Runs training commands concurrently, locally or in a Slurm job. Slurm jobs pickle this module and its imports by value."""

import fcntl
import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from decentralised_ppo.common.signals import record_signals, set_parent_death_signal

FAILURE_PREFIX = "The run failed with "  # of the last line in the log of a failed run
NO_CUDA_FLAGS = {"--no-cuda", "--no_cuda"}


def read_last_lines(path: Path) -> list[str]:
    """Return the last complete lines of a file that may be growing or missing."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 2**16, 0))
        return file.read().decode(errors="replace").split("\n")[:-1]
    return []


@dataclass(eq=False)
class Job:
    """One training command, and the run directory that it writes."""

    run_directory: Path
    command: tuple[str, ...]
    timesteps: int  # the last timestep, which --stop-at may lower
    kind: str = ""  # runs of one kind need the same GPU memory

    @property
    def log_path(self) -> Path:
        return self.run_directory / "train.log"

    def is_finished(self) -> bool:
        """Return whether the run has reached `timesteps`."""
        with suppress(OSError, ValueError, KeyError, TypeError):  # the training script reports a damaged config
            config = json.loads((self.run_directory / "config.json").read_bytes())
            return config["status"] == "finished" or (config.get("stopped_at") or 0) >= self.timesteps
        return False

    def read_timestep(self) -> int:
        with suppress(IndexError, ValueError):
            return min(int(read_last_lines(self.run_directory / "updates.csv")[-1].split(",")[0]), self.timesteps)
        return 0

    def read_failure(self) -> str | None:
        """Return the cause of the latest attempt's failure, or None."""
        *_, cause, last = "", "", *filter(None, read_last_lines(self.log_path))
        return f"{last.removeprefix(FAILURE_PREFIX)}: {cause[:300]}" if last.startswith(FAILURE_PREFIX) else None

    def record_failure(self, reason: str) -> None:
        with suppress(OSError), self.log_path.open("a") as log:
            print(f"\n{FAILURE_PREFIX}{reason}", file=log)


@dataclass(frozen=True)
class Connection:
    """The environment variables and file descriptors with which a run uses one GPU."""

    environment: dict[str, str]
    inherited_fds: tuple[int, ...] = ()  # these keep the sweep's MPS daemon running


def list_gpu_names(count: int) -> list[str]:
    """Return the CUDA_VISIBLE_DEVICES value that selects each of the `count` GPUs visible to this process."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


class Pool:
    """Keeps `concurrency` runs training, each with `threads` cores, on the GPU with the fewest runs."""

    def __init__(self, runs: Sequence[Job], concurrency: int, threads: int, gpus: Sequence[str] = ()) -> None:
        self.waiting, self.concurrency, self.gpus = [run for run in runs if not run.is_finished()], concurrency, gpus
        self.environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
        self.environment.pop("PYTHONSAFEPATH", None)  # it would hide the study's package, which lies beside its script
        self.running: dict[Job, tuple[Any, str | None]] = {}  # each run's process and GPU
        self.failed: dict[Job, str] = {}
        self.fork_run: Callable[..., Any] = lambda *_: None  # a local sweep sets `ForkServers.fork_run`

    def prepare_gpus(self) -> AbstractContextManager[object]:
        """Return a context that is entered before the first run starts, and exited after the last has saved."""
        return nullcontext()

    def get_available_gpus(self, run: Job) -> Sequence[str]:
        return self.gpus

    def get_connection(self, gpu: str) -> Connection:
        return Connection({"CUDA_VISIBLE_DEVICES": gpu})

    def start_run(self, run: Job, gpu: str | None) -> None:
        command = run.command
        if gpu and "--cuda" not in command and NO_CUDA_FLAGS.isdisjoint(command):
            command += ("--cuda",)  # so that the run fails, and does not train on the CPU, if CUDA finds no GPU
        run.run_directory.mkdir(parents=True, exist_ok=True)
        with run.log_path.open("a", encoding="utf-8", errors="backslashreplace") as log:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the run inherits the lock, and so holds it from its start
            print("$", shlex.join(command), file=log, flush=True)
            connection = self.get_connection(gpu) if gpu else Connection({})
            descriptors = log.fileno(), *connection.inherited_fds
            process = self.fork_run(command, connection.environment, descriptors) or subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment | connection.environment,
                pass_fds=connection.inherited_fds,
                start_new_session=True,  # the terminal's Ctrl-C must reach only the launcher
                preexec_fn=partial(set_parent_death_signal, signal.SIGTERM),  # the run saves if the launcher is killed
            )
        self.running[run] = process, gpu

    def count_runs(self, gpu: str) -> int:
        return sum(assigned_gpu == gpu for _, assigned_gpu in self.running.values())

    def start_waiting_runs(self) -> None:
        for run in list(self.waiting):
            if len(self.running) >= self.concurrency:
                return
            gpu = min(self.get_available_gpus(run), key=self.count_runs, default=None)
            if self.gpus and not gpu:
                return
            try:
                if not run.is_finished():
                    self.start_run(run, gpu)
            except BlockingIOError:  # another sweep holds its lock, and may still leave it unfinished
                continue
            except OSError as error:
                self.failed[run] = str(error)
            self.waiting.remove(run)

    def reap_processes(self, signals: Collection[int]) -> None:
        for run, (process, _) in list(self.running.items()):
            if (status := process.poll()) is None:
                continue
            del self.running[run]
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # environment workers orphaned by a crash
            # After a stop signal, only exit status 1 counts as a failure.
            if not run.is_finished() and (not signals or status == 1):
                reason = f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
                run.record_failure(reason)
                self.failed[run] = run.read_failure() or reason

    def stop_runs(self, signals: list[int]) -> None:
        """Send SIGTERM and wait for each run to save. A second SIGINT kills the runs."""
        for process, _ in self.running.values():
            process.send_signal(signal.SIGTERM)
        while self.running:
            time.sleep(0.05)
            if signals.count(signal.SIGINT) > 1:
                for process, _ in self.running.values():
                    process.send_signal(signal.SIGKILL)
            self.reap_processes(signals)

    def run_all(self, on_poll: Callable[[bool], None] = lambda stopping: None) -> int:
        """Train until no run is left or a stop signal arrives. Return that signal, or 0."""
        with record_signals() as signals, self.prepare_gpus():
            try:
                while (self.waiting or self.running) and not signals:
                    self.start_waiting_runs()
                    time.sleep(0.1)
                    self.reap_processes(signals)
                    on_poll(False)
                on_poll(bool(signals))
            finally:
                self.stop_runs(signals or [signal.SIGTERM])
        return signals[0] if signals else 0
