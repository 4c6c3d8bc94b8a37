"""Separating the tensors in a function's arguments or results from their structure. torch's pytree is too slow for acting."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def flatten_tree(tree: Any, tensors: list[Tensor]) -> Any:
    """Appends the tensors in nested lists, tuples and dicts to `tensors`, and returns the structure that is left."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return Tensor, tree.shape, tree.dtype, tree.requires_grad
    if isinstance(tree, (list, tuple)):
        return type(tree), [flatten_tree(child, tensors) for child in tree]
    if type(tree) is dict:
        return dict, [flatten_tree(child, tensors) for child in tree.values()], list(tree)
    return None, tree, type(tree)


def unflatten_tree(structure: Any, tensors: Iterator[Tensor]) -> Any:
    kind = structure[0]
    if kind is None:
        return structure[1]
    if kind is Tensor:
        return next(tensors)
    children = [unflatten_tree(child, tensors) for child in structure[1]]
    if kind is dict:
        return dict(zip(structure[2], children))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)


def is_replayable(structure: Any) -> bool:
    """Whether `structure` holds only constants, and tensors that need no gradient."""
    if structure[0] is None:
        return isinstance(structure[1], (bool, int, float, str, type(None)))
    return not structure[3] if structure[0] is Tensor else all(map(is_replayable, structure[1]))
