"""Atomic replacement of a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from decentralised_ppo.errors import file_errors


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success. A crash leaves either the old content or the new."""
    partial_file = path.with_name(path.name + ".tmp")
    with file_errors(path):
        try:
            with partial_file.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial_file.replace(path)
        finally:
            partial_file.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes | memoryview) -> None:
    with open_atomic(path) as file:
        file.write(data)
