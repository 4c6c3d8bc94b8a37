"""When a kernel replaces a network's `unroll`.

`unroll` and `cell` must be a released stock script's, and the kernel must have passed `check_kernel` on this machine. A hook
may be registered at any time, so the layers are examined at each call, with attribute reads that torch.compile can trace.
"""

import ast
import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from decentralised_ppo.common.hooks import has_hooks
from decentralised_ppo.common.module_keys import CACHE, CELL, DTYPE, FUSED
from decentralised_ppo.errors import get_first_line, logger
from decentralised_ppo.gru.definition import get_weights
from decentralised_ppo.gru.validation import KernelMismatchError, check_kernel
from decentralised_ppo.gru.weight_cache import WeightCache
from decentralised_ppo.storage.code_hash import find_stock_definition

Unroll = Callable[[Any, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
EDITED = "its code is not the GRU that the kernel computes"
LINEAR_FORWARD = nn.Linear.forward


class StockUnroll(NamedTuple):
    """What a stock `unroll` uses of its network. A baseline's calls `plain_unroll`, so it has neither name."""

    cell_name: str | None  # the method that calls the layers
    initial_state_name: str | None  # the buffer that an episode starts from


class FallbackLog:
    """Logs each reason once per run, and not for each network and call."""

    __graph_opaque__ = True

    def __init__(self) -> None:
        self.reasons: set[str] = set()

    def log(self, reason: str) -> None:
        if reason not in self.reasons:
            self.reasons.add(reason)
            logger.warning(f"The recurrent network runs as written, which is slower: {reason}.")


_fallback_log = FallbackLog()
_stock_unrolls: dict[Unroll, StockUnroll] = {}  # by the function that `kernel_may_stand_in` returned


def is_on_gpu(tensor: Tensor) -> bool:
    return not tensor.is_cpu


@cache
def _import_kernel(name: str) -> ModuleType:
    return importlib.import_module(f"decentralised_ppo.gru.{name}")  # lazily, since Numba or Triton may fail to load


def _describe_unroll(definition: ast.FunctionDef) -> StockUnroll:
    nodes = list(ast.walk(definition))
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"]
    return StockUnroll(
        cell_name=next((node.attr for node in attributes if node in callees), None),
        initial_state_name=next((node.attr for node in attributes if node not in callees), None),
    )


def _find_network_change(network: Any, stock: StockUnroll) -> str | None:
    """How `network` now differs from the GRU that the kernels compute, if it does."""
    cell_name = stock.cell_name
    if cell_name and (cell_name in network.__dict__ or getattr(type(network), cell_name) is not network.kernel_cell):
        return EDITED
    for name in ("input", "recurrent"):
        layer = getattr(network, name)
        if cell_name and (
            type(layer) is not nn.Linear or "forward" in layer.__dict__ or nn.Linear.forward is not LINEAR_FORWARD
        ):
            return f"its layer `{name}` is not a plain nn.Linear"
        if has_hooks(layer):
            return f"its layer `{name}` has a hook"
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
        if weight is None or bias is None or weight.dtype != torch.float32 or bias.dtype != torch.float32:
            return f"its layer `{name}` does not have a float32 weight and bias as parameters"
    size = network.recurrent.weight.shape[1]
    if network.input.weight.shape[0] != 3 * size or network.recurrent.weight.shape[0] != 3 * size:
        return "its layers do not have the shapes of a GRU's"
    if stock.initial_state_name:
        hidden_state = getattr(network, stock.initial_state_name)
        if (
            not isinstance(hidden_state, Tensor)
            or hidden_state.requires_grad
            or hidden_state.shape != (size,)
            or hidden_state.dtype != torch.float32
        ):
            return f"its `{stock.initial_state_name}` is not a float32 vector without a gradient"
    return None


def _find_input_change(network: Any, x: Tensor, hidden_state: Tensor, keep: Tensor) -> str | None:
    """Why the kernels cannot take these inputs, if they cannot. They check no bounds themselves."""
    if hidden_state.requires_grad:
        return "the state that it is given requires a gradient"
    features, size = network.input.weight.shape[1], network.recurrent.weight.shape[1]
    if keep.dim() != 2 or x.shape != (*keep.shape, features) or hidden_state.shape != (keep.shape[1], size):
        return "its inputs do not have the shapes [T, B, features], [B, H] and [T, B]"
    return None if hidden_state.dtype == torch.float32 else "the state that it is given is not float32"


def kernel_may_stand_in(unroll: Unroll) -> Unroll:
    """Marks a network's `unroll`. An edited one always runs as written, and a stock one until `enable_kernel` succeeds."""
    definition = find_stock_definition(unroll)
    if definition is None or hasattr(unroll, "__wrapped__"):
        return unroll
    stock = _describe_unroll(definition)
    initial_state_name = stock.initial_state_name

    @wraps(unroll)
    def dispatch_unroll(network: Any, *inputs: Any, **named_inputs: Any) -> tuple[Tensor, Tensor]:
        dtype = getattr(network, DTYPE, None)
        if dtype is None or named_inputs or len(inputs) != 3:
            return unroll(network, *inputs, **named_inputs)
        x, hidden_state, keep = inputs
        if reason := _find_network_change(network, stock) or _find_input_change(network, x, hidden_state, keep):
            if not torch.compiler.is_compiling():
                _fallback_log.log(reason)
            return unroll(network, x, hidden_state, keep)
        initial_state = (
            getattr(network, initial_state_name) if initial_state_name else hidden_state.new_zeros(hidden_state.shape[1])
        )
        if network.kernel_fused:
            from decentralised_ppo.gru import fused  # Triton may be missing, and torch.compile can trace this form of import

            return fused.unroll(x, hidden_state, keep, initial_state, get_weights(network), dtype)
        kernel = _import_kernel("cuda" if is_on_gpu(x) else "cpu")
        return kernel.unroll(x, hidden_state, keep, initial_state, get_weights(network), dtype, network.kernel_cache)

    _stock_unrolls[dispatch_unroll] = stock
    return dispatch_unroll


@contextmanager
def frozen(networks: Iterable[nn.Module]) -> Iterator[None]:
    """The caller promises that no weight changes, so a kernel converts and packs them once, and not on every step."""
    caches = [vars(module)[CACHE] for network in networks for module in network.modules() if CACHE in vars(module)]
    try:
        for weight_cache in caches:
            weight_cache.frozen = True
        yield
    finally:
        for weight_cache in caches:
            weight_cache.frozen, weight_cache.weights = False, None


def select_kernel(network: Any, dtype: torch.dtype) -> str | None:
    """`enable_kernel` without the check on this machine."""
    vars(network).update({DTYPE: None, FUSED: False, CELL: None, CACHE: WeightCache()})
    _fallback_log.reasons.clear()
    stock = _stock_unrolls.get(getattr(getattr(network, "unroll", None), "__func__", None))  # type: ignore[arg-type]
    if stock is None:
        return f"{EDITED}, or its `unroll` is not marked with @kernel_may_stand_in"
    if stock.cell_name:
        cell = getattr(type(network), stock.cell_name, None)
        definition = find_stock_definition(cell)
        if definition is None or definition.name != stock.cell_name or hasattr(cell, "__wrapped__"):
            return EDITED
        vars(network)[CELL] = cell
    if reason := _find_network_change(network, stock):
        return reason
    vars(network)[DTYPE] = dtype
    return None


def _find_kernel_failure(name: str, network: Any, steps: int) -> str | None:
    weight, size = network.input.weight, network.recurrent.weight.shape[1]
    try:
        check_kernel(_import_kernel(name), weight.shape[1], size, steps, network.kernel_dtype, weight.device)
    except KernelMismatchError:
        return "gives other values on this machine"
    except Exception as error:
        return f"cannot run on this machine ({get_first_line(error)})"
    return None


def enable_kernel(network: Any, dtype: torch.dtype, steps: int) -> str | None:
    """Lets the kernel replace `network.unroll`, after checking it over `steps` steps. Otherwise returns the reason."""
    if reason := select_kernel(network, dtype):
        return reason
    if failure := _find_kernel_failure("cuda" if is_on_gpu(network.input.weight) else "cpu", network, steps):
        vars(network)[DTYPE] = None
        return f"the kernel {failure}"
    return None


def enable_fused_kernel(network: Any, steps: int) -> str | None:
    """Lets the Triton kernel replace the one that `enable_kernel` selected. Otherwise returns the reason."""
    failure = _find_kernel_failure("fused", network, steps)
    vars(network)[FUSED] = failure is None
    return failure and f"its Triton kernel {failure}"
