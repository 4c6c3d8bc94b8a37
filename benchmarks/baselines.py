"""Measures a baseline's timesteps per CPU second on one thread, which other load on the machine hardly affects."""

import importlib
import multiprocessing
import os
import time
from contextlib import closing
from pathlib import Path

from decentralised_ppo.baselines import FAMILY_BY_ALGORITHM
from decentralised_ppo.games import make_games
from decentralised_ppo.training import Hardware
from decentralised_ppo.training.hardware import keep_freed_memory

WARM_UP_UPDATES = 2


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its environment workers. Only Linux reports that of a running child."""
    workers = multiprocessing.active_children()
    stats = [Path(f"/proc/{worker.pid}/stat").read_text().rpartition(")")[2].split() for worker in workers]
    return time.process_time() + sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def measure_baseline_speed(algorithm: str, flags: list[str], min_seconds: float) -> float:
    """Return the timesteps per CPU second of `algorithm`, over at least `min_seconds` after it has begun to learn."""
    family = importlib.import_module(f"decentralised_ppo.baselines.{FAMILY_BY_ALGORITHM[algorithm]}")
    args = family.parse_args(["--algorithm", algorithm, "--no-cuda", "--threads", "1", *flags])
    keep_freed_memory(args)
    hardware = Hardware(args)
    with closing(make_games(args.game_spec(hardware.device))) as envs:
        team = family.Team(args, envs, hardware)
        first_update = WARM_UP_UPDATES + getattr(args, "learning_starts", 0) // args.batch_size
        for update in range(first_update):
            team.run_update(update)
        start_seconds, update_count = get_cpu_seconds(), 0
        while (elapsed_seconds := get_cpu_seconds() - start_seconds) <= min_seconds:
            team.run_update(first_update + update_count)
            update_count += 1
    return update_count * args.batch_size / elapsed_seconds
