"""How each type of object is read as a node of the object graph, and how its references are written back.

A node's `children` are keyed by path segment: `.name` for an attribute or a variable, `[0]` or `['key']` for an item, and
`<name>` for any other reference, such as `<class>`.
"""

import copyreg
import inspect
import io
import numbers
import re
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    GenericAlias,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from decentralised_ppo.common.module_keys import PACKAGE_KEYS
from decentralised_ppo.graphs.code_tracer import is_in_module
from decentralised_ppo.graphs.object_kinds import is_python_class
from decentralised_ppo.training.checkpointing.frames import get_live_variables
from decentralised_ppo.training.checkpointing.names import NameResolver
from decentralised_ppo.training.flags import RunArgs
from decentralised_ppo.training.learner import Learner

PACKAGE = "decentralised_ppo"
SCALAR_TYPES = (bool, int, float, str, type(None))  # stored directly in the JSON
VALUE_TYPES = (numbers.Number, np.generic, np.dtype, str, bytes, range, PurePath, re.Pattern, Enum, torch.device, torch.dtype)
CODE_TYPES = (FunctionType, MethodType, ModuleType, type)
CONTAINER_TYPES = (list, tuple, deque, set, frozenset, dict, OrderedDict, defaultdict)
# Instances of the classes in these modules hold no training state: they are output, synchronisation or type annotations.
RESOURCE_MODULES = ["_csv", "_thread", "concurrent", "logging", "matplotlib", "multiprocessing", "socket", "subprocess"]
RESOURCE_MODULES += ["tensorboardX", "threading", "tqdm", "typing", "wandb"]
RESOURCE_MODULES += ["torch._dynamo", "torch.cuda.streams", "torch.profiler", "torch.utils.tensorboard"]


class Node(NamedTuple):
    kind: str
    children: dict[str, Any]
    data: Any = None  # a tensor, or JSON


class UnsupportedObjectError(Exception):
    """An object's state cannot be read."""


def is_machinery(value_type: type) -> bool:
    """Return whether `value_type` is one of the package's services, such as `Hardware`, `Games` or a graph wrapper."""
    modules = [cls.__module__ for cls in value_type.__mro__]
    is_service = any(is_in_module(name, PACKAGE) and not is_in_module(name, f"{PACKAGE}.baselines") for name in modules)
    return is_service and not issubclass(value_type, (Learner, RunArgs, tuple, nn.Module))


def is_external(value: Any) -> bool:
    """Return whether `value` belongs to the process, so that a resumed run uses the one that it constructed."""
    if isinstance(value, GeneratorType):
        return value.__qualname__.startswith("Run.")
    is_file = isinstance(value, io.IOBase) and not isinstance(value, (io.StringIO, io.BytesIO))
    is_resource = is_file or isinstance(value, GenericAlias) or is_in_module(type(value).__module__, *RESOURCE_MODULES)
    return is_resource or is_machinery(type(value))


def is_code(value: Any) -> bool:
    """Return whether `value` is a definition or a service. Any state that it refers to is in nodes of its own."""
    return isinstance(value, CODE_TYPES) or is_external(value)


def is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(is_constant, value))
    is_builtin = isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, (ModuleType, type, type(None)))
    return value is None or isinstance(value, VALUE_TYPES) or is_builtin or is_code(value)


def has_state_dict(value: Any) -> bool:
    """Return whether `value` defines its state with `state_dict`. The attributes of torch's own classes suffice."""
    is_torch = isinstance(value, (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler))
    return not is_torch and hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def get_native_base(cls: type) -> type:
    """Return the first class in the MRO that is implemented in C."""
    return next(base for base in cls.__mro__ if not is_python_class(base))


