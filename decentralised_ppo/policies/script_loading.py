"""The one place where a tool loads a training script. docs/layout.md describes what a tool may then use of it."""

import importlib.machinery
import importlib.util
import sys
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from decentralised_ppo.errors import Stop, file_errors
from decentralised_ppo.storage.script_sources import PACKAGE

ROOT = Path(__file__).resolve().parents[2]  # the checkout, site-packages, or a study with its own copy of the package
STOCK_SCRIPTS = {name: ROOT / f"{name}.py" for name in ("ppo_decentralised_ram", "ppo_decentralised_pixel")}
INTERFACE = ("Args", "parse_args", "REGULARISERS", "make_actor", "Player", "Team")


def load_script(path: Path, interface: Sequence[str] = INTERFACE) -> Any:
    """Executes the file, and returns it as a module. Its `SOURCE` is the very bytes that were executed."""
    with file_errors(path):
        module = _execute_script(path.absolute(), path.read_bytes())
    if missing := [name for name in interface if not hasattr(module, name)]:
        raise Stop(f"{path} has no {', '.join(missing)}, so it is not a copy of a training script")
    return module


@cache
def _execute_script(path: Path, source: bytes) -> Any:
    name = f"script_{zlib.crc32(bytes(path) + source):08x}"  # one for each version, since classes are looked up by it
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(__file__=str(path), SOURCE=source)
    if str(path.parent) not in sys.path and not path.is_relative_to(ROOT / PACKAGE):
        sys.path.append(str(path.parent))  # a script finds the modules beside it, as it does when it is run
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise Stop(f"{path} does not load: {type(error).__name__}: {error}") from error
    return module
