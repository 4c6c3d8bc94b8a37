"""Stop signals. Slurm jobs pickle this module by value, so it imports only the standard library."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

# SIGUSR2 is submitit's warning of a time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
PR_SET_PDEATHSIG = 1
_signal_lists: list[list[int]] = []


@contextmanager
def record_signals(second_ctrl_c_raises: bool = False) -> Iterator[list[int]]:
    """Yield a list that collects stop signals, so that the caller can save first. SIGHUP stays ignored under nohup."""
    received: list[int] = []

    def handle_signal(number: int, _: Any) -> None:
        if second_ctrl_c_raises and number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    ignored = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else []
    previous_handlers = {number: signal.signal(number, handle_signal) for number in STOP_SIGNALS if number not in ignored}
    _signal_lists.append(received)
    try:
        yield received
    finally:
        _signal_lists.pop()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def is_stop_requested() -> int:
    """Return the first signal that `record_signals` has collected, or 0. Code that waits on another process polls this."""
    return _signal_lists[-1][0] if _signal_lists and _signal_lists[-1] else 0


def set_parent_death_signal(signal_number: int) -> None:
    """Make Linux send this process `signal_number` when its parent dies. On other systems, do nothing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal_number))


def set_private_handler(signal_numbers: Collection[int], handler: Callable[[int, Any], None]) -> None:
    """Install `handler` in this process, and leave its children the default actions, whether they fork or exec."""

    def unblock_signals() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signal_numbers)

    def restore_defaults() -> None:
        for number in signal_numbers:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        unblock_signals()

    for number in signal_numbers:
        signal.signal(number, handler)
    # They are blocked across a fork, or the child would lose one that arrives before it has restored the defaults.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signal_numbers),
        after_in_parent=unblock_signals,
        after_in_child=restore_defaults,
    )


@contextmanager
def raise_after(timeout_seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in a block that takes too long. Only the main thread can be interrupted."""

    def raise_timeout(*_: Any) -> None:
        raise TimeoutError(f"no return in {timeout_seconds:g} seconds")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    previous_timer = signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *previous_timer)
        signal.signal(signal.SIGALRM, previous_handler)
