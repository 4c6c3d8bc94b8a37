"""The scripts hold the method and nothing else, and the package does not lean on them."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter

import pytest
from training_support import ROOT

from decentralised_ppo.storage.code_hash import compute_tree_hash
from scripts.mark_stock import list_unlisted_definitions, list_unlisted_scripts
from scripts.sync_shared import copy_shared_blocks

PACKAGE = "decentralised_ppo"
LAYERS = ["errors", "command_line", "common", "storage", "games", "graphs", "gru", "policies", "training", "baselines"]
LAYERS += ["evaluation", "analysis", "report", "sweep"]
SCRIPTS = ("ppo_decentralised_ram", "ppo_decentralised_pixel", "plot_results", "scripts", "benchmarks")
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / PACKAGE).glob("*/**/*.py")
} | {f"{PACKAGE}.{name}": ROOT / PACKAGE / f"{name}.py" for name in LAYERS[:2]}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)


@cache
def list_imported_modules(module):
    """The modules of the package that `module` imports, inside functions too."""
    names = (name if name in MODULES else name.rpartition(".")[0] for name in list_imports(MODULES[module]))
    return {name for name in names if name in MODULES and name != module}


@pytest.mark.slow
def test_a_directory_imports_only_those_before_it_and_no_script():
    assert {path.stem for path in (ROOT / PACKAGE).glob("[!_]*")} == set(LAYERS)
    for module, path in MODULES.items():
        earlier_layers = LAYERS[: LAYERS.index(module.split(".")[1]) + 1]
        assert not [name for name in list_imported_modules(module) if name.split(".")[1] not in earlier_layers], module
        assert not [name for name in list_imports(path) if name.startswith(SCRIPTS)], module


def test_no_files_import_each_other_in_a_cycle():
    order = list(TopologicalSorter({module: list_imported_modules(module) for module in MODULES}).static_order())
    assert order.index(f"{PACKAGE}.errors") < order.index(f"{PACKAGE}.sweep.cli")


@pytest.mark.parametrize(("kind", "max_line_count"), [("ram", 800), ("pixel", 850)])
def test_a_script_is_short_and_holds_no_plumbing(kind, max_line_count):
    path = ROOT / f"ppo_decentralised_{kind}.py"
    lines = path.read_text("utf-8").splitlines()
    assert len(lines) <= max_line_count and max(map(len, lines)) <= 120
    allowed = {"math", "os", "sys", "collections", "dataclasses", "functools", "typing", "torch", "decentralised_ppo"}
    assert {name.split(".")[0] for name in list_imports(path)} <= allowed


def test_the_shared_blocks_are_the_same():
    source, copy = ((ROOT / f"ppo_decentralised_{kind}.py").read_text("utf-8") for kind in ("ram", "pixel"))
    assert copy_shared_blocks(source, copy) == copy, "run scripts/sync_shared.py"
    assert copy_shared_blocks(source.replace("MAX_OMEGA = 20.0", "MAX_OMEGA = 21.0"), copy) != copy


def test_todays_scripts_are_listed_as_stock():
    assert not list_unlisted_scripts() and not list_unlisted_definitions(), (
        "if these are to be the stock scripts, run scripts/mark_stock.py"
    )


def test_code_is_the_syntax_tree_less_its_docstrings():
    source = b'def f(x: int = 1):\n    """Doubles."""\n    return f"{2 * x:>{x}}", [], None\n'
    assert compute_tree_hash(source) == "d6c24af4d0f1", (
        "runs pool by this hash, so it may not change with the release or with Python's version"
    )
    alike = b"\xef\xbb\xbf# A comment.\r\ndef f(\r\n    x: int = 1,\r\n):\r\n  return (f'{2*x:>{x}}', [], None)\r\n"
    assert compute_tree_hash(alike) == compute_tree_hash(source)
    changes = [(b"2 *", b"2.0 *"), (b"= 1", b"= True"), (b"[], ", b""), (b", None", b""), (b":>", b":<")]
    assert len({compute_tree_hash(source), *(compute_tree_hash(source.replace(*change)) for change in changes)}) == 1 + len(
        changes
    )


@pytest.mark.slow
def test_reports_start_without_torch():
    check = "import sys, plot_results, decentralised_ppo.sweep.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0
