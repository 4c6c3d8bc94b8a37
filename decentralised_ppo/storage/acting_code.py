"""The part of a script that decides how its agents act. It is found by parsing, so an untrusted script is never executed.

It is `make_actor` and `Player`, or a baseline's `Team` without its instance methods, with every top-level statement that
defines or modifies a name which those reach.
"""

import __future__

import ast
import copy
import dis
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from decentralised_ppo.storage.code_hash import compute_node_hash, get_stock_definition_name, walk_code
from decentralised_ppo.storage.script_sources import list_imported_modules

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
STOCK_PREFIX = "acting:"  # in stock_definitions.txt, before a run's `script`


class ActingCode(NamedTuple):
    digest: str
    imports: frozenset[str]  # top-level module names

    @property
    def identity(self) -> str:
        """The digest, or one name for all releases of a stock script."""
        return get_stock_definition_name(self.digest) or self.digest


class Statement(NamedTuple):
    node: ast.stmt
    writes: set[str]  # the global names that it binds, or whose objects it may modify
    reads: set[str]


def _list_global_names(node: ast.stmt) -> tuple[set[str], set[str]]:
    """The global names that a statement binds and reads, by Python's own scoping. Annotations read none."""
    module = compile(ast.Module([node], []), "<script>", "exec", __future__.annotations.compiler_flag, dont_inherit=True)
    writes, reads = set(), set()
    for code in walk_code(module):
        for instruction in dis.get_instructions(code):
            operation, _, scope = instruction.opname.partition("_")
            if operation == "LOAD" and scope in ("GLOBAL", "NAME"):
                reads.add(instruction.argval)
            elif operation in ("STORE", "DELETE") and (scope == "GLOBAL" or (scope == "NAME" and code is module)):
                writes.add(instruction.argval)
    return writes, reads


def _get_root_name(node: ast.AST) -> str | None:
    """`a`, for an expression such as `a.b[c].d()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _list_modified_names(statement: ast.stmt) -> Iterator[str | None]:
    """The names whose objects a statement may modify, as `Player.act = f` and `setattr(Player, "act", f)` do."""
    for node in ast.walk(statement):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            yield _get_root_name(node)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            is_top_level = not isinstance(statement, DEFINITIONS)
            if is_top_level:
                yield _get_root_name(call)
            if is_top_level or _get_root_name(call) == "setattr":
                yield from (argument.id for argument in call.args if isinstance(argument, ast.Name))


def _keep_acting_members(team: ast.ClassDef) -> ast.ClassDef:
    """A baseline plays through `Team.greedy` and class methods, which can reach no instance method."""
    methods = [node for node in team.body if isinstance(node, ast.FunctionDef)]
    members: list[ast.stmt] = [method for method in methods if [arg.arg for arg in method.args.args[:1]] != ["self"]]
    used = {"greedy", *(node.attr for member in members for node in ast.walk(member) if isinstance(node, ast.Attribute))}
    for node in team.body:
        match node:
            case ast.FunctionDef():
                assignments: list[ast.stmt] = []
            case ast.Assign(targets=[ast.Tuple(names)], value=ast.Tuple(values)) if len(names) == len(values):
                assignments = [ast.copy_location(ast.Assign([name], value), node) for name, value in zip(names, values)]
            case _:
                assignments = [node]
        members += [assignment for assignment in assignments if _list_global_names(assignment)[0] & used]
    reduced = copy.copy(team)
    reduced.body = members or [ast.copy_location(ast.Pass(), team)]
    return reduced


def _split_statements(tree: ast.Module, is_baseline: bool) -> Iterator[ast.stmt]:
    """The top-level statements, with one import to a statement, and without the block that runs `main`."""
    for node in tree.body:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                single_import = copy.copy(node)
                single_import.names = [alias]
                yield single_import
        elif is_baseline and isinstance(node, ast.ClassDef) and node.name == "Team":
            yield _keep_acting_members(node)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse):
            yield node


def _analyse_statement(node: ast.stmt) -> Statement:
    writes, reads = _list_global_names(node)
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        writes.add("*")
    return Statement(node, writes | reads.intersection(_list_modified_names(node)), reads)


@cache
def find_acting_code(source: bytes, is_baseline: bool) -> ActingCode | None:
    """Returns None if `source` is not valid Python, or does not define what evaluation uses."""
    try:
        statements = list(map(_analyse_statement, _split_statements(ast.parse(source), is_baseline)))
    except SyntaxError, ValueError:
        return None
    roots, defined = (
        {"Team"} if is_baseline else {"make_actor", "Player"},
        set().union(*(statement.writes for statement in statements)),
    )
    if not roots <= defined and "*" not in defined:
        return None
    reached, new_names = set[str](), roots | {"*"}  # `from module import *` may bind any name
    while new_names:
        reached |= new_names
        new_names = {name for statement in statements if statement.writes & new_names for name in statement.reads} - reached
    nodes = [statement.node for statement in statements if statement.writes & reached]
    imports = frozenset(name.partition(".")[0] for node in nodes for name in list_imported_modules(node))
    return ActingCode(compute_node_hash(*nodes), imports)
