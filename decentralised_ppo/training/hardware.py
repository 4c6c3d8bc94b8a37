"""Where a run computes, and the wrappers that make a script's plain code fast there."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from decentralised_ppo.common.module_keys import AUTOCAST, DTYPE
from decentralised_ppo.common.threads import ThreadPool
from decentralised_ppo.errors import logger
from decentralised_ppo.graphs import CpuBackend, CudaBackend, Graph, StreamPool, is_inside_graph
from decentralised_ppo.gru import enable_kernel
from decentralised_ppo.training.device import select_device
from decentralised_ppo.training.flags import RunArgs
from decentralised_ppo.training.fusing import Fuser, get_function_name
from decentralised_ppo.training.optimizers import remove_dynamo_wrappers

MIN_RECORDED_TIMESTEPS = 8192  # a shorter run on a CPU is over before a recording has paid for itself


def in_run_precision(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a module's products and convolutions use the run's --precision. Its weights and its output stay float32."""

    @wraps(forward)
    def autocast(module: nn.Module, x: Tensor, *inputs: Any, **named_inputs: Any) -> Tensor:
        if (dtype := vars(module).get(AUTOCAST, torch.float32)) == torch.float32:
            return forward(module, x, *inputs, **named_inputs)
        with torch.autocast("cpu" if x.is_cpu else "cuda", dtype, cache_enabled=False):  # a CUDA graph allows no cache
            return forward(module, x, *inputs, **named_inputs).float()

    return autocast


def remove_optimisations[Network: nn.Module](network: Network) -> Network:
    """Undoes `Hardware.speed_up`, so that the network runs on a CPU, in float32 and with no kernel."""
    for module in network.modules():
        for name in (DTYPE, AUTOCAST):
            vars(module).pop(name, None)
    return network.cpu()


class Hardware:
    """A run's device, the type of its products, and its threads."""

    def __init__(self, args: RunArgs) -> None:
        remove_dynamo_wrappers()
        self.device = select_device(args)
        cuda = self.device.type == "cuda"
        self.name = torch.cuda.get_device_name() if cuda else "cpu"
        has_bfloat16 = (
            torch.cuda.is_bf16_supported(including_emulation=False) if cuda else torch.cpu._is_avx512_bf16_supported()
        )
        self.precision = args.precision if args.precision != "auto" else "bfloat16" if has_bfloat16 else "float32"
        self.dtype: torch.dtype = getattr(torch, self.precision)
        self.threads, self.graphs = ThreadPool(args.threads or 1), cuda and args.cuda_graphs
        self.cpu_graphs = args.cpu_graphs and not cuda and (args.total_timesteps or 0) >= MIN_RECORDED_TIMESTEPS
        self.is_serial = False  # whether `branch` must run its items one after another
        self.logged_warnings: set[str] = set()
        self.streams = StreamPool()
        self.grus: set[str] = set()  # "kernel" or "plain", for the networks that `speed_up` has seen
        self.fuser = Fuser(args, self.device, self.dtype, self.capture)
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.backends.cudnn.allow_tf32 = False  # float32 means float32

    def speed_up[Network: nn.Module](self, network: Network, steps: int) -> Network:
        """Moves a network to the device and the run's precision, and enables the GRU's kernel if its code is stock."""
        for module in network.to(self.device).modules():
            vars(module)[AUTOCAST] = self.dtype
        if getattr(getattr(network, "initial_hidden_state", None), "shape", None) == (0,):  # it is feed-forward
            return network
        reason = enable_kernel(network, self.dtype, steps)
        if reason and "plain" not in self.grus:
            logger.warning(f"The recurrent network runs as written, which is slower: {reason}.")
        if not reason:
            self.fuser.fuse_gru(network, steps)
        self.grus.add("plain" if reason else "kernel")
        return network

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Under --fused on a GPU, returns `function` as a `CompiledFunction`. Otherwise returns it unchanged."""
        return self.fuser.compile(function)

    def branch(self, work: Callable[[Any], Any], items: Sequence[Any], threads: bool = False) -> list[Any]:
        """`[work(item) for item in items]`, concurrently: on a GPU's streams, or with `threads` on a CPU's threads."""
        if self.is_serial:
            return list(map(work, items))
        if not self.graphs:  # without them, a GPU waits on Python whatever the streams
            use_threads = threads and self.device.type == "cpu" and not is_inside_graph()  # a recording follows one thread
            return self.threads.map(work, items) if use_threads else list(map(work, items))
        # Each branch must only read what the others use, and the caller must keep that alive until they have joined.
        main_stream, results = torch.cuda.current_stream(), []
        streams = [self.streams[main_stream, index % 3] if index % 3 else main_stream for index in range(len(items))]
        for stream in streams[1:3]:
            stream.wait_stream(main_stream)
        for stream, item in zip(streams, items):
            with torch.cuda.stream(stream):
                results.append(work(item))
        for stream in streams[1:3]:
            main_stream.wait_stream(stream)
        return results

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function` as a `Graph`, which replays its operations, or unchanged if graphs are turned off."""
        if not (self.graphs or self.cpu_graphs):
            return function
        backend = CudaBackend(self.device, self.streams) if self.graphs else CpuBackend()
        name = get_function_name(function)
        return Graph(function, backend, lambda reason: self.warn_once(f"`{name}` runs as written, which is slower: {reason}."))

    def warn_once(self, message: str) -> None:
        """Logs `message` once per run, ignoring repeats."""
        if message not in self.logged_warnings:
            self.logged_warnings.add(message)
            logger.warning(message)


def keep_freed_memory(args: RunArgs) -> None:
    """Stops glibc from handing each freed tensor back to the kernel, only to fault it in again in the next minibatch."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8
        # A thread's own heap cannot keep a tensor past 64 MB. The main one can, but threads then queue for it.
        one_heap = {arena_max: 1} if args.batch_size > 4096 else {}
        for option, value in {trim_threshold: 2**30, top_pad: 2**26, mmap_max: 0, **one_heap}.items():
            ctypes.CDLL(None).mallopt(option, value)
