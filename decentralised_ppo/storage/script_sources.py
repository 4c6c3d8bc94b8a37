"""A script, with the user's own modules that it imports from beside it."""

import ast
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from decentralised_ppo.errors import Stop, file_errors

PACKAGE = "decentralised_ppo"
IMPORT_FUNCTIONS = ("import_module", "__import__")

Sources = dict[Path, bytes]


def read_files_under(root: Path, name: str) -> Sources:
    found = (path for path in (root / name).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(root): path.read_bytes() for path in sorted(found)}


def list_imported_modules(tree: ast.AST, package: str = "", include_calls: bool = False) -> Iterator[str]:
    """The dotted names that `tree` may import, inside its functions too. Some may name attributes, and not modules.

    package: resolves relative imports, which are otherwise skipped.
    include_calls: also yield the argument of `import_module` or `__import__`, or `PACKAGE.*` if that is computed.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (module if alias.name == "*" else f"{module}.{alias.name}" for alias in node.names)
        elif include_calls and isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(IMPORT_FUNCTIONS):
            if isinstance(node.args[0], ast.Constant) and not str(node.args[0].value).startswith("."):
                yield str(node.args[0].value)
            elif package:
                yield f"{package}.*"


@cache
def list_imported_names(path: Path, source: bytes) -> list[str]:
    """The top-level modules that a file imports."""
    try:
        tree = ast.parse(source, path)
    except (SyntaxError, ValueError) as error:
        raise Stop(f"{path} does not load: {type(error).__name__}: {error}") from error
    return sorted({name.partition(".")[0] for name in list_imported_modules(tree)})


def read_script_sources(script: Path, source: bytes | None = None) -> Sources:
    """A script, and then the modules and packages beside it that it imports, directly or through each other.

    source: used as the script's contents, in place of the file's.
    """
    root = script.parent
    with file_errors(script):
        sources = {Path(script.name): script.read_bytes() if source is None else source}
    unread = [] if root.resolve().name in ("site-packages", "dist-packages") else list(sources)  # those hold libraries
    while unread:
        path = unread.pop()
        for name in list_imported_names(root / path, sources[path]) if path.suffix == ".py" else []:
            if name != PACKAGE and (root / name / "__init__.py").is_file():
                found = read_files_under(root, name)
            elif (module := root / f"{name}.py").is_file():
                found = {Path(module.name): module.read_bytes()}
            else:
                continue
            unread += [path for path in found if path not in sources]
            sources |= found
    return sources


def list_helper_sources(sources: Sources) -> list[bytes]:
    """Of what `script_sources` found, the Python files other than the script."""
    return [source for path, source in list(sources.items())[1:] if path.suffix == ".py"]
