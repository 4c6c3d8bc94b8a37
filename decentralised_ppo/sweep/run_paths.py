"""Assigning each planned run its directory, which is its existing one if it has begun."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.migrations import get_hash_inputs
from decentralised_ppo.sweep.argv import group_arguments
from decentralised_ppo.sweep.directory_names import (
    compute_short_hash,
    get_conditions,
    get_method_directory_name,
    list_differences,
    sanitise_file_name,
)
from decentralised_ppo.sweep.study_directory import StudyDirectory
from decentralised_ppo.sweep.trainer import Trainer

MAX_LABEL_LENGTH = 80


@dataclass(eq=False)
class Variant:
    """The runs that differ only in seed."""

    trainer: Trainer
    argv: list[str]  # without the flags that the whole study shares
    config: dict[str, Any]

    def __post_init__(self) -> None:
        settings = self.config["settings"]
        self.batch_size = settings["num_envs"] * settings["num_steps"]
        self.total_update_count = settings["total_timesteps"] // self.batch_size
        stop_at = self.config["options"].get("stop_at") or settings["total_timesteps"]
        self.update_count = min(self.total_update_count, stop_at // self.batch_size)
        # Floats are rates and weights, which do not change a run's memory use.
        sizes = {name: value for name, value in get_conditions(settings).items() if not isinstance(value, float)}
        self.memory_key = compute_short_hash([self.trainer.script_name, self.trainer.algorithm, sizes])

    def estimate_disk_usage(self, file_sizes: dict[str, float]) -> float:
        planned_count = self.config["options"].get("snapshots") or 0
        updates = [self.total_update_count * point // planned_count for point in range(1, planned_count + 1)]
        snapshot_count = sum(update <= self.update_count for update in updates)
        return file_sizes["checkpoint"] + snapshot_count * file_sizes["snapshot"] + self.update_count * file_sizes["update"]


def compute_conditions_hash(variant: Variant, settings: dict[str, Any]) -> str:
    return compute_short_hash(get_hash_inputs(variant.config["script"], get_conditions(settings), variant.trainer.hashed_code))


class RunPaths:
    """Finds each run's directory. A conditions directory is named LABEL_HASH and identified by HASH, so it keeps its name."""

    def __init__(self, study: StudyDirectory, variants: Sequence[Variant]) -> None:
        self.study = study
        self.directories_by_hash = {path.name[-8:]: path for path in sorted(study.path.glob("*_" + "[0-9a-f]" * 8))}
        configs = study.configs.values()
        self.all_settings = [variant.config["settings"] for variant in variants] + [config["settings"] for config in configs]
        self.env_ids = {settings["env_id"] for settings in self.all_settings}
        self.script_names = {variant.trainer.script_name for variant in variants} | {each["script_name"] for each in configs}
        self.partner_settings: dict[tuple[Trainer, str], dict[str, Any]] = {}
        # The `init_from` setting that each --init-from path gives now, and those that it gave to existing runs.
        self.current_origins: dict[str, str] = {}
        self.stored_origins = defaultdict(set)
        for config in configs:
            self.stored_origins[config["options"].get("init_from")].add(config["settings"]["init_from"])

    def get_partner_settings(self, variant: Variant, seed: int) -> dict[str, Any]:
        """Reading a pool loads all its weights, so the result is reused for other methods and, if it can be, other seeds."""
        trainer, given = variant.trainer, group_arguments(variant.trainer.build_argv(*variant.argv))
        paths = [re.sub("^--partners=?", "", path).replace("{seed}", str(seed)) for path in given.get("partners", [])]
        if any(path and self.study.path.resolve().is_relative_to(Path(path).expanduser().resolve()) for path in paths):
            raise Stop("--out must lie outside --partners, or its runs would join the pool")
        key = trainer, compute_short_hash([get_conditions(variant.config["settings"]), paths, given.get("train_agents")])
        if key not in self.partner_settings:
            self.partner_settings[key] = trainer.read_partner_settings(variant.argv, seed)
        return self.partner_settings[key]

    def get_run_directory(self, variant: Variant, seed: int) -> Path:
        settings, trainer = variant.config["settings"], variant.trainer
        settings = settings | self.get_partner_settings(variant, seed)
        relative_path = Path(get_method_directory_name(settings), f"seed_{seed}")
        if arguments := group_arguments(trainer.build_argv(*variant.argv)).get("init_from"):
            path = arguments[-1].removeprefix("--init-from=").removeprefix("--init_from=")
            path = os.path.expanduser(path.replace("{seed}", str(seed)))
            for origin in self.stored_origins[path]:  # a run keeps its directory if its origin trains on or is deleted
                directory = self.directories_by_hash.get(compute_conditions_hash(variant, settings | {"init_from": origin}))
                if directory and directory / relative_path in self.study.configs:
                    return directory / relative_path
            if path not in self.current_origins:
                self.current_origins[path] = trainer.read_origin_name(path)
            settings = settings | {"init_from": self.current_origins[path]}
        conditions_hash = compute_conditions_hash(variant, settings)
        if conditions_hash not in self.directories_by_hash:
            label = self.make_label(variant, settings)
            self.directories_by_hash[conditions_hash] = self.study.path / f"{label}_{conditions_hash}"
        return self.directories_by_hash[conditions_hash] / relative_path

    def make_label(self, variant: Variant, settings: dict[str, Any]) -> str:
        """Return what distinguishes these conditions from the study's others, or else `env_id`. TensorBoard needs it short."""
        trainer, env_id = variant.trainer, settings["env_id"]
        parts = [Path(trainer.script_name).stem] if trainer.hashed_code and len(self.script_names) > 1 else []
        key = env_id, settings.get("algorithm")
        comparable = [other for other in self.all_settings if (other["env_id"], other.get("algorithm")) == key]
        # A baseline leaves some settings as None until the environment starts, and `init_from` is only a hash.
        shown = {name: value for name, value in settings.items() if name != "init_from" and value is not None}
        parts += list_differences(shown, comparable)
        return sanitise_file_name(",".join(parts if parts and len(self.env_ids) == 1 else [env_id, *parts])[:MAX_LABEL_LENGTH])
