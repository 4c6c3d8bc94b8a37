"""The one check that admits a function to graph replay or to compilation, on any device.

It runs the function as written, and shows that its operations depend only on its inputs' shapes and on the Python state in a
`StateGuard`, and that it changes nothing but tensors. While that state stays the same, the function's Python would repeat
the same operations, so it can be skipped.
"""

import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from decentralised_ppo.graphs.code_tracer import CodeTracer, is_pure_module, use_profile_function
from decentralised_ppo.graphs.guard import FunctionWrapper, StateGuard
from decentralised_ppo.graphs.operation_tracer import OperationTracer, get_address

MAX_ATTEMPTS = 4  # checks in a row that may fail, or be outdated soon afterwards; a first call often initialises something
MIN_USEFUL_CALLS = 64  # optimised calls that pay for a check and a recording


class ThreadState(threading.local):
    code_tracer: CodeTracer | None = None  # of the check that this thread is running
    is_recording = False


thread_state = ThreadState()


def is_inside_graph() -> bool:
    """Whether this thread is running a function in order to check it or to record it."""
    return thread_state.is_recording or thread_state.code_tracer is not None


@contextmanager
def set_thread_state(**values: Any) -> Iterator[None]:
    previous_values = {name: getattr(thread_state, name) for name in values}
    vars(thread_state).update(values)
    try:
        yield
    finally:
        vars(thread_state).update(previous_values)


@contextmanager
def suspend_tracing() -> Iterator[None]:
    """Hides native or compiled code, whose effects are known, from any check or recording that is under way."""
    with use_profile_function(None), _disable_current_modes():
        yield


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """A finaliser would count as part of a function that is being checked, and freeing a CUDA graph would end a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CheckedFunction(FunctionWrapper):
    """Keeps track of whether `function` may be optimised. `on_fallback` is called with the reason if it may not."""

    def __init__(self, function: Callable[..., Any], device: torch.device, on_fallback: Callable[[str], None]) -> None:
        self.function, self.device, self.on_fallback = function, device, on_fallback
        self.code: CodeTracer | None = None  # of the last check
        self.guard: StateGuard | None = None  # set while the last check holds
        self.is_enabled = True
        self.attempts_left, self.optimised_call_count = MAX_ATTEMPTS, 0

    def disable(self, reason: str | None) -> None:
        self.is_enabled, self.guard = False, None
        if reason:
            self.on_fallback(reason)

    def invalidate(self, reason: str) -> None:
        """Discards the last check. The function is checked again, unless that has been futile too often."""
        self.attempts_left = MAX_ATTEMPTS if self.optimised_call_count >= MIN_USEFUL_CALLS else self.attempts_left - 1
        self.guard, self.optimised_call_count = None, 0
        if not self.attempts_left:
            self.disable(reason)

    def verify_guard(self) -> None:
        if self.guard and (label := self.guard.find_change()):
            self.invalidate(f"`{label}` keeps changing; keep that value in a tensor, and change it in place")

    def run_checked(self, inputs: tuple[Any, ...], operations: OperationTracer) -> Any:
        """Runs the function as written and returns its result. Sets `guard` if the function may be optimised."""
        outer_tracer, previous_code, self.code = thread_state.code_tracer, self.code, CodeTracer()
        with suspend_tracing():
            known_code = previous_code or make_initial_tracer(self.function)
            before = StateGuard((self.function, inputs), known_code, all_attributes=previous_code is None)
        # A GPU's backward pass would otherwise run hooks and autograd functions on another thread, which is not traced.
        with (
            set_thread_state(code_tracer=self.code),
            pause_garbage_collection(),
            torch.autograd.set_multithreading_enabled(False),
            operations,
            use_profile_function(self.code.handle_event),
        ):
            result = self.function(*inputs)
        with suspend_tracing():
            self.code.frame_kinds.clear()
            if outer_tracer:
                outer_tracer.merge(self.code)
            guard = StateGuard(self.function, self.code)
            if obstacle := guard.obstacle or operations.obstacle or find_side_effect(before, guard, operations):
                self.invalidate(obstacle)
            else:
                self.guard = guard
        return result


def make_initial_tracer(function: Callable[..., Any]) -> CodeTracer:
    """Returns what is known of `function` before its first call, which is the module that defines it."""
    tracer, namespace = CodeTracer(), getattr(inspect.unwrap(function), "__globals__", None)
    if namespace and not is_pure_module(namespace.get("__name__")):
        tracer.script_globals[id(namespace)] = namespace
    return tracer


def find_side_effect(before: StateGuard, after: StateGuard, operations: OperationTracer) -> str | None:
    """Returns why a replay would not leave Python's state as the call did, given guards from before and after the call."""
    if label := before.find_change():
        return f"it changes `{label}`; keep that value in a tensor, and change it in place"
    if not after.locations <= before.locations:
        return "it reads other Python objects in each call"
    for old_gradient, new_gradient in zip(before.gradients, before.read_gradients()):
        if (old_gradient is None) != (new_gradient is None):
            return "it creates or deletes a gradient"
        if (
            old_gradient is not new_gradient
            and old_gradient is not None
            and get_address(old_gradient) in operations.read_addresses
        ):
            return "it reads the gradients of its last call"
    return None
