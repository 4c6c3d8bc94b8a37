"""Times the training scripts beside a plain CleanRL-style port and, if asked, a JAX peer.

Contenders run one after another, each in its own process, and the first update is left out as warm-up. Flags after `--` go to
our script. Peak memory is that of the main process: it leaves out environment workers and the GPU.

With --suite it times training to a target score on several tasks instead; see --suite --help.
"""

import json
import math
import shlex
import sys
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import tyro

from benchmarks import suite
from benchmarks.common import NUM_MINIBATCHES
from benchmarks.report import (
    BARE_ENV,
    PEER,
    PLAIN_PORT,
    Row,
    check_json_path,
    describe_hardware,
    format_speed_table,
    format_time_to_score_table,
)
from benchmarks.time_to_score import measure_time_to_score
from benchmarks.timing import RunFailedError, exit_on_signals, measure_speed
from decentralised_ppo.baselines import FAMILY_BY_ALGORITHM
from decentralised_ppo.command_line import read_flags
from decentralised_ppo.common.cpu_count import count_usable_cores
from decentralised_ppo.errors import Stop, command, logger
from decentralised_ppo.policies.script_loading import STOCK_SCRIPTS

PEER_ENV_IDS = ("simple_spread", "simple_spread_v2")
FIRST_SEED = 101  # with --score; the tuned recipe was chosen on lower seeds
PIXEL_ENV_ID = "cooperative_pong"


@dataclass
class Args:
    env_id: list[str] = field(default_factory=lambda: ["simple_spread"])
    """the environments; with --no-baseline, any that the RAM script accepts"""
    baseline: bool = True
    """time the plain port"""
    peer: bool = False
    """time the JAX peer, which has only Simple Spread and needs the `peer` extra"""
    bare: bool = False
    """time the environment itself, with random actions and one process on each core"""
    also: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """flags for one more row of our script, as in --also="--bptt-steps 256 --precision float32"; can be repeated"""
    also_peer: tyro.conf.UseAppendAction[list[str]] = field(default_factory=list)
    """the same for the peer, which takes --bptt-steps, --precision, --vmap-agents and --unroll"""
    scripts: list[Path] = field(default_factory=list)
    """other training scripts to time, such as edited copies, each with the flags after --"""
    jobs: list[int] = field(default_factory=lambda: [1])
    """for each number, the total speed of that many concurrent runs of our script, with the cores divided between them"""
    num_envs: int = 16
    """parallel environments, for every contender"""
    cuda: bool = True
    """let every contender use a GPU if it finds one"""
    updates: int = 1
    """time at least this many updates after the first"""
    seconds: float = 10.0
    """and at least this many seconds"""
    repeats: int = 3
    """rounds over all contenders"""
    timeout: float = 1800.0
    """abort if a contender finishes no update for this many seconds"""
    json: Path | None = None
    """also write every timing to this file"""
    recipe: Literal["source", "tuned"] = "source"
    """the recipe of our script and of the peer; the plain port has only `source`"""
    score: float | None = None
    """in place of speed, time how long each takes to reach this mean team score over 1,000 episodes, a new seed each repeat"""
    timesteps: int = 300_000
    """with --score, the length of each run"""
    algorithms: list[str] = field(default_factory=list)
    """time these baselines (or `all`) instead, once each on one CPU thread; takes --env-id, --seconds and flags after --"""


def validate_args(args: Args) -> None:
    """Reject values that are out of range."""
    counts = {
        "num-envs": args.num_envs,
        "updates": args.updates,
        "repeats": args.repeats,
        "timesteps": args.timesteps,
        "jobs": min(args.jobs, default=0),
    }
    for flag, count in counts.items():
        if count < 1:
            raise Stop(f"--{flag} must be at least 1")
    if not 0 <= args.seconds < math.inf:
        raise Stop("--seconds must be finite and at least 0")
    if not args.timeout > 0:
        raise Stop("--timeout must be above 0")
    if not args.env_id:
        raise Stop("--env-id needs at least one environment")
    if missing_paths := [path for path in args.scripts if not path.is_file()]:
        raise Stop(f"--scripts {missing_paths[0]} is not a file")
    check_json_path(args.json)


def validate_contenders(args: Args) -> None:
    """Reject combinations that would otherwise fail minutes into the benchmark."""
    if args.baseline and (args.recipe != "source" or args.score is not None):
        raise Stop("the plain port takes neither --recipe tuned nor --score; pass --no-baseline")
    if args.score is not None and (not math.isfinite(args.score) or args.jobs != [1] or args.bare or len(args.env_id) > 1):
        raise Stop("--score needs a finite number, one environment and no --jobs or --bare")
    if args.peer or args.also_peer:
        if not set(PEER_ENV_IDS) & set(args.env_id):
            raise Stop("the peer supports simple_spread only, or simple_spread_v2; add one to --env-id")
        if not (find_spec("jax") and find_spec("optax")):
            raise Stop("the peer needs jax and optax: pip install '.[peer]'")
    if args.baseline:
        if not find_spec("supersuit"):
            raise Stop("the plain port needs SuperSuit: pip install '.[supersuit]', or pass --no-baseline")
        from benchmarks.plain_envs import make_env  # imported here, so that --help need not load the environments

        if args.num_envs % NUM_MINIBATCHES:
            raise Stop(
                f"the plain port needs --num-envs to be a multiple of {NUM_MINIBATCHES}; change it or pass --no-baseline"
            )
        for env_id in args.env_id:
            try:
                make_env(env_id).close()
            except ValueError as error:
                raise Stop(f"--env-id: {error}; change it or pass --no-baseline") from None


