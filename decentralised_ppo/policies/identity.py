"""Whether a script's acting code is that which trained a run. Nothing here executes a script."""

import sys
from pathlib import Path

from decentralised_ppo.errors import file_errors
from decentralised_ppo.policies.saved_run import BASELINES, SavedRun
from decentralised_ppo.storage.acting_code import STOCK_PREFIX, find_acting_code
from decentralised_ppo.storage.code_hash import compute_tree_hash, get_code_name, is_stock
from decentralised_ppo.storage.script_sources import PACKAGE, list_helper_sources, read_script_sources


class IncompatibleScriptError(Exception):
    """Why one script cannot play a run."""


def read_source(path: Path) -> bytes:
    with file_errors(path):
        return path.read_bytes()


def list_stored_scripts(run: SavedRun) -> list[Path]:
    """The run's script.py, and then its earlier versions."""
    return [*run.run_directory.glob("script.py"), *sorted(run.run_directory.glob("script.*.py"))]


def get_identity(run: SavedRun, source: bytes) -> str | None:
    """The identity of a script's acting code, or None if it has none."""
    acting_code = find_acting_code(source, run.is_baseline)
    return acting_code.identity if acting_code else None


def is_stock_identity(identity: str | None) -> bool:
    return identity is not None and identity.startswith(STOCK_PREFIX)


def list_run_identities(run: SavedRun) -> set[str | None]:
    """The identities of the acting code that may have saved these agents. None stands for code that cannot be compared."""
    if is_stock(run.config["code"]):
        return {STOCK_PREFIX + run.config["script"]}
    paths = list_stored_scripts(run)
    if run.snapshot is None and run.config["status"] in ("finished", "stopped"):  # the latest script saved the checkpoint
        paths = paths[:1]
    return {get_identity(run, read_source(path)) for path in paths} or {None}


def _is_recorded_code(run: SavedRun, script: Path, source: bytes) -> bool:
    """Whether the run's `code` lists `source` together with the user's modules that now lie beside `script`."""
    shared_sources = map(read_source, BASELINES.SHARED_FILES if run.is_baseline else [])
    sources = source, *shared_sources, *list_helper_sources(read_script_sources(script, source))
    return get_code_name(compute_tree_hash(*sources)) in run.config["code"]


def _find_user_modules(names: frozenset[str], script: Path) -> dict[str, Path]:
    """The directory of each of `names` that is a module of the user's own, in the order in which `load_script` searches."""
    directories = [Path(entry) for entry in (*sys.path, str(script.parent)) if not entry.endswith("-packages")]
    return {
        name: directory
        for name in sorted(names - sys.stdlib_module_names - {PACKAGE})
        for directory in reversed(directories)
        if (directory / f"{name}.py").is_file() or (directory / name / "__init__.py").is_file()
    }


def check_identity(run: SavedRun, path: Path) -> str | None:
    """Returns None if the script at `path` has the run's acting code, or else the reason why that cannot be decided.

    Raises `IncompatibleScriptError` if its acting code is known to differ.
    """
    source, expected = read_source(path), list_run_identities(run)
    acting_code = find_acting_code(source, run.is_baseline)
    if acting_code is None:
        return f"{path.name} has no acting code to compare"  # loading it gives the precise error
    if acting_code.identity not in expected:
        if None not in expected:
            raise IncompatibleScriptError("its acting code differs from the run's")
        return None if _is_recorded_code(run, path, source) else "the run holds no acting code to compare"
    if len(expected) > 1:
        return "the run's acting code changed during training"
    if not is_stock_identity(acting_code.identity):
        for name, directory in _find_user_modules(acting_code.imports, path).items():
            stored_sources = map(read_source, list_stored_scripts(run))
            if not any(_is_recorded_code(run, directory / path.name, stored) for stored in stored_sources):
                return f"{path.name} acts through the module {name}, and its modules differ from those that the run recorded"
    return None


def is_stock_file_unedited(run: SavedRun) -> bool:
    """A checkout's own scripts and baselines can be edited in place."""
    paths = [run.stock_file, *(BASELINES.SHARED_FILES if run.is_baseline else [])]
    return is_stock([get_code_name(compute_tree_hash(*map(read_source, paths)))])
