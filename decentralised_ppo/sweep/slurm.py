"""A study as Slurm job arrays. Job states come from squeue, since not every cluster has sacct."""

import getpass
import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import cloudpickle
import submitit
from filelock import FileLock
from submitit.core.utils import FailedJobError, JobPaths

from decentralised_ppo.common import signals
from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.storage.atomic_write import write_atomic
from decentralised_ppo.sweep import gpu_memory, job, mps, overlap, pool
from decentralised_ppo.sweep.directory_names import compute_short_hash, sanitise_file_name
from decentralised_ppo.sweep.local import count_timesteps, log_failure
from decentralised_ppo.sweep.pool import Job, read_last_lines

WARNING_SECONDS = 120  # before the time limit, for each run to end its update and save
GIGABYTES_PER_RUN = 4
RUNS_PER_GPU = 4  # with --mps, since the launcher cannot see the node that a job will get
# The launcher depends on these sbatch options, or has a flag for them.
RESERVED_OPTIONS = {"array", "job_name", "output", "error", "nodes", "ntasks", "ntasks_per_node", "no_requeue", "wait", "wrap"}
RESERVED_OPTIONS |= {"parsable", "quiet", "test_only", "clusters", "cpus_per_task"}
# Input variables override a batch script's options. These follow SBATCH_, SLURM_ or SRUN_ in the names of those that would
# change how a job is named, logged, signalled or requeued, or its environment, tasks, cores, memory or time.
OVERRIDING_SUFFIXES = {"JOB_NAME", "ARRAY_INX", "WAIT", "OUTPUT", "ERROR", "STDOUTMODE", "STDERRMODE", "OPEN_MODE", "LABELIO"}
OVERRIDING_SUFFIXES |= {"SIGNAL", "REQUEUE", "NO_REQUEUE", "EXPORT", "EXPORT_ENV", "GET_USER_ENV", "TIMELIMIT", "TIME_FORMAT"}
OVERRIDING_SUFFIXES |= {"NNODES", "JOB_NUM_NODES", "NPROCS", "NTASKS", "NTASKS_PER_NODE", "CPUS_PER_TASK", "CPUS_PER_GPU"}
OVERRIDING_SUFFIXES |= {"MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"}
GPU_SUFFIXES = ("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_SOCKET", "GPUS_PER_TASK", "TRES_PER_TASK")
JOB_VARIABLE_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "PMI_", "PMIX_")
# These locate the cluster, and are the same for every job.
SITE_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}


def requests_gpu(options: dict[str, Any]) -> bool:
    """Return whether sbatch `options` request a GPU, or a share of one through `shard` or `mps`."""
    resources = []
    for name, value in options.items():
        if name.startswith("gpus"):  # [type:]count,...
            resources += [f"gpu:{item}" for item in str(value).split(",") if item]
        elif name == "gres" or name.startswith("tres_per"):
            resources += str(value).split(",")
    return any(re.match(r"(gres[/:])?(gpu|shard|mps)($|[:=])", item) and not re.search(r"[:=]0+$", item) for item in resources)


def find_gpu_variables() -> set[str]:
    """Return the names of the SBATCH_ variables that request a GPU."""
    return {f"SBATCH_{name}" for name in GPU_SUFFIXES if requests_gpu({name.lower(): os.environ.get(f"SBATCH_{name}", "")})}


