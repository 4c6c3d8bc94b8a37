"""Torch's optimizers without their imports of TorchDynamo, which take longer than all the rest of a run's start."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.optim import Adam, Optimizer, RMSprop


def set_grad_mode(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an optimizer's `step` as torch does, less its two calls of `torch._dynamo.graph_break`."""

    @wraps(step)
    def run_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            return step(optimizer, *args, **kwargs)

    return run_step


@cache
def remove_dynamo_wrappers() -> None:
    """The wrappers only tell torch.compile where to split a graph, so no result depends on them."""
    for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
        setattr(Optimizer, name, inspect.unwrap(getattr(Optimizer, name)))
    for optimizer_class in (Adam, RMSprop):
        optimizer_class.step = set_grad_mode(inspect.unwrap(optimizer_class.step))  # type: ignore[method-assign]
        optimizer_class.__new__(optimizer_class)._patch_step_function()  # restores the hooks of existing optimizers
