"""The graph of objects that a script can reach, and its serialised form.

The graph is traversed once before training. An object that existed then is identified by its path at that time, its origin. A
resumed run has constructed an object with the same origin, and restores that one in place. Objects without an origin are
constructed again. Each node also records which of its references have changed since the start.
"""

import json
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decentralised_ppo.errors import Stop
from decentralised_ppo.training.checkpointing.frames import is_reassigned
from decentralised_ppo.training.checkpointing.nodes import (
    SCALAR_TYPES,
    Node,
    NodeReader,
    UnsupportedObjectError,
    has_state_dict,
    is_constant,
    write_children,
)

MUTABLE_KINDS = ("object", "tensor", "globals", "frame", "class", "function", "cell")
UNSUPPORTED_ADVICE = (
    "keep its state in numbers, tensors, containers or objects, or in a class with state_dict and load_state_dict"
)


class Entry(NamedTuple):
    value: Any
    node: Node
    parent: Entry | None
    key: str

    def list_path(self) -> list[str]:
        path, entry = [], self
        while entry.parent:
            path.append(entry.key)
            entry = entry.parent
        return [entry.key, *reversed(path)]

    def is_under_state_dict(self) -> bool:
        entry = self.parent
        while entry and not has_state_dict(entry.value):
            entry = entry.parent
        return entry is not None


def get_layout(tensor: Tensor) -> tuple[Any, ...]:
    """Return what changes if `tensor.data` is assigned."""
    return (tensor.data_ptr(), tensor.shape, tensor.dtype) if tensor.layout == torch.strided else (object(),)


def is_same_value(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in SCALAR_TYPES and first == second)


class ObjectGraph:
    """The objects reachable from `roots`, less those in `excluded`, which a resumed run keeps as it constructed them."""

    def __init__(self, reader: NodeReader, roots: dict[str, Any], excluded: Collection[Any] = ()) -> None:
        self.reader, self.roots, self.excluded = reader, roots, {id(value): value for value in excluded}
        self.initial = self.traverse(is_initial=True)

    def read_entry(self, value: Any, parent: Entry | None, key: str, is_excluded: bool = False) -> Entry:
        entry = Entry(value, Node("external", {}), parent, key)
        try:
            return entry if is_excluded else entry._replace(node=self.reader.read_node(value))
        except UnsupportedObjectError:
            return entry if entry.is_under_state_dict() else entry._replace(node=Node("unsupported", {}))

    def traverse(self, is_initial: bool = False) -> dict[int, Entry]:
        """Return each object's entry by `id`. Each root is traversed breadth first, in order, so paths are reproducible."""
        entries = {id(value): self.read_entry(value, None, name) for name, value in self.roots.items()}
        for root in list(entries.values()):
            pending = deque([root])
            while pending:
                parent = pending.popleft()
                for key, child in parent.node.children.items():
                    if type(child) in SCALAR_TYPES or id(child) in entries or (is_initial and key == "<members>"):
                        continue
                    entries[id(child)] = self.read_entry(child, parent, key, id(child) in self.excluded and not is_initial)
                    pending.append(entries[id(child)])
        return entries

    def find_obstacle(self, entry: Entry) -> str | None:
        """Return advice if a resumed run could not reproduce this object, else None."""
        kind, _, data = entry.node
        if kind == "unsupported":
            return UNSUPPORTED_ADVICE
        if id(entry.value) in self.initial:
            return None
        is_anonymous = (kind in ("name", "class") and not data) or (kind == "function" and not any(data.values()))
        if kind == "external" or is_anonymous:
            return "create it before the loop over updates, and keep it in an attribute or a variable"
        code = getattr(entry.value, "__code__", None) if kind == "function" else None
        for frame in self.roots.values():
            if isinstance(frame, FrameType) and code and code in frame.f_code.co_consts:
                for name in code.co_freevars:  # a restored closure cannot share a variable with a running function
                    if id(entry.node.children[f"<cell {name}>"]) not in self.initial and is_reassigned(frame, name):
                        return f"pass it the variable {name} as a default argument, or create it before the loop over updates"
        return None

    def serialise(self) -> dict[str, Any]:
        """Return the graph in types that `torch.load(weights_only=True)` accepts. Raise `Stop` if that is impossible."""
        entries = self.traverse()
        indices = {identity: index for index, identity in enumerate(entries)}
        records, tensors = [], {}
        for index, (identity, entry) in enumerate(entries.items()):
            if advice := self.find_obstacle(entry):
                path, type_name = "".join(entry.list_path()), type(entry.value).__name__
                raise Stop(f"{path} holds a {type_name} object, which a checkpoint cannot restore; {advice}")
            kind, children, data = entry.node
            references = {key: each if type(each) in SCALAR_TYPES else [indices[id(each)]] for key, each in children.items()}
            record: dict[str, Any] = {"kind": kind, "children": references}
            if isinstance(data, Tensor):
                tensors[index] = data
                record["device"] = data.device.type
            elif data is not None:
                record["data"] = data
            initial = self.initial.get(identity)
            # A tuple of constants has no origin, since Python may use one object for several equal tuples.
            if initial and not (isinstance(entry.value, (tuple, frozenset)) and is_constant(entry.value)):
                before = {} if kind == "external" else initial.node.children
                changed = [key for key in children if key not in before or not is_same_value(children[key], before[key])]
                changed += [key for key in before if key not in children]
                changed += ["<data>"] * (kind == "tensor" and get_layout(data) != get_layout(initial.node.data))
                created = [key for key in children if key not in before]
                record |= {"origin": initial.list_path()} | ({"changed": changed, "created": created} if changed else {})
            records.append(record)
        return {"nodes": json.dumps(records, separators=(",", ":")), "tensors": tensors}

    @contextmanager
    def undo_assignments(self, learner: Any) -> Iterator[None]:
        """Undo the body's assignments to reachable objects, other than to `learner`, and its writes to global tensors."""
        entries = [entry for entry in self.traverse().values() if entry.node.kind in MUTABLE_KINDS]
        tensors = [entry for entry in entries if entry.node.kind == "tensor" and entry.node.data.layout == torch.strided]
        copies = [(each.node.data, each.node.data.clone()) for each in tensors if self.is_global(each)]
        yield
        for entry in entries:
            if entry.value is not learner:
                write_children(entry.value, entry.node.kind, self.reader.read_node(entry.value).children, entry.node.children)
        for tensor, original in copies:
            if not torch.equal(tensor, original):
                with torch.inference_mode():
                    tensor.copy_(original)

    @staticmethod
    def is_global(entry: Entry | None) -> bool:
        while entry and entry.node.kind not in ("globals", "class"):
            entry = entry.parent
        return entry is not None
