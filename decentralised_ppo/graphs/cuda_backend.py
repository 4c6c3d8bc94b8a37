"""Recording a function as a CUDA graph."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from decentralised_ppo.errors import get_first_line
from decentralised_ppo.graphs.check import pause_garbage_collection
from decentralised_ppo.graphs.graph import FlatFunction, RecordingError


class StreamPool(dict[Any, Any]):
    """Maps any key to a stream of its own."""

    __graph_opaque__ = True  # a new stream changes no result

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, torch.cuda.Stream())


class CudaBackend:
    max_bytes = math.inf

    def __init__(self, device: torch.device, streams: StreamPool) -> None:
        self.device, self.streams = device, streams

    def get_recording_stream(self) -> Any:
        # Graphs that replay at once must be recorded on different streams, or they would share cuBLAS's workspace.
        return self.streams[torch.cuda.current_stream(), "record"]

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        torch.cuda.synchronize()
        with torch.cuda.stream(self.get_recording_stream()):
            yield
        torch.cuda.synchronize()

    def record(self, function: FlatFunction, inputs: Sequence[Tensor]) -> tuple[FlatFunction, list[Tensor]]:
        static_inputs = [tensor.to(self.device, copy=True) for tensor in inputs]
        graph, stream = torch.cuda.CUDAGraph(), self.get_recording_stream()
        try:
            # A failed capture does not restore the current stream, so the outer context does.
            with pause_garbage_collection(), torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
                static_outputs = function(static_inputs)
        except RuntimeError as error:  # a capture computes nothing, so the caller can still run the function
            raise RecordingError(f"CUDA cannot capture it ({get_first_line(error.__context__ or error)})") from error

        def replay(tensors: Sequence[Tensor]) -> list[Tensor]:
            for static_input, tensor in zip(static_inputs, tensors):
                static_input.copy_(tensor, non_blocking=True)
            graph.replay()
            return [output.clone() for output in static_outputs]

        return replay, replay(inputs)
