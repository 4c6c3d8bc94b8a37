"""Times a sweep as its user would start it: the total speed of the runs that its launcher trains concurrently."""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import POLL_SECONDS, RunFailedError, Update, get_last_message, read_updates

STABLE_SECONDS = 5  # timing begins once all started runs are training and no other has started for this long
SHUTDOWN_TIMEOUT_SECONDS = 20  # for the launcher to stop its runs and its MPS daemon


class SweepSpeed(NamedTuple):
    timesteps_per_second: float
    concurrent_runs: int


def measure_sweep_speed(launcher_argv: list[str], training_flags: list[str], seconds: float, timeout: float) -> SweepSpeed:
    """`launcher_argv` is the launcher's command without --out. Start-up is excluded, and the sweep is stopped once timed."""
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory(prefix="ppo-benchmark-") as directory, Path(directory, "output").open("w+") as output:
        study = Path(directory, "study")
        command = [*launcher_argv, "--out", str(study), "--", *training_flags]
        launcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def poll_updates(delay_seconds: float) -> dict[Path, list[Update]]:
            """Sleep for `delay_seconds`, and return the updates of each started run."""
            time.sleep(delay_seconds)
            if launcher.poll() is not None:
                output.seek(0)
                raise RunFailedError(f"ended with status {launcher.returncode}: {get_last_message(output.read())}")
            if time.monotonic() > deadline:
                raise RunFailedError(f"did not have all of its runs training steadily within {timeout:.0f} s")
            return {log.parent: read_updates(log.parent) for log in study.rglob("train.log")}

        try:
            while True:
                started = poll_updates(5 * POLL_SECONDS)
                if started and all(started.values()) and (first := poll_updates(STABLE_SECONDS)).keys() == started.keys():
                    last = poll_updates(seconds)
                    if last.keys() == first.keys() and all(len(last[run]) > len(first[run]) for run in first):
                        spans = [(first[run][-1], last[run][-1]) for run in first]
                        speeds = [(end.step - start.step) / (end.seconds - start.seconds) for start, end in spans]
                        return SweepSpeed(sum(speeds), len(speeds))
        finally:
            launcher.terminate()
            try:
                launcher.wait(SHUTDOWN_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:  # its runs and its daemon then end by themselves
                launcher.kill()
                launcher.wait()
