"""Small matrix products that a compiled loop can call. Numba sees bfloat16 as int16."""

import ctypes
import math
from functools import cache, partial
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from decentralised_ppo.common.jit import cached_jit

PANEL = 64  # the outputs of one product, which then stays in the cache


def to_numpy(tensor: Tensor) -> Any:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@cache
def load_brgemm_functions() -> list[Any]:
    """oneDNN's small products. Torch exports them for its compiler's code (ATen/native/CPUBlas.h), but not to Python."""
    library, int64, boolean, pointer = ctypes.CDLL(torch._C.__file__), numba.int64, numba.uint8, numba.uintp
    product = numba.void(*[int64] * 6, boolean, *[pointer] * 3, boolean)
    signatures = {
        "_ZN2at6native7cpublas6brgemmEllllllbPKN3c108BFloat16ES5_Pfb": product,
        "_ZN2at6native7cpublas6brgemmEllllllbPKfS3_Pfb": product,
        "_ZN2at6native7cpublas14brgemm_releaseEb": numba.void(boolean),
    }
    for name in signatures:  # they are called by name, since code that holds an address cannot be kept on disk
        if not hasattr(library, name):
            raise RuntimeError(f"torch {torch.__version__} does not export cpublas::brgemm")
        llvmlite.binding.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    return [numba.types.ExternalFunction(name, signature) for name, signature in signatures.items()]


def matmul(x: Any, panels: Any, out: Any, add: bool) -> None:
    """Sets the float32 `out` to x Wᵀ, or adds that to it, for a `PackedMatrix` W. Only x may have gaps, between its rows."""


@overload(matmul, strict=False)
def _matmul(x: Any, panels: Any, out: Any, add: bool) -> Any:
    bfloat16_brgemm, float32_brgemm, release = load_brgemm_functions()
    brgemm = {numba.int16: bfloat16_brgemm, numba.float32: float32_brgemm}[x.dtype]

    def multiply_panels(x, panels, out, add):  # type: ignore[no-untyped-def]
        rows, inputs, outputs, paired = len(x), x.size // len(x), out.size // len(x), panels.shape[2] > PANEL
        for p in range(len(panels)):
            width, out_address = min(PANEL, outputs - p * PANEL), out.ctypes.data + 4 * p * PANEL
            brgemm(
                rows,
                width,
                inputs,
                x.strides[0] // x.itemsize,
                PANEL,
                outputs,
                add,
                x.ctypes.data,
                panels[p].ctypes.data,
                out_address,
                paired,
            )
        release(paired)

    return multiply_panels


@cached_jit(_nrt=False)
def fill_panels(weight: Any, panels: Any) -> None:
    for strip in range(0, len(weight), 16):  # a whole panel's rows would evict each other from the cache
        for k in range(panels.shape[1]):
            for n in range(min(16, len(weight) - strip)):
                row, line, column = weight[np.uint64(strip + n)], panels[strip // PANEL, k], strip % PANEL + n
                if len(line) == PANEL:
                    line[column] = row[k]
                else:
                    line[2 * column], line[2 * column + 1] = row[2 * k], row[2 * k + 1]


@cache
def supports_bfloat16_pairs() -> bool:
    """Whether oneDNN can use this CPU's bfloat16 instructions, which take two neighbouring inputs at a time."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class PackedMatrix:
    """W [outputs, inputs], laid out in the order that `matmul` reads it. `refresh` fills it from W's current values."""

    def __init__(self, weight: Tensor) -> None:
        load_brgemm_functions()  # a loop that was read from the disk would crash if their names were not yet known
        (outputs, inputs), source = weight.shape, to_numpy(weight.detach())
        paired = (
            weight.dtype == torch.bfloat16 and inputs % 2 == 0 and supports_bfloat16_pairs() and torch.backends.mkldnn.enabled
        )
        group = 2 if paired else 1
        self.panels = to_numpy(weight.new_empty(math.ceil(outputs / PANEL), inputs // group, PANEL * group))
        unit = np.int32 if paired and weight.is_contiguous() else source.dtype  # pairs that are neighbours already move as one
        self.refresh = partial(fill_panels, source.view(unit), self.panels.view(unit))
