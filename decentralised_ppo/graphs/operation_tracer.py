"""Following the tensor operations of a call, to find those that a replay cannot repeat and the memory that they touch."""

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decentralised_ppo.graphs.code_tracer import use_profile_function

aten = torch.ops.aten
UNREPEATABLE_TAGS = {
    torch.Tag.data_dependent_output: "it reads a tensor's value, as .item() and `if tensor` do",
    torch.Tag.dynamic_output_shape: "it makes a tensor whose shape depends on values",
    torch.Tag.nondeterministic_seeded: "it draws random numbers",
}
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd  # built from other operations; in inference mode these arrive whole


def get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class OperationTracer(TorchDispatchMode):
    """Runs each operation as usual. It never raises: an operation that cannot be replayed on `device` sets `obstacle`.

    With `undoable`, it keeps the previous values of the tensors that existed before the call and that the call overwrites.
    """

    def __init__(self, device: torch.device, undoable: bool = False) -> None:
        super().__init__()
        self.device, self.undoable = device, undoable
        self.obstacle: str | None = None
        self.allocated_addresses: set[int] = set()
        self.allocated_bytes = 0
        self.read_addresses: set[int] = set()  # this and the next hold only memory that existed before the call
        self.written_addresses: set[int] = set()
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # each tensor with its previous values

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper would import TorchDynamo; the end of this file has the same effect without it

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with use_profile_function(None):
            return self.run_operation(operation, args, kwargs or {})

    def run_operation(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.obstacle or operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), COMPOSITE):
            with self:
                return operation._op_dk(COMPOSITE, *args, **kwargs)
        schema = operation._schema
        arguments = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        inputs = list_tensors([args, kwargs])
        if obstacle := self.find_obstacle(operation, inputs):
            self.obstacle = obstacle
            return operation(*args, **kwargs)

        written_names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
        written_names += ["running_mean", "running_var"]  # batch norm does not declare that it changes these
        for tensor in list_tensors([arguments[name] for name in written_names if name in arguments]):
            # All empty tensors have the same address, and writing to one changes nothing.
            if tensor.numel() and (address := get_address(tensor)) not in self.allocated_addresses:
                self.written_addresses.add(address)
                self.overwritten += [(tensor, tensor.clone())] if self.undoable else []
        result = operation(*args, **kwargs)
        input_addresses = set(map(get_address, inputs))
        self.read_addresses |= input_addresses - self.allocated_addresses
        outputs = list_tensors(result)
        if any(tensor.layout != torch.strided for tensor in outputs):
            self.obstacle = "it makes a sparse tensor"
        else:
            self.add_operation(
                operation, arguments, [tensor for tensor in outputs if get_address(tensor) not in input_addresses]
            )
        return result

    def find_obstacle(self, operation: Any, inputs: list[Tensor]) -> str | None:
        if operation is aten.lift_fresh.default:  # the data may come from tensors, which torch reads without an operation
            return "it makes a tensor from Python data, as torch.tensor(...) does"
        if not all(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided for tensor in inputs):
            return "it uses a sparse tensor or a subclass of Tensor"
        for tensor in inputs:
            # A GPU's kernel takes a scalar on the host by value, which is right only for one that the call has just made.
            is_new_scalar = not tensor.dim() and get_address(tensor) in self.allocated_addresses
            if tensor.device.type != self.device.type and tensor.numel() and not is_new_scalar:
                return f"it uses a tensor on {tensor.device.type}, and the run's device is {self.device.type}"
        if operation is aten.index.Tensor and all(index.dtype == torch.long for index in inputs[1:]):  # not a mask
            return None
        return next((UNREPEATABLE_TAGS[tag] for tag in operation.tags if tag in UNREPEATABLE_TAGS), None)

    def add_operation(self, operation: Any, arguments: dict[str, Any], new_tensors: list[Tensor]) -> None:
        self.allocated_addresses.update(map(get_address, new_tensors))
        self.allocated_bytes += sum(tensor.nbytes for tensor in new_tensors)

    def undo_writes(self) -> None:
        with torch.inference_mode():
            for tensor, previous_values in reversed(self.overwritten):
                tensor.data.copy_(previous_values)  # .data leaves the version counter, which autograd checks, as it is


# Inside a script's own torch.compile, the tracer and all that it calls run uncompiled.
set_code_exec_strategy(OperationTracer.__torch_dispatch__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
