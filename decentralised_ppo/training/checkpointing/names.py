"""References to modules, classes, functions and code by names that another process can resolve."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any

SCRIPT = "<script>"  # replaces the script's module name, which depends on how it was loaded


def _list_nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _list_nested_code(constant)


class NameResolver:
    def __init__(self, script_globals: dict[str, Any]) -> None:
        self.script_globals = script_globals

    def get_module_name(self, name: str) -> str:
        return SCRIPT if name == self.script_globals.get("__name__") else name

    def get_globals(self, module_name: str) -> dict[str, Any]:
        return self.script_globals if module_name == SCRIPT else vars(importlib.import_module(module_name))

    def resolve_name(self, module_name: str, qualified_name: str) -> Any:
        """Return the object with this name, or the module itself if `qualified_name` is empty."""
        names = qualified_name.split(".") if qualified_name else []
        if module_name == SCRIPT:
            return reduce(getattr, names[1:], self.script_globals[names[0]])
        return reduce(getattr, names, importlib.import_module(module_name))

    def find_name(self, value: Any, *qualified_names: str) -> list[str] | None:
        """Return the arguments with which `resolve_name` returns `value`, or None if there are none."""
        if isinstance(value, ModuleType):
            return [value.__name__, ""] if value.__name__ in sys.modules else None
        module_name = self.get_module_name(getattr(value, "__module__", None) or type(value).__module__)
        if module_name == SCRIPT or module_name in sys.modules:
            for name in qualified_names or (value.__qualname__, value.__name__):
                with suppress(AttributeError, KeyError):
                    if self.resolve_name(module_name, name) is value:
                        return [module_name, name]
        return None

    def list_code(self, module_name: str, qualified_name: str) -> list[CodeType]:
        """Return the code of each nested function with this name. The lambdas of one function share a name."""
        outer = inspect.unwrap(self.resolve_name(module_name, qualified_name.partition(".<locals>")[0]))
        outer = getattr(outer, "fget", outer)
        return [code for code in _list_nested_code(outer.__code__) if code.co_qualname == qualified_name]

    def find_code(self, function: FunctionType) -> list[Any] | None:
        """Return the module name, the qualified name and the index in `list_code` of a nested function's code."""
        name = [self.get_module_name(function.__globals__.get("__name__", "")), function.__code__.co_qualname]
        with suppress(AttributeError, KeyError, ValueError, ImportError):
            return [*name, self.list_code(*name).index(function.__code__)]
        return None
