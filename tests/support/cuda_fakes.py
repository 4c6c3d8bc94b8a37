"""Plain versions of what torch has only for CUDA, so that the code around it is tested without a GPU."""

import itertools
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from decentralised_ppo.graphs import Graph as CheckedGraph
from decentralised_ppo.gru import dispatch
from decentralised_ppo.training import Hardware, hardware


def cell(from_x, from_h, state, input_bias, bias):
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (from_x + input_bias).chunk(3, 1), (from_h + bias).chunk(3, 1)
    reset, update = (x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid()
    new = (x_new + reset * h_new).tanh()
    return (1 - update) * new + update * state, torch.cat([reset, update, new, state, h_new], 1)


def cell_backward(d_state, gates, has_bias):
    reset, update, new, state, h_new = gates.chunk(5, 1)
    d_new = d_state * (1 - update) * (1 - new**2)
    shared = [d_new * h_new * reset * (1 - reset), d_state * (state - new) * update * (1 - update)]
    d_from_x, d_from_h = torch.cat([*shared, d_new], 1), torch.cat([*shared, d_new * reset], 1)
    return d_from_x, d_from_h, d_state * update, d_from_x.sum(0), d_from_h.sum(0)


library = torch.library.Library("aten", "IMPL")
for device in ("CPU", "Meta"):
    library.impl("_thnn_fused_gru_cell", cell, device)
    library.impl("_thnn_fused_gru_cell_backward", cell_backward, device)
library.impl("mm.dtype", lambda x, y, dtype: x.to(dtype) @ y.to(dtype), "CPU")


class Graph(TorchDispatchMode):
    """Like a CUDA graph: recording changes no tensor, and a replay repeats the same operations on the same memory."""

    def __init__(self):
        super().__init__()
        self.operations, self.undo = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operation._schema
        if "profiler" in schema.name:
            return operation(*args, **kwargs)
        if schema.name in ("aten::_local_scalar_dense", "aten::item", "aten::nonzero", "aten::lift_fresh"):
            raise RuntimeError(f"{schema.name} is not permitted when stream is capturing")
        given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        written = [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self.undo += [(tensor, tensor.clone()) for tensor in tree_leaves(written) if tensor is not None]
        self.operations.append((operation, args, kwargs, outputs := operation(*args, **kwargs)))
        return outputs

    @torch.inference_mode()
    def replay(self):
        for operation, args, kwargs, outputs in self.operations:
            for recorded, fresh in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs))):
                if isinstance(fresh, torch.Tensor) and fresh.data_ptr() != recorded.data_ptr():
                    recorded.copy_(fresh)


@contextmanager
def capture_graph(graph, stream):
    try:
        with graph:
            yield
    finally:
        with torch.inference_mode():
            for tensor, previous_values in reversed(graph.undo):
                tensor.copy_(previous_values)
        graph.undo.clear()


class Stream:
    def wait_stream(self, stream):
        pass


def use_cuda_kernel(monkeypatch):
    monkeypatch.setattr(dispatch, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # it packs weights, which a GPU does not


def interpret_triton(monkeypatch):
    """Runs kernels in Triton's interpreter, on CPU tensors. TRITON_INTERPRET would have to be set before torch loads Triton."""
    if torch.cuda.is_available():
        pytest.skip("the interpreter alters Triton for the whole process, and the real kernels can run here")
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    from decentralised_ppo.gru import fused

    interpreted = cache(InterpretedFunction)

    def run(kernel, *inputs, **named):
        # With NumPy 2.4, the interpreter of Triton 3.6 can loop only over a constant.
        inputs = (triton.language.constexpr(x) if name == "steps" else x for name, x in zip(kernel.arg_names, inputs))
        return interpreted(kernel.fn).run(*inputs, **named)

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(triton.JITFunction, "__call__", lambda self, *inputs, **named: interpreted(self.fn)(*inputs, **named))
    monkeypatch.setattr(fused, "shared_memory", lambda device: 227 * 1024)
    return fused


def fake_cuda_graphs(monkeypatch):
    """Returns the list that the graphs will join."""
    graphs, stream = [], Stream()
    fakes = {
        "Stream": Stream,
        "current_stream": partial(next, itertools.repeat(stream)),  # native callables, which the check does not trace
        "stream": nullcontext,
        "synchronize": tuple,
        "graph": capture_graph,
        "CUDAGraph": lambda: graphs.append(Graph()) or graphs[-1],
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    initialise = Hardware.__init__
    monkeypatch.setattr(Hardware, "__init__", lambda self, args: initialise(self, args) or setattr(self, "graphs", True))
    return graphs


def collect_graphs(monkeypatch):
    """Lets even a short run on a CPU use graphs. Returns the list that each `Graph` of a run will join."""
    graphs = []
    monkeypatch.setattr(hardware, "MIN_RECORDED_TIMESTEPS", 0)
    monkeypatch.setattr(hardware, "Graph", lambda *inputs: graphs.append(CheckedGraph(*inputs)) or graphs[-1])
    return graphs
