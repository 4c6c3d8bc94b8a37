"""Runs the GPU's tests and benchmarks, counts the launches in an update, and prints the table of docs/gpu.md.

It fails if a test fails, if a part could not be fused, or if a metric could not be measured. A missed target is only shown.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.report import describe_hardware, format_markdown_table
from benchmarks.sweep_speed import SHUTDOWN_TIMEOUT_SECONDS, measure_sweep_speed
from benchmarks.timing import RunFailedError, Timing, exit_on_signals, get_last_message, measure_speed
from decentralised_ppo.command_line import Size, read_flags
from decentralised_ppo.errors import Stop, command, logger
from decentralised_ppo.policies.script_loading import ROOT, STOCK_SCRIPTS

SCRIPT_KINDS = {"simple_spread": "ram", "space_invaders": "ram", "cooperative_pong": "pixel"}
TEST_PATHS = ["tests/graphs", "tests/gru", "tests/baselines/test_baselines_gpu.py"]
PEER_FLAGS = ["--vmap-agents", "--unroll", "32"]  # the best that were found on an H100
REHEARSAL_FLAGS = "--no-cuda --num-envs 4 --num-steps 4 --bptt-steps 4 --actor-size 8 --critic-size 8 --encoder-size 8"
TEST_TIME_FRACTION = 0.45  # of the time allowed
TIMED_SECONDS = 4


@dataclass
class Args:
    minutes: Size = 10
    """what is not done by then is reported as not measured"""
    rehearse: bool = False
    """go through every step on a CPU with tiny runs, to test this command; its timings mean nothing"""


class GpuCheck:
    """The steps of the check, with their results and failures."""

    def __init__(self, args: Args) -> None:
        self.rehearse, self.seconds = args.rehearse, 60 * args.minutes
        self.deadline = time.monotonic() + self.seconds - SHUTDOWN_TIMEOUT_SECONDS
        self.flags = REHEARSAL_FLAGS.split() if args.rehearse else []
        self.seeds = 2 if args.rehearse else 20
        self.timed_seconds = 1 if args.rehearse else TIMED_SECONDS
        self.results: dict[str, Any] = {}
        self.failures: list[str] = []

    def run_step(self, name: str, step: Callable[..., Any], *inputs: Any) -> None:
        """Store `step(*inputs)` as the result `name`. A failure does not stop later steps, since GPU time is scarce."""
        try:
            if time.monotonic() > self.deadline:
                raise RunFailedError("no time was left; raise --minutes")
            self.results[name] = step(*inputs)
            logger.warning(f"{name}: {self.results[name]}")
        except RunFailedError as error:
            self.failures.append(f"{name}: {error}")
            logger.warning(self.failures[-1])

    def make_training_argv(self, env_id: str, variant: str) -> list[str]:
        """Return a script and its flags. `variant` is plain or fused."""
        script = STOCK_SCRIPTS[f"ppo_decentralised_{SCRIPT_KINDS[env_id]}"]
        return [str(script), "--env-id", env_id, *self.flags, *(["--fused"] if variant == "fused" else [])]

    def run_tests_and_count_launches(self) -> None:
        """Nothing here is timed, so all commands run concurrently. It also fills the compilers' caches for the timings."""
        deadline = time.monotonic() + TEST_TIME_FRACTION * self.seconds
        pytest = ["pytest", "-q", "--tb=short", "-k", "gpu or cuda", *TEST_PATHS]
        commands = {"tests": [*pytest, *(["--collect-only"] if self.rehearse else ["--numprocesses", "6"])]}
        for env_id, variant in [("simple_spread", "plain"), *((env_id, "fused") for env_id in SCRIPT_KINDS)]:
            commands[f"{env_id} {variant} launches"] = [
                "benchmarks.launches",
                *self.make_training_argv(env_id, variant),
                "--threads",
                "2",
            ]
        with ExitStack() as stack:
            started = {name: start_module(argv, stack) for name, argv in commands.items()}
            self.run_step("tests", read_test_summary, started.pop("tests"), deadline)
            for name, wait_for_exit in started.items():
                self.run_step(name, read_launch_count, wait_for_exit, deadline)

    def measure_run(self, argv: list[str]) -> Timing:
        timing = measure_speed([sys.executable, *argv], 1, 1, self.timed_seconds, self.deadline - time.monotonic())
        if timing.device == "cpu" and not self.rehearse:
            raise RunFailedError("it ran on the CPU; for the peer, install a JAX that is built for CUDA")
        return timing

    def measure_sweep(self) -> Any:
        seeds = map(str, range(1, self.seeds + 1))
        argv = [str(ROOT / "scripts/sweep.py"), "seeds", "simple_spread", "--methods", "reco_neg", "--seeds", *seeds, "--mps"]
        remaining_seconds = self.deadline - time.monotonic()
        return measure_sweep_speed([sys.executable, *argv], [*self.flags, "--fused"], self.timed_seconds, remaining_seconds)

    def measure_all_speeds(self) -> None:
        """Measure in order of importance, in case the deadline passes."""
        peer = ["-m", "benchmarks.jax_peer", *PEER_FLAGS, *self.flags]
        for env_id in SCRIPT_KINDS:
            self.run_step(f"{env_id} fused", self.measure_run, self.make_training_argv(env_id, "fused"))
        self.run_step("peer", self.measure_run, peer)
        self.run_step("sweep", self.measure_sweep)
        self.run_step("peer's sweep", self.measure_run, [*peer, "--seeds", str(self.seeds)])
        for env_id in SCRIPT_KINDS:
            self.run_step(f"{env_id} plain", self.measure_run, self.make_training_argv(env_id, "plain"))


