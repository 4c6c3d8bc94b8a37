"""Compiles the GRU's kernels for GPUs that are not there, just as a run would launch them, and prints what each one needs.

Usage: compile_offline.py CAPABILITY,SHARED_MEMORY,PRECISION,FEATURES,SIZE ...
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import cuda_fakes  # noqa: F401
import torch
import triton
from triton.backends.compiler import GPUTarget

from decentralised_ppo.gru import fused


def get_resource_usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return {
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "atomics": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
        "tf32": ".tf32" in compiled.asm["ptx"],
    }


def compile_for(capability, shared_memory, dtype, features, size):
    """The distinct binaries of each kernel, over batches of two shapes."""
    target, binaries, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    driver = {"get_current_device": lambda: capability, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def compile_only(kernel, *inputs, warmup, **named):
        binaries.setdefault(kernel.__name__, set()).add(run(kernel, *inputs, warmup=True, **named))

    triton.JITFunction.run = compile_only
    fused.shared_memory = lambda device: shared_memory
    weights, initial_state = list(torch.nn.GRUCell(features, size).parameters()), torch.zeros(size)
    for steps, rows in [(2, 19), (3, 16)]:
        x, state, keep = torch.zeros(steps, rows, features), torch.zeros(rows, size), torch.ones(steps, rows, dtype=torch.bool)
        fused.unroll(x, state, keep, initial_state, weights, dtype)[0].sum().backward()
        with torch.no_grad():
            fused.unroll(x[:1], state, keep[1:2], initial_state, weights, dtype)
    triton.JITFunction.run = run
    return {name: [get_resource_usage(binary) for binary in compiled_binaries] for name, compiled_binaries in binaries.items()}


if __name__ == "__main__":
    for case in sys.argv[1:]:
        arguments = (int(argument) if argument.isdigit() else getattr(torch, argument) for argument in case.split(","))
        print(json.dumps(compile_for(*arguments)), flush=True)
