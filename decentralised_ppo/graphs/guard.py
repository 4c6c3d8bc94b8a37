"""A snapshot of all the Python state that a function can read, to compare with before each replay.

Code can reach an object only through its own variables, through the names in its bytecode, and by indexing or iterating a
container. The guard follows all of these. Where it meets anything else that could carry a value, it sets `obstacle`.
"""

import builtins
import gc
import re
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter, getitem, gt, is_
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor

from decentralised_ppo.errors import get_first_line
from decentralised_ppo.graphs.code_tracer import CodeTracer, get_package_name
from decentralised_ppo.graphs.object_kinds import (
    CONTAINER_TYPES,
    SCALAR_TYPES,
    UNTRACEABLE_NAMES,
    WRAPPER_TYPES,
    has_hidden_state,
    is_library_class,
    is_library_function,
    is_pure_native_callable,
    is_python_class,
)

MAX_OBJECT_COUNT = 20_000  # past this, a comparison would cost more than a replay saves
MISSING = object()
PARAMETER_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# A module's attributes that its call does not read, or reads only for hooks that are watched themselves.
UNUSED_MODULE_ATTRIBUTES = {name for name in vars(torch.nn.Module()) if re.search("state_dict|kwargs|always|persistent", name)}
GLOBAL_HOOKS = [
    hooks
    for module_name in ("torch.nn.modules.module", "torch.optim.optimizer")
    for name, hooks in vars(sys.modules[module_name]).items()
    if name.startswith("_global") and isinstance(hooks, dict)
]

type Reference = tuple[Any, str]  # an object, and the label by which a message names it


class FunctionWrapper:
    """An optimised function. A guard watches `function`, and none of the wrapper's other attributes."""

    function: Any


def get_column(rows: Sequence[tuple[Any, ...]], index: int) -> list[Any]:
    return [row[index] for row in rows]


def is_same_value(actual: Any, expected: Any) -> bool:
    is_same_scalar = type(actual) is type(expected) and isinstance(actual, SCALAR_TYPES) and repr(actual) == repr(expected)
    return actual is expected or is_same_scalar


