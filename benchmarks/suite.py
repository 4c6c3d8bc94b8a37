"""Times whole training commands until their agents reach a target score in evaluation. Flags after `--` go to the script."""

import io
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import tyro

from benchmarks.report import check_json_path, describe_hardware, format_markdown_table
from benchmarks.timing import POLL_SECONDS, RunFailedError, TrainingProcess, exit_on_signals
from decentralised_ppo.command_line import Positive, read_flags
from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.policies.script_loading import STOCK_SCRIPTS
from decentralised_ppo.sweep.argv import format_flag, group_arguments

LIMIT_FACTOR = 3  # a run's length, and so its schedules', as a multiple of the target timesteps
SNAPSHOT_COUNT = 30
CONFIRMATION_SEED_OFFSET = 10**6
RESERVED_FLAGS = ("env_id", "seed", "total_timesteps", "stop_at", "snapshots", "run_dir")
METRICS: dict[str, Callable[[dict[str, Any]], float]] = {  # of a match in an evaluation file
    "team score": lambda match: match["team_score"]["mean"],
    "score per agent": lambda match: fmean(score["mean"] for score in match["scores"].values()),
    "win rate": lambda match: match["info"]["battle_won"]["mean"],
    "episode length": lambda match: match["length"]["mean"],
}


class Task(NamedTuple):
    env_id: str
    metric: str
    target_score: float
    target_timesteps: int
    episodes: int  # in one evaluation
    actions: str = "sampled"
    script: str = "ppo_decentralised_ram"


TASKS = {
    "spread": Task("simple_spread_v2", "team score", -38.5, 100_000, 2000, actions="greedy"),
    "foraging": Task("lbforaging:Foraging-10x10-3p-3f-v3", "team score", 0.8, 600_000, 200),
    "speaker_listener": Task("simple_speaker_listener", "team score", -20, 300_000, 2000),
    "cramped_room": Task("envpool:JaxMARL/overcooked/cramped_room", "score per agent", 230, 300_000, 100),
    "coord_ring": Task("envpool:JaxMARL/overcooked/coord_ring", "score per agent", 230, 600_000, 100),
    "smax_3m": Task("envpool:JaxMARL/HeuristicEnemySMAX/3m", "win rate", 0.9, 500_000, 400),
    "pong": Task("cooperative_pong", "episode length", 400, 300_000, 20, script="ppo_decentralised_pixel"),
}


@dataclass
class Args:
    tasks: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TASK ...")] = tuple(name for name in TASKS if name != "pong")
    """the tasks; pong, which takes about an hour a seed, runs only when named"""
    seeds: tuple[int, ...] = (9001, 9002, 9003, 9004, 9005)
    """seeds that played no part in tuning"""
    recipe: Literal["source", "tuned"] = "tuned"
    """the recipe, which the flags after -- change"""
    timeout: Positive = 1800.0
    """abort if a run saves no snapshot for this many seconds"""
    json: Path | None = None
    """also write every run's result to this file"""


@dataclass(frozen=True)
class Result:
    seed: int
    reached: bool
    timesteps: int  # of the last snapshot that was evaluated
    seconds: float
    cpu_seconds: float
    scores: dict[int, float]  # of each snapshot's first evaluation, by timestep


def evaluate_snapshot(task: Task, run_directory: Path, timestep: int, seed: int) -> float:
    from decentralised_ppo.evaluation.cli import main as evaluate  # imported here, so that --help need not load torch

    path = run_directory.with_name(f"{timestep}_{seed}.json")
    flags = f"--snapshots {timestep} --episodes {task.episodes} --actions {task.actions} --seed {seed} --num-envs 100"
    with redirect_stdout(io.StringIO()):
        if evaluate([str(run_directory), "--out", str(path), *flags.split()]):
            raise RunFailedError(f"could not be evaluated at timestep {timestep:,}")
    return METRICS[task.metric](json.loads(path.read_bytes())["matches"][0])


def read_clocks() -> np.ndarray:
    """Return the wall time, and the CPU time of the child processes that have ended."""
    times = os.times()
    return np.array([time.monotonic(), times.children_user + times.children_system])


