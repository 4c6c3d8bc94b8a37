"""Save and restore what an environment keeps across episodes, such as a curriculum's counter.

The tracker walks the environment, its own objects and classes, and its modules' globals. Each attribute or item is a slot.
The walk after the first reset is the baseline, which a new instance reproduces, so only the slots that differ are saved.
Objects are never constructed. Those of the baseline are updated in place, and others are left to `reset`.
"""

import enum
import hashlib
import itertools
import os
import pickle
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch

from decentralised_ppo.games.adapters.env_wrapper import EnvWrapper
from decentralised_ppo.games.adapters.value_encoding import (
    MUTABLE_TYPES,
    compute_checksum,
    copy_in_place,
    decode_data,
    encode_data,
    get_package,
)

type Address = tuple[str, str | int | None]  # an object's name and a key in it; None stands for its whole contents
type Slot = tuple[str, bytes]  # a kind, and the encoded value
type Changes = dict[Address, tuple[int, Slot | None]]  # with the checksum of the baseline's slot; None if it is deleted

SCALAR, DATA, TENSOR, REFERENCE, OPAQUE = "scalar", "data", "tensor", "reference", "opaque"  # an opaque one is only compared
ENV_NAME = "env"
MAX_SLOT_BYTES = 2**22
API_PACKAGES = {"gymnasium", "pettingzoo", "supersuit", "types", "argparse"}  # wrappers, spaces and namespaces
# The objects of these packages hold resources or identifiers, and so differ between instances that behave alike.
RESOURCE_PACKAGES = {"_io", "_thread", "concurrent", "logging", "multiprocessing", "pathlib", "socket", "subprocess"}
RESOURCE_PACKAGES |= {"tempfile", "threading", "Box2D", "matplotlib", "mujoco", "pygame", "pyglet", "pymunk"}
RESOURCE_NAME_PATTERN = re.compile(r"(?<![a-z])(pid|pgid|port|fd)s?[^a-z]*$", re.IGNORECASE)


def has_plain_keys(mapping: Mapping[Any, Any]) -> bool:
    return all(type(key) in (str, int) for key in mapping)


def list_children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items() if has_plain_keys(value) else enumerate(value.values())
    if isinstance(value, (list, tuple, deque)):
        return enumerate(value)
    if isinstance(value, FunctionType):
        return [*enumerate(value.__closure__ or ()), *vars(value).items()]
    if isinstance(value, CellType):
        return [] if value == CellType() else [("cell_contents", value.cell_contents)]
    attributes = vars(value) if isinstance(value, (type, ModuleType)) else object.__getstate__(value)
    parts: Any = attributes if isinstance(attributes, tuple) else [attributes]  # a tuple if the class has __slots__
    return [(key, child) for part in parts for key, child in (part or {}).items() if not key.startswith(("__", "_abc_"))]


def set_child(parent: Any, key: Any, value: Any) -> None:
    if isinstance(parent, dict):
        parent[key if has_plain_keys(parent) else list(parent)[key]] = value
    elif isinstance(parent, (list, deque)):
        parent[key] = value
    else:
        (setattr if isinstance(parent, type) else object.__setattr__)(parent, key, value)


def encode_contents(value: Any) -> Slot | None:
    """Return None unless `value` is plain data."""
    is_tensor = isinstance(value, torch.Tensor) and value.is_cpu and value.dtype != torch.bfloat16 and not value.is_sparse
    data = encode_data(value.numpy(force=True) if is_tensor else value)
    if data and len(data) > MAX_SLOT_BYTES:
        return OPAQUE, hashlib.sha256(data).digest()
    return (TENSOR if is_tensor else DATA, data) if data else None


def compute_slot_checksum(slot: Slot | None) -> int:
    return zlib.crc32(slot[1]) if slot else 0


