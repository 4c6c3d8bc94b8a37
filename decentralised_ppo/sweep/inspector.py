"""What a script, or the baselines, make of a run's flags.

A launcher calls a study's own copy of `Inspector`, through a `RemoteObject`, when that copy differs from the installed
code. So its public methods take and return plain data. `family` is a family of baselines, or None for a PPO script.
"""

import importlib
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from decentralised_ppo.baselines import SHARED_FILES
from decentralised_ppo.common.cuda import has_usable_gpu
from decentralised_ppo.games import make_games
from decentralised_ppo.games.adapters.space_adapter import has_image_observations
from decentralised_ppo.games.particles.factory import SCENARIOS
from decentralised_ppo.policies.script_loading import load_script
from decentralised_ppo.sweep.disk_usage import estimate_file_sizes
from decentralised_ppo.training.flags import describe_flags
from decentralised_ppo.training.hardware import Hardware
from decentralised_ppo.training.method_flags import expand_agent_settings
from decentralised_ppo.training.provenance import Script


class PlainHardware(Hardware):
    def speed_up(self, network: Any, steps: int) -> Any:
        """Skip the GRU kernel, which takes seconds to compile, since nothing is trained here."""
        return network


class Inspector:
    def __init__(self, script: Path | None) -> None:
        self.script = script  # None for the package's own baselines
        self.agent_counts: dict[str, int] = {}  # of each environment that has been started

    def get_regularisers(self) -> dict[str, tuple[float, float]]:
        """Return each regulariser's default ξ and κ."""
        return {name: (each.xi, each.kappa) for name, each in self._load_module(None).REGULARISERS.items()}

    def compute_code_name(self, family: str | None) -> str:
        """Return what a run will record as its `code`."""
        return Script(self._load_module(family).__file__, SHARED_FILES if family else ()).compute_code_name()

    def count_gpus(self) -> int:
        return torch.cuda.device_count() if has_usable_gpu() else 0

    def read_config(self, family: str | None, argv: list[str]) -> dict[str, Any]:
        """Return what --print-config prints for `argv`."""
        return describe_flags(self._load_module(family).parse_args(argv))

    def check_config(self, family: str | None, argv: list[str]) -> dict[str, Any]:
        """Like `read_config`, with an `agent_count`. Start the environment, so that a bad one fails only once."""
        module = self._load_module(family)
        args = module.parse_args(argv)
        if family:
            with self._open_team(module, args) as team:
                # Not `team.args`: settings that a baseline derives from the environment are not in a directory's hash.
                return describe_flags(args) | {"agent_count": len(team.games.agents)}
        env_key = json.dumps([args.env_id, args.env_kwargs, args.frame_skip, args.composite_spaces])
        if env_key not in self.agent_counts:
            with closing(make_games(replace(args, num_envs=1, threads=1).game_spec())) as envs:
                self.agent_counts[env_key] = len(envs.agents)
        agent_count = self.agent_counts[env_key]
        return describe_flags(expand_agent_settings(args, module.REGULARISERS, agent_count)) | {"agent_count": agent_count}

    def has_image_observations(self, family: str | None, argv: list[str]) -> bool:
        """Return whether the pixel script suits the environment better than this script, which would flatten its images."""
        spec = self._load_module(family).parse_args(argv).game_spec()
        is_particle_env = spec.env_id in SCENARIOS  # whose spaces would import mpe2 and SciPy
        return not is_particle_env and has_image_observations(spec)

    def estimate_file_sizes(self, family: str | None, argv: list[str]) -> dict[str, float]:
        """Return the bytes of a `checkpoint`, of a `snapshot` and of one `update`'s logs."""
        module = self._load_module(family)
        with self._open_team(module, module.parse_args(argv)) as team:
            return estimate_file_sizes(team, is_baseline=bool(family))

    def _load_module(self, family: str | None) -> Any:
        if not self.script:
            return importlib.import_module(f"decentralised_ppo.baselines.{family}")
        return load_script(self.script, ("parse_args", "Team")) if family else load_script(self.script)

    @contextmanager
    def _open_team(self, module: Any, args: Any) -> Iterator[Any]:
        args = replace(args, threads=1, cuda=False)
        with closing(make_games(args.game_spec())) as envs:
            yield module.Team(args, envs, PlainHardware(args))
