"""The location of the Atari ROMs."""

import importlib.util
import os


def get_rom_directory(rom_path: str | None = None) -> str:
    """Return `rom_path` if it is given, and otherwise the directory of the ROMs that ale-py ships."""
    module_spec = importlib.util.find_spec("ale_py")
    return os.path.expanduser(rom_path or os.path.dirname(module_spec and module_spec.origin or ""))
