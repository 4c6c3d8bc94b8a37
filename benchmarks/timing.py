"""Runs training commands as subprocesses and times them from the `updates.csv` that each one writes."""

import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from decentralised_ppo.policies.script_loading import ROOT

MAX_TIMESTEPS = 10**9  # a run is killed once it has been timed, because its speed is not known in advance
POLL_SECONDS = 0.1


class RunFailedError(Exception):
    """A timed command exited with an error, or timed out."""


class Update(NamedTuple):
    step: int
    seconds: float


@dataclass(frozen=True)
class Timing:
    timesteps_per_second: float  # summed over concurrent jobs
    first_update_seconds: float  # from launch until every job has finished its first update
    peak_megabytes: float  # resident memory of each job's main process, summed
    updates: int  # the fewest that any job was timed over
    device: str
    precision: str


def read_updates(run_dir: Path) -> list[Update]:
    path = run_dir / "updates.csv"
    text = path.read_text() if path.exists() else ""
    complete_lines = text.split("\n")[:-1]  # the last one may be half written
    return [Update(int(row["step"]), float(row["seconds"])) for row in csv.DictReader(complete_lines)]


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that cleanup code kills the subprocesses, which have their own sessions."""
    with ExitStack() as stack:
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                previous_handler = signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, signal_number, previous_handler)
        yield


class TrainingProcess:
    """A training command in a subprocess, which `close` kills."""

    def __init__(self, command: list[str], run_dir: Path, timesteps: int = MAX_TIMESTEPS) -> None:
        self.run_dir, self.output, self.peak_megabytes = run_dir, b"", 0.0
        python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        # Output goes to a pipe, not a file: if the benchmark gets SIGKILL, the job's next print then ends it too.
        self.process = subprocess.Popen(
            [*command, "--total-timesteps", str(timesteps), "--run-dir", str(run_dir)],
            env=os.environ | {"PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # a process group of its own, so that its workers can be stopped with it
        )
        assert self.process.stdout is not None
        self.pipe = self.process.stdout
        os.set_blocking(self.pipe.fileno(), False)

    def check_status(self, may_finish: bool = False) -> None:
        """Raise RunFailedError, with the last line of output, if the process failed, or exited without `may_finish`."""
        status = self.process.poll()
        self.output = (self.output + (self.pipe.read() or b""))[-10_000:]
        if status is not None and (status or not may_finish):
            raise RunFailedError(f"ended with status {status}: {get_last_message(self.output.decode(errors='replace'))}")

    def poll_updates(self, may_finish: bool = False) -> list[Update]:
        """Return the updates finished so far."""
        self.check_status(may_finish)
        return read_updates(self.run_dir)

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        if self.process.returncode is None:
            _, self.process.returncode, usage = os.wait4(self.process.pid, 0)
            self.peak_megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        self.pipe.close()


def get_last_message(output: str) -> str:
    """Return the last line of `output`, or the first two lines of tyro's error box."""
    lines = output.strip().splitlines() or ["no output"]
    boxed = [line.strip("│ ") for line in lines if line.startswith("│") and line.strip("│─ ")]
    return " ".join(boxed[:2]) or lines[-1]


def measure_speed(command: list[str], jobs: int, min_updates: int, min_seconds: float, timeout: float) -> Timing:
    """Run `jobs` copies of `command` concurrently, until each has been timed over `min_updates` and `min_seconds`.

    Timing starts when the slowest has finished its first update, so it leaves out warm-up and any head start, and no job
    stops before the others. A job that finishes no update for `timeout` seconds has failed.
    """
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ppo-benchmark-")))
        launch_time = time.monotonic()
        running = [stack.enter_context(closing(TrainingProcess(command, directory / str(index)))) for index in range(jobs)]

        def wait_for_updates(previous: list[list[Update]]) -> list[list[Update]]:
            """Wait until every job has finished more updates than it has in `previous`."""
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                current = [job.poll_updates() for job in running]
                if all(len(new) > len(old) for new, old in zip(current, previous)):
                    return current
                time.sleep(POLL_SECONDS)
            raise RunFailedError(f"finished no update in {timeout:g} s (--timeout)")

        latest = warm_up = wait_for_updates([[] for _ in running])
        first_update_seconds = time.monotonic() - launch_time
        while True:
            latest = wait_for_updates(latest)
            spans = [updates[len(skipped) - 1 :] for updates, skipped in zip(latest, warm_up)]
            if all(len(span) > min_updates and span[-1].seconds - span[0].seconds >= min_seconds for span in spans):
                break
        config = json.loads((running[0].run_dir / "config.json").read_text())
    return Timing(
        timesteps_per_second=sum((span[-1].step - span[0].step) / (span[-1].seconds - span[0].seconds) for span in spans),
        first_update_seconds=first_update_seconds,
        peak_megabytes=sum(job.peak_megabytes for job in running),
        updates=min(len(span) - 1 for span in spans),
        device=config["device"],
        precision=config["precision"],
    )
