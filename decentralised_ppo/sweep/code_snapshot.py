"""The code that a study keeps: for each script, and for the baselines, a directory in `code/` with a copy of the package."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from decentralised_ppo.baselines import FAMILIES
from decentralised_ppo.errors import Stop, file_errors, logger
from decentralised_ppo.policies.script_loading import ROOT, STOCK_SCRIPTS
from decentralised_ppo.storage.atomic_write import write_atomic
from decentralised_ppo.storage.migrations import list_old_snapshots, migrate_snapshot
from decentralised_ppo.storage.run_config import wrap_parse_errors
from decentralised_ppo.storage.script_sources import PACKAGE, Sources, read_files_under, read_script_sources
from decentralised_ppo.sweep.directory_names import compute_short_hash, sanitise_file_name
from decentralised_ppo.sweep.remote import RemoteObject

METADATA_FILE = "snapshot.json"
BASELINES = "baselines"  # the origin of the package's own baselines
RAM, PIXEL = STOCK_SCRIPTS.values()
# A run starts from a file beside the package, which Python then finds first. With -m it would search the working directory.
BASELINE_ENTRY_POINT = """import sys

from decentralised_ppo.baselines.{family} import main

if __name__ == "__main__":
    sys.exit(main())
"""


def read_sources(script: Path | None, package_root: Path) -> Sources:
    """Return a script with its modules, or for None the baselines' entry points, and the package in `package_root`."""
    entry_points = {Path(f"{family}.py"): BASELINE_ENTRY_POINT.format(family=family).encode() for family in FAMILIES}
    return (read_script_sources(script) if script else entry_points) | read_files_under(package_root, PACKAGE)


def read_metadata(directory: Path) -> tuple[str, str | None]:
    """Return the `origin` and the `hashed_code` of the snapshot in `directory`."""
    with wrap_parse_errors(directory / METADATA_FILE):
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
        return metadata["origin"], metadata["hashed_code"]