@dataclass(frozen=True)
class Cluster:
    """What each job asks for, with --slurm."""

    partition: str | None = None
    """the partition"""
    account: str | None = None
    """the account to charge"""
    time: str = "4:00:00"
    """time limit, in Slurm's notation; a job that reaches it saves and is requeued"""
    mem: str | None = None
    """memory, such as 16G; by default 4G for each run"""
    cpus: int | None = None
    """cores, divided between the job's runs; by default one for each"""
    gpus: int = 0
    """GPUs, shared by the job's runs"""
    runs_per_job: int | None = None
    """runs that train concurrently in one job: 1, or with --mps as many as --cpus can serve, or else 4 for each GPU"""
    setup: tuple[str, ...] = ()
    """shell lines to run first, as in --setup "module load cuda" "export A=1" """
    sbatch: tuple[str, ...] = ()
    """further sbatch options without their dashes, as in --sbatch qos=long exclusive"""

    @property
    def run_count(self) -> int:
        return self.runs_per_job or 1

    def with_mps_defaults(self, threads: int | None) -> Cluster:
        """Return a copy with the default `runs_per_job` of --mps."""
        runs = max(self.cpus // (threads or 1), 1) if self.cpus else RUNS_PER_GPU * max(self.gpus, 1)
        return replace(self, runs_per_job=self.runs_per_job or runs)

    def get_thread_count(self, requested: int | None) -> int:
        """Return each run's thread count. `requested` is the value of --threads."""
        if self.cpus and self.cpus < self.run_count * (requested or 1):
            raise Stop(f"--cpus {self.cpus} is too few for --runs-per-job {self.run_count} with --threads {requested or 1}")
        return requested or (self.cpus or self.run_count) // self.run_count

    def get_options(self) -> dict[str, Any]:
        """Return the job's sbatch options, except --cpus-per-task."""
        options: dict[str, Any] = {"partition": self.partition, "account": self.account, "time": self.time, "requeue": True}
        options["mem"] = self.mem
        for option in self.sbatch:
            if not (match := re.fullmatch(r"([a-z][\w-]+)(?:=(.+))?", option)):
                raise Stop(f"--sbatch takes long options as NAME=VALUE or NAME, not {option!r}")
            if (name := match[1].replace("-", "_")) in RESERVED_OPTIONS:
                raise Stop(f"--sbatch cannot set {match[1]}, which the launcher sets; see --help")
            options[name] = match[2] or True
        if self.gpus and not requests_gpu({"gres": options.get("gres", "")}):  # gres= may name a GPU type or another resource
            options["gres"] = f"gpu:{self.gpus},{options['gres']}" if "gres" in options else f"gpu:{self.gpus}"
        if not any(options[name] for name in options if re.fullmatch("mem(_per_.pu)?", name)):
            options["mem"] = f"{GIGABYTES_PER_RUN * self.run_count}G"
        if any("\n" in str(value) for value in options.values()):
            raise Stop("a Slurm option has a line break in it; shell lines go in --setup")
        return {name: value for name, value in options.items() if value}

    def has_gpus(self) -> bool:
        """Return whether the flags, or the SBATCH_ variables that they do not override, request a GPU."""
        return requests_gpu(self.get_options()) or bool(find_gpu_variables() - self.find_overriding_variables())

    def find_overriding_variables(self) -> set[str]:
        """Return the names of the environment variables that must not reach sbatch."""
        options = self.get_options()
        names = {f"{prefix}_{suffix}" for prefix in ("SBATCH", "SLURM", "SRUN") for suffix in OVERRIDING_SUFFIXES}
        names |= {f"SBATCH_{name.upper()}" for name in [*options, "clusters"]}  # squeue would not list another cluster's jobs
        names |= {f"{prefix}_{suffix}" for prefix in ("SLURM", "SRUN") for suffix in GPU_SUFFIXES}  # srun takes the job's GPUs
        if requests_gpu(options):
            names |= find_gpu_variables()
        if "SLURM_JOB_ID" in os.environ:  # a new job would inherit these, and its srun would request this job's resources
            names |= {name for name in os.environ if name.startswith(JOB_VARIABLE_PREFIXES)} - SITE_VARIABLES
        return names.intersection(os.environ)


def check_cluster(out: Path) -> None:
    if missing := [name for name in ("sbatch", "srun", "squeue", "scontrol") if not shutil.which(name)]:
        raise Stop(f"--slurm needs Slurm's commands, and {missing[0]} is not on the PATH")
    if re.search(r"[%\\\n]", str(out.resolve())):
        raise Stop(f"--out {out.resolve()} has a %, backslash or line break, which Slurm would rewrite in its logs' path")


@contextmanager
def hide_variables(names: Iterable[str]) -> Iterator[None]:
    """Remove `names` from the environment, which submitit passes to sbatch, until the context exits."""
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def query_slurm(*command: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}  # these would hide jobs
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    if result.returncode:
        raise Stop(f"{command[0]} failed, so nothing was submitted: {result.stderr or result.stdout}")
    return result.stdout


def get_max_array_size() -> int:
    """Return the maximum number of tasks in an array, or 1 if arrays are disabled."""
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", query_slurm("scontrol", "show", "config"))
    return max(min(map(int, limits), default=1), 1)


def register_job_modules() -> None:
    """Pickle a job's code by value, so that a pending job needs neither this package nor this version of it."""
    for module in (gpu_memory, job, mps, overlap, pool, signals):
        cloudpickle.register_pickle_by_value(module)


class Queue:
    """A study's jobs. `jobs.json` has the latest job of each run."""

    def __init__(self, out: Path) -> None:
        self.out, self.directory = out.resolve(), out.resolve() / "slurm"
        self.name, self.path = (
            f"{sanitise_file_name(self.out.name)}-{compute_short_hash(str(self.out))}".lstrip("-"),
            self.directory / "jobs.json",
        )
        self.cancel_command = shlex.join(["scancel", f"--name={self.name}"])
        self.jobs: dict[str, str] = {}

    def get_key(self, run: Job) -> str:
        return str(run.run_directory.resolve().relative_to(self.out))

    def check_runs(self, runs: Sequence[Job]) -> tuple[list[Job], int]:
        """Log the progress. Return the runs that need a job, and the number of failed runs."""
        try:
            self.jobs = dict(json.loads(self.path.read_bytes())) if self.path.exists() else {}
        except (ValueError, TypeError) as error:
            raise Stop(f"{self.path} is damaged; run {self.cancel_command}, delete the file and repeat") from error
        # Read the queue before the run directories, or a run that finishes in between would be resubmitted.
        squeue_output = query_slurm(
            "squeue", "--all", "--array", "--noheader", "--format=%i %T", f"--name={self.name}", "-u", getpass.getuser()
        )
        states = dict(line.split() for line in squeue_output.splitlines())
        unfinished = {run: states.get(self.jobs.get(self.get_key(run), "")) for run in runs if not run.is_finished()}
        failure_count = 0
        for run, state in unfinished.items():
            log_path, cause = run.log_path, run.read_failure() if state != "PENDING" else None
            if not state and not log_path.exists() and self.get_key(run) in self.jobs:  # as after a failed --setup line
                log_path = JobPaths(self.directory, self.jobs[self.get_key(run)]).stdout
                if log_path.exists():
                    cause = next(filter(None, reversed(read_last_lines(log_path))), "the job ended early")
            if cause:
                log_failure(cause, log_path)
                failure_count += 1
        waiting, queued = list(unfinished.values()).count("PENDING"), sum(map(bool, unfinished.values()))
        trained_fraction = count_timesteps(runs) / sum(run.timesteps for run in runs)
        logger.warning(
            f"{trained_fraction:.0%} trained; {queued - waiting} runs are in running jobs and {waiting} in waiting ones."
        )
        return [run for run, state in unfinished.items() if not state], failure_count

    def make_executor(self, cluster: Cluster, threads: int, jobs: int) -> submitit.SlurmExecutor:
        options, cpus = cluster.get_options(), cluster.cpus or cluster.run_count * threads
        register_job_modules()
        executor = submitit.SlurmExecutor(self.directory)
        executor.update_parameters(
            job_name=self.name,
            ntasks_per_node=1,
            cpus_per_task=cpus,
            # Some versions of srun do not inherit the cores, and after --sbatch export=NONE it would drop --setup's variables.
            srun_args=[f"--cpus-per-task={cpus}", "--export=ALL"],
            array_parallelism=jobs,
            setup=["set -e", *cluster.setup],
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters={"signal": f"USR2@{WARNING_SECONDS}", **options},
        )
        return executor

    def submit_array(
        self, executor: submitit.SlurmExecutor, groups: Sequence[Sequence[Job]], threads: int, use_mps: bool
    ) -> None:
        train_runs = partial(job.train_runs, threads=threads, working_directory=os.getcwd(), mps=use_mps)
        try:
            jobs = executor.map_array(train_runs, groups)
        except FailedJobError as error:
            for leftover in self.directory.glob("?" * 32 + ".pkl"):  # submitit's pickles of the rejected jobs
                leftover.unlink()
            raise Stop(f"Slurm refused the jobs: {error}") from error
        self.jobs |= {self.get_key(run): slurm_job.job_id for group, slurm_job in zip(groups, jobs) for run in group}
        write_atomic(self.path, json.dumps(self.jobs, indent=0).encode())
        logger.warning(f"Submitted {sum(map(len, groups))} runs as job {jobs[0].job_id.split('_')[0]}.")


def run_on_slurm(runs: Sequence[Job], out: Path, cluster: Cluster, jobs: int | None, threads: int, use_mps: bool) -> int:
    """Submit each run that is neither finished nor queued. Return the exit status."""
    queue = Queue(out)
    queue.directory.mkdir(exist_ok=True)
    # Without the lock, two concurrent launchers would both see an empty queue.
    with FileLock(queue.directory / "lock"), hide_variables(cluster.find_overriding_variables()):
        unqueued_runs, failure_count = queue.check_runs(runs)
        max_array_size = get_max_array_size()
        executor = queue.make_executor(cluster, threads, jobs or max_array_size)
        for groups in batched(batched(unqueued_runs, cluster.run_count, strict=False), max_array_size, strict=False):
            with signals.record_signals() as received:  # a submitted job must reach jobs.json
                queue.submit_array(executor, groups, threads, use_mps)
            if received:
                return 128 + received[0]
    if not all(run.is_finished() for run in runs):
        logger.warning(f"Repeat the command to see progress. To stop: {queue.cancel_command}")
    return int(bool(failure_count))