WaitForExit = Callable[[float], tuple[int, str]]


def start_module(module_and_flags: list[str], stack: ExitStack) -> WaitForExit:
    """Start a module, which `stack` kills. Return a function that waits until a deadline for its exit status and output."""
    output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
    argv = [sys.executable, "-m", *module_and_flags]
    process = subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)

    @stack.callback
    def kill_process_group() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def wait_for_exit(deadline: float) -> tuple[int, str]:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise RunFailedError(
                "not finished in time; run this again now that the caches are warm, or raise --minutes"
            ) from None
        output.seek(0)
        return process.returncode, output.read()

    return wait_for_exit


def read_test_summary(wait_for_exit: WaitForExit, deadline: float) -> str:
    status, output = wait_for_exit(deadline)
    summary = next(
        (line for line in reversed(output.splitlines()) if " in " in line and line[0].isdigit()), get_last_message(output)
    )
    if status:
        logger.warning(output)
        raise RunFailedError(summary)
    return summary


def read_launch_count(wait_for_exit: WaitForExit, deadline: float) -> int:
    status, output = wait_for_exit(deadline)
    if status:
        logger.warning(output)
        raise RunFailedError(f"ended with status {status}: {get_last_message(output)}")
    results = json.loads(next(line for line in output.splitlines() if line.startswith('{"launches"')))
    if results["not_fused"]:
        raise RunFailedError("; ".join(f"{part} is not fused, as {reason}" for part, reason in results["not_fused"].items()))
    if not results["launches"]:
        raise RunFailedError("torch's profiler saw nothing on this GPU")
    return results["launches"]


def format_results_table(results: dict[str, Any], seeds: int) -> str:
    def format_cell(formatter: Callable[..., str], *names: str) -> str:
        return formatter(*(results[name] for name in names)) if set(names) <= set(results) else "not measured"

    def format_variants(formatter: Callable[..., str], name: str, *other_names: str) -> list[str]:
        return [format_cell(formatter, name.format(variant), *other_names) for variant in ("plain", "fused")]

    def format_speed(timing: Any) -> str:
        return f"{timing.timesteps_per_second:,.0f}"

    def format_ratio(script_timing: Timing, peer: Timing) -> str:
        return f"{script_timing.timesteps_per_second / peer.timesteps_per_second:.2f}×"

    sweep = format_cell(lambda timing: f"{format_speed(timing)} ({timing.concurrent_runs} at once)", "sweep")
    first_update_cells = format_variants(lambda timing: f"{timing.first_update_seconds:.0f} s", "simple_spread {}")
    lines = [
        ["", "plain", "`--fused`", "JAX peer", "target on an H100"],
        ["---", *["---:"] * 4],
        [
            "Simple Spread, timesteps/s",
            *format_variants(format_speed, "simple_spread {}"),
            format_cell(format_speed, "peer"),
            "",
        ],
        ["Simple Spread, against the peer", *format_variants(format_ratio, "simple_spread {}", "peer"), "", "2×"],
        [
            f"Simple Spread, {seeds} seeds in all, with `--mps` or `vmap`",
            "",
            sweep,
            format_cell(format_speed, "peer's sweep"),
            "600,000",
        ],
        ["Space Invaders, timesteps/s", *format_variants(format_speed, "space_invaders {}"), "", "25,000"],
        ["Cooperative Pong, timesteps/s", *format_variants(format_speed, "cooperative_pong {}"), "", "35,000"],
        ["time to the first update, with a warm cache", *first_update_cells, "", "20 s at most"],
        [
            "launches in an update of Simple Spread",
            *format_variants("{:,}".format, "simple_spread {} launches"),
            "",
            "4,000 at most",
        ],
    ]
    return format_markdown_table(lines)


@command
def main(argv: list[str] | None = None) -> int:
    args = read_flags(Args, argv, __doc__)
    if not args.rehearse and not torch.cuda.is_available():
        raise Stop("torch finds no CUDA GPU here, so there is nothing to check")
    if missing := [name for name in ("pytest", "xdist", "jax", "optax") if not find_spec(name)]:
        raise Stop(f"this needs {', '.join(missing)}: pip install -r requirements-dev.txt")
    check = GpuCheck(args)
    try:
        with exit_on_signals():
            check.run_tests_and_count_launches()
            check.measure_all_speeds()
    finally:
        device_name = "A rehearsal on a CPU, whose timings mean nothing" if args.rehearse else torch.cuda.get_device_name()
        logger.info(f"{format_results_table(check.results, check.seeds)}\n\n{device_name}; {describe_hardware()}.")
    if check.failures:
        raise Stop(f"the check failed. {'; '.join(check.failures)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
