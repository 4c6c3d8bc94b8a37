"""A CPU's counterpart of a CUDA graph: the operations of one call, each with the memory that it reads and writes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

from decentralised_ppo.errors import get_first_line
from decentralised_ppo.graphs.check import is_inside_graph, suspend_tracing
from decentralised_ppo.graphs.cpu_program import Operation, build_program
from decentralised_ppo.graphs.graph import FlatFunction, RecordingError
from decentralised_ppo.graphs.operation_tracer import OperationTracer, aten

ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


def make_alias(tensor: Tensor) -> Tensor:
    """Returns a view of the same memory, of which autograd knows nothing."""
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def view_storage(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def compiled_call(*calls: Callable[[], None]) -> None:
    """Runs code that torch cannot see. It may read any tensor, but write only to those made since the recording began."""
    if isinstance(recording := _get_current_dispatch_mode(), Recording):
        recording.steps += calls
    with suspend_tracing() if is_inside_graph() else nullcontext():
        for call in calls:
            call()


class Recording(OperationTracer):
    def __init__(self) -> None:
        super().__init__(CpuBackend.device, undoable=True)
        self.steps: list[Operation | Callable[[], None]] = []
        self.allocated_storages: list[Tensor] = []

    def add_operation(self, operation: Any, arguments: dict[str, Any], new_tensors: list[Tensor]) -> None:
        super().add_operation(operation, arguments, new_tensors)
        self.allocated_storages += map(view_storage, new_tensors)
        # A view needs no replay, since it goes on showing the same memory.
        changes_values = operation._schema.is_mutable and torch.Tag.inplace_view not in operation.tags
        if changes_values or (new_tensors and operation.overloadpacket not in ALLOCATIONS):
            aliased_arguments = tree_map_only(Tensor, make_alias, arguments)
            self.steps.append(Operation(operation, aliased_arguments, list(map(make_alias, new_tensors))))


class CpuBackend:
    device = torch.device("cpu")
    max_bytes: float = 2**24  # a recording keeps every result; past this the arithmetic outweighs the Python

    def warm_up(self) -> AbstractContextManager[None]:
        return nullcontext()

    def record(self, function: FlatFunction, inputs: Sequence[Tensor]) -> tuple[FlatFunction, list[Tensor]]:
        """Runs the function, undoes its writes and replays it. The replay must leave the same bits."""
        static_inputs = [tensor.clone() for tensor in inputs]
        with Recording() as recording:
            static_outputs = function(static_inputs)
        outputs = [output.clone() for output in static_outputs]
        if recording.obstacle:
            raise RecordingError(recording.obstacle, outputs)

        overwritten = [view_storage(tensor) for tensor, _ in recording.overwritten]
        storages = [*overwritten, *recording.allocated_storages]
        expected_contents = [storage.clone() for storage in storages]
        recording.undo_writes()
        with torch.inference_mode():
            for storage in recording.allocated_storages:
                storage.zero_()
        try:
            program = build_program(
                recording.steps, list(map(make_alias, static_inputs)), list(map(make_alias, static_outputs))
            )
            is_exact = all(map(torch.equal, [*program(inputs), *overwritten], [*outputs, *expected_contents]))
        except Exception as error:
            raise RecordingError(f"torch cannot replay it ({get_first_line(error)})", outputs) from error
        finally:
            with torch.inference_mode():
                for storage, content in zip(storages, expected_contents):
                    storage.copy_(content)
        if not is_exact:
            raise RecordingError("a replay gives other values", outputs)

        def replay(tensors: Sequence[Tensor], _: Any = storages) -> list[Tensor]:  # native code holds addresses in `storages`
            return program(tensors)

        return replay, outputs
