"""Replaying a function's operations without its Python, for as long as the check shows that the results are the same."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from decentralised_ppo.graphs.check import CheckedFunction, is_inside_graph, set_thread_state
from decentralised_ppo.graphs.operation_tracer import OperationTracer, get_address
from decentralised_ppo.graphs.trees import flatten_tree, is_replayable, unflatten_tree

MAX_MISMATCHES = 4  # calls in a row with other shapes that run as written, before those shapes are recorded

type FlatFunction = Callable[[Sequence[Tensor]], list[Tensor]]


class RecordingError(Exception):
    """A back end cannot replay a function. `outputs` are the call's results, or None if the call has had no effect."""

    def __init__(self, reason: str, outputs: list[Tensor] | None = None) -> None:
        super().__init__(reason)
        self.outputs = outputs


class Backend(Protocol):
    device: torch.device
    max_bytes: float  # of the tensors that one call allocates; a larger function runs as written

    def warm_up(self) -> AbstractContextManager[None]:
        """The context of a call as written, in which a library may initialise what a recording needs."""

    def record(self, function: FlatFunction, inputs: Sequence[Tensor]) -> tuple[FlatFunction, list[Tensor]]:
        """Has the effect of one call. Returns a function that replays it on other inputs, and the call's outputs."""


class Graph(CheckedFunction):
    """A function that is checked, then recorded, and then replayed until a Python value that it can read changes."""

    def __init__(self, function: Callable[..., Any], backend: Backend, on_fallback: Callable[[str], None]) -> None:
        super().__init__(function, backend.device, on_fallback)
        self.backend = backend
        self.replay: FlatFunction | None = None
        self.input_structure: Any = None
        self.output_structure: Any = None
        self.mismatch_count = 0

    def __call__(self, *inputs: Any) -> Any:
        if not self.is_enabled or is_inside_graph():
            return self.function(*inputs)
        if sys.gettrace() or torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
            self.on_fallback("a debugger or a torch mode, such as torch.set_default_device, must see each operation")
            return self.function(*inputs)
        tensors: list[Tensor] = []
        structure = flatten_tree(inputs, tensors)
        self.mismatch_count = self.mismatch_count + 1 if self.guard and structure != self.input_structure else 0
        if self.mismatch_count > MAX_MISMATCHES:
            self.invalidate("the shapes or the Python values of its arguments keep changing")
        elif self.mismatch_count:
            return self.function(*inputs)
        self.verify_guard()
        if self.guard and self.guard.find_gradient_change():
            self.invalidate("the script replaces its gradients, or keeps them from one call to the next")
        if not self.guard:
            self.replay, self.input_structure = None, structure
            return self.check_call(inputs, tensors) if self.is_enabled else self.function(*inputs)
        if self.replay is None:
            return self.record_call(inputs, tensors)
        self.optimised_call_count += 1
        return unflatten_tree(self.output_structure, iter(self.replay(tensors)))

    def check_call(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        if not is_replayable(self.input_structure):
            self.disable("its arguments are not all constants and tensors that need no gradient")
            return self.function(*inputs)
        operations, outputs = OperationTracer(self.device), list[Tensor]()
        tensors = [tensor.to(self.device) for tensor in tensors]
        with self.backend.warm_up():
            result = self.run_checked(unflatten_tree(self.input_structure, iter(tensors)), operations)
        self.output_structure = flatten_tree(result, outputs)
        # A replay works on copies of its inputs, and returns copies of its outputs.
        if operations.allocated_bytes > self.backend.max_bytes:
            self.disable(None)
        elif self.guard and not is_replayable(self.output_structure):
            self.disable("its results are not all constants and tensors that need no gradient")
        elif self.guard and not operations.written_addresses.isdisjoint(map(get_address, [*tensors, *outputs])):
            self.disable("it changes an argument in place, or returns a stored tensor that it changes in place")
        return result

    def record_call(self, inputs: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        def call_with_tensors(input_tensors: Sequence[Tensor]) -> list[Tensor]:
            output_tensors: list[Tensor] = []
            # The backward pass runs on this thread, as in the check, which created its cuBLAS and cuDNN handles.
            with set_thread_state(is_recording=True), torch.autograd.set_multithreading_enabled(False):
                result = self.function(*unflatten_tree(self.input_structure, iter(input_tensors)))
            self.output_structure = flatten_tree(result, output_tensors)
            return output_tensors

        assert self.guard
        try:
            self.replay, outputs = self.backend.record(call_with_tensors, tensors)
            self.guard.refresh_gradients()
        except RecordingError as error:
            if error.outputs is None:
                self.guard.restore_gradients()
            self.disable(str(error))
            if error.outputs is None:
                return self.function(*inputs)
            outputs = error.outputs
        return unflatten_tree(self.output_structure, iter(outputs))