class CodeSnapshot:
    """A study's copy of the script `original`, or for None of the baselines. `write_directory` creates its `directory`.

    `origin` identifies the script: a stock script's name, `BASELINES`, or a path relative to the study.
    A new snapshot copies `old_script` instead of `original` if it is given, and keeps its `hashed_code` in directory hashes.
    """

    def __init__(
        self,
        original: Path | None,
        directory: Path,
        origin: str,
        old_script: Path | None = None,
        hashed_code: str | None = None,
    ) -> None:
        self.original, self.directory, self.origin, self.hashed_code = original, directory, origin, hashed_code
        self.exists = directory.exists()
        self.script, self.package_root = old_script or original, ROOT
        if self.exists:
            self.script, self.package_root = original and directory / original.name, directory
        self.sources = read_sources(self.script, self.package_root)
        if Path(PACKAGE, "__init__.py") not in self.sources:  # its runs would silently use the installed package
            raise Stop(f"{directory} has lost its copy of the package; put it back, or delete the directory to copy afresh")
        self.current_sources = {} if original and not original.exists() else read_sources(original, ROOT)

    def log_changes(self) -> None:
        """Log a note if the snapshot differs from the user's current code."""
        changed = next((path for path, source in self.current_sources.items() if source != self.sources.get(path)), None)
        if not changed:
            return
        if self.original and changed.parts[0] != PACKAGE and self.origin not in STOCK_SCRIPTS:
            advice = "To train the new version, give the script another name, or the study another --out"
            logger.warning(f"note: {changed} has changed, and this study keeps to its copy in {self.directory}. {advice}.")
        else:
            name = "the package" if changed.parts[0] == PACKAGE else changed
            logger.warning(f"note: {name} has changed, and this study keeps to its copy; delete {self.directory} to switch.")

    def open_inspector(self, exit_stack: ExitStack) -> Any:
        """Return an `Inspector` that runs this snapshot's code, in this process if that is the current code."""
        if self.sources == self.current_sources:
            from decentralised_ppo.sweep.inspector import Inspector  # imports torch, which --help does not need

            return Inspector(self.original)
        python_path = os.pathsep.join(map(str, filter(None, [*self.list_env_paths(), os.environ.get("PYTHONPATH")])))
        paths = [path.absolute() for path in (self.package_root, self.script) if path]
        inspector = RemoteObject([sys.executable, "-B"], os.environ | {"PYTHONPATH": python_path}, "inspect", *paths)
        return exit_stack.enter_context(closing(inspector))

    def list_env_paths(self) -> list[Path]:
        """Return the directories in which the original would find an environment, besides the working directory."""
        return list(dict.fromkeys([self.original.absolute().parent if self.original else ROOT, ROOT]))

    def get_entry_point(self, family: str | None) -> Path:
        return self.directory / (self.original.name if self.original else f"{family}.py")

    def write_directory(self) -> None:
        """Create the directory atomically. An existing one stays, since queued jobs and unfinished runs depend on it."""
        if self.exists:
            return
        if self.directory.exists():  # another sweep has created it since this one began
            if CodeSnapshot(self.original, self.directory, self.origin).sources != self.sources:
                raise Stop(f"another sweep has just put other code in {self.directory}; repeat the command")
            return
        metadata = json.dumps({"origin": self.origin, "hashed_code": self.hashed_code}).encode()
        with file_errors(self.directory):
            self.directory.parent.mkdir(parents=True, exist_ok=True)
            temporary_directory = Path(tempfile.mkdtemp(dir=self.directory.parent, prefix="."))
            try:
                shutil.copymode(self.directory.parent, temporary_directory)
                for path, source in (self.sources | {Path(METADATA_FILE): metadata}).items():
                    (temporary_directory / path).parent.mkdir(parents=True, exist_ok=True)
                    write_atomic(temporary_directory / path, source)
                temporary_directory.rename(self.directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
        self.exists = True


def find_copy(script: Path, origin: str, copies: Mapping[Path, str]) -> Path | None:
    """Find `script` among `copies`, which maps paths to origins: by its origin or, if a user's has moved, by name and code."""
    candidates = [copy for copy in copies if copy.name == script.name]
    for copy in candidates:
        if copies[copy] == origin or copy.resolve() == script.resolve():
            return copy
    if origin in STOCK_SCRIPTS or not script.is_file():
        return None
    return next((copy for copy in candidates if read_script_sources(copy) == read_script_sources(script)), None)


def list_snapshots(study_directory: Path) -> dict[Path, str]:
    """Return the origin of each snapshot directory in a study."""
    return {path.parent: read_metadata(path.parent)[0] for path in sorted(study_directory.glob(f"code/[!.]*/{METADATA_FILE}"))}


def choose_directory(study_directory: Path, name: str, origin: str) -> Path:
    """Return an unused path for a new snapshot."""
    reserved_names = {"", BASELINES, *STOCK_SCRIPTS} - {origin}
    while name in reserved_names or (study_directory / "code" / name).exists():
        name += f"_{compute_short_hash(origin)}"
    return study_directory / "code" / name


def get_baselines_snapshot(study_directory: Path) -> CodeSnapshot:
    existing = [directory for directory, origin in list_snapshots(study_directory).items() if origin == BASELINES]
    return CodeSnapshot(None, existing[0] if existing else choose_directory(study_directory, BASELINES, BASELINES), BASELINES)


def get_script_snapshot(script: Path, study_directory: Path, is_baseline: bool = False) -> CodeSnapshot:
    """Return the study's snapshot of `script`, which is not written yet if the study has none."""
    is_stock_path = script.resolve() in (RAM.resolve(), PIXEL.resolve())
    origin = script.stem if is_stock_path else os.path.relpath(script.resolve(), study_directory.resolve())
    copies = {directory / script.name: each for directory, each in list_snapshots(study_directory).items()}
    if copy := find_copy(script, origin, {path: each for path, each in copies.items() if path.exists()}):
        return CodeSnapshot(script, copy.parent, origin, hashed_code=read_metadata(copy.parent)[1])
    directory = choose_directory(study_directory, sanitise_file_name(script.stem), origin)
    if old_script := find_copy(script, origin, list_old_snapshots(study_directory)):
        if hashed_code := migrate_snapshot(old_script, is_baseline):
            return CodeSnapshot(script, directory, origin, old_script, hashed_code)
        logger.warning(f"note: {old_script} is an earlier release's stock code, so its runs continue with the current code.")
        if is_baseline:
            return get_baselines_snapshot(study_directory)
        if not is_stock_path:
            return get_script_snapshot(PIXEL if b"PixelRunArgs" in old_script.read_bytes() else RAM, study_directory)
    if not script.is_file():
        raise Stop(f"--script takes ram, pixel or the path of a copy of either, and {script} is not a file")
    return CodeSnapshot(script, directory, origin)
