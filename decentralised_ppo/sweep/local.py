"""Runs a study on this machine: allocates cores and GPUs, and shows one progress display."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from decentralised_ppo.common.progress_bar import tqdm
from decentralised_ppo.errors import logger
from decentralised_ppo.sweep.overlap import MpsPool
from decentralised_ppo.sweep.pool import Job, Pool
from decentralised_ppo.sweep.remote import ForkServers

BAR_FORMAT = "{percentage:3.0f}% |{bar}| {desc}, {rate_noinv_fmt}, {remaining} left"


def divide_cores(run_count: int, cores: int, gpu_count: int, concurrency: int | None, threads: int | None) -> tuple[int, int]:
    """Return the concurrency and threads per run. `run_count` includes finished runs: an exact resume needs equal threads."""
    concurrency = min(concurrency or gpu_count or cores, max(cores // (threads or 1), 1), run_count)
    return concurrency, threads or cores // concurrency


def count_timesteps(runs: Sequence[Job]) -> int:
    return sum(run.timesteps if run.is_finished() else run.read_timestep() for run in runs)


class Progress:
    """A bar on a terminal. Otherwise it logs a line each minute, and one when a run ends."""

    def __init__(self, runs: Sequence[Job], pool: Pool) -> None:
        self.pool, self.steps = pool, {run: count_timesteps([run]) for run in runs}
        self.active, self.initial = set(pool.waiting), sum(self.steps.values())
        self.start_time = self.last_update_time = time.monotonic()
        self.bar_options = {"unit": " timesteps", "unit_scale": True, "initial": self.initial}
        total = sum(run.timesteps for run in runs)
        self.bar = tqdm(total=total, bar_format=BAR_FORMAT, smoothing=0, dynamic_ncols=True, disable=None, **self.bar_options)

    def update_display(self, stopping: bool) -> None:
        pool, now = self.pool, time.monotonic()
        if stopping:
            tqdm.write("Saving every run. Ctrl-C again stops at once, without saving.", file=sys.stderr)
        ended = self.active.difference(pool.waiting, pool.running)
        if not ended and now - self.last_update_time < (60 if self.bar.disable else 1):
            return
        self.active, self.last_update_time = self.active - ended, now
        self.steps |= {run: count_timesteps([run]) for run in [*ended, *pool.running]}
        # The total excludes the remaining timesteps of failed runs.
        done, total = sum(self.steps.values()), sum(n if run in pool.failed else run.timesteps for run, n in self.steps.items())
        counts = f"{len(self.steps) - len(self.active) - len(pool.failed)} of {len(self.steps)} runs finished"
        counts += f", {len(pool.failed)} failed" if pool.failed else ""
        counts += ", waiting for another sweep" if pool.waiting and not pool.running and not ended else ""
        if self.bar.disable:
            line_format = BAR_FORMAT.replace(" |{bar}|", ",")
            logger.warning(
                tqdm.format_meter(done, total, now - self.start_time, prefix=counts, bar_format=line_format, **self.bar_options)
            )
        else:
            self.bar.n, self.bar.total = done, total
            self.bar.set_description_str(counts)

    def close(self) -> None:
        self.bar.close()


def log_failure(cause: str, log_path: Path) -> None:
    logger.error(f"Failed: {log_path}\n    {cause}")


def run_locally(
    runs: Sequence[Job], concurrency: int, threads: int, gpus: Sequence[str], mps: bool = False, check_memory: bool = True
) -> int:
    """Return the exit status. With `mps` and `check_memory`, GPU memory may lower the `concurrency`."""
    log_above_bar = partial(tqdm.write, file=sys.stderr)
    pool_args = runs, concurrency, threads, gpus
    pool = MpsPool(*pool_args, check_memory, log_above_bar) if mps else Pool(*pool_args)
    stop_signal = 0
    if pool.waiting:
        device_description = f"sharing GPU {', '.join(gpus)}" if gpus else "on the CPU"
        count = f"up to {concurrency}" if mps and check_memory else concurrency
        logger.warning(f"Training {count} at a time, {device_description}, each with --threads {threads}.")
        with ForkServers(pool.environment) as servers, closing(Progress(runs, pool)) as progress:
            pool.fork_run = servers.fork_run
            stop_signal = pool.run_all(progress.update_display)
    for run, cause in pool.failed.items():
        log_failure(cause, run.log_path)
    if stop_signal:
        logger.warning("Stopped. Repeat the command to carry on.")
    return 128 + stop_signal if stop_signal else int(bool(pool.failed))
