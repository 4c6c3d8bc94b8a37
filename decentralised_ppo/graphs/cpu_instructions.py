"""An interpreter of elementwise instructions, compiled by Numba and registered as an operator of torch.

On a few hundred values, torch's dispatch costs more than the arithmetic. Each instruction here has one correctly rounded
result, so it gives the same bits as torch's kernel. Sums and transcendental functions do not, and stay with torch.
"""

import ctypes
from enum import IntEnum, auto
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from decentralised_ppo.common.jit import cached_jit, lock_cache

INSTRUCTION_LENGTH = 6  # int64 fields: the opcode, the number of elements, and the addresses of `out`, `a`, `b` and `c`


class Opcode(IntEnum):
    """Operands are contiguous float32, but for the tensor that a gather reads or a scatter writes, at the int64 offsets `b`."""

    GATHER_FLOAT = auto()
    GATHER_BOOL = auto()
    SCATTER_FLOAT = auto()
    SCATTER_BOOL = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    WHERE = auto()


def type_pointer_cast(typing_context: Any, address: Any, dtype: Any) -> Any:
    def generate_cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(dtype.instance_type)(address, dtype), generate_cast


as_pointer: Any = intrinsic(type_pointer_cast)  # compiled code calls it with an address and a dtype


@cached_jit(_nrt=False, no_cfunc_wrapper=False, fastmath=False)
def run_instructions(stack: Any, argument_count: int, result_count: int) -> None:
    """A kernel of torch's stable C interface. `stack` holds the address of the first instruction, and their number."""
    for index in range(stack[1]):
        fields = as_pointer(stack[0] + 8 * INSTRUCTION_LENGTH * index, np.int64)
        opcode, size, offsets = fields[0], fields[1], as_pointer(fields[4], np.int64)
        out, a = as_pointer(fields[2], np.float32), as_pointer(fields[3], np.float32)
        b, c = as_pointer(fields[4], np.float32), as_pointer(fields[5], np.float32)
        if opcode == Opcode.GATHER_FLOAT:
            for i in range(size):
                out[i] = a[offsets[i]]
        elif opcode == Opcode.GATHER_BOOL:
            for i in range(size):
                out[i] = np.float32(as_pointer(fields[3], np.uint8)[offsets[i]])
        elif opcode == Opcode.SCATTER_FLOAT:
            for i in range(size):
                out[offsets[i]] = a[i]
        elif opcode == Opcode.SCATTER_BOOL:
            for i in range(size):
                as_pointer(fields[2], np.uint8)[offsets[i]] = np.uint8(a[i] != 0)
        elif opcode == Opcode.ADD:
            for i in range(size):
                out[i] = a[i] + b[i]
        elif opcode == Opcode.SUBTRACT:
            for i in range(size):
                out[i] = a[i] - b[i]
        elif opcode == Opcode.MULTIPLY:
            for i in range(size):
                out[i] = a[i] * b[i]
        elif opcode == Opcode.DIVIDE:
            for i in range(size):
                out[i] = a[i] / b[i]
        elif opcode == Opcode.MAXIMUM:
            for i in range(size):
                out[i] = np.maximum(a[i], b[i])
        elif opcode == Opcode.MINIMUM:
            for i in range(size):
                out[i] = np.minimum(a[i], b[i])
        elif opcode == Opcode.LESS:
            for i in range(size):
                out[i] = np.float32(a[i] < b[i])
        elif opcode == Opcode.LESS_EQUAL:
            for i in range(size):
                out[i] = np.float32(a[i] <= b[i])
        elif opcode == Opcode.EQUAL:
            for i in range(size):
                out[i] = np.float32(a[i] == b[i])
        elif opcode == Opcode.WHERE:
            for i in range(size):
                if_true, if_false = b[i], c[i]  # reading both lets the loop vectorise
                out[i] = if_true if a[i] else if_false


def register_operator() -> torch.library.Library:
    """Lets torch's interpreter call `run_instructions` without Python. The operator lasts as long as the returned library."""
    argument_types = numba.types.CPointer(numba.int64), numba.int64, numba.int64
    with lock_cache():
        run_instructions.compile(argument_types)
    compiled = run_instructions.overloads[argument_types]
    kernel = ctypes.c_void_p(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))

    library = torch.library.Library("decentralised_ppo", "DEF")
    library.define("run_instructions(int address, int count) -> ()", alias_analysis="CONSERVATIVE")  # so it is not dead code
    c_interface, handle = ctypes.CDLL(torch._C.__file__), ctypes.c_void_p()
    if c_interface.aoti_torch_library_init_impl(
        b"decentralised_ppo", b"CompositeExplicitAutograd", b"cpu_instructions.py", 0, ctypes.byref(handle)
    ) or c_interface.aoti_torch_library_impl(handle, b"run_instructions", kernel):
        raise RuntimeError(f"torch {torch.__version__} did not register the operator run_instructions")
    return library


LIBRARY = register_operator()
