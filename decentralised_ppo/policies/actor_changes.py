"""How an actor in training differs from a new one, apart from its weights. Evaluation can only build a new one."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from decentralised_ppo.common.hooks import has_global_forward_hooks
from decentralised_ppo.common.module_keys import PACKAGE_KEYS

SCALAR_TYPES = (type(None), bool, int, float, str)
CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)  # these may call a submodule that is added later
BOOKKEEPING_KEYS = {*vars(nn.Module()), *PACKAGE_KEYS}
MISSING = object()


class UnreproducibleActorError(Exception):
    """An actor runs code that a new one would not."""


def _get_attributes(module: nn.Module) -> dict[str, Any]:
    """The plain attributes, and the buffers that `state_dict` leaves out."""
    attributes = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING_KEYS}
    return attributes | {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def _get_code(value: Any) -> Any:
    """What identifies a callable. Two lambdas from one expression have the same code object."""
    value = getattr(value, "func", value)  # a `partial`
    return getattr(value, "__code__", value if hasattr(value, "__name__") else type(value))


def _is_equal(actual: Any, expected: Any) -> bool:
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return actual.dtype == expected.dtype and torch.equal(actual.cpu(), expected.cpu())
    if type(actual) is not type(expected):
        return False
    if isinstance(actual, (list, tuple)):
        return len(actual) == len(expected) and all(map(_is_equal, actual, expected))
    if isinstance(actual, dict):
        return _is_equal(list(actual.items()), list(expected.items()))
    if callable(actual):
        return _get_code(actual) == _get_code(expected)
    return actual == expected if isinstance(actual, SCALAR_TYPES) else True  # the probe's outputs check other objects


def _list_hooks(module: nn.Module) -> list[list[Any]]:
    return [list(map(_get_code, hooks.values())) for hooks in (module._forward_pre_hooks, module._forward_hooks)]


def _compare_modules(name: str, actual: nn.Module, expected: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields each changed attribute's dotted name and value. Raises `UnreproducibleActorError` for a change of code."""
    label = name.rstrip(".")
    # Each parametrisation makes a class of its own, so types are compared by name.
    if (type(actual).__module__, type(actual).__qualname__) != (type(expected).__module__, type(expected).__qualname__):
        raise UnreproducibleActorError(f"{label} is a {type(actual).__name__}, not a {type(expected).__name__}")
    if _list_hooks(actual) != _list_hooks(expected):
        raise UnreproducibleActorError(f"the forward hooks of {label} were changed")
    if isinstance(actual, CONTAINER_TYPES) and list(actual._modules) != list(expected._modules):
        raise UnreproducibleActorError(f"the layers of {label} were changed")
    expected_values = _get_attributes(expected) | expected._modules
    for key, value in (_get_attributes(actual) | actual._modules).items():
        expected_value = expected_values.get(key, MISSING)
        if isinstance(value, nn.Module) and isinstance(expected_value, nn.Module):
            yield from _compare_modules(f"{name}{key}.", value, expected_value)
        elif isinstance(value, nn.Module) and not hasattr(expected, key):
            continue  # a new submodule, such as the head of an auxiliary loss, which `forward` does not name
        elif not _is_equal(value, expected_value):
            if callable(value) or callable(expected_value):
                raise UnreproducibleActorError(f"{name}{key} was replaced")
            if isinstance(value, Tensor) and value.shape == getattr(expected_value, "shape", None):
                yield f"{name}{key}", value.detach().cpu().clone()
            else:
                yield f"{name}{key}", value if type(value) in SCALAR_TYPES else MISSING


def describe_changes(actor: nn.Module, new_actor: nn.Module) -> dict[str, Any]:
    """A probe's record of how `actor` differs from `new_actor`, which was just built by the same code.

    unreproducible: a change that no script can rebuild, in words, or None.
    changed_attributes: the dotted names of the other changes.
    attribute_values: the values of those that `restore_attributes` can set, which are scalars and tensors of unchanged shape.
    """
    try:
        if has_global_forward_hooks():
            raise UnreproducibleActorError("a global forward hook was registered")
        changes = dict(_compare_modules("actor.", actor, new_actor))
    except UnreproducibleActorError as error:
        return {"unreproducible": str(error)}
    values = {name: value for name, value in changes.items() if value is not MISSING}
    return {"unreproducible": None, "changed_attributes": list(changes), "attribute_values": values}


def restore_attributes(actor: nn.Module, probe: Mapping[str, Any]) -> None:
    for name, value in probe.get("attribute_values", {}).items():
        _, *path, key = name.split(".")
        setattr(actor.get_submodule(".".join(path)), key, copy.deepcopy(value))
