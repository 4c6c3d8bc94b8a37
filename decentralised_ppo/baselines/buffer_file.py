"""The file that holds the replay buffer of a stopped run.

It is separate from the checkpoint and written after it. A process killed while writing gigabytes has then already saved its
weights, and loading the weights does not read the buffer.
"""

import zipfile
from pathlib import Path
from typing import Any

import torch

from decentralised_ppo.errors import Stop, file_errors, logger
from decentralised_ppo.storage.run_directory import RunDirectory

BUFFER_FILE = Path("replay.pt")


def remove_buffer(run_directory: Path) -> None:
    for path in run_directory.glob(f"{BUFFER_FILE}*"):  # including a partial file from a killed process
        with file_errors(path):
            path.unlink()


def save_buffer(run_directory: RunDirectory, state: dict[str, Any]) -> None:
    try:
        run_directory.write(BUFFER_FILE, state)
    except Stop as error:
        logger.warning(f"The replay buffer was not saved, so a resume will refill it: {error}")


def read_buffer(run_directory: Path) -> dict[str, Any] | None:
    """Load the buffer as memory-mapped tensors. Returns None if the file is missing or corrupt."""
    try:
        with zipfile.ZipFile(run_directory / BUFFER_FILE) as archive:
            if archive.testzip():  # torch.load does not verify checksums
                return None
        return torch.load(run_directory / BUFFER_FILE, map_location="cpu", weights_only=True, mmap=True)
    except FileNotFoundError, zipfile.BadZipFile:
        return None
