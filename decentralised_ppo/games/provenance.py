"""The version of an environment: a hash of the user's own source and data files, and the distributions that hold the rest.

The source is found by parsing its imports, not by tracing them, so every process finds the same files.
"""

import ast
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from decentralised_ppo.errors import file_errors
from decentralised_ppo.games.registry import find_env, is_built_in, list_gymnasium_specs, wrap_env_errors
from decentralised_ppo.storage.code_hash import compute_tree_hash
from decentralised_ppo.storage.script_sources import list_imported_modules

UNEXECUTED_CONDITIONS = {"__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"}  # as the test of an `if`


def is_installed(path: Path) -> bool:
    """Whether an installer put the top-level file or directory `path` there. An editable install does not count."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    distributions = importlib.metadata.distributions(path=[str(path.parent)])
    return any(file.parts[0] == path.name for each in distributions if each.read_text("RECORD") for file in each.files or [])


def find_user_paths(module: str) -> list[Path]:
    """Return the file of a user's own `module`, or the directories of a package. A library's module has none."""
    top, *inner = module.split(".")
    spec = None
    if top not in ("decentralised_ppo", "__main__"):
        with suppress(ValueError):  # a module that was made in memory
            spec = importlib.util.find_spec(top)
    if not spec or top in sys.stdlib_module_names:
        return []
    paths = [Path(path) for path in spec.submodule_search_locations or [spec.origin or ""] if path]
    paths = [path for path in paths if not is_installed(path)]
    for name in inner:
        paths = [child for path in paths for child in (path / name, path / f"{name}.py") if child.exists()]
    return paths


def iterate_imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield the names that `tree` may import. If it computes a name at run time, yield every module of `package`."""
    for name in list_imported_modules(tree, package, include_calls=True):
        if name != f"{package}.*":
            yield name
            continue
        for directory in find_user_paths(package):
            paths = (path.relative_to(directory).with_suffix("") for path in directory.rglob("*.py"))
            yield from (".".join((package, *path.parts)) for path in paths if path.name != "__init__")


def list_entry_modules(env_id: str) -> list[str]:
    """Return the module that `env_id` names, and the modules of its Gymnasium entry points."""
    module, name = find_env(env_id)[1].split(":", 1)
    if name == "parallel_env" or not find_user_paths(module):
        return [module]
    with wrap_env_errors(env_id):
        importlib.import_module(module)  # which registers its Gymnasium ids
    entry_points = [spec.entry_point for spec in list_gymnasium_specs(name)]
    return [module, *(entry_point.split(":")[0] for entry_point in entry_points if isinstance(entry_point, str))]


def find_env_modules(env_id: str) -> dict[str, bytes | None]:
    """Map each module that the environment imports to its source if it is the user's own, and otherwise to None."""
    sources: dict[str, bytes | None] = {}
    pending = [] if is_built_in(env_id) else list_entry_modules(env_id)
    while pending:
        module = pending.pop()
        if not module or module in sources:
            continue
        sources[module] = None
        parent = module.rpartition(".")[0]
        pending.append(parent)
        files = [path / "__init__.py" if path.is_dir() else path for path in find_user_paths(module)]
        if file := next((file for file in files if file.suffix == ".py" and file.exists()), None):
            with file_errors(file), suppress(SyntaxError):  # an environment that runs does not import such a file
                tree = ast.parse(file.read_bytes())
                tree.body = [node for node in tree.body if not is_unexecuted(node)]
                sources[module] = ast.unparse(tree).encode()
                pending += iterate_imports(tree, module if file.name == "__init__.py" else parent)
    return sources


def is_unexecuted(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) in UNEXECUTED_CONDITIONS


class EnvModules(NamedTuple):
    """What an environment imports."""

    user_sources: dict[str, bytes]  # by module name
    imports_torch: bool
    is_library_env: bool  # it is one of PettingZoo's, Gymnasium's or ours, which keep no state across episodes or instances


def describe_env_modules(env_id: str) -> EnvModules:
    sources = find_env_modules(env_id)
    module, name = find_env(env_id)[1].split(":", 1)
    entry_points = [str(spec.entry_point) for spec in list_gymnasium_specs(name)] if module == "gymnasium" else [module]
    is_library_env = is_built_in(env_id) or all(each.startswith(("pettingzoo.", "gymnasium.envs.")) for each in entry_points)
    return EnvModules({name: code for name, code in sources.items() if code is not None}, "torch" in sources, is_library_env)


@cache
def list_distributions_by_module(search_path: tuple[str, ...]) -> dict[str, set[str]]:
    """`importlib.metadata.packages_distributions`, without the seconds that it takes to stat every installed file."""
    distributions: dict[str, set[str]] = {}
    for distribution in importlib.metadata.distributions(path=list(search_path)):
        lines = (distribution.read_text("top_level.txt") or distribution.read_text("RECORD") or "").splitlines()
        name = distribution.name
        for module in {line.partition("/")[0].partition(".")[0] for line in lines}:
            distributions.setdefault(module, set()).add(name)
    return distributions


def list_env_distributions(env_id: str) -> list[str]:
    """Return the distributions that hold an environment that is not built in, or that a user's own imports."""
    libraries = {module for module, code in find_env_modules(env_id).items() if "." not in module and code is None}
    libraries -= {"decentralised_ppo"}
    return sorted({name for module in libraries for name in list_distributions_by_module(tuple(sys.path)).get(module, ())})


def compute_file_hash(path: Path) -> str:
    with file_errors(path), path.open("rb") as file:
        return f"{path.name}:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def compute_env_hash(env_id: str, data_files: Sequence[Path] = ()) -> str | None:
    """Hash a user's own source, and the names and contents of `data_files`. A library's version is recorded instead."""
    sources = [code for _, code in sorted(find_env_modules(env_id).items()) if code is not None]
    if data_files:
        sources.append(f"data_files = {sorted(map(compute_file_hash, data_files))!r}".encode())
    return compute_tree_hash(*sources) if sources else None