def _prefix_names(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {f".{name}": value for name, value in variables.items()}


def _list_slots(cls: type) -> dict[str, Any]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _list_unsaved_attributes(value: Any) -> Collection[str]:
    """Return the attributes that the package saves in another way, or derives from the hardware."""
    if isinstance(value, nn.Module):
        return PACKAGE_KEYS
    if isinstance(value, Learner):
        return ("step", "act_on_threads")
    # A replay buffer has a file of its own. Attributes that a subclass adds to it are saved here.
    bases: list[Any] = [cls for cls in type(value).__mro__ if is_in_module(cls.__module__, PACKAGE) and "restore" in vars(cls)]
    return [name for cls in bases for name in cls.__static_attributes__]


def _read_attributes(value: Any) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in _list_slots(type(value)).items():
        with suppress(AttributeError):  # the slot is empty
            attributes[name] = slot.__get__(value)
    for name in _list_unsaved_attributes(value):
        attributes.pop(name, None)
    return _prefix_names(attributes)


def _read_items(container: Any, base: Any) -> dict[str, Any]:
    if issubclass(base, dict):
        items = {"<default_factory>": container.default_factory} if base is defaultdict else {}
        for index, (key, item) in enumerate(base.items(container)):
            # Other keys are matched by index, since a parameter or a hook's id differs between processes.
            items |= {f"['{key}']": item} if type(key) is str else {f"<key {index}>": key, f"<value {index}>": item}
        return items
    elements = list(base.__iter__(container))
    if base in (set, frozenset):
        if not all(type(element) in SCALAR_TYPES for element in elements):
            return {"<members>": tuple(elements)}  # their order differs between processes, so they have no paths
        elements.sort(key=repr)
    return {f"[{index}]": element for index, element in enumerate(elements)}


def list_elements(children: dict[str, Any]) -> list[Any]:
    """Return the elements of a sequence or a set."""
    return [*children.get("<members>", ()), *(child for key, child in children.items() if key.startswith("["))]


def _write_items(container: Any, base: Any, children: dict[str, Any]) -> None:
    items: Any = list_elements(children)
    if issubclass(base, dict):
        items = [
            (child, children[key.replace("key", "value")]) if key.startswith("<") else (key[2:-2], child)
            for key, child in children.items()
            if key.startswith(("[", "<key "))
        ]
    if base is defaultdict:
        container.default_factory = children["<default_factory>"]
    base.clear(container)
    if issubclass(base, dict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def _write_attribute(owner: Any, kind: str, name: str, *value: Any) -> None:
    """Set the attribute to `value`, or delete it if no value is given, without calling a custom `__setattr__`."""
    if kind == "frame":
        if value:  # Python cannot delete a variable through `f_locals`
            owner.f_locals[name] = value[0]
    elif kind == "tensor" and name in vars(torch._C.TensorBase):
        setattr(owner, name, value[0] if value else None)
    elif kind in ("class", "cell", "function"):
        setattr(owner, name, *value) if value else delattr(owner, name)
    elif slot := _list_slots(type(owner)).get(name):
        slot.__set__(owner, *value) if value else slot.__delete__(owner)
    else:
        namespace = owner if kind == "globals" else vars(owner)
        namespace.__setitem__(name, *value) if value else namespace.pop(name)


def write_children(value: Any, kind: str, current: dict[str, Any], children: dict[str, Any]) -> None:
    """Change the mutable object `value`, whose children are `current`, so that they are `children`."""
    changed = [key for key, child in children.items() if key not in current or current[key] is not child]
    if kind == "object":
        if "<class>" in changed and type(value) is not children["<class>"]:
            object.__setattr__(value, "__class__", children["<class>"])
        base = get_native_base(type(value))
        if base in CONTAINER_TYPES and base not in (tuple, frozenset) and (changed or list(current) != list(children)):
            _write_items(value, base, children)
    for key in [*changed, *(key for key in current if key not in children)]:
        if key.startswith("."):
            _write_attribute(value, kind, key[1:], *([children[key]] if key in children else []))


class NodeReader:
    """Reads objects as nodes. It reads the classes and globals of the user's modules, and refers to other code by name."""

    def __init__(self, names: NameResolver, source_paths: Iterable[Path], saves_gradients: bool) -> None:
        self.names, self.saves_gradients = names, saves_gradients
        self.source_paths = {path.resolve() for path in source_paths}
        self.is_user_file: dict[Any, bool] = {None: False}

    def is_user_module(self, namespace: Mapping[str, Any]) -> bool:
        if (file := namespace.get("__file__")) not in self.is_user_file:
            self.is_user_file[file] = Path(str(file)).resolve() in self.source_paths
        return namespace is self.names.script_globals or self.is_user_file[file]

    def get_class_globals(self, cls: type) -> dict[str, Any]:
        if cls.__module__ == self.names.script_globals.get("__name__"):
            return self.names.script_globals
        return getattr(sys.modules.get(cls.__module__), "__dict__", {})

    def read_node(self, value: Any) -> Node:
        while is_machinery(type(value)) and callable(value) and hasattr(value, "function"):
            value = value.function  # a graph wrapper, which depends on the hardware and gives the same results
        if isinstance(value, CODE_TYPES):
            return self.read_code(value)
        if is_external(value):
            return Node("external", {})
        if isinstance(value, FrameType):
            return Node("frame", _prefix_names(get_live_variables(value)))
        if isinstance(value, CellType):
            with suppress(ValueError):  # the cell is empty
                return Node("cell", {".cell_contents": value.cell_contents})
            return Node("cell", {})
        if type(value) is dict and "__builtins__" in value and self.is_user_module(value):
            variables = {name: each for name, each in value.items() if not name.startswith("__")}
            children = _prefix_names(variables) | self.find_wrapped_functions(value)
            return Node("globals", children, self.names.get_module_name(value["__name__"]))
        return self.read_data(value)

    def read_code(self, value: Any) -> Node:
        if isinstance(value, MethodType):
            return Node("method", {"<function>": value.__func__, "<self>": value.__self__})
        name = self.names.find_name(value)
        if isinstance(value, ModuleType):
            return Node("name", {"<globals>": vars(value)} if self.is_user_module(vars(value)) else {}, name)
        if isinstance(value, FunctionType):
            return self.read_function(value, name)
        if not self.is_user_module(namespace := self.get_class_globals(value)) or issubclass(value, Enum):
            return Node("name", {}, name)
        attributes = {
            key: each
            for key, each in vars(value).items()
            if not key.startswith(("__", "_abc_")) and (self.is_user_function(each) or not hasattr(type(each), "__get__"))
        }
        children = {f"<base {index}>": base for index, base in enumerate(value.__bases__)} | {"<globals>": namespace}
        return Node("class", _prefix_names(attributes) | self.find_wrapped_functions(vars(value)) | children, name)

    def find_wrapped_functions(self, namespace: Mapping[str, Any]) -> dict[str, Any]:
        """Return the user's functions behind decorators, whose default arguments and closures can hold state."""
        wrapper_types: tuple[type, ...] = (FunctionType, staticmethod, classmethod)
        wrappers: dict[str, Any] = {key: each for key, each in namespace.items() if isinstance(each, wrapper_types)}
        functions = {f"<function {key}>": inspect.unwrap(each) for key, each in wrappers.items() if not key.startswith("__")}
        return {key: function for key, function in functions.items() if self.is_user_function(function)}

    def is_user_function(self, value: Any) -> bool:
        return isinstance(value, FunctionType) and self.is_user_module(value.__globals__)

    def read_function(self, function: FunctionType, name: list[str] | None) -> Node:
        is_user_function = self.is_user_function(function)
        if (name and not is_user_function) or is_in_module(function.__globals__.get("__name__", ""), "torch._dynamo"):
            return Node("name", {}, name)
        if is_in_module(function.__globals__.get("__name__", ""), PACKAGE) and not is_user_function:
            return Node("name", {})
        defaults = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        children: dict[str, Any] = {f"<cell {key}>": cell for key, cell in cells}
        children |= _prefix_names(defaults | vars(function)) | ({"<globals>": function.__globals__} if is_user_function else {})
        return Node("function", children, {"name": name, "code": None if name else self.names.find_code(function)})

    def read_data(self, value: Any) -> Node:
        cls: Any = type(value)
        if isinstance(value, Tensor):
            return self.read_tensor(value)
        if isinstance(value, torch.Generator):
            return Node("generator", {"<device>": value.device}, value.get_state())
        if cls is torch.device:
            return Node("device", {}, str(value))
        if cls is bytes:
            return Node("bytes", {}, torch.from_numpy(np.frombuffer(value, np.uint8).copy()))
        if cls is np.ndarray and not value.dtype.hasobject:
            return self.read_array(value)
        if cls is weakref.ref:
            return Node("weakref", {"<target>": value(), "<callback>": value.__callback__})
        base = get_native_base(cls)
        is_reducible = cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__
        if base not in (*CONTAINER_TYPES, SimpleNamespace) and (is_reducible or base is not object):
            return self.read_reduced(value)
        children = {"<class>": cls} | (_read_items(value, base) if base in CONTAINER_TYPES else {}) | _read_attributes(value)
        if has_state_dict(value):
            children["<state_dict>"] = (value.state_dict(),)
        return Node("object", children, value.maxlen if base is deque else None)

    def read_tensor(self, tensor: Tensor) -> Node:
        names = ["requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"] + ["grad"] * self.saves_gradients
        attributes = {name: each for name in names if tensor.is_leaf and (each := getattr(tensor, name)) is not None}
        children = {"<class>": type(tensor)} | _prefix_names(attributes) | _read_attributes(tensor)
        return Node("tensor", children, tensor.detach().as_subclass(Tensor))

    def read_array(self, array: np.ndarray) -> Node:
        """Read a view as its position in its base, so that it stays a view, and any other array as its bytes."""
        children, layout = {"<dtype>": (array.dtype,)}, {"shape": array.shape, "offset": 0, "strides": None}
        base: Any = array.base
        if isinstance(base, (np.ndarray, Tensor)) and (memory := np.asarray(base)).flags.c_contiguous:
            layout |= {"offset": array.ctypes.data - memory.ctypes.data, "strides": array.strides}
            return Node("array", children | {"<base>": base}, layout)
        return Node("array", children | {"<bytes>": array.tobytes()}, layout)

    def read_reduced(self, value: Any) -> Node:
        """Read an object that has state outside its attributes, through the pickle protocol."""
        try:
            reducer: Any = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise UnsupportedObjectError from error
        if isinstance(reduced, str):
            return Node("name", {}, self.names.find_name(value, reduced))
        if isinstance(value, BuiltinFunctionType) and (name := self.names.find_name(value)):
            return Node("name", {}, name)
        function, arguments, state, elements, items = (*reduced, None, None, None)[:5]
        parts = (function, arguments, state, tuple(elements or ()), tuple(items or ()))
        attributes = _read_attributes(value) if self.is_user_module(self.get_class_globals(type(value))) else {}
        return Node("reduced", {"<reduced>": parts} | attributes)
