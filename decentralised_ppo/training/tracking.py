"""Mirroring a run to Weights & Biases. It runs on a thread, so that its failures and delays do not affect training."""

import threading
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from decentralised_ppo.common.signals import is_stop_requested
from decentralised_ppo.errors import logger
from decentralised_ppo.training.flags import RunArgs

# Timeouts for the tracker's thread after the last checkpoint: at the end of a run, and after a stop signal.
SHUTDOWN_TIMEOUT_SECONDS, SIGNAL_TIMEOUT_SECONDS = 120, 10


class Tracker:
    def __init__(self, args: RunArgs, run_directory: Path, config: dict[str, Any]) -> None:
        self.queue: SimpleQueue[dict[str, float] | None] = SimpleQueue()
        self.exit_code = 0
        options = {
            "project": args.wandb_project_name,
            "entity": args.wandb_entity,
            "name": run_directory.resolve().name,
            "config": config["settings"] | config["options"],
            "id": config["id"],
            "dir": run_directory,
        }
        self.thread = threading.Thread(target=self.forward_metrics, args=[options], daemon=True)
        self.thread.start()

    def forward_metrics(self, options: dict[str, Any]) -> None:
        try:
            import wandb

            # Without console capture, a dead W&B service cannot break standard output.
            run = wandb.init(**options, resume="allow", save_code=True, settings=wandb.Settings(console="off"))
            # W&B drops values logged at an earlier step of its own counter, and a resume repeats some steps.
            run.define_metric("*", step_metric="global_step")
            for scalars in iter(self.queue.get, None):
                run.log(scalars)
            run.finish(exit_code=self.exit_code)
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            logger.warning(
                f"warning: Weights & Biases failed ({cause}). Training continues; the run directory has every curve."
            )

    def log(self, step: int, scalars: dict[str, float]) -> None:
        if self.thread.is_alive():
            self.queue.put({"global_step": step, **scalars})

    def close(self, failed: bool) -> None:
        self.exit_code = int(failed)
        self.queue.put(None)
        self.thread.join(SIGNAL_TIMEOUT_SECONDS if is_stop_requested() else SHUTDOWN_TIMEOUT_SECONDS)
