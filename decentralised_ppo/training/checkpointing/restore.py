"""Applying a serialised object graph to the objects that a resumed run has constructed."""

import json
import random
import sys
import weakref
from collections import deque
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decentralised_ppo.training.checkpointing.graph import MUTABLE_KINDS, Entry, ObjectGraph
from decentralised_ppo.training.checkpointing.nodes import (
    CONTAINER_TYPES,
    get_native_base,
    is_code,
    is_constant,
    list_elements,
    write_children,
)
from decentralised_ppo.training.flags import RunArgs

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.BitGenerator)  # restored in place, as libraries share them
MODULE_ATTRIBUTES = {f".{name}" for name in vars(nn.Module())}  # these depend on torch's version
FRAMES_PER_NODE = 6

Record = dict[str, Any]  # a node, as `ObjectGraph.serialise` wrote it


class GraphRestorer:
    """Restores a graph once. It raises ValueError if the checkpoint does not fit the script.

    A constant is a number, a string or the like that the run never reassigned. With `restores_constants` it gets its saved
    value. Otherwise, as after an edit of the script or a change of hardware, it keeps the value that was just constructed.
    """

    def __init__(
        self, graph: ObjectGraph, saved: dict[str, Any], saved_device: str, device: torch.device, restores_constants: bool
    ) -> None:
        self.graph, self.names, self.restores_constants = graph, graph.reader.names, restores_constants
        self.records: list[Record] = json.loads(saved["nodes"])
        self.tensors, self.saved_device, self.device = saved["tensors"], saved_device, device
        self.unsaved_keys = saved.get("unsaved", ())  # attributes that the script has gained since, as a migration lists them
        self.targets = [self.find_target(record) for record in self.records]
        self.restored: dict[int, Any] = {}
        self.storages: dict[int, torch.UntypedStorage] = {}  # by the address of the loaded storage, so that views stay views

    def find_target(self, record: Record) -> Entry | None:
        """Return the constructed object that has the record's origin and kind, if there is one."""
        if "origin" not in record:
            return None
        root, *keys = record["origin"]
        entry = self.graph.initial.get(id(self.graph.roots.get(root)))
        for key in keys:
            entry = entry and self.graph.initial.get(id(entry.node.children.get(key)))
        return entry if entry and record["kind"] in (entry.node.kind, "external") else None

    def restore(self) -> None:
        for index, (record, target) in enumerate(zip(self.records, self.targets)):
            if target and record["kind"] == "tensor" and "<data>" not in record.get("changed", ()):
                self.copy_tensor(self.tensors[index], target)
            is_stateful = record["kind"] in ("tensor", "array", "generator") or "changed" in record
            if "origin" in record and not target and is_stateful and record["kind"] != "reduced":
                raise ValueError(f"the script has no {''.join(record['origin'])} like the checkpoint's")
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + FRAMES_PER_NODE * len(self.records))  # the graph may be one long chain
        try:
            for index, target in enumerate(self.targets):
                if target and (target.node.kind in MUTABLE_KINDS or not is_constant(target.value)):
                    self.resolve([index])
        finally:
            sys.setrecursionlimit(limit)

    def resolve(self, reference: Any) -> Any:
        """Return the restored value of a scalar, or of `[node index]`."""
        if not isinstance(reference, list):
            return reference
        (index,) = reference
        if index not in self.restored:
            record, target = self.records[index], self.targets[index]
            value = getattr(self, f"restore_{record['kind']}")(index, record, target)
            if index not in self.restored:  # else a cycle through an immutable object has already restored it
                self.restored[index] = value
                if record["kind"] in MUTABLE_KINDS:
                    self.restore_children(value, record, target)
        return self.restored[index]

    def restore_children(self, value: Any, record: Record, target: Entry | None) -> None:
        children = self.merge_children(record, target)
        write_children(value, record["kind"], target.node.children if target else {}, children)
        if "<state_dict>" in children:
            value.load_state_dict(*children["<state_dict>"])

    def merge_children(self, record: Record, target: Entry | None) -> dict[str, Any]:
        """Return the record's children, merged with those that the script constructed."""
        if not target:
            return {key: self.resolve(reference) for key, reference in record["children"].items()}
        constructed, changed, children = target.node.children, set(record.get("changed", ())), {}
        keeps_constants = not self.restores_constants or isinstance(target.value, RunArgs)
        for key, reference in record["children"].items():
            if key in changed and key not in constructed and key not in record.get("created", ()):
                raise ValueError(f"the script has no {''.join(target.list_path())}{key}")
            if key in changed:
                children[key] = self.resolve(reference)
            elif key not in constructed:
                continue  # an edit removed a constant; `restore` has checked that it held no state
            elif is_constant(constructed[key]) and (keeps_constants or is_code(constructed[key])):
                children[key] = constructed[key]
            elif keeps_constants and not (isinstance(reference, list) and self.targets[reference[0]]):
                raise ValueError(f"the checkpoint has no {''.join(target.list_path())}{key} like the script's")
            else:
                children[key] = self.resolve(reference)
        for key, child in constructed.items():
            if key not in children and key not in changed:
                if not self.may_be_added(target, key, child):
                    raise ValueError(f"the checkpoint has no {''.join(target.list_path())}{key}")
                children[key] = child
        return children

    def may_be_added(self, owner: Entry, key: str, child: Any) -> bool:
        """Return whether a child that the checkpoint lacks is a definition, a flag, or a new default of a library."""
        if is_code(child) or isinstance(owner.value, RunArgs) or key in self.unsaved_keys:
            return True
        reader = self.graph.reader
        if reader.is_user_module(reader.get_class_globals(type(owner.value))) and key not in MODULE_ATTRIBUTES:
            return False
        return is_constant(child) or (type(child) in CONTAINER_TYPES and not child)

    def get_device(self, saved_type: str) -> torch.device:
        """After a move between a CPU and a GPU, everything moves. Otherwise what was on the CPU stays there."""
        return torch.device("cpu") if saved_type == "cpu" and self.saved_device == self.device.type else self.device

    def copy_tensor(self, saved: Tensor, target: Entry) -> None:
        tensor = target.node.data
        if tensor.shape != saved.shape:
            raise ValueError(f"{''.join(target.list_path())} has shape {list(tensor.shape)}, not {list(saved.shape)}")
        layouts = [(x.stride(), x.storage_offset(), x.dtype, x.untyped_storage().nbytes()) for x in (saved, tensor)]
        if layouts[0] == layouts[1]:
            self.storages[saved.untyped_storage().data_ptr()] = tensor.untyped_storage().copy_(saved.untyped_storage())
        else:
            with torch.inference_mode():
                tensor.copy_(saved)

    def restore_tensor(self, index: int, record: Record, target: Entry | None) -> Tensor:
        if target and "<data>" not in record.get("changed", ()):
            return target.value
        saved, device = self.tensors[index], self.get_device(record["device"])
        if saved.layout != torch.strided or not saved.numel():
            tensor = saved.to(device)
        else:
            if (address := saved.untyped_storage().data_ptr()) not in self.storages:
                self.storages[address] = torch.UntypedStorage(saved.untyped_storage().nbytes(), device=device)
                self.storages[address].copy_(saved.untyped_storage())
            storage = self.storages[address]
            tensor = saved.new_empty(0, device=storage.device).set_(
                storage, saved.storage_offset(), saved.shape, saved.stride()
            )
        if not target:
            return Tensor._make_subclass(self.resolve(record["children"]["<class>"]), tensor)
        target.value.data = tensor
        return target.value

    def restore_array(self, index: int, record: Record, target: Entry | None) -> np.ndarray:
        children, layout = record["children"], record["data"]
        memory = np.asarray(self.resolve(children["<base>"])) if "<base>" in children else None
        buffer = bytearray(self.resolve(children["<bytes>"])) if memory is None else memory
        (dtype,) = self.resolve(children["<dtype>"])
        array = np.ndarray(layout["shape"], dtype, buffer, layout["offset"], layout["strides"])
        if not target:
            return array
        if array.shape != target.value.shape:
            raise ValueError(f"{''.join(target.list_path())} has shape {list(target.value.shape)}, not {list(array.shape)}")
        if target.value.flags.writeable:
            target.value[...] = array
        return target.value

    def restore_generator(self, index: int, record: Record, target: Entry | None) -> torch.Generator:
        device_name = self.records[record["children"]["<device>"][0]]["data"]
        return (target.value if target else torch.Generator(device_name)).set_state(self.tensors[index])

    def restore_object(self, index: int, record: Record, target: Entry | None) -> Any:
        cls = type(target.value) if target else self.resolve(record["children"]["<class>"])
        base: Any = get_native_base(cls)
        if base in (tuple, frozenset):
            elements = list_elements(self.merge_children(record, target))
            if target and list(map(id, elements)) == list(map(id, list_elements(target.node.children))):
                return target.value
            return base.__new__(cls, elements)
        if target:
            return target.value
        value = base.__new__(cls)
        if base is deque:
            deque.__init__(value, (), record.get("data"))
        return value

    def restore_reduced(self, index: int, record: Record, target: Entry | None) -> Any:
        function, arguments, state, elements, items = self.resolve(record["children"]["<reduced>"])
        if index in self.restored:
            return self.restored[index]
        value: Any = target.value if target and isinstance(target.value, GENERATOR_TYPES) else function(*arguments)
        self.restored[index] = value
        if state is not None and hasattr(value, "__setstate__"):
            value.__setstate__(state)
        elif state is not None:
            for attributes in filter(None, state if isinstance(state, tuple) else [state]):
                for name, attribute in attributes.items():
                    object.__setattr__(value, name, attribute)
        for element in elements:
            value.append(element)
        for key, item in items:
            value[key] = item
        write_children(value, "reduced", {}, self.merge_children(record, None))
        return value

    def restore_function(self, index: int, record: Record, target: Entry | None) -> Any:
        if target:
            return target.value
        if name := record["data"]["name"]:
            return self.names.resolve_name(*name)
        if not record["data"]["code"]:
            return self.restore_external(index, record, target)
        module_name, qualified_name, code_index = record["data"]["code"]
        code = self.names.list_code(module_name, qualified_name)[code_index]
        cells = tuple(self.resolve(record["children"][f"<cell {name}>"]) for name in code.co_freevars)
        return FunctionType(code, self.names.get_globals(module_name), closure=cells)

    def restore_method(self, index: int, record: Record, target: Entry | None) -> Any:
        return target.value if target else MethodType(*self.merge_children(record, None).values())

    def restore_weakref(self, index: int, record: Record, target: Entry | None) -> Any:
        referent, callback = self.merge_children(record, None).values()
        return weakref.ref(set() if referent is None else referent, callback)  # the set dies at once, as the referent had

    def restore_name(self, index: int, record: Record, target: Entry | None) -> Any:
        if record.get("data") and not (target and record["kind"] == "class"):
            self.restored[index] = self.names.resolve_name(*record["data"])
            self.restore_children(self.restored[index], record, None)  # a module or class of the user's that is imported late
            return self.restored[index]
        return self.restore_external(index, record, target)

    restore_class = restore_name

    def restore_external(self, index: int, record: Record, target: Entry | None) -> Any:
        if not target:
            raise ValueError(f"the script has no {''.join(record['origin'])} like the checkpoint's")
        return target.value

    restore_frame = restore_external

    def restore_globals(self, index: int, record: Record, target: Entry | None) -> dict[str, Any]:
        return target.value if target else self.names.get_globals(record["data"])

    def restore_cell(self, index: int, record: Record, target: Entry | None) -> CellType:
        return target.value if target else CellType()

    def restore_device(self, index: int, record: Record, target: Entry | None) -> torch.device:
        return self.get_device(torch.device(record["data"]).type)

    def restore_bytes(self, index: int, record: Record, target: Entry | None) -> bytes:
        return self.tensors[index].numpy().tobytes()
