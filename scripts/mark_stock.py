#!/usr/bin/env python3
"""For maintainers: lists today's two scripts and baselines as stock.

Their runs then pool with those of earlier releases, their GRU gets the kernels, and they play the runs of copies that act
alike. Run it after a change that leaves the method as it was. If the method has changed, first raise STOCK in
storage/code_hash.py. Never run it on a `cell` or an `unroll` that is no longer the GRU of gru/definition.py.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path[0] = str(ROOT := Path(__file__).resolve().parents[1])

from decentralised_ppo.baselines import FAMILY_FILES, SHARED_FILES  # noqa: E402
from decentralised_ppo.policies.saved_run import STOCK_FILES  # noqa: E402
from decentralised_ppo.policies.script_loading import STOCK_SCRIPTS  # noqa: E402
from decentralised_ppo.storage import code_hash  # noqa: E402
from decentralised_ppo.storage.acting_code import STOCK_PREFIX, find_acting_code  # noqa: E402


def list_function_hashes(source: bytes) -> Iterator[tuple[str, str]]:
    """The hash and the name of each top-level function and method."""
    for statement in ast.parse(source).body:
        prefix, nodes = (f"{statement.name}.", statement.body) if isinstance(statement, ast.ClassDef) else ("", [statement])
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                yield code_hash.compute_node_hash(node), prefix + node.name


def list_unlisted_definitions() -> dict[str, str]:
    entries = [entry for path in STOCK_SCRIPTS.values() for entry in list_function_hashes(path.read_bytes())]
    networks = list_function_hashes((ROOT / "decentralised_ppo/baselines/networks.py").read_bytes())
    entries += [(digest, name) for digest, name in networks if name == "GRU.unroll"]
    for script, path in STOCK_FILES.items():
        if acting_code := find_acting_code(path.read_bytes(), script not in STOCK_SCRIPTS):
            entries.append((acting_code.digest, STOCK_PREFIX + script))
    return {digest: name for digest, name in entries if not code_hash.get_stock_definition_name(digest)}


def list_unlisted_scripts() -> list[str]:
    hashes = [code_hash.compute_tree_hash(path.read_bytes()) for path in STOCK_SCRIPTS.values()]
    shared = [path.read_bytes() for path in SHARED_FILES]
    hashes += [code_hash.compute_tree_hash(path.read_bytes(), *shared) for path in FAMILY_FILES.values()]
    return [digest for digest in hashes if code_hash.get_code_name(digest) != code_hash.STOCK]


def append_entries(path: Path, entries: dict[str, str]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{digest} {name}\n" for digest, name in entries.items())


if __name__ == "__main__":
    append_entries(code_hash.STOCK_LIST, dict.fromkeys(list_unlisted_scripts(), code_hash.STOCK))
    append_entries(code_hash.STOCK_DEFINITIONS_LIST, list_unlisted_definitions())
