"""The fields of a run's config.json that analysis uses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from decentralised_ppo.analysis.provenance import Hashes, ScriptVersion
from decentralised_ppo.analysis.setting_names import make_key
from decentralised_ppo.storage.run_config import get_typed_value, read_config, wrap_parse_errors

NON_ENV_PACKAGES = {"python", "torch", "numpy", "numba", "triton", "decentralised-ppo"}


@dataclass(frozen=True, eq=False)
class RunMetadata:
    run_directory: Path
    status: str
    script_version: ScriptVersion
    agents: list[str]
    seed: int
    settings: dict[str, Any]  # without the seed
    env_hashes: Hashes = ()
    error: str = ""
    stopped_at: int | None = None
    runtime: dict[str, str] = field(default_factory=dict)  # the precision and the environment packages' versions

    @cached_property
    def run_key(self) -> tuple:
        """Equal for a run, its copies and its snapshots."""
        return self.script_version, make_key(self.settings), self.seed, self.env_hashes

    @property
    def has_complete_logs(self) -> bool:
        return self.status in ("finished", "stopped")


def read_run_metadata(run_directory: Path) -> RunMetadata:
    config = read_config(run_directory)
    settings = config["settings"]
    with wrap_parse_errors(run_directory / "config.json"):
        if config["status"] == "stopped":
            get_typed_value(config, "stopped_at", int)
        for name in ("total_timesteps", "num_steps"):
            if settings.get(name) is not None:
                get_typed_value(settings, name, int)
        return RunMetadata(
            run_directory=run_directory,
            status=config["status"],
            error=str(config.get("error") or ""),
            script_version=ScriptVersion.from_record(config),
            agents=config["agents"],
            seed=settings.pop("seed"),
            settings=settings,
            stopped_at=config["stopped_at"],
            env_hashes=tuple(map(str, config["game_hashes"])),
            runtime=_summarise_runtime([*config["earlier_starts"], config]),
        )


def _summarise_runtime(starts: list[Mapping[str, Any]]) -> dict[str, str]:
    values: dict[str, dict[str, None]] = {}
    for start in starts:
        for name, value in ({"precision": start.get("precision")} | (start.get("versions") or {})).items():
            if value and name not in NON_ENV_PACKAGES:
                values.setdefault(name, {})[str(value)] = None
    return {name: " then ".join(history) for name, history in values.items()}
