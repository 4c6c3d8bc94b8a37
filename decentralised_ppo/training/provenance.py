"""The code and the machine that trained a run, for config.json."""

import hashlib
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from decentralised_ppo.errors import file_errors
from decentralised_ppo.games.provenance import compute_env_hash, list_env_distributions
from decentralised_ppo.storage.code_hash import compute_tree_hash, get_code_name
from decentralised_ppo.storage.script_sources import list_helper_sources, read_script_sources
from decentralised_ppo.training.flags import RunArgs, earlier_config
from decentralised_ppo.training.hardware import Hardware

PACKAGES = ["torch", "numpy", "numba", "gymnasium", "pettingzoo", "mpe2", "multi-agent-ale-py", "ale-py", "pygame-ce", "pillow"]


class Script:
    """The file that trains a run, any others that hold its method, and the user's own modules that it imports."""

    def __init__(self, path: str | Path, other_paths: Sequence[Path] = ()) -> None:
        self.path = Path(path)
        files = read_script_sources(self.path)
        with file_errors(self.path):
            self.sources = [
                files[Path(self.path.name)],
                *(each.read_bytes() for each in other_paths),
                *list_helper_sources(files),
            ]
        self.user_sources = [self.sources[0], *list_helper_sources(files)]
        self.helper_paths = list(files)[1:]  # of the user's modules, relative to the script's directory

    def compute_code_name(self) -> str:
        return get_code_name(compute_tree_hash(*self.sources))

    def describe(self) -> dict[str, Any]:
        commit = None
        with suppress(OSError, subprocess.CalledProcessError):
            git = partial(subprocess.check_output, cwd=self.path.resolve().parent, stderr=subprocess.DEVNULL, text=True)
            git(["git", "ls-files", "--error-unmatch", "--", self.path.name])  # fails unless the repository tracks the script
            commit = git(["git", "rev-parse", "HEAD"]).strip()
        return {
            "script_name": self.path.name,
            "script_hashes": [hashlib.sha256(b"".join(self.sources)).hexdigest()],
            "code": [self.compute_code_name()],
            "git_commit": commit,
        }

    def reads_attribute(self, *names: str) -> bool:
        """Return whether the user's source code accesses an attribute with one of these names."""
        return bool(re.search(rf"\.({'|'.join(names)})\b".encode(), b"".join(self.user_sources)))


def describe_start(hardware: Hardware, args: RunArgs, data_files: Sequence[Path]) -> dict[str, Any]:
    env_id, saved_config = args.env_id, earlier_config(args)
    if data_files and saved_config and saved_config["game_hashes"][-1:] == list(filter(None, [compute_env_hash(env_id)])):
        data_files = ()  # the run began without a hash of them, so whether they have changed is unknown
    versions = {"python": platform.python_version()}
    for package in (*PACKAGES, *list_env_distributions(env_id)):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": hardware.name,
        "precision": hardware.precision,
        "gru": "plain" if "plain" in hardware.grus else "kernel" if hardware.grus else None,
        "versions": versions,
        "game_hashes": list(filter(None, [compute_env_hash(env_id, data_files)])),
    }
