"""Loading attributes by name: a network's `state_dict`, and the `attributes` of a checkpoint that has no object graph."""

from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from decentralised_ppo.storage.migrations import migrate_keys
from decentralised_ppo.training.checkpointing.nodes import SCALAR_TYPES


def load_module(module: nn.Module, state: Mapping[str, Any]) -> None:
    module.load_state_dict(migrate_keys(state, module.state_dict()))


def _is_saved_by_name(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple, deque)):
        return not hasattr(value, "_fields") and not any(isinstance(x, (nn.Module, nn.Parameter)) for x in tree_leaves(value))
    types = (*SCALAR_TYPES, Tensor, np.ndarray, np.generic, torch.Generator, np.random.Generator)
    return isinstance(value, types) or hasattr(value, "load_state_dict")


def _load_attribute(owner: Any, name: str, saved: Any, device: torch.device) -> None:
    value = getattr(owner, name, None)
    if isinstance(value, nn.Module):
        load_module(value, saved)
    elif isinstance(value, torch.optim.Optimizer):
        value.load_state_dict({"state": saved, "param_groups": value.state_dict()["param_groups"]})
    elif isinstance(value, torch.Generator):
        value.set_state(saved)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = saved
    elif isinstance(value, Tensor) and isinstance(saved, Tensor) and value.shape == saved.shape:
        value.detach().copy_(saved)
    elif isinstance(saved, OrderedDict):
        raise ValueError(f"{type(owner).__name__}.{name} is a module in the checkpoint, and not in the script")
    else:
        saved = tree_map_only(Tensor, lambda tensor: tensor.to(device), saved)
        if value is not None and hasattr(value, "load_state_dict"):
            value.load_state_dict(saved)
        elif isinstance(value, dict) and isinstance(saved, dict):  # a defaultdict stays one
            value.clear()
            value.update(saved)
        else:
            setattr(owner, name, saved)


def load_attributes(owners: Sequence[Any], saved: Mapping[str, Any], checkpoint: dict[str, Any], device: torch.device) -> None:
    """Load `saved`, which holds the attributes of all `owners`. Raise ValueError for a missing or an unknown name."""
    names, rules = {name for owner in owners for name in vars(owner)}, checkpoint["attributes"]
    saved = migrate_keys(saved, names)
    if (unknown := [name for name in saved if name not in names]) and not rules["may_be_created"]:
        raise ValueError(f"the script has no {type(owners[0]).__name__}.{unknown[0]}")
    for owner in owners:
        for name in [*vars(owner), *unknown]:
            if name in saved:
                _load_attribute(owner, name, saved[name], device)
            elif _is_saved_by_name(getattr(owner, name)) and name not in rules["unsaved"]:
                raise ValueError(f"the checkpoint has no {type(owner).__name__}.{name}")
