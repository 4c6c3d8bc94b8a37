"""Everything around a script's loop over updates: the run directory, resuming, logging, saving and stopping."""

import atexit
import gc
import json
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from decentralised_ppo.common.memory import describe_out_of_memory
from decentralised_ppo.common.signals import record_signals
from decentralised_ppo.errors import Interrupted, Stop, logger
from decentralised_ppo.games import Step, game_seeds, make_games
from decentralised_ppo.storage.run_directory import RunDirectory, read_checkpoint
from decentralised_ppo.training.checkpointing import script_state
from decentralised_ppo.training.flags import RunArgs, describe_args
from decentralised_ppo.training.hardware import Hardware, keep_freed_memory
from decentralised_ppo.training.learner import Learner, Occasion
from decentralised_ppo.training.logs import EpisodeStatistics, MetricsLogger, Outcomes
from decentralised_ppo.training.partners import PartnerEnvs
from decentralised_ppo.training.provenance import Script, describe_start


def summarise_error(error: Exception) -> str:
    """Return the start of an error's message on one line, such as the first mismatch that `load_state_dict` lists."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


class Run:
    """One run of a script. Entering it creates `hardware` and the environments, `games`. `updates` does the rest."""

    def __init__(self, args: RunArgs, script: str | Path, other_sources: Sequence[Path] = ()) -> None:
        self.args, self.script = args, Script(script, other_sources)
        self.exit_status = 0
        self.update, self.seconds = 0, 0.0  # completed updates, and training time
        self.followed_progress = False  # whether the script has called `progress`
        self.is_running = False  # whether this process has set the status in config.json to "running"

    def __enter__(self) -> Self:
        gc.freeze()  # otherwise the collector repeatedly traverses all of torch's objects, for a second or more
        if "triton" in sys.modules:  # as after torch.compile; it would report its frozen objects as leaks at exit
            atexit.register(gc.unfreeze)
        self.entry_frame = sys._getframe(1)
        self.hardware = Hardware(self.args)
        keep_freed_memory(self.args)
        # Environments start first: bad input must fail before a directory exists, and workers must not inherit its lock.
        self.games = make_games(self.args.game_spec("cpu" if self.args.partners else self.hardware.device))
        if self.args.partners:
            self.games = PartnerEnvs(self.games, self.args)
        self.resources = ExitStack()
        self.resources.callback(self.games.close)
        script_state.seed_global_generators(self.args.seed)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        del self.entry_frame  # a reference cycle would keep the script's tensors alive
        vars(self).pop("script_state", None)
        with self.resources:
            memory_message = describe_out_of_memory(error, self.args) if error and not isinstance(error, Stop) else None
            if error and self.is_running:
                with suppress(Stop):  # the disk may be full, and the first error is the one to report
                    if isinstance(error, (Interrupted, KeyboardInterrupt, BrokenPipeError)):
                        self.run_directory.set_status("interrupted")
                    else:
                        cause = str(error) if isinstance(error, Stop) else f"{type(error).__name__}: {error}"
                        self.run_directory.set_status("failed", memory_message or cause)
            if memory_message:
                raise Stop(memory_message) from error

    def progress(self, update: int) -> float:
        """Return the fraction of the full schedule that precedes `update`. A run that calls this cannot be extended."""
        self.followed_progress = True
        return update / self.args.num_updates

    def updates(self, learner: Learner) -> Iterator[int]:
        """Yield the indices of the remaining updates, from 0 or from the checkpoint. Save between them, and end on a signal."""
        self.learner, self.args = learner, learner.args
        self.iterator = self.iterate_updates()
        return self.iterator

    def iterate_updates(self) -> Iterator[int]:
        args = self.args
        script_state.check_loop_iterator(vars(self).pop("iterator"))
        self.script_state = script_state.ScriptState(self.script, self.learner, self.entry_frame, self.hardware.device)
        self.statistics = EpisodeStatistics(args.num_envs, len(self.games.agents))
        end_update = min(args.num_updates, args.stop_at // args.batch_size) if args.stop_at else args.num_updates
        snapshot_updates = {args.num_updates * index // args.snapshots for index in range(1, args.snapshots + 1)}
        if not self.start_training(end_update):
            return
        self.games.info_listener = self.statistics.add_info  # only now, since a resume replays episodes
        signals = self.resources.enter_context(record_signals(second_ctrl_c_raises=True))
        self.metrics_logger = self.resources.enter_context(
            closing(MetricsLogger(args, self.run_directory, self.timesteps, end_update * args.batch_size))
        )
        save_time = time.monotonic()
        self.start_time = save_time - self.seconds
        while self.update < end_update:
            yield self.update
            self.update += 1
            if self.update in snapshot_updates:
                with self.script_state.undo_side_effects():
                    self.run_directory.save_snapshot(self.timesteps, {"update": self.update, **self.learner.snapshot()})
            if signals or self.update == end_update:
                self.save_checkpoint("finished" if self.update == args.num_updates else "stopping")
                break
            if time.monotonic() - save_time >= args.checkpoint_seconds:
                self.save_checkpoint("periodic")
                save_time = time.monotonic()
            try:
                self.metrics_logger.show_progress(self.timesteps)
            except OSError:  # a terminal that hung up, or a `tee` that Ctrl-C ended, must not end the run
                self.metrics_logger.discard_stdout()
        self.end_training(end_update, signals)

    def log(self, outcomes: Outcomes, metrics: Sequence[dict[str, float]], learning_rate: float) -> None:
        """Log an update's episodes, and each agent's metrics by name. Raise `Stop` if a metric or a weight is not finite."""
        step = self.timesteps + self.args.batch_size
        if names := self.learner.find_non_finite(metrics):
            raise Stop(f"non-finite {names} in update {self.update + 1}, by timestep {step:,}")
        if self.args.partners:  # an agent that is always frozen has no losses
            metrics = [each if agent in self.args.train_agents else {} for agent, each in zip(self.games.agents, metrics)]
        self.seconds = time.monotonic() - self.start_time
        episodes, infos = self.statistics.add(self.timesteps, outcomes), self.statistics.pop_infos(outcomes.done)
        self.metrics_logger.log_update(step, self.seconds, episodes, infos, metrics, learning_rate)

    @property
    def timesteps(self) -> int:
        return self.update * self.args.batch_size

    def start_training(self, end_update: int) -> bool:
        """Lock the run directory, and resume or start the run. Return whether any update remains."""
        args, path = self.args, Path(str(self.args.run_dir))
        config = (
            describe_args(args)
            | {"agents": self.games.agents, "action_shape": list(self.games.action_shape)}
            | self.script.describe()
            | describe_start(self.hardware, args, self.games.data_files)
        )
        self.conditions = self.describe_conditions(config)
        self.run_directory = directory = RunDirectory(path, config)
        self.resources.callback(directory.close)
        if args.init_from and not directory.has_finished() and not (path / "checkpoint.pt").exists():
            self.load_initial_weights(Path(args.init_from))
        if not directory.acquire_lock():
            logger.info(f"{path} has already finished.")
            return False
        checkpoint = directory.load_checkpoint()
        if checkpoint:
            self.load_progress(checkpoint)
            has_stopped = self.update >= end_update and (directory.config["stopped_at"] or 0) >= end_update * args.batch_size
            if has_stopped and end_update < args.num_updates:
                logger.info(f"{path} has already reached --stop-at. Raise it, or leave it out, to carry on.")
                return False
        logger.info(f"Training {args.exp_name} on {args.env_id} ({self.hardware.name}, {self.hardware.precision}) in {path}")
        if checkpoint:
            self.restore_checkpoint(checkpoint)
        directory.truncate_logs()
        directory.save_script(self.script.sources[0])
        directory.set_status("running")
        self.is_running = True
        if not checkpoint:  # so that logs never exist without a checkpoint, and a deleted one is detected
            self.save_checkpoint("periodic")
        return True

    def describe_conditions(self, config: dict[str, Any]) -> str:
        """Return all that the script's constants can depend on, other than the settings that a resume must repeat."""
        options = config["options"] | ({} if self.script.reads_attribute("stop_at") else {"stop_at": None})
        start = [config[key] for key in ("script_hashes", "game_hashes", "device", "precision", "versions")]
        return json.dumps([*start, options, self.args.total_timesteps])

    def load_initial_weights(self, origin: Path) -> None:
        try:
            self.learner.start_from(read_checkpoint(origin))
        except (RuntimeError, KeyError) as error:
            advice = "the game's spaces, the script's networks and their sizes must be the same"
            raise Stop(f"the weights of --init-from {origin} do not fit: {advice} ({summarise_error(error)})") from error

    def load_progress(self, checkpoint: dict[str, Any]) -> None:
        """Load the update count and the time. Refuse to extend a run whose completed updates depended on its length."""
        self.update, self.seconds = checkpoint["update"], checkpoint["seconds"]
        self.followed_progress = checkpoint["followed_progress"]
        saved_length, length = checkpoint["settings"]["total_timesteps"], self.args.total_timesteps
        reads_length = self.script.reads_attribute("num_updates", "total_timesteps")  # as CleanRL's schedules do
        if saved_length != length and (self.followed_progress or self.learner.follows_progress() or reads_length):
            raise Stop(
                f"{self.run_directory.path} cannot be made longer (--total-timesteps was {saved_length}, not {length}), "
                "since its learning rate or another schedule followed its length. Start a new run from its weights with "
                "--init-from, or plan a long run and end it early with --stop-at"
            )

    def restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        args, config, learner = self.args, self.run_directory.config, self.learner
        logger.info(f"Resuming from timestep {self.timesteps:,}.")
        for key, description in (("code", "script"), ("game_hashes", "environment's source or data")):
            if len(config[key]) > 1:
                logger.info(f"The {description} has changed since this run began; config.json records each version.")
        try:
            if checkpoint["objects"]:
                self.script_state.restore(checkpoint["objects"], self.conditions)
            inexact_reasons = [learner.restore(checkpoint)]
        except (RuntimeError, ValueError, LookupError, AttributeError, ImportError) as error:
            advice = f"resume it with the script that trained it, or choose another --run-dir ({summarise_error(error)})"
            raise Stop(
                describe_out_of_memory(error, args)
                or f"the checkpoint in {self.run_directory.path} does not fit this script; {advice}"
            ) from error
        if checkpoint["games"] is not None and self.games.restore(checkpoint["games"]):
            # The last step is saved too, since a restored emulator returns stale RAM until its next step.
            learner.step = Step(**checkpoint["step"]).to(learner.step.keep.device)
            self.statistics.totals = np.array(checkpoint["totals"])
        elif self.update or checkpoint["games"] is not None:
            inexact_reasons.append(
                f"The state of {args.env_id} cannot be restored, so its episodes restart in new environments."
            )
            learner.step = self.games.reset(game_seeds(args.seed, args.num_envs, self.update)).to(learner.step.keep.device)
        if checkpoint["globals"]:
            script_state.set_generator_states(checkpoint["globals"], self.hardware.device)
        for reason in filter(None, inexact_reasons):
            logger.info(reason)
            config["inexact_resumes"] = [*config["inexact_resumes"], {"timesteps": self.timesteps, "why": reason}]

    def save_checkpoint(self, occasion: Occasion) -> None:
        with self.script_state.undo_side_effects():
            objects = self.script_state.serialise(self.conditions)  # first, since its error names the attribute
            learner_state = self.learner.state(occasion)
        progress = {"update": self.update, "seconds": self.seconds, "followed_progress": self.followed_progress}
        envs = {"games": self.games.state(), "step": self.learner.step._asdict(), "totals": self.statistics.totals.tolist()}
        generators = script_state.get_generator_states(self.hardware.device)
        self.run_directory.save_checkpoint(progress | envs | {"globals": generators, "objects": objects} | learner_state)

    def end_training(self, end_update: int, signals: Sequence[int]) -> None:
        quoted_path = shlex.quote(str(self.run_directory.path))
        if self.update >= end_update:
            self.metrics_logger.log_final_metrics(self.timesteps)
        if self.update == self.args.num_updates:
            status, message = "finished", f"Finished. See the curves with: tensorboard --logdir {quoted_path}"
        elif self.update >= end_update:
            self.run_directory.config["stopped_at"] = self.timesteps
            status = "stopped"
            message = f"Stopped at timestep {self.timesteps:,}. To carry on, raise --stop-at or leave it out, "
            message += f"and give --run-dir {quoted_path}"
        else:
            self.exit_status = 128 + signals[0]
            status = "interrupted"
            message = f"Saved at timestep {self.timesteps:,}. To carry on, repeat the command with --run-dir {quoted_path}"
        self.run_directory.set_status(status)
        self.is_running = False
        with suppress(OSError):
            self.metrics_logger.show_progress(self.timesteps)
        logger.info(message)
