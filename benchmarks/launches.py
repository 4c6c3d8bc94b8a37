"""Counts the kernel launches of one GPU update, and prints JSON with that and what --fused could not compile.

Usage: python -m benchmarks.launches SCRIPT [TRAINING FLAGS]. On a CPU it counts calls of torch's operations.
"""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from decentralised_ppo.errors import command
from decentralised_ppo.games import make_games
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.training import Hardware
from decentralised_ppo.training.fusing import TRIALS


def count_launches(script: Any, flags: list[str]) -> dict[str, Any]:
    """Count kernels, copies and fills, whether Python or a graph launched them."""
    args = script.parse_args(flags)
    hardware = Hardware(args)
    is_on_gpu = hardware.device.type == "cuda"
    with closing(make_games(args.game_spec(hardware.device))) as envs:
        team = script.Team(args, envs, hardware)

        def run_update() -> None:
            team.collect_rollout()
            team.update(args.learning_rate)
            if is_on_gpu:
                torch.cuda.synchronize()

        for _ in range(TRIALS):  # until every graph is captured and every compiled function is validated
            run_update()
        with profile(activities=[ProfilerActivity.CUDA if is_on_gpu else ProfilerActivity.CPU]) as profiler:
            run_update()
    device_type = DeviceType.CUDA if is_on_gpu else DeviceType.CPU
    return {
        "launches": sum(event.device_type == device_type for event in profiler.events()),
        "not_fused": hardware.fuser.refusals,
    }


@command
def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    print(json.dumps(count_launches(load_script(Path(sys.argv[1])), sys.argv[2:])))
    return 0


if __name__ == "__main__":
    sys.exit(main())
