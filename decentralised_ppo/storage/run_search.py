"""Find the run directories under a list of paths."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from decentralised_ppo.errors import Stop


def walk_directories(roots: Iterable[Path]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `roots` once, with its sorted file names. Symbolic links are followed."""

    def raise_stop(error: OSError) -> None:
        raise Stop(f"{error.filename}: {error.strerror}")

    visited = set()
    for root in roots:
        for name, subdirectories, file_names in os.walk(root, followlinks=True, onerror=raise_stop):
            directory = Path(name)
            if directory.resolve() in visited:
                subdirectories.clear()
                continue
            visited.add(directory.resolve())
            subdirectories.sort()
            yield directory, sorted(file_names)


def is_run_directory(directory: Path, file_names: list[str]) -> bool:
    """A new run has no episodes.csv yet, and other tools also write a config.json, so its keys are checked."""
    if "episodes.csv" in file_names:
        return True
    if "config.json" not in file_names:
        return False
    try:
        return {"status", "agents", "settings"} <= set(json.loads((directory / "config.json").read_bytes()))
    except ValueError:  # invalid JSON beside a checkpoint is a damaged run, which `read_config` reports
        return "checkpoint.pt" in file_names
    except TypeError:
        return False


def find_run_directories(roots: Iterable[Path]) -> list[Path]:
    return [directory for directory, file_names in walk_directories(roots) if is_run_directory(directory, file_names)]