class AttributeTracker:
    """Construct it just after the environment's first reset. `module_names` are the user's own modules."""

    def __init__(self, wrapper: EnvWrapper, module_names: Iterable[str]) -> None:
        classes = [base for layer in wrapper.list_layers() for base in type(layer).__mro__]
        classes = [base for base in classes if get_package(base) not in {*API_PACKAGES, *sys.stdlib_module_names}]
        names = sorted({*module_names, *(base.__module__ for base in classes)} & sys.modules.keys() - {"__main__"})
        self.packages = {name.partition(".")[0] for name in names}
        self.global_roots = {f"<{name}>": sys.modules[name] for name in names} | {"<classes>": classes}
        self.env = wrapper.env
        self.baseline_objects: dict[str, Any] = {}  # by name; holding them keeps their ids unique
        self.baseline_names: dict[int, str] = {}
        self.baseline, objects = self.walk_objects()
        self.baseline_objects = objects
        self.baseline_names = {id(value): name for name, value in objects.items()}

    def walk_objects(self) -> tuple[dict[Address, Slot], dict[str, Any]]:
        """Return every slot, and every object by name. The globals come first, so that what they reach is named after them."""
        slots: dict[Address, Slot] = {}
        objects: dict[str, Any] = {}
        names: dict[int, str] = {}
        queue: deque[tuple[str, Any, Slot | None]] = deque()

        def add_object(name: str, value: Any, contents: Slot | None) -> Slot:
            name = names[id(value)] = self.baseline_names.get(id(value), name)
            objects[name] = value
            queue.append((name, value, contents))
            return REFERENCE, name.encode()

        def encode_child(name: str, value: Any) -> Slot:
            if value is None or type(value) in (bool, int, float, str):
                return SCALAR, pickle.dumps(value)
            if id(value) in names:
                return REFERENCE, names[id(value)].encode()
            is_new = bool(self.baseline_names) and id(value) not in self.baseline_names
            contents = None if callable(value) else encode_contents(value)
            if contents and (is_new or not isinstance(value, MUTABLE_TYPES)):
                return contents
            return add_object(name + "*" * is_new, value, contents)

        for roots in (self.global_roots, {ENV_NAME: self.env}):
            for name, root in roots.items():
                add_object(name, root, None)
            while queue:
                name, value, contents = queue.popleft()
                if contents or not self.is_traversed(value, name):
                    slots[name, None] = contents or (OPAQUE, self.describe_opaque(value))
                    continue
                slots[name, None] = OPAQUE, type(value).__qualname__.encode()
                for key, child in list_children(value):
                    if not isinstance(child, ModuleType):
                        slots[name, key] = encode_child(f"{name}.{key}", child)
        return slots, objects

    def is_traversed(self, value: Any, name: str) -> bool:
        if isinstance(value, (dict, list, tuple, deque, CellType)) or name in self.global_roots:
            return True
        if isinstance(value, (type, FunctionType)):
            return get_package(value) in self.packages
        package = get_package(type(value))
        return (package in self.packages or package in API_PACKAGES) and not isinstance(value, enum.Enum)

    def describe_opaque(self, value: Any) -> bytes:
        """Return bytes that are equal for two objects in the same state, as far as that can be seen."""
        type_name = type(value).__qualname__.encode()
        if get_package(type(value)) in RESOURCE_PACKAGES:
            return type_name
        if callable(value):
            return str(getattr(value, "__qualname__", type_name)).encode()
        if isinstance(value, (itertools.count, enum.Enum)):
            return repr(value).encode()
        checksum = compute_checksum(value)
        if not checksum and isinstance(value, Iterator) and id(value) in self.baseline_names:
            return os.urandom(8)  # a generator that outlives a reset has a position that cannot be read
        return checksum or type_name

    def find_changes(self) -> Changes:
        slots, baseline = self.walk_objects()[0], self.baseline
        return {
            address: (compute_slot_checksum(baseline.get(address)), slots.get(address))
            for address in baseline | slots
            if slots.get(address) != baseline.get(address)
        }

    def has_global_changes(self) -> bool:
        """Whether a module's global, a class attribute or anything that they reach differs from the baseline."""
        return any(not name.startswith(ENV_NAME) for name, _ in self.find_changes())

    def load_changes(self, changes: Changes) -> bool:
        """Set every slot that can be set, and return whether all then match those of the instance that made `changes`."""
        expected = self.baseline | {address: slot for address, (_, slot) in changes.items()}
        skipped = {address for address, change in changes.items() if self.is_instance_specific(address, *change)}
        slots, objects = self.walk_objects()
        objects |= self.baseline_objects
        for address, slot in expected.items():
            if slot and slot[0] != OPAQUE and slot != slots.get(address) and address not in skipped:
                with suppress(LookupError, TypeError, AttributeError, ValueError, RuntimeError, pickle.UnpicklingError):
                    self.set_slot(objects[address[0]], address[1], slot)
                    if slot[0] != REFERENCE:
                        skipped.add(address)  # equal data may have other bytes, as a set in another order does
        slots = self.walk_objects()[0]
        return all(slots.get(address) == expected.get(address) for address in (slots.keys() | expected.keys()) - skipped)

    def is_instance_specific(self, address: Address, baseline_checksum: int, slot: Slot | None) -> bool:
        """Whether a slot holds a value such as a process id, a port or a time, which another instance must not be given."""
        if RESOURCE_NAME_PATTERN.search(f"{address[0]}.{'' if address[1] is None else address[1]}"):
            return True
        return bool(slot and slot[0] == SCALAR) and baseline_checksum != compute_slot_checksum(self.baseline.get(address))

    def set_slot(self, parent: Any, key: Any, slot: Slot) -> None:
        kind, data = slot
        value = self.baseline_objects[data.decode()] if kind == REFERENCE else decode_data(data)
        value = torch.from_numpy(value) if kind == TENSOR else value
        if key is None:
            copy_in_place(parent, value)
        else:
            set_child(parent, key, value)
