"""Whether code is a released stock script's, or an edited one.

Code is the syntax tree less its docstrings, so comments and layout make no difference. `stock_scripts.txt` lists every
released stock script under the name of its method, such as `stock-1`, which changes only when the method does. A run that
recorded no code is listed there by the hash of its script's bytes. `stock_definitions.txt` lists parts of those scripts.
`scripts/mark_stock.py` maintains both lists.
"""

import ast
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

STOCK = "stock-1"  # the method of today's stock scripts and baselines
STOCK_LIST = Path(__file__).with_name("stock_scripts.txt")
STOCK_DEFINITIONS_LIST = Path(__file__).with_name("stock_definitions.txt")
DIGITS = 12
LIBRARIES = ("builtins", "abc", "contextlib", "typing", "torch", "decentralised_ppo")  # of stock base classes and decorators

_definitions_by_file: dict[str, dict[CodeType, ast.FunctionDef]] = {}  # over all versions of each file that were read


def _serialise_tree(node: Any) -> Any:
    """The tree as lists, without the empty fields and empty f-string parts in which Python's versions differ."""
    if isinstance(node, list):
        return [_serialise_tree(part) for part in node if not _is_docstring(part)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", *(_serialise_tree(part) for part in node.values if getattr(part, "value", None) != "")]
    if isinstance(node, ast.AST):
        fields = {name: _serialise_tree(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]
    return node


def _is_docstring(node: Any) -> bool:
    """A statement that is only a string: a docstring, or a flag's help."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


@cache  # by the identity of the nodes, which no caller changes afterwards
def compute_node_hash(*nodes: ast.AST) -> str:
    trees = [_serialise_tree(node) for node in nodes]
    return hashlib.sha256(json.dumps(trees, sort_keys=True).encode()).hexdigest()[:DIGITS]


@cache
def compute_tree_hash(*sources: bytes) -> str:
    return compute_node_hash.__wrapped__(*map(ast.parse, sources))


@cache
def _read_hash_list(path: Path) -> dict[str, str]:
    return dict(line.split() for line in path.read_text("utf-8").splitlines())


def get_code_name(hash_of_code: str) -> str:
    """The method's name for a stock script's hash, of its tree or of its bytes. Any other hash names itself."""
    return _read_hash_list(STOCK_LIST).get(hash_of_code[:DIGITS], hash_of_code[:DIGITS])


def is_stock(code: list[str]) -> bool:
    """Whether every script in a run's `code` was a stock one."""
    return all(name.startswith("stock-") for name in code)


def get_stock_definition_name(definition_hash: str) -> str | None:
    """The name under which `stock_definitions.txt` lists a hash, if it does."""
    return _read_hash_list(STOCK_DEFINITIONS_LIST).get(definition_hash)


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


@cache
def _map_code_to_definitions(source: bytes) -> dict[CodeType, ast.FunctionDef]:
    """The code object of each function in `source`, with its syntax tree."""
    tree = ast.parse(source)
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    by_position = {(node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno): node for node in nodes}
    codes = walk_code(compile(tree, "<script>", "exec", dont_inherit=True))
    return {code: node for code in codes if (node := by_position.get((code.co_name, code.co_firstlineno)))}


def is_library_module(name: str) -> bool:
    return name.partition(".")[0] in LIBRARIES


def find_stock_definition(function: Any) -> ast.FunctionDef | None:
    """The syntax tree of `function`, if it is a released stock one.

    The file may have changed since it was loaded, so a tree counts only if it compiles to the function's own code object.
    """
    function = getattr(function, "__func__", function)
    while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        if not is_library_module(function.__globals__.get("__name__", "")):
            return None
        function = function.__wrapped__
    return _find_stock_code(function) if isinstance(function, FunctionType) else None


def _find_stock_code(function: FunctionType) -> ast.FunctionDef | None:
    code, source = function.__code__, function.__globals__.get("SOURCE")  # the bytes that `load_script` executed
    definitions = _definitions_by_file.setdefault(code.co_filename, {})
    with suppress(OSError, SyntaxError, ValueError):  # earlier reads are kept, since a user may edit a script as it trains
        source = source if isinstance(source, bytes) else Path(code.co_filename).read_bytes()
        definitions.update(_map_code_to_definitions(source))
    node = definitions.get(code)
    return node if node and get_stock_definition_name(compute_node_hash(node)) else None


def is_stock_function(function: Any) -> bool:
    """Whether a function or method, as loaded, is a released stock one. The functions that it calls are not examined."""
    return find_stock_definition(function) is not None


def _is_stock_member(name: str, member: Any) -> bool:
    if isinstance(member, property):
        return all(is_stock_function(accessor) for accessor in (member.fget, member.fset, member.fdel) if accessor)
    if isinstance(member, cached_property):
        return is_stock_function(member.func)
    is_code = callable(member) or hasattr(member, "__get__")
    return not is_code or name in ("__dict__", "__weakref__", "__annotate_func__") or is_stock_function(member)


def is_stock_class(cls: type) -> bool:
    """Whether every method of a script's class, as loaded, is a released stock one, also in the script's own base classes.

    The classes of libraries, such as `nn.Linear`, are not stock.
    """
    classes = [cls, *(base for base in cls.__mro__[1:] if not is_library_module(base.__module__))]
    return all(_is_stock_member(name, member) for owner in classes for name, member in vars(owner).items())
