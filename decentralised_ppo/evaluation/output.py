"""Name and write output files. No existing file is replaced, so a run's files are safe wherever the output goes."""

import os
import re
import shutil
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from decentralised_ppo.errors import Stop, file_errors
from decentralised_ppo.storage.atomic_write import open_atomic


def add_tags(path: Path, *tags: str) -> Path:
    return path.with_stem("-".join([path.stem, *(re.sub(r"[^\w.-]", "_", tag) for tag in tags if tag)]))


def make_result_path(out: Path, env_id: str, tag: str) -> Path:
    if out.suffix.lower() == ".json":
        return add_tags(out, tag)
    return add_tags(out / "evaluation.json", env_id, f"{datetime.now():%Y%m%d-%H%M%S-%f}")


def check_output_path(flag: str, path: Path) -> None:
    """Raise `Stop` if `path` exists or cannot be created, so that the command fails before any match is played."""
    with file_errors(path):
        if os.path.lexists(path):
            raise Stop(f"{path} already exists; remove it, or choose another {flag}")
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
            raise Stop(f"cannot write {path}, as {directory} is not a writable directory; choose another {flag}")


def write_new_file(path: Path, source: BinaryIO) -> None:
    with file_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        shutil.copyfileobj(source, file)
        if os.path.lexists(path):
            raise Stop(f"{path} was created by another process during the evaluation, so it was not replaced")
