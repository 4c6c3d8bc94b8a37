"""Whether calling a module runs anything but the `forward` of its class."""

from torch import nn
from torch.nn.modules import module as torch_module


def has_global_forward_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` has a forward or backward hook or pre-hook, its own or a global one."""
    return has_global_forward_hooks() or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
