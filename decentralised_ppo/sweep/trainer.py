"""What trains a study's runs: a script or one baseline, in the study's snapshot, with the flags that all runs share."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from decentralised_ppo.baselines import FAMILY_BY_ALGORITHM
from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.code_hash import is_stock
from decentralised_ppo.storage.migrations import RECIPE_VERSION, StudyRecord
from decentralised_ppo.sweep.argv import format_flag, format_value, group_arguments, remove_flags
from decentralised_ppo.sweep.code_snapshot import CodeSnapshot

PARTNER_FLAGS = ("partners", "train_agents", "partner_scripts", "trust_scripts")
DEFERRED_FLAGS = ("init_from", *PARTNER_FLAGS, "cuda", "cuda_graphs")  # validated for each seed, or on the machine that trains


class Trainer:
    """Builds a run's arguments, and gets its settings from the study's snapshot through `inspector`.

    `run_argv` is always a run's own arguments, without `shared_argv`.
    """

    def __init__(
        self,
        snapshot: CodeSnapshot,
        inspector: Any,
        algorithm: str | None,
        env_id: str,
        shared_argv: Sequence[str],
        record: StudyRecord,
    ) -> None:
        self.snapshot, self.inspector, self.algorithm, self.record = snapshot, inspector, algorithm, record
        self.family = FAMILY_BY_ALGORITHM[algorithm] if algorithm else None
        self.script_name = snapshot.get_entry_point(self.family).name
        self.leading_argv = ["--env-id", env_id, *(["--algorithm", algorithm] if algorithm else [])]
        self.shared_argv = shared_argv
        self.study_defaults: dict[str, Any] = {}
        config = self.read_config()
        self.script, self.switches = config["script"], config["switches"]
        self.env_id, self.setting_names = config["settings"]["env_id"], set(config["settings"])
        defaults = record["defaults"] | record["env_defaults"].get(self.env_id, {})
        if record["recipe_version"] < RECIPE_VERSION and is_stock([self.code]):  # an edited script has its own recipe
            defaults |= {"recipe_version": record["recipe_version"]}
        self.study_defaults = {name: value for name, value in defaults.items() if name in config["flags"]}

    def format_arguments(self, values: dict[str, Any]) -> list[str]:
        """Return the arguments that give each setting in `values` its value."""
        argv = []
        for name, value in values.items():
            if isinstance(value, bool) and name in self.switches:
                argv.append(format_flag(name if value else f"no_{name}"))
            else:
                argv += [format_flag(name), *format_value(value)]
        return argv

    def build_argv(self, *run_argv: str) -> list[str]:
        given = group_arguments([*run_argv, *self.shared_argv])
        defaults = self.format_arguments({name: value for name, value in self.study_defaults.items() if name not in given})
        return [*self.leading_argv, *run_argv, *defaults, *self.shared_argv]

    def build_command(self, *run_argv: str) -> list[str]:
        command = [sys.executable, str(self.snapshot.get_entry_point(self.family).absolute()), *self.build_argv(*run_argv)]
        # The original script finds an environment that lies beside it. Its copy needs that directory on PYTHONPATH.
        package = self.env_id.replace(":", ".").split(".")[0]
        for directory in self.snapshot.list_env_paths():
            if directory != Path.cwd() and ((directory / f"{package}.py").exists() or (directory / package).is_dir()):
                python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(directory)]))
                return ["env", f"PYTHONPATH={python_path}", *command]
        return command

    def call_inspector(self, method: Callable[..., Any], run_argv: Sequence[str], *extra_argv: str) -> Any:
        argv = [*remove_flags(self.build_argv(*run_argv), DEFERRED_FLAGS), "--no-cuda", *extra_argv]
        try:
            return method(self.family, argv)
        except Stop as stop:
            raise Stop(f"{self.algorithm}: {stop}" if self.algorithm else stop) from None

    def read_config(self, *run_argv: str) -> dict[str, Any]:
        return self.call_inspector(self.inspector.read_config, run_argv)

    def check_config(self, *run_argv: str) -> dict[str, Any]:
        return self.call_inspector(self.inspector.check_config, run_argv)

    def read_origin_name(self, path: str) -> str:
        """Return the `init_from` setting of a run that starts from the run directory `path`."""
        return self.call_inspector(self.inspector.read_config, (), "--init-from", path)["settings"]["init_from"]

    def read_partner_settings(self, run_argv: Sequence[str], seed: int) -> dict[str, Any]:
        """Return the settings that name a run's frozen partners, or none if it has no such flag."""
        given = group_arguments(self.build_argv(*run_argv))
        if not (argv := [argument for name in PARTNER_FLAGS for argument in given.get(name, [])]):
            return {}
        config = self.call_inspector(self.inspector.read_config, run_argv, *argv, "--seed", str(seed))
        return {name: config["settings"][name] for name in ("partners", "train_agents")}

    @cached_property
    def regularisers(self) -> dict[str, tuple[float, float]]:
        return self.inspector.get_regularisers()

    @cached_property
    def code(self) -> str:
        return self.inspector.compute_code_name(self.family)

    @cached_property
    def hashed_code(self) -> str | None:
        """The part of a directory hash that separates this trainer's runs from those of other code."""
        code = self.snapshot.hashed_code or self.code
        return None if code == self.record["unhashed_code"] else code
