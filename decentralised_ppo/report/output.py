"""Replace the previous report in an output directory, without modifying any other file in it."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from decentralised_ppo.errors import Stop, file_errors
from decentralised_ppo.storage.atomic_write import write_atomic
from decentralised_ppo.storage.run_config import wrap_parse_errors

MANIFEST_NAME = ".report-files.json"
SUBDIRECTORIES = ("", "figures", "tables", "curves", "paper")
STAGING_SUFFIX = ".report-draft"


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_manifest(directory: Path) -> dict[str, list[str]]:
    """Return the valid digests of each generated file."""
    try:
        manifest = dict(json.loads((directory / MANIFEST_NAME).read_bytes()))
    except FileNotFoundError, NotADirectoryError, ValueError, TypeError:  # then every file is treated as the user's
        return {}
    return {name: digests if isinstance(digests, list) else [digests] for name, digests in manifest.items()}


def _write_manifest(directory: Path, digests: Mapping[str, str | list[str]]) -> None:
    write_atomic(directory / MANIFEST_NAME, json.dumps(digests, indent=1).encode())


def _find_files(directory: Path, pattern: str) -> list[Path]:
    return [path for name in SUBDIRECTORIES for path in (directory / name).glob(pattern) if path.is_file()]


def check_output_directory(directory: Path, file_names: Iterable[str]) -> dict[str, str]:
    """Raise `Stop` if writing `file_names` would overwrite a user's file. Return the digests of unedited generated files."""
    with wrap_parse_errors(directory / MANIFEST_NAME):
        manifest = _read_manifest(directory)
        existing = {path.relative_to(directory).as_posix(): path for path in _find_files(directory, "*")}
        digests = {name: _compute_digest(path.read_bytes()) for name, path in existing.items() if name in manifest}
        generated = {name: digest for name, digest in digests.items() if digest in manifest[name]}
        for name in file_names:
            path = directory / name
            if os.path.lexists(path) and name not in generated:
                raise Stop(f"{path} is not from an earlier report, or was edited since; move it, or choose another --out")
            if parent_file := next((parent for parent in path.parents if parent.is_file()), None):
                raise Stop(f"{parent_file} is a file, where the report needs a directory; choose another --out")
    return generated


def write_report(directory: Path, files: dict[str, bytes]) -> None:
    """Stage all `files` before replacing any, so that a full disk leaves the previous report intact."""
    old = check_output_directory(directory, files)
    new = {name: _compute_digest(content) for name, content in files.items()}
    with file_errors(directory):
        try:
            for name, content in files.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / (name + STAGING_SUFFIX)).write_bytes(content)
            # During the renames the manifest lists both reports, so that the next report can clean up after a kill.
            both = {name: [digests[name] for digests in (old, new) if name in digests] for name in old | new}
            _write_manifest(directory, both)
            for name in files:
                (directory / (name + STAGING_SUFFIX)).replace(directory / name)
        finally:
            for path in _find_files(directory, f"*{STAGING_SUFFIX}"):
                path.unlink()
        for name in old.keys() - new.keys():
            (directory / name).unlink()
    _write_manifest(directory, new)
