"""Times how long a training command takes to reach a team score."""

import csv
import subprocess
import tempfile
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import POLL_SECONDS, RunFailedError, TrainingProcess, read_updates

WINDOW_EPISODES = 1000  # over which the score is averaged


@dataclass(frozen=True)
class TimeToScore:
    timesteps: int
    whole_seconds: float  # from launch
    training_seconds: float  # without start-up and compiling: the first update counts as an average later one


def find_timestep_at_score(run_dir: Path, score: float) -> int | None:
    """Return the timestep at which the mean team score of the last WINDOW_EPISODES episodes first reached `score`."""
    recent, total = deque[float](), 0.0
    with (run_dir / "episodes.csv").open() as file:
        for row in csv.DictReader(file):
            recent.append(sum(float(value) for name, value in row.items() if name.startswith("score")))
            total += recent[-1] - (recent.popleft() if len(recent) > WINDOW_EPISODES else 0)
            if len(recent) == WINDOW_EPISODES and total >= score * WINDOW_EPISODES:
                return int(row["step"])
    return None


def measure_time_to_score(command: list[str], score: float, timesteps: int, timeout: float) -> TimeToScore | None:
    """Train for `timesteps`, which sets the learning rate's schedule. Return None if `score` was never reached."""
    with tempfile.TemporaryDirectory(prefix="ppo-benchmark-") as directory:
        launch_time, run_dir = time.monotonic(), Path(directory, "run")
        with closing(TrainingProcess(command, run_dir, timesteps)) as job:
            while not job.poll_updates(may_finish=True):
                if time.monotonic() - launch_time > timeout:
                    raise RunFailedError(f"finished no update in {timeout:g} s (--timeout)")
                time.sleep(POLL_SECONDS)
            first_update_seconds = time.monotonic() - launch_time
            while job.process.returncode is None:  # the logs are read afterwards, so as not to take time from the run
                try:
                    job.process.wait(1)
                except subprocess.TimeoutExpired:
                    if time.time() - (run_dir / "updates.csv").stat().st_mtime > timeout:
                        raise RunFailedError(f"finished no update in {timeout:g} s (--timeout)") from None
                job.check_status(may_finish=True)
        if (step := find_timestep_at_score(run_dir, score)) is None:
            return None
        first, *later = read_updates(run_dir)
    if not later:
        raise RunFailedError("made only one update, which cannot be timed apart from its start; raise --timesteps")
    last = next(update for update in later if update.step >= step)
    since_first = last.seconds - first.seconds
    return TimeToScore(step, first_update_seconds + since_first, since_first * last.step / (last.step - first.step))