def send_signal(job: TrainingProcess, signal_number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(job.process.pid, signal_number)


def wait_for_snapshot(job: TrainingProcess, previous_timestep: int, timeout: float) -> int | None:
    """Return the timestep of the run's next snapshot, or None if the run ends without one."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        job.check_status(may_finish=True)
        timesteps = (int(path.stem) for path in job.run_dir.glob("snapshots/*.pt") if path.stem.isdecimal())
        timestep = min((each for each in timesteps if each > previous_timestep), default=None)
        if timestep or job.process.returncode is not None:
            return timestep
        time.sleep(POLL_SECONDS)
    raise RunFailedError(f"saved no snapshot in {timeout:g} s (--timeout)")


def measure_run(task: Task, command: list[str], seed: int, timeout: float) -> Result:
    """Train until a snapshot reaches the target in two evaluations. The run and its clocks are suspended during those."""
    command = [*command, "--env-id", task.env_id, "--seed", str(seed), "--snapshots", str(SNAPSHOT_COUNT)]
    scores: dict[int, float] = {}
    with tempfile.TemporaryDirectory(prefix="ppo-benchmark-") as directory:
        start, reached = read_clocks(), False
        with closing(TrainingProcess(command, Path(directory, "run"), LIMIT_FACTOR * task.target_timesteps)) as job:
            while not reached and (timestep := wait_for_snapshot(job, max(scores, default=0), timeout)):
                send_signal(job, signal.SIGSTOP)
                evaluation_start = read_clocks()
                scores[timestep] = evaluate_snapshot(task, job.run_dir, timestep, seed)
                reached = scores[timestep] >= task.target_score and (
                    evaluate_snapshot(task, job.run_dir, timestep, seed + CONFIRMATION_SEED_OFFSET) >= task.target_score
                )
                start += read_clocks() - evaluation_start
                send_signal(job, signal.SIGCONT)
            job.process.terminate()  # the run ends its update, saves and exits, all of which is timed
            job.process.wait()
            seconds, cpu_seconds = (read_clocks() - start).tolist()
    return Result(seed, reached, max(scores), seconds, cpu_seconds, scores)


def format_suite_table(results: dict[str, list[Result]]) -> str:
    """Format each task's medians over seeds, in which a miss counts with its whole run, and their geometric means."""
    columns = {"timesteps": ",.0f", "seconds": ",.1f", "cpu_seconds": ",.1f"}
    medians = {name: [median(getattr(run, key) for run in runs) for key in columns] for name, runs in results.items()}
    lines = [["task", "target", "seeds that reached it", "timesteps", "whole command (s)", "CPU (s)"]]
    lines.append(["---"] * 2 + ["---:"] * 4)
    for name, runs in results.items():
        target, reached = f"{TASKS[name].metric} {TASKS[name].target_score:g}", sum(run.reached for run in runs)
        lines.append([name, target, f"{reached} of {len(runs)}", *map(format, medians[name], columns.values())])
    lines.append(["geometric mean", "", "", *map(format, map(geometric_mean, zip(*medians.values())), columns.values())])
    return format_markdown_table(lines)


def parse_args(argv: list[str], script_flags: list[str]) -> Args:
    args = read_flags(Args, argv, __doc__)
    if not args.tasks or not TASKS.keys() >= set(args.tasks):
        raise Stop(f"--tasks takes one or more of {', '.join(TASKS)}, not {' '.join(args.tasks)!r}")
    if not args.seeds:
        raise Stop("--seeds needs at least one seed")
    if reserved := [name for name in group_arguments(script_flags) if name in RESERVED_FLAGS]:
        raise Stop(f"the suite sets {format_flag(reserved[0])} for each run, so that recipes are comparable; leave it out")
    check_json_path(args.json)
    return args


def run_suite(argv: list[str], script_flags: list[str]) -> None:
    args, results = parse_args(argv, script_flags), dict[str, list[Result]]()
    try:
        with exit_on_signals():
            for seed in dict.fromkeys(args.seeds):  # the outer loop, so that drift in the machine's speed affects every task
                for name in dict.fromkeys(args.tasks):
                    command = [sys.executable, str(STOCK_SCRIPTS[TASKS[name].script]), "--recipe", args.recipe, *script_flags]
                    result = measure_run(TASKS[name], command, seed, args.timeout)
                    results.setdefault(name, []).append(result)
                    outcome = f"{'reached' if result.reached else 'missed'} ({result.scores[result.timesteps]:.4g})"
                    logger.warning(f"{name}, seed {seed}: {outcome} at {result.timesteps:,} timesteps, {result.seconds:.1f} s")
    except RunFailedError as error:
        raise Stop(f"{name} with seed {seed} {error}") from None
    finally:  # a failure or an interruption keeps the results before it
        if results:
            logger.info(f"{format_suite_table(results)}\n\nHardware: {describe_hardware()}.")
        if results and args.json:
            runs = {name: list(map(asdict, task_results)) for name, task_results in results.items()}
            content = {"arguments": [*argv, "--", *script_flags], "hardware": describe_hardware(), "runs": runs}
            args.json.write_text(json.dumps(content, indent=2) + "\n")
