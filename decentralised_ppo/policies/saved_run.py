"""A run's saved agents. Nothing here writes to a run or takes its lock, so one that is training can be read."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from decentralised_ppo.errors import Stop
from decentralised_ppo.games import GameSpec
from decentralised_ppo.games.provenance import compute_env_hash
from decentralised_ppo.games.registry import wrap_env_errors
from decentralised_ppo.policies.script_loading import ROOT, STOCK_SCRIPTS, load_script
from decentralised_ppo.storage.method_labels import format_method_label
from decentralised_ppo.storage.migrations import get_hashed_settings
from decentralised_ppo.storage.run_config import wrap_parse_errors
from decentralised_ppo.storage.run_directory import list_snapshot_files, read_checkpoint

# The settings that decide an agent's observations, actions and rewards. Runs in one match may differ in all others.
ENV_SETTINGS = ("env_id", "env_kwargs", "frame_skip", "clip_rewards", "adapter_rules", "action_bins", "composite_spaces")
BASELINES = load_script(ROOT / "decentralised_ppo/baselines/__init__.py", ("FAMILY_FILES", "SHARED_FILES"))  # only paths
STOCK_FILES = STOCK_SCRIPTS | {f"baselines/{name}": path for name, path in BASELINES.FAMILY_FILES.items()}  # by `script`
DESCRIBED_KEYS = ("script", "script_name", "code", "game_hashes", "settings", "status", "error")
SNAPSHOT_TOLERANCE = 2  # rollouts by which a snapshot may miss a round number, as it and its run end on whole updates


class NothingToPlayError(Stop):
    """A run that has no saved agents of the kind asked for."""


def compute_json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(eq=False)
class SavedRun:
    """A run's agents at its checkpoint, as that was when read, or at one of its snapshots."""

    run_directory: Path
    config: Mapping[str, Any]
    timesteps: int
    snapshot: Path | None = None
    checkpoint: Any = None  # as `extract_agents` returns it
    env_overrides: dict[str, Any] = field(default_factory=dict)  # these replace the run's own `env_kwargs`

    @property
    def file(self) -> Path:
        return self.run_directory / (self.snapshot or "checkpoint.pt")

    @property
    def is_baseline(self) -> bool:
        return self.config["script"] not in STOCK_SCRIPTS

    @property
    def stock_file(self) -> Path:
        return STOCK_FILES[self.config["script"]]

    @property
    def pixels(self) -> bool:
        return bool(self.config["script"] == "ppo_decentralised_pixel")

    @property
    def settings(self) -> dict[str, Any]:
        return self.config["settings"]

    @property
    def env_settings(self) -> dict[str, Any]:
        """All that must be equal for two runs to play in one environment."""
        return {name: self.settings[name] for name in ENV_SETTINGS} | {
            "env_kwargs": self.settings["env_kwargs"] | self.env_overrides,
            "script": "ppo_decentralised_ram" if self.is_baseline else self.config["script"],  # they observe alike
            "agents": self.config["agents"],
            "action_shape": self.config["action_shape"],
        }

    @property
    def trained_agents(self) -> list[str]:
        """The others were frozen partners in training, so their saved actors are untrained and are never played."""
        return list(self.settings.get("train_agents") or self.config["agents"])

    @property
    def pool_members(self) -> list[Any]:
        """The `PoolMember` records of the frozen partners that it trained with."""
        return (self.config.get("partners") or {}).get("members", [])

    def compute_settings_hash(self, omitted: Collection[str] = ()) -> str:
        """Hash the script, the first code and the settings, less those `omitted` and the length, which a resume may change."""
        settings = get_hashed_settings(self.settings)
        kept = {name: value for name, value in settings.items() if name not in (*omitted, "total_timesteps")}
        return compute_json_hash([self.config["script"], self.config["code"][:1], kept])

    @property
    def identity(self) -> str:
        """Equal for a run's snapshots, its copies and its repeats with the same seed, all of which share its conventions."""
        return self.compute_settings_hash()

    @cached_property
    def weights_hash(self) -> str:
        hasher = hashlib.sha256()
        for agent in self.read_agents():
            for value in agent["networks" if self.is_baseline else "actor"].values():
                if isinstance(value, torch.Tensor):
                    hasher.update(value.detach().flatten().contiguous().view(torch.uint8).numpy().data)
        return hasher.hexdigest()[:16]

    def make_env_spec(self, rom_path: str | None, **options: Any) -> GameSpec:
        """The environment has the run's action encoding, and no shaped reward."""
        rules = {name: self.env_settings[name] for name in ENV_SETTINGS if name != "clip_rewards"}
        if len(self.config["agents"]) == 1:
            rules["composite_spaces"] = "single"
        training_rom_path = os.path.expanduser(self.config["options"].get("rom_path") or "")
        rom_path = rom_path or (training_rom_path if os.path.isdir(training_rom_path) else None)
        return GameSpec(
            **rules, pixels=self.pixels, action_heads=bool(self.config["action_shape"]), rom_path=rom_path, **options
        )

    def read_agents(self) -> Any:
        """Each agent's actor, or a baseline's networks, with a probe. A snapshot is read each time: there may be thousands."""
        return self.extract_agents(read_checkpoint(self.run_directory, self.snapshot)) if self.snapshot else self.checkpoint

    def extract_agents(self, content: dict[str, Any]) -> Any:
        with wrap_parse_errors(self.file):
            key, agents = ("networks", [content]) if self.is_baseline else ("actor", content["agents"])
            return [{key: agent[key], "probe": agent.get("probe")} for agent in agents]

    def describe_player(self) -> dict[str, Any]:
        batch = get_batch_size(self.config)
        return {
            "label": f"{format_method_label(self.settings)}, seed {self.settings['seed']}",
            "run": str(self.run_directory.resolve()),
            **{name: self.config.get(name) for name in DESCRIBED_KEYS},
            "identity": self.identity,
            "training_partners": sorted({member["identity"] for member in self.pool_members}),
            "snapshot": self.snapshot is not None,
            "timesteps": self.timesteps,
            "planned_timesteps": self.settings["total_timesteps"] // batch * batch,
        }


