"""Translating a recording's small elementwise operations into the instructions of `cpu_instructions`.

An expression is a tensor, a number, or a tuple of an opcode and its operands. Booleans are computed as 0.0 and 1.0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentralised_ppo.graphs.cpu_instructions import INSTRUCTION_LENGTH, Opcode
from decentralised_ppo.graphs.operation_tracer import aten

MAX_ELEMENT_COUNT = 8192  # on a larger tensor, dispatch is a small part of an operation's time
GATHERS = {torch.float32: Opcode.GATHER_FLOAT, torch.bool: Opcode.GATHER_BOOL}
SCATTERS = {torch.float32: Opcode.SCATTER_FLOAT, torch.bool: Opcode.SCATTER_BOOL}

type Expression = Any
type Assignment = tuple[Tensor, Expression]


def translate_clamp(self: Tensor, min: Expression = None, max: Expression = None) -> Expression:
    raised = self if min is None else (Opcode.MAXIMUM, self, min)
    return raised if max is None else (Opcode.MINIMUM, raised, max)


# Each takes an operator's arguments by name, and returns its expression, or None for arguments that it does not cover.
TRANSLATIONS: dict[str, Callable[..., Expression]] = {
    "add": lambda self, other, alpha=1: (Opcode.ADD, self, other) if alpha == 1 else None,
    "sub": lambda self, other, alpha=1: (Opcode.SUBTRACT, self, other) if alpha == 1 else None,
    "rsub": lambda self, other, alpha=1: (Opcode.SUBTRACT, other, self) if alpha == 1 else None,
    "mul": lambda self, other: (Opcode.MULTIPLY, self, other),
    "div": lambda self, other, rounding_mode=None: None if rounding_mode else (Opcode.DIVIDE, self, other),
    "neg": lambda self: (Opcode.MULTIPLY, self, -1),
    "reciprocal": lambda self: (Opcode.DIVIDE, 1, self),
    "pow": lambda self, exponent: {1: self, 2: (Opcode.MULTIPLY, self, self)}.get(exponent),
    "maximum": lambda self, other: (Opcode.MAXIMUM, self, other),
    "minimum": lambda self, other: (Opcode.MINIMUM, self, other),
    "clamp": translate_clamp,
    "relu": lambda self: (Opcode.MAXIMUM, self, 0),
    "lt": lambda self, other: (Opcode.LESS, self, other),
    "gt": lambda self, other: (Opcode.LESS, other, self),
    "le": lambda self, other: (Opcode.LESS_EQUAL, self, other),
    "ge": lambda self, other: (Opcode.LESS_EQUAL, other, self),
    "eq": lambda self, other: (Opcode.EQUAL, self, other),
    "bitwise_not": lambda self: (Opcode.EQUAL, self, 0),
    "logical_and": lambda self, other: (Opcode.WHERE, self, (Opcode.WHERE, other, 1, 0), 0),
    "where": lambda condition, self, other: (Opcode.WHERE, condition, self, other),
    "masked_fill": lambda self, mask, value: (Opcode.WHERE, mask, value, self),
    "copy": lambda src, **_: src,
    "scalar_tensor": lambda s, **_: s,
    **dict.fromkeys(["clone", "_to_copy"], lambda self, **_: self),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], lambda **_: 0),
    "ones_like": lambda **_: 1,
}


def list_assignments(operation: Any, arguments: dict[str, Any], results: list[Tensor]) -> list[Assignment]:
    """Returns assignments with the operation's effect. There are none, or an expression is None, if it has no translation."""
    name = operation._schema.name.removeprefix("aten::").removesuffix("_")
    if name in TRANSLATIONS and "out" not in arguments:
        return [(results[0] if results else arguments["self"], TRANSLATIONS[name](**arguments))]
    if operation is aten.stack.default:
        return list(zip(results[0].unbind(arguments.get("dim", 0)), arguments["tensors"]))
    if operation is aten.select_backward.default:
        return [(results[0], 0), (results[0].select(arguments["dim"], arguments["index"]), arguments["grad_output"])]
    if operation is aten._foreach_add_.Scalar:
        return [(tensor, (Opcode.ADD, tensor, arguments["scalar"])) for tensor in arguments["self"]]
    if operation is aten._foreach_mul_.Tensor:
        return [(tensor, (Opcode.MULTIPLY, tensor, arguments["other"])) for tensor in arguments["self"]]
    return []


