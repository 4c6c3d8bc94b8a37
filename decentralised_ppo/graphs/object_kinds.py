"""Which objects a guard can watch. These are allowlists, so an object of an unknown kind makes a function run as written."""

import builtins
import types
import typing
from collections import OrderedDict, defaultdict, deque, namedtuple
from functools import cache, partial
from typing import Any

import numpy as np

from decentralised_ppo.graphs.code_tracer import PURE_MODULES, get_package_name, is_in_module

SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.number, np.bool_)
IMMUTABLE_TYPES = (
    *SCALAR_TYPES,
    *(object, range, slice, types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.UnionType, typing.Generic),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    type(vars(namedtuple("Record", "field"))["field"]),
)
CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, tuple, set, frozenset, deque)
WRAPPER_TYPES = (types.MethodType, partial, property, staticmethod, classmethod)  # these only hold other objects
TRANSPARENT_TYPES = {*IMMUTABLE_TYPES, *CONTAINER_TYPES, *WRAPPER_TYPES, types.SimpleNamespace}

PURE_NATIVE_PACKAGES = {"torch", "math", "itertools", "_functools", "functools", "collections", "typing", "types"}
PURE_BUILTINS = {
    getattr(builtins, name)
    for name in "abs all any callable divmod format isinstance issubclass iter len max min next pow round sorted sum".split()  # noqa: SIM905
}
# These read a tensor's memory or a generator's state without an operation that torch dispatches, or look up a computed name.
UNTRACEABLE_NAMES = {"numpy", "tolist", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__", "_version"}
UNTRACEABLE_NAMES |= {"get_state", "set_state", "manual_seed", "initial_seed", "__dict__", "__getattribute__", "__globals__"}
HEAP_TYPE_FLAG, IMMUTABLE_TYPE_FLAG = 1 << 9, 1 << 8


def is_python_class(cls: type) -> bool:
    """Whether a class statement made `cls`, so that it adds no state to its instances but a __dict__ and slots."""
    has_native_constructor = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (HEAP_TYPE_FLAG | IMMUTABLE_TYPE_FLAG) == HEAP_TYPE_FLAG and not has_native_constructor


def is_library_class(cls: type) -> bool:
    return is_in_module(cls.__module__, *PURE_MODULES)


def is_library_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and is_in_module(value.__module__, *PURE_MODULES)


@cache
def has_hidden_state(cls: type) -> bool:
    """Whether instances of `cls` may keep state in native code, as arrays, iterators, files and locks do."""
    native_bases = [base for base in cls.__mro__ if not is_python_class(base) and get_package_name(base.__module__) != "torch"]
    return not issubclass(cls, (np.number, np.bool_)) and not TRANSPARENT_TYPES.issuperset(native_bases)


def is_pure_native_callable(function: Any) -> bool:
    """Whether a built-in function or a native class has no effect and no input but its arguments and its `__self__`."""
    if isinstance(function, type):
        return function.__module__ == "builtins" or get_package_name(function.__module__) in PURE_NATIVE_PACKAGES
    owner = function.__self__
    if isinstance(owner, type):
        return is_pure_native_callable(owner)
    if owner is None or isinstance(owner, types.ModuleType) or type(owner).__name__ == "PyCapsule":
        return function in PURE_BUILTINS or get_package_name(function.__module__) in PURE_NATIVE_PACKAGES
    return function.__name__ not in UNTRACEABLE_NAMES
