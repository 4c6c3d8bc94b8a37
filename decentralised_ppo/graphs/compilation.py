"""`torch.compile`, for a function that passes the check and whose compiled form gives the same values and gradients."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from decentralised_ppo.errors import get_first_line
from decentralised_ppo.graphs.check import CheckedFunction, suspend_tracing, thread_state
from decentralised_ppo.graphs.code_tracer import CodeTracer
from decentralised_ppo.graphs.operation_tracer import OperationTracer, list_tensors

TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 3e-2}  # of a result's error, as a fraction of its norm
MIN_NORM = 0.1  # a mean that cancels to nearly zero is held to the error that one of this size may have
MIN_GRADIENT_FRACTION = 1e-3  # likewise for one parameter's gradient, as a fraction of the total norm
MAX_INTEGER_MISMATCH = 0.01  # the fraction of integers, such as actions, that may differ, since rounding decides a near tie
MAX_VERSIONS = 256  # of one function: agents that differ in their sizes or their method each need their own
DYNAMO_OPTIONS = {
    "recompile_limit": MAX_VERSIONS,
    "accumulated_recompile_limit": MAX_VERSIONS,
    "skip_nnmodule_hook_guards": False,
}
INDUCTOR_OPTIONS: dict[str, Any] = {
    "deterministic": True,  # or the order of a sum would be chosen by timing, and differ from run to run
    "emulate_precision_casts": True,  # round to bfloat16 wherever the code as written does
    "layout_optimization": False,  # so that cuDNN rounds alike, which decides the gradient of a ReLU on black pixels
    "shape_padding": False,  # it would add launches to products that are small anyway
    "compile_threads": 1,  # or each run of a sweep would start a process for every core
}


def generate_code(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    return torch._inductor.compile(graph, inputs, INDUCTOR_OPTIONS)


def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Turns `inference_mode` into `no_grad` first. The compiler fails inside the former, and leaves torch unusable."""
    modes, set_grad_enabled = torch.autograd.grad_mode, torch._C._set_grad_enabled
    enabled, enabled_before = torch.is_grad_enabled(), {}
    for node in graph.graph.nodes:
        if node.target is set_grad_enabled:
            enabled = node.args[0]
        elif node.target in (modes._enter_inference_mode, modes._exit_inference_mode):
            enabled_before[node] = enabled
            enabled = not node.args[0] if node.target is modes._enter_inference_mode else enabled_before[node.args[0]]
            node.target, node.args = set_grad_enabled, (enabled,)
    graph.recompile()
    return generate_code(graph, inputs)


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False, backend=compile_graph)


class CallEffects(NamedTuple):
    structure: Any  # how the outputs nest, and those that are not tensors
    values: list[Tensor]  # the other outputs, and the tensors that the call overwrote
    gradients: dict[Tensor, Tensor]  # by parameter


def find_parameters(outputs: list[Tensor]) -> list[Tensor]:
    """Returns the leaves of the autograd graph of `outputs`."""
    visited: dict[Any, None] = {}
    pending = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited[node] = None
            pending += [earlier_node for earlier_node, _ in node.next_functions]
    return [node.variable for node in visited if hasattr(node, "variable")]


def collect_effects(outputs: Any, operations: OperationTracer) -> CallEffects:
    leaves, nesting = tree_flatten(outputs)
    tensors, gradients = list_tensors(leaves), {}
    differentiable = [tensor for tensor in tensors if tensor.grad_fn is not None]
    if parameters := find_parameters(differentiable):
        weights = [torch.arange(output.numel()).cos().view_as(output).to(output) for output in differentiable]
        gradients = dict(zip(parameters, torch.autograd.grad(differentiable, parameters, weights, materialize_grads=True)))
    values = [tensor.detach().clone() for tensor in (*tensors, *(tensor for tensor, _ in operations.overwritten))]
    return CallEffects((nesting, [leaf for leaf in leaves if not isinstance(leaf, Tensor)]), values, gradients)


def is_close(actual: Tensor, expected: Tensor, tolerance: float, min_norm: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return bool((actual != expected).sum() <= MAX_INTEGER_MISMATCH * expected.numel())
    return torch.equal(actual, expected) or bool((actual - expected).norm() <= tolerance * expected.norm().clamp(min=min_norm))


def find_difference(actual: CallEffects, expected: CallEffects, tolerance: float) -> str | None:
    value_pairs = zip(actual.values, expected.values)
    if actual.structure != expected.structure or not all(is_close(*pair, tolerance, MIN_NORM) for pair in value_pairs):
        return "compiled, it gives other values"
    min_norm = MIN_GRADIENT_FRACTION * float(torch.nn.utils.get_total_norm(expected.gradients.values()))
    for parameter in actual.gradients | expected.gradients:
        gradients = [effects.gradients.get(parameter, torch.zeros_like(parameter)) for effects in (actual, expected)]
        if not is_close(gradients[0], gradients[1], tolerance, min_norm):
            return "compiled, it gives other gradients"
    return None


class CompiledFunction(CheckedFunction):
    """A compiled function. Each check, and each of the first `trial_count` calls, also compares it with the code as written.

    A trial is undone, and then the compiled code runs. So a resumed run, which makes its trials later, gives the same bits.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        dtype: torch.dtype,
        trial_count: int,
        on_fallback: Callable[[str], None],
    ) -> None:
        super().__init__(function, device, on_fallback)
        self.tolerance, self.trials_left = TOLERANCES[dtype], trial_count
        self.compiled = compile_function(function)
        self.outer_tracer: CodeTracer | None = None  # of the last graph whose check has seen this function as written

    def __call__(self, *inputs: Any) -> Any:
        with suspend_tracing():
            self.verify_guard()
        is_new_to_graph = thread_state.code_tracer not in (None, self.outer_tracer)
        if self.is_enabled and not thread_state.is_recording and (self.trials_left or not self.guard or is_new_to_graph):
            self.trials_left, self.outer_tracer, self.guard = max(self.trials_left - 1, 0), thread_state.code_tracer, None
            operations = OperationTracer(self.device, undoable=True)
            result = self.run_checked(inputs, operations)
            if not self.guard:
                return result
            with suspend_tracing():
                if reason := self.run_trial(inputs, result, operations):
                    self.disable(reason)
        if not self.guard:
            return self.function(*inputs)
        self.optimised_call_count += 1
        # A version that was compiled now would have had no trial.
        with suspend_tracing() if thread_state.code_tracer else nullcontext(), torch.compiler.set_stance("eager_on_recompile"):
            return self.compiled(*inputs)

    def run_trial(self, inputs: tuple[Any, ...], result: Any, operations: OperationTracer) -> str | None:
        """Undoes the call that gave `result`. Returns why the compiled function may not replace it, or None if it may."""
        expected = collect_effects(result, operations)
        operations.undo_writes()
        try:
            # Inductor would advise TF32, among other things that a user cannot act on.
            with torch._dynamo.config.patch(DYNAMO_OPTIONS), warnings.catch_warnings(action="ignore"):
                actual = collect_effects(self.compiled(*inputs), operations)
        except Exception as error:
            return f"it cannot be compiled ({get_first_line(getattr(error, 'inner_exception', error))})"
        finally:
            operations.undo_writes()
        return find_difference(actual, expected, self.tolerance)
