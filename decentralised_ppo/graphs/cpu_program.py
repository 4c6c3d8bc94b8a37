"""Turning a recording into calls of torch's own interpreter, which runs an operation in a quarter of Python's time.

It also holds no GIL, so agents on separate threads do not wait for each other. Every result goes to the memory that it had when
it was recorded.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decentralised_ppo.graphs.operation_tracer import aten

COPIES = {aten.clone.default, aten._to_copy.default}
MEMORY_FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d]  # as numbered
SET_BY_OUT = {"dtype", "layout", "device", "pin_memory"}


class Operation(NamedTuple):
    operation: Any
    arguments: dict[str, Any]  # by name, less those left at their defaults
    results: list[Tensor]  # empty for an operation in place


@cache
def find_out_variant(operation: Any) -> Any:
    """The same operation, in the form that writes its results into given tensors, if torch has one."""
    signature = [(entry.name, str(entry.type)) for entry in operation._schema.arguments]
    for name in operation.overloadpacket.overloads():
        variant = getattr(operation.overloadpacket, name)
        outs = [entry for entry in variant._schema.arguments if entry.is_out]
        other_arguments = [(entry.name, str(entry.type)) for entry in variant._schema.arguments if not entry.is_out]
        is_match = other_arguments in (signature, [entry for entry in signature if entry[0] not in SET_BY_OUT])
        if is_match and len(outs) == len(operation._schema.returns) and all(str(entry.type) == "Tensor" for entry in outs):
            return variant
    return None


class Segment:
    """Operations that follow one another with no compiled call between them, as one graph."""

    def __init__(self) -> None:
        from decentralised_ppo.graphs.cpu_elementwise import Assembler  # Numba is slow to import

        self.graph: Any = torch._C.Graph()
        self.assembler = Assembler()

    def add_node(self, name: str, inputs: Sequence[Any], types: Sequence[Any]) -> Any:
        node = self.graph.insertNode(self.graph.create(name, list(inputs), len(types)))
        for output, kind in zip(node.outputs(), types):
            output.setType(kind)
        return node

    def add_value(self, argument: Any, kind: Any) -> Any:
        if isinstance(argument, torch._C.Value):
            return argument
        if isinstance(argument, (list, tuple)):
            kind = kind.getElementType() if isinstance(kind, torch._C.OptionalType) else kind
            return self.add_node("prim::ListConstruct", [self.add_value(entry, None) for entry in argument], [kind]).output()
        return self.graph.insertConstant(
            MEMORY_FORMATS.index(argument) if isinstance(argument, torch.memory_format) else argument
        )

    def add_call(self, operation: Any, arguments: dict[str, Any]) -> list[Any]:
        schema, inputs = operation._schema, []
        for entry in schema.arguments:
            argument = arguments.get(entry.name, entry.default_value)
            if str(entry.type) == "Tensor" and isinstance(argument, (int, float)):  # as in x * 2
                operand = next(x for x in arguments.values() if isinstance(x, Tensor))
                dtype = torch.result_type(operand, argument)
                argument = torch.tensor(argument, dtype=torch.float32 if dtype == torch.bfloat16 else dtype)
            inputs.append(self.add_value(argument, entry.type))
        return list(self.add_node(schema.name, inputs, [entry.type for entry in schema.returns]).outputs())

    def add_copy(self, target: Tensor, source: Any) -> None:
        self.add_call(aten.copy_.default, {"self": target, "src": source})

    def add_pending_instructions(self) -> None:
        if self.assembler.instructions:
            self.add_call(torch.ops.decentralised_ppo.run_instructions.default, self.assembler.flush_instructions())

    def add_operation(self, operation: Any, arguments: dict[str, Any], results: list[Tensor]) -> None:
        if self.assembler.add_operation(operation, arguments, results):
            return
        self.add_pending_instructions()
        if not results:
            self.add_call(operation, arguments)
        elif operation in COPIES:
            self.add_copy(results[0], arguments["self"])
        elif len(results) == len(operation._schema.returns) and (variant := find_out_variant(operation)):
            outs = [entry.name for entry in variant._schema.arguments if entry.is_out]
            self.add_call(variant, arguments | dict(zip(outs, results)))
        else:
            values = self.add_call(operation, arguments)
            if isinstance(values[0].type(), torch._C.ListType):
                values = list(self.add_node("prim::ListUnpack", values, [torch._C.TensorType.get()] * len(results)).outputs())
            if "output_mask" in arguments:  # a gradient that nobody asked for is not among the results
                values = [value for value, is_requested in zip(values, arguments["output_mask"]) if is_requested]
            for result, value in zip(results, values, strict=True):
                self.add_copy(result, value)

    def build_function(self, outputs: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        """A function that runs the graph, and returns copies of these tensors."""
        self.add_pending_instructions()
        copies = [self.add_call(aten.clone.default, {"self": output})[0] for output in outputs]
        self.graph.registerOutput(self.add_value(copies, torch._C.ListType.ofTensors()))
        return torch._C._create_function_from_graph("replay", self.graph)


def build_program(
    steps: Sequence[Operation | Callable[[], None]], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """A function that copies its tensors into `inputs`, repeats the steps, and returns copies of `outputs`."""
    segments = [segment := Segment()]
    calls: list[Callable[..., Any]] = []
    for tensor in inputs:
        segment.add_copy(tensor, segment.graph.addInput().setType(torch._C.TensorType.get()))
    for step in steps:
        if isinstance(step, Operation):
            segment.add_operation(*step)
        elif calls and not any(segment.graph.nodes()) and not segment.assembler.instructions:
            calls.append(step)
        else:
            calls += [segment.build_function([]), step]
            segments.append(segment := Segment())
    first_call, *later_calls = *calls, segment.build_function(outputs)

    def replay(tensors: Sequence[Tensor], _: Any = segments) -> list[Tensor]:  # their assemblers own the instructions
        # The interpreter's optimiser would take the tensors for constants, whose values never change.
        was_optimising = torch._C._get_graph_executor_optimize(False)
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                results = first_call(*tensors)
                for call in later_calls:
                    results = call()
        finally:
            torch._C._set_graph_executor_optimize(was_optimising)
        return results

    return replay
