"""What --fused turns on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from decentralised_ppo.errors import logger
from decentralised_ppo.games import Games
from decentralised_ppo.graphs import CompiledFunction
from decentralised_ppo.gru.dispatch import enable_fused_kernel
from decentralised_ppo.training.flags import RunArgs

TRIALS = 4  # calls of a compiled function that are compared with the plain one's, unless a graph has recorded it by then


def get_function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__qualname__", None) or repr(function)


def can_fuse(device: torch.device) -> bool:
    return device.type == "cuda"


class Fuser:
    """Replaces each plain part with fused code that matches it on this device. It logs each cause of failure once."""

    def __init__(self, args: RunArgs, device: torch.device, dtype: torch.dtype, capture: Callable[..., Any]) -> None:
        self.device, self.dtype, self.capture = device, dtype, capture
        self.is_enabled = args.fused and can_fuse(device)
        self.compiles = (
            self.is_enabled and args.cuda_graphs
        )  # --no-cuda-graphs is for printing and debugging in the code as written
        self.refusals: dict[str, str] = {}  # why a part is not fused, by its name
        if args.fused and not self.is_enabled:
            logger.warning("--fused does nothing on a CPU.")

    def refuse(self, part: str, reason: str) -> None:
        if reason not in self.refusals.values():  # one cause, such as a missing compiler, may stop every part
            logger.warning(f"{part} is not fused, which is slower: {reason}.")
        self.refusals[part] = reason

    def fuse_gru(self, network: nn.Module, steps: int) -> None:
        """For a network that `enable_kernel` has accepted."""
        if self.is_enabled and (reason := enable_fused_kernel(network, steps)):
            self.refuse("The GRU", reason)

    def fuse_games(self, games: Games) -> None:
        """For games that have been reset."""
        if self.compiles:
            games.enable_fusion(self)

    def compile(self, function: Callable[..., Any], trial_count: int = TRIALS) -> Callable[..., Any]:
        if not self.compiles:
            return function
        return CompiledFunction(
            function, self.device, self.dtype, trial_count, partial(self.refuse, get_function_name(function))
        )
