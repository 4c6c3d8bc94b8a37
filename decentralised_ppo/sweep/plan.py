"""From the launcher's flags to the runs of a study, each with its trainer, its arguments and its directory."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from decentralised_ppo.baselines import FAMILY_BY_ALGORITHM
from decentralised_ppo.errors import Stop, logger
from decentralised_ppo.storage.migrations import check_old_baselines
from decentralised_ppo.storage.tensorboard_events import make_hparams_row
from decentralised_ppo.sweep import studies
from decentralised_ppo.sweep.argv import format_flag, group_arguments
from decentralised_ppo.sweep.code_snapshot import PIXEL, RAM, CodeSnapshot, get_baselines_snapshot, get_script_snapshot
from decentralised_ppo.sweep.flags import Args
from decentralised_ppo.sweep.grid import list_grid_points, parse_grid
from decentralised_ppo.sweep.hparams_columns import get_tensorboard_directory, write_columns
from decentralised_ppo.sweep.run_paths import RunPaths, Variant
from decentralised_ppo.sweep.studies import MethodConfig
from decentralised_ppo.sweep.study_directory import StudyDirectory
from decentralised_ppo.sweep.trainer import Trainer

if TYPE_CHECKING:
    from decentralised_ppo.sweep.best import TuningStudy


class Plan:
    """`runs` maps each run directory to its variant and seed. Nothing is written before `write_study`.

    Seeds are the outer loop, so that a study which is stopped early covers every setting.
    """

    def __init__(self, args: Args, shared_argv: list[str], study_directory: Path, exit_stack: ExitStack) -> None:
        self.args, self.shared_argv, self.exit_stack = args, shared_argv, exit_stack
        self.study, self.grid = StudyDirectory(study_directory), parse_grid(args.grid)
        self.inspectors: dict[CodeSnapshot, Any] = {}
        self.tuning = self.read_tuning_study(args.best_from) if args.best_from else None
        methods = args.methods or (self.tuning.list_baselines() if self.tuning and args.study == "seeds" else [])
        self.regularisers = [name for name in args.methods if name.lower() not in FAMILY_BY_ALGORITHM]
        self.trainers = self.make_trainers(
            [name for name in dict.fromkeys(map(str.lower, methods)) if name in FAMILY_BY_ALGORITHM]
        )
        self.variants = [variant for trainer in self.trainers for variant in self.list_variants(trainer)]
        paths, seeds = RunPaths(self.study, self.variants), self.list_seeds()
        self.runs = {paths.get_run_directory(variant, seed): (variant, seed) for seed in seeds for variant in self.variants}
        self.tensorboard_directory = get_tensorboard_directory(study_directory, [*self.runs, *self.study.configs])

    def read_tuning_study(self, directory: Path) -> TuningStudy:
        from decentralised_ppo.sweep.best import TuningStudy  # the report's libraries take seconds to import

        if self.study.path.resolve().is_relative_to(directory.resolve()):
            raise Stop("--out must lie outside --best-from, or its runs would count as tuning the next time")
        return TuningStudy(directory, self.args.env, self.args.best_by)

    def make_trainer(self, snapshot: CodeSnapshot, algorithm: str | None = None) -> Trainer:
        if snapshot not in self.inspectors:
            snapshot.log_changes()  # first, since a change may be why a flag is rejected
            self.inspectors[snapshot] = snapshot.open_inspector(self.exit_stack)
        return Trainer(snapshot, self.inspectors[snapshot], algorithm, self.args.env, self.shared_argv, self.study.record)

    def make_script_trainer(self) -> Trainer:
        """`--script auto` means the RAM script, unless the environment's observations are images."""
        script = self.args.script
        path = {"auto": RAM, "ram": RAM, "pixel": PIXEL}.get(script) or Path(script).expanduser()
        trainer = self.make_trainer(get_script_snapshot(path, self.study.path))
        if script != "auto":
            return trainer
        argv = trainer.format_arguments(self.list_grid_points(trainer)[0])
        try:
            trainer.check_config(*argv)
            detect_images = self.study.record["detect_images"]
            has_images = detect_images and trainer.call_inspector(trainer.inspector.has_image_observations, argv)
        except Stop as error:
            if not (has_images := PIXEL.name in str(error)):
                raise
        return self.make_trainer(get_script_snapshot(PIXEL, self.study.path)) if has_images else trainer

    def make_trainers(self, baselines: Sequence[str]) -> list[Trainer]:
        """Return one trainer for all the regularisers, if there are any, and then one for each baseline."""
        args = self.args
        if baselines and (args.script == "pixel" or not (args.study == "seeds" or (args.study == "tune" and self.grid))):
            raise Stop(f"{baselines[0]} is a baseline, with no ξ and no pixel version; run it with sweep_seeds.sh, from RAM")
        tuned_regularisers = self.tuning.get_regularisers() if self.tuning and not args.methods else None
        has_regularisers = bool(not baselines or self.regularisers or tuned_regularisers)
        if not has_regularisers and (args.xi or args.kappa):
            raise Stop("--xi and --kappa are for regularisers, and --methods has only baselines")
        trainers = [self.make_script_trainer()] if has_regularisers else []
        if not baselines:
            return trainers
        if not has_regularisers and args.script not in ("auto", "ram"):  # --script is a copy of a baseline's file
            snapshot = get_script_snapshot(Path(args.script).expanduser(), self.study.path, is_baseline=True)
        else:
            for name in baselines:
                check_old_baselines(self.study.path, FAMILY_BY_ALGORITHM[name])
            snapshot = get_baselines_snapshot(self.study.path)
        return trainers + [self.make_trainer(snapshot, name) for name in baselines]

    def list_grid_points(self, trainer: Trainer) -> list[dict[str, Any]]:
        if unknown := [name for name in self.grid if name not in trainer.setting_names]:
            name = trainer.algorithm or trainer.script_name
            raise Stop(f"--grid takes flags that change what is learned, and {name} has no such {format_flag(unknown[0])}")
        return list_grid_points(self.grid)

    def list_method_configs(self, trainer: Trainer) -> list[MethodConfig]:
        args = self.args
        names = [trainer.algorithm] if trainer.algorithm else studies.list_method_names(args.study, trainer, self.regularisers)
        if self.tuning:
            if not trainer.algorithm and not args.methods:
                tuned = self.tuning.get_regularisers()  # extensions too, which otherwise run only when named
                names = [name for name in trainer.regularisers if name in (names if name == "base" else tuned)]
            given = {*group_arguments(self.shared_argv), *self.grid}
            return self.tuning.select_best(trainer, names, given, args.script, skip_ablated=args.study == "ablate")
        if trainer.algorithm:
            return [MethodConfig(None, {})]
        return [MethodConfig(method, {}) for method in studies.list_methods(args.study, trainer, names, args.xi, args.kappa)]

    def list_variants(self, trainer: Trainer) -> list[Variant]:
        method_configs = self.list_method_configs(trainer)
        return [
            Variant(trainer, argv, trainer.check_config(*argv))
            for point in self.list_grid_points(trainer)
            for argv in studies.list_run_arguments(self.args.study, trainer, method_configs, point)
        ]

    def list_seeds(self) -> list[int]:
        variant, tuning_seeds = self.variants[0], self.tuning.seeds if self.tuning else set()
        seeds = [
            variant.trainer.read_config(*variant.argv, "--seed", str(seed))["settings"]["seed"] for seed in self.args.seeds
        ]
        if reused := sorted(tuning_seeds.intersection(seeds)):
            logger.warning(f"warning: seeds {reused} chose these settings, which biases them; leave out --seeds for fresh ones")
        return seeds or studies.list_default_seeds(variant.trainer.env_id, tuning_seeds)

    def write_study(self) -> None:
        """Write the snapshots and the conditions directories, which later commands must find, and TensorBoard's columns."""
        self.study.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.study.path / "lock"):  # another sweep may be writing the same files
            self.study.save_record()
            for trainer in self.trainers:
                trainer.snapshot.write_directory()
            for directory in {run_directory.parents[1] for run_directory in self.runs}:
                directory.mkdir(exist_ok=True)
            agent_count = max(variant.config["agent_count"] for variant in self.variants)
            write_columns(self.study.path, self.tensorboard_directory, self.list_hparams_rows(), agent_count)

    def list_hparams_rows(self) -> list[dict[str, Any]]:
        """Return the HParams tab's row for each existing or planned run."""
        rows = {
            path: make_hparams_row(config["settings"], config["script_name"]) for path, config in self.study.configs.items()
        }
        for path, (variant, seed) in self.runs.items():
            rows[path] = make_hparams_row(variant.config["settings"] | {"seed": seed}, variant.trainer.script_name)
        return [rows[path] for path in sorted(rows)]