def get_batch_size(config: Mapping[str, Any]) -> int:
    return int(config["settings"]["num_envs"] * config["settings"]["num_steps"])


def _read_at_checkpoint(run_directory: Path, config: Mapping[str, Any]) -> SavedRun:
    if not (run_directory / "checkpoint.pt").exists():
        raise NothingToPlayError(f"{run_directory} has no checkpoint.pt")
    content = read_checkpoint(run_directory)
    run = SavedRun(run_directory, config, content["update"] * get_batch_size(config))
    run.checkpoint = run.extract_agents(content)
    return run


def _read_at_snapshots(run_directory: Path, config: Mapping[str, Any], requested_timesteps: Sequence[int]) -> list[SavedRun]:
    files = list_snapshot_files(run_directory)
    if not files:
        raise NothingToPlayError(f"{run_directory} has no snapshots; training keeps them if it is given --snapshots K")
    selected = set() if requested_timesteps else set(files)
    for timesteps in requested_timesteps:
        nearest = min(files, key=lambda available: abs(available - timesteps))
        if abs(nearest - timesteps) > SNAPSHOT_TOLERANCE * get_batch_size(config):
            raise NothingToPlayError(
                f"{run_directory} has no snapshot at {timesteps:,} timesteps; its nearest is at {nearest:,}"
            )
        selected.add(nearest)
    return [SavedRun(run_directory, config, timesteps, files[timesteps]) for timesteps in sorted(selected)]


def read_run(run_directory: Path, config: Mapping[str, Any], snapshots: Sequence[int] | None = None) -> list[SavedRun]:
    """The run at its checkpoint, or at each of the snapshots with these timesteps. An empty list asks for all of them."""
    if config["script"] not in STOCK_FILES:
        raise NothingToPlayError(f"{run_directory} is from {config['script']}, which is not here to play its agents")
    with wrap_parse_errors(run_directory):
        if snapshots is None:
            runs = [_read_at_checkpoint(run_directory, config)]
        else:
            runs = _read_at_snapshots(run_directory, config, snapshots)
        if missing := [name for name in (*ENV_SETTINGS, "total_timesteps") if name not in config["settings"]]:
            raise KeyError(missing[0])
    return runs


def compute_current_env_hash(env_id: str, data_files: Sequence[Path] = ()) -> str | None:
    with wrap_env_errors(env_id):
        return compute_env_hash(env_id, data_files)


def describe_env_change(runs: Sequence[SavedRun], data_files: Sequence[Path] = ()) -> str | None:
    """Return a warning if any of one environment's `runs` last trained on another version of its source or `data_files`."""
    env_id = runs[0].settings["env_id"]
    hashes = {compute_current_env_hash(env_id, files) for files in ((), data_files)} - {None}  # a run may hash only source
    changed_runs = (run for run in runs if hashes and not hashes.issuperset(run.config["game_hashes"][-1:]))
    paths = list(dict.fromkeys(run.run_directory for run in changed_runs))
    if not paths:
        return None
    others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
    return (
        f"the source or data of {env_id} has changed since it trained {paths[0]}{others}, whose agents now play the new version"
    )
