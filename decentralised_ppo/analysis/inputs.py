"""Find a report's inputs: run directories and evaluation files."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.run_search import is_run_directory, walk_directories


class Inputs(NamedTuple):
    runs: list[Path]
    evaluations: list[Path]


def find_inputs(paths: Sequence[Path]) -> Inputs:
    """Search `paths`, which are directories or evaluation files. An input that several paths reach is returned once."""
    runs: dict[Path, Path] = {}  # by resolved path
    evaluations: dict[Path, Path] = {}
    for path in paths:
        if path.is_file():
            if path.suffix != ".json" or path.name == "config.json":
                raise Stop(f"{path}: give a run directory, or an evaluation*.json file")
            evaluations.setdefault(path.resolve(), path)
            continue
        for directory, file_names in walk_directories([path]):
            if is_run_directory(directory, file_names):
                runs.setdefault(directory.resolve(), directory)
            for name in fnmatch.filter(file_names, "evaluation*.json"):
                evaluations.setdefault((directory / name).resolve(), directory / name)
    if not runs and not evaluations:
        roots = ", ".join(map(str, paths))
        raise Stop(f"no runs in {roots}: looked in every subdirectory for config.json with episodes.csv, and evaluation*.json")
    return Inputs(list(runs.values()), list(evaluations.values()))