def is_supported(expression: Expression) -> bool:
    if isinstance(expression, tuple):
        return all(map(is_supported, expression))
    if isinstance(expression, Tensor):
        return expression.dtype in GATHERS and 0 < expression.numel() <= MAX_ELEMENT_COUNT
    return isinstance(expression, (int, float))


class Assembler:
    """Collects the instructions of one program. It owns the memory that they address, so it must outlive that program."""

    def __init__(self) -> None:
        self.instructions: list[list[int]] = []
        self.referenced: list[Any] = []
        self.offsets: dict[Any, np.ndarray] = {}  # by shape and strides
        self.constants: dict[Any, Tensor] = {}  # by value and number of elements
        self.temporaries: dict[int, np.ndarray] = {}
        self.temporary_count = 0  # in use by the current assignment

    def add_operation(self, operation: Any, arguments: dict[str, Any], results: list[Tensor]) -> bool:
        """Adds the operation's instructions. Returns False, and adds none, if torch must run it."""
        assignments = list_assignments(operation, arguments, results)
        if not assignments or not all(map(is_supported, assignments)):
            return False
        self.referenced.append(assignments)
        for target, expression in assignments:
            self.temporary_count = 0
            if isinstance(expression, tuple) and target.dtype == torch.float32 and target.is_contiguous():
                self.add_expression(expression, target.shape, target.data_ptr())
            else:
                source = self.add_expression(expression, target.shape)
                self.add_instruction(SCATTERS[target.dtype], target.shape, target.data_ptr(), source, self.get_offsets(target))
        return True

    def add_expression(self, expression: Expression, shape: torch.Size, out: int | None = None) -> int:
        """Returns the address at which the expression's values will be, as contiguous float32 of this shape."""
        if isinstance(expression, tuple):
            opcode, *operands = expression
            addresses = [self.add_expression(operand, shape) for operand in operands]
        elif not isinstance(expression, Tensor):
            key = float(expression).hex(), shape.numel()  # the text tells −0.0 from 0.0
            constant = torch.full([shape.numel()], float(expression), dtype=torch.float64).float()
            return self.constants.setdefault(key, constant).data_ptr()
        elif expression.dtype == torch.float32 and expression.shape == shape and expression.is_contiguous():
            return expression.data_ptr()
        else:
            opcode, addresses = GATHERS[expression.dtype], [expression.data_ptr(), self.get_offsets(expression.expand(shape))]
        out = out or self.allocate_temporary()
        self.add_instruction(opcode, shape, out, *addresses)
        return out

    def add_instruction(self, opcode: Opcode, shape: torch.Size, *addresses: int) -> None:
        fields = [opcode, shape.numel(), *addresses]
        self.instructions.append(fields + [0] * (INSTRUCTION_LENGTH - len(fields)))

    def allocate_temporary(self) -> int:
        self.temporary_count += 1
        return self.temporaries.setdefault(self.temporary_count, np.empty(MAX_ELEMENT_COUNT, np.float32)).ctypes.data

    def get_offsets(self, tensor: Tensor) -> int:
        """Returns the address of an array with each element's offset from the tensor's first."""
        key = tensor.shape, tensor.stride()
        if key not in self.offsets:
            indices = np.indices(tensor.shape).reshape(tensor.dim(), tensor.numel())
            self.offsets[key] = np.array(tensor.stride(), np.int64) @ indices
        return self.offsets[key].ctypes.data

    def flush_instructions(self) -> dict[str, int]:
        """Returns the arguments of `run_instructions` for the instructions since the last call."""
        table, self.instructions = np.array(self.instructions, np.int64), []
        self.referenced.append(table)
        return {"address": table.ctypes.data, "count": len(table)}
