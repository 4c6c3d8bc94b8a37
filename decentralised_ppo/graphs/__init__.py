"""Graph replay on a CPU and on a GPU, and compilation. `check.py` decides for all three when a function must run as written."""

from decentralised_ppo.graphs.check import is_inside_graph
from decentralised_ppo.graphs.compilation import CompiledFunction
from decentralised_ppo.graphs.cpu_backend import CpuBackend, compiled_call
from decentralised_ppo.graphs.cuda_backend import CudaBackend, StreamPool
from decentralised_ppo.graphs.graph import Graph

__all__ = ["CompiledFunction", "CpuBackend", "CudaBackend", "Graph", "StreamPool", "compiled_call", "is_inside_graph"]