def split_flags(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise Stop(f"cannot read the flags {flags!r}: {error}") from None


def plan_rows(args: Args, script_flags: list[str]) -> list[Row]:
    """Return a row for each environment and contender. Our script comes first, so that an error in its flags shows at once."""
    shared_flags = ["--num-envs", str(args.num_envs), *([] if args.cuda else ["--no-cuda"])]
    python_module = [sys.executable, "-m"]
    rows = []
    for env_id in dict.fromkeys(args.env_id):
        script = STOCK_SCRIPTS[f"ppo_decentralised_{'pixel' if env_id == PIXEL_ENV_ID else 'ram'}"]
        env_flags = ["--env-id", env_id, "--recipe", args.recipe, *shared_flags]
        for extra in ["", *args.also]:
            flags = [*script_flags, *split_flags(extra)]
            for jobs in args.jobs:
                name = "ours" + (f" `{shlex.join(flags)}`" if flags else "") + (f", {jobs} jobs" if jobs > 1 else "")
                threads = ["--threads", str(max(1, count_usable_cores() // jobs))] if jobs > 1 else []
                rows.append(Row(env_id, name, [sys.executable, str(script), *env_flags, *threads, *flags], jobs))
        rows += [Row(env_id, f"`{path}`", [sys.executable, str(path), *env_flags, *script_flags]) for path in args.scripts]
        if env_id in PEER_ENV_IDS:
            for extra in ([""] if args.peer else []) + args.also_peer:
                argv = [*python_module, "benchmarks.jax_peer", *env_flags, *split_flags(extra)]
                rows.append(Row(env_id, f"{PEER} `{extra}`" if extra else PEER, argv))
        if args.bare:
            rows.append(
                Row(env_id, BARE_ENV, [*python_module, "benchmarks.bare_env", "--env-id", env_id], count_usable_cores())
            )
        if args.baseline:
            rows.append(Row(env_id, PLAIN_PORT, [*python_module, "benchmarks.plain_port", "--env-id", env_id, *shared_flags]))
    return rows


def measure_rows(args: Args, rows: list[Row]) -> None:
    for repeat in range(1, args.repeats + 1):  # interleaved, so that drift in the machine's speed affects every row equally
        for row in rows:
            try:
                if args.score is None:
                    row.timings.append(measure_speed(row.command, row.jobs, args.updates, args.seconds, args.timeout))
                    summary = f"{row.speeds[-1]:,.0f} timesteps/s"
                else:
                    argv = [*row.command, "--seed", str(FIRST_SEED + repeat - 1)]
                    result = measure_time_to_score(argv, args.score, args.timesteps, args.timeout)
                    row.arrivals.append(result)
                    summary = f"{result.whole_seconds:.1f} s" if result else "never"
            except RunFailedError as error:
                raise Stop(f"{row.name} on {row.env_id} {error}") from None
            logger.warning(f"[{repeat}/{args.repeats}] {row.env_id}, {row.name}: {summary}")


def time_baselines(args: Args, flags: list[str]) -> None:
    if args != Args(args.env_id, seconds=args.seconds, algorithms=args.algorithms):
        raise Stop("--algorithms takes only --env-id and --seconds; the baselines' own flags go after --")
    algorithms = list(FAMILY_BY_ALGORITHM) if args.algorithms == ["all"] else [name.lower() for name in args.algorithms]
    if unknown := [name for name in algorithms if name not in FAMILY_BY_ALGORITHM]:
        raise Stop(f"--algorithms {unknown[0]!r} is unknown; pass all, or choose from {', '.join(FAMILY_BY_ALGORITHM)}")
    from benchmarks.baselines import measure_baseline_speed  # imported here, so that --help need not load torch

    for env_id in args.env_id:
        for algorithm in algorithms:
            speed = measure_baseline_speed(algorithm, ["--env-id", env_id, *flags], args.seconds)
            logger.info(f"{algorithm:8} {speed:7,.0f} timesteps per CPU second on {env_id}")


@command
def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    separator_index = argv.index("--") if "--" in argv else len(argv)
    benchmark_flags, script_flags = argv[:separator_index], argv[separator_index + 1 :]
    if "--suite" in benchmark_flags:
        suite.run_suite([flag for flag in benchmark_flags if flag != "--suite"], script_flags)
        return 0
    args = read_flags(Args, benchmark_flags, __doc__)
    validate_args(args)
    if args.algorithms:
        time_baselines(args, script_flags)
        return 0
    validate_contenders(args)
    rows = plan_rows(args, script_flags)
    try:
        with exit_on_signals():
            measure_rows(args, rows)
    finally:  # a failure or an interruption keeps the results before it
        if timed_rows := [row for row in rows if row.timings or row.arrivals]:
            table = format_speed_table(timed_rows) if args.score is None else format_time_to_score_table(timed_rows)
            logger.info(f"{table}\n\nParallel environments: {args.num_envs}. Hardware: {describe_hardware()}.")
            if args.json:
                results = {"arguments": argv, "hardware": describe_hardware(), "rows": [asdict(row) for row in timed_rows]}
                args.json.write_text(json.dumps(results, indent=2) + "\n")
    return 0