class StateGuard:
    """The state that `function` can reach by the names in `code`. Only the values within tensors may change.

    With `all_attributes`, it follows every attribute and global, for a function whose code has not been traced yet.
    """

    def __init__(self, function: Any, code: CodeTracer, all_attributes: bool = False) -> None:
        self.code, self.all_attributes = code, all_attributes
        self.names = code.script_names | code.package_names
        self.locations: set[tuple[int, str | None]] = set()  # an owner's id, and a name or None for its elements
        self.obstacle = self.find_untraceable_code()
        self.items: list[tuple[Any, str, str]] = []  # (namespace, key, label)
        self.attributes: list[tuple[Any, str, str]] = []  # (owner, name, label)
        self.collections: list[Reference] = []  # every element is watched
        self.sized: list[Reference] = []
        self.empty: list[Reference] = []  # most are dicts of hooks, and testing their truth is faster than their length
        self.open_namespaces: list[dict[str, Any]] = []
        self.absent_names: list[set[str]] = []  # for each of those
        self.tensors: list[Reference] = []
        self.uses_gradients = all_attributes or not self.names.isdisjoint(("grad", "backward", "zero_grad"))
        self.visit_all(function)

        self.item_columns = get_column(self.items, 0), get_column(self.items, 1)
        self.attribute_columns = get_column(self.attributes, 0), get_column(self.attributes, 1)
        self.collection_column, self.sized_column = get_column(self.collections, 0), get_column(self.sized, 0)
        self.empty_column, self.tensor_column = get_column(self.empty, 0), get_column(self.tensors, 0)
        self.expected_layout, self.expected_values = self.read_layout(), list(self.read_values())
        self.torch_state = torch._C._dynamo.guards.GlobalStateGuard()  # grad mode, autocast, the default dtype and the like
        self.parameters = [tensor for tensor in self.tensor_column if self.uses_gradients and tensor.is_leaf]
        self.refresh_gradients()

    def find_untraceable_code(self) -> str | None:
        if names := self.code.script_names & UNTRACEABLE_NAMES:
            return f"it uses `{min(names)}`"
        return "it contains an import statement" if self.code.has_import else None

    # ---------------------------------------------------- Collecting ----------------------------------------------------

    def visit_all(self, function: Any) -> None:
        pending: deque[Reference] = deque([(function, "the function"), *zip(GLOBAL_HOOKS, repeat("a global hook"))])
        pending += self.watch_globals(vars(builtins), "", self.code.global_names)
        for namespace in self.code.script_globals.values():
            pending += self.watch_globals(namespace, "", namespace if self.all_attributes else self.code.global_names)
        visited: dict[int, Any] = {}
        while pending and len(visited) < MAX_OBJECT_COUNT:
            value, label = pending.popleft()
            if id(value) not in visited:
                visited[id(value)] = value
                try:
                    pending += self.visit(value, label)
                except Exception as error:  # a script's own class may raise on any access
                    self.obstacle = f"`{label}` cannot be inspected ({get_first_line(error)})"
        if pending:
            self.obstacle = f"it can read more than {MAX_OBJECT_COUNT:,} Python objects, such as `{pending[-1][1]}`"

    def visit(self, value: Any, label: str) -> Iterator[Reference]:
        """Watches `value`, and yields the objects that code can reach from it."""
        cls: Any = type(value)
        if cls in SCALAR_TYPES or getattr(cls, "__graph_opaque__", False):
            return
        if issubclass(cls, FunctionWrapper):
            yield value.function, label
        elif issubclass(cls, ModuleType):
            yield from self.watch_globals(vars(value), f"{value.__name__}.", self.code.script_names)
        elif issubclass(cls, type) and is_python_class(value):
            if is_library_class(value):  # a script may replace one of its methods
                self.watch_keys(vars(value), f"{value.__name__}.", self.code.script_names, owner=None)
            else:
                yield from self.watch_dict_of(value, f"{value.__name__}.", self.names)
            yield from zip(filter(is_python_class, value.__bases__), repeat(label))
        elif issubclass(cls, (type, BuiltinFunctionType)):
            if not is_pure_native_callable(value):
                self.obstacle = self.obstacle or f"it uses `{label}`"
            elif not isinstance(owner := getattr(value, "__self__", None), ModuleType) and value.__module__ is None:
                yield owner, label
        elif cls is FunctionType:
            yield from self.visit_function(value)
        elif cls is weakref.ref:
            yield value(), label
        elif has_hidden_state(cls):
            self.obstacle = self.obstacle or f"it uses `{label}`, whose type {cls.__name__} hides its state"
        else:
            yield from self.visit_instance(value, label)

    def visit_function(self, function: FunctionType) -> Iterator[Reference]:
        for cell, name in zip(function.__closure__ or (), function.__code__.co_freevars):
            yield from self.watch_attributes(cell, ["cell_contents"], name)
        if function.__defaults__ or function.__kwdefaults__:
            yield from self.watch_attributes(function, ["__defaults__", "__kwdefaults__"], f"a default of {function.__name__}")
        yield from self.watch_dict_of(function, f"{function.__name__}.", self.names)

    def visit_instance(self, value: Any, label: str) -> Iterator[Reference]:
        cls = type(value)
        if isinstance(value, Tensor):
            value.data_ptr()  # raises for a tensor without plain storage, such as a sparse one
            self.tensors.append((value, label))
            hook_names = PARAMETER_HOOKS if value.requires_grad and torch.is_grad_enabled() else ()
            yield from self.watch_attributes(value, ["requires_grad", *hook_names], f"{label}.{{}}")
        elif isinstance(value, torch.optim.Optimizer):
            self.uses_gradients = True
        elif isinstance(value, WRAPPER_TYPES):
            yield from zip(gc.get_referents(value), repeat(label))
        elif isinstance(value, dict):
            yield from self.watch_collection(value, label, value.keys(), value.values())
        elif isinstance(value, CONTAINER_TYPES):
            yield from self.watch_collection(value, label, value)
        if cls in CONTAINER_TYPES:
            return
        python_bases = list(filter(is_python_class, cls.__mro__))
        yield from zip(python_bases[:1], repeat(label))
        # The names in torch's code are not collected, so all attributes of its objects count.
        is_torch_object = not isinstance(value, Tensor) and any(get_package_name(b.__module__) == "torch" for b in python_bases)
        slots = [name for base in python_bases for name, slot in vars(base).items() if type(slot) is MemberDescriptorType]
        yield from self.watch_attributes(value, slots, f"{cls.__name__}.{{}}")
        if cls.__dictoffset__:
            names = vars(value).keys() - UNUSED_MODULE_ATTRIBUTES | self.names if is_torch_object else self.names
            yield from self.watch_dict_of(value, f"{cls.__name__}.", names)

    def watch_keys(self, namespace: Mapping[str, Any], prefix: str, names: Collection[str], owner: Any) -> list[Reference]:
        keys = [key for key in list(namespace) if key in names]
        self.items += [(namespace, key, f"{prefix}{key}") for key in keys]
        self.locations.update((id(owner), key) for key in keys if owner is not None)
        return [(namespace[key], f"{prefix}{key}") for key in keys]

    def watch_dict_of(self, owner: Any, prefix: str, names: Collection[str]) -> list[Reference]:
        """Watches the attributes of an instance, a class or a function."""
        namespace = vars(owner)
        if isinstance(owner, Tensor):
            self.watch_absent_names(namespace)
        else:
            (self.sized if namespace else self.empty).append((namespace, f"{prefix}__dict__"))
        return self.watch_keys(namespace, prefix, namespace if self.all_attributes else names, owner)

    def watch_globals(self, namespace: dict[str, Any], prefix: str, names: Collection[str]) -> list[Reference]:
        if get_package_name(namespace.get("__name__")) in ("builtins", "torch", "decentralised_ppo", "math"):
            references = self.watch_keys(namespace, prefix, names, owner=None)
            return [(value, label) for value, label in references if not is_library_function(value)]
        self.watch_absent_names(namespace)
        return self.watch_keys(namespace, prefix, names, owner=namespace)

    def watch_absent_names(self, namespace: dict[str, Any]) -> None:
        """Imports and torch.compile add to modules and to tensors, so only the additions that the code names count."""
        self.open_namespaces.append(namespace)
        self.absent_names.append(self.code.script_names - namespace.keys())

    def watch_attributes(self, owner: Any, names: Collection[str], label_format: str) -> Iterator[Reference]:
        for name in names:
            try:
                value = getattr(owner, name, MISSING)
            except ValueError:  # a variable of an enclosing function that has no value yet
                continue
            label = label_format.replace("{}", name)
            self.attributes.append((owner, name, label))
            self.locations.add((id(owner), name))
            yield value, label

    def watch_collection(self, container: Any, label: str, *views: Iterable[Any]) -> Iterator[Reference]:
        if not isinstance(container, (tuple, frozenset)):
            (self.sized if len(container) else self.empty).append((container, label))
            self.collections += [(view, label) for view in views if len(container)]
            self.locations.add((id(container), None))
        if len(container) > MAX_OBJECT_COUNT:
            self.obstacle = f"it can read `{label}`, which has more than {MAX_OBJECT_COUNT:,} elements"
        else:
            yield from zip(list(chain.from_iterable(views)), repeat(label))

    # ---------------------------------------------------- Comparing -----------------------------------------------------

    def read_layout(self) -> list[Any]:
        tensors = self.tensor_column
        return [*map(len, self.sized_column), *map(Tensor.data_ptr, tensors), *map(attrgetter("shape"), tensors)]

    def read_values(self) -> Iterator[Any]:
        items = map(getitem, *self.item_columns)
        attributes = map(getattr, self.attribute_columns[0], self.attribute_columns[1], repeat(MISSING))
        return chain(items, attributes, *self.collection_column)

    def find_change(self) -> str | None:
        """Returns the label of a value that differs from the snapshot, or None if none does."""
        if not all(map(set.isdisjoint, self.absent_names, self.open_namespaces)):
            return min(chain.from_iterable(map(set.intersection, self.absent_names, self.open_namespaces)))
        if any(self.empty_column):
            return next(label for container, label in self.empty if container)
        if (layout := self.read_layout()) != self.expected_layout:
            labels = [label for _, label in (*self.sized, *self.tensors, *self.tensors)]
            return next(label for label, *pair in zip(labels, layout, self.expected_layout) if pair[0] != pair[1])
        try:
            if all(map(is_, self.read_values(), self.expected_values)):
                return None if self.torch_state.check() else "torch's global settings"
            values = list(self.read_values())
        except KeyError, ValueError:
            return "a deleted variable"
        labels = [label for *_, label in (*self.items, *self.attributes)]
        labels += [label for view, label in self.collections for _ in view]
        for label, actual, expected in zip(labels, values, self.expected_values):
            if not is_same_value(actual, expected):
                return label
        self.expected_values = values  # numbers were replaced by equal ones
        return self.find_change()

    # A function may replace its parameters' gradients. A replay then overwrites the gradients that the recording made.

    def read_gradients(self) -> list[Tensor | None]:
        return list(map(attrgetter("grad"), self.parameters))

    def count_gradient_references(self) -> list[int]:
        storage_counts = map(torch._C._storage_Use_Count, map(attrgetter("_cdata"), self.gradient_storages))
        return [*map(sys.getrefcount, self.existing_gradients), *storage_counts]

    def refresh_gradients(self) -> None:
        self.gradients = self.read_gradients()
        self.existing_gradients = [gradient for gradient in self.gradients if gradient is not None and not gradient.is_sparse]
        self.gradient_storages = list(map(Tensor.untyped_storage, self.existing_gradients))
        self.gradient_reference_counts = self.count_gradient_references()

    def find_gradient_change(self) -> str | None:
        """Like `find_change`. A gradient that the script holds on to counts too, since a replay would overwrite it."""
        is_held = any(map(gt, self.count_gradient_references(), self.gradient_reference_counts))
        return "Parameter.grad" if is_held or not all(map(is_, self.read_gradients(), self.gradients)) else None

    def restore_gradients(self) -> None:
        for parameter, gradient in zip(self.parameters, self.gradients):
            parameter.grad = gradient
