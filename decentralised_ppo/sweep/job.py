"""The body of one Slurm job: trains its runs, and requeues the job if it is stopped early. It is pickled by value."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence

from decentralised_ppo.common.signals import record_signals
from decentralised_ppo.sweep.overlap import MpsPool
from decentralised_ppo.sweep.pool import Job, Pool


def should_requeue(job_description: str, advanced: bool) -> bool:
    """Decide from `scontrol show job`. A cancelled job is not RUNNING, and one that has not `advanced` would loop forever."""
    return bool(re.search(r"\bPreemptTime=\d", job_description)) or ("JobState=RUNNING" in job_description and advanced)


def run_scontrol(*arguments: str) -> str:
    """Return the output of scontrol. Raise OSError if it fails."""
    result = subprocess.run(["scontrol", *arguments], capture_output=True, text=True)
    if result.returncode > 0:  # a negative status is no failure: Slurm signals a requeued job's processes, scontrol included
        raise OSError(" ".join((result.stderr or result.stdout).split()) or f"exit status {result.returncode}")
    return result.stdout


def requeue_job(unfinished_runs: Sequence[Job], advanced: bool) -> None:
    """Requeue this job if it should continue. A failure goes in each run's log, from which the launcher reports it."""
    job_id = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the last task's own id is also the id of the whole array
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        if should_requeue(run_scontrol("show", "job", job_id), advanced):
            run_scontrol("requeue", job_id)
            print("Saved and requeued.", flush=True)
        else:
            print("Stopped: cancelled, requeued by Slurm itself, or out of time before one update.", flush=True)
    except OSError as error:
        print(f"Saved, but the requeue failed ({error}). Repeat the sweep's command to resume.", flush=True)
        for run in unfinished_runs:
            run.record_failure(f"an error from scontrol, so it was not requeued ({error})")


def train_runs(runs: Sequence[Job], threads: int, working_directory: str, mps: bool = False) -> None:
    os.chdir(working_directory)  # the user's environment module and relative paths are there, and --setup may have left it
    gpus = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    pool = (MpsPool if mps else Pool)(runs, len(runs), threads, gpus)
    initial_timesteps = [run.read_timestep() for run in runs]
    # This replaces submitit's handlers, which ignore SIGTERM and limit the number of requeues.
    with record_signals():
        stop_signal = pool.run_all()
        for run, cause in pool.failed.items():
            print(f"{run.log_path}: {cause}", flush=True)
        unfinished_runs = [run for run in runs if not run.is_finished() and run not in pool.failed]
        if stop_signal and unfinished_runs:
            requeue_job(unfinished_runs, [run.read_timestep() for run in runs] != initial_timesteps)
    if not all(run.is_finished() for run in runs):
        sys.exit(1)
