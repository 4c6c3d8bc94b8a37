"""The process behind a `RemoteObject`: `python server.py DESCRIPTOR fork|inspect DIRECTORY [SCRIPT]`.

It imports the package from DIRECTORY, which may be any release's snapshot, so this file imports only the standard library.
"""

import ctypes
import gc
import importlib
import os
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from types import ModuleType

PR_SET_PDEATHSIG = 1
# None of these starts CUDA, or any of torch's threads, which would not survive a fork.
PRELOADED_MODULES = ["decentralised_ppo.training", "decentralised_ppo.gru.cpu", "typeguard", "tensorboard.summary.writer"]


class ScriptForker:
    """Imports what every run needs, and forks each run."""

    def __init__(self) -> None:
        # Only the launcher ends this process. A run unblocks its signals once it has its own log and session.
        self.signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self.is_run = False
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as a stock script does before it imports torch
        for name in PRELOADED_MODULES:
            with suppress(BaseException):  # a run meets the same error, and writes it to its log
                importlib.import_module(name)
        gc.freeze()  # or each run's collector would copy every page of these objects

    def start_script(self, argv: list[str], variables: dict[str, str], log_descriptor: int, *inherited: int) -> int:
        """Return the new process's id. That process returns 0, ready to execute `sys.argv`."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the idle threads of NumPy's BLAS
            pid = os.fork()
        if pid:
            for descriptor in (log_descriptor, *inherited):
                os.close(descriptor)
            return pid
        self.is_run, sys.argv = True, argv
        os.setsid()
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))
        os.dup2(log_descriptor, 1)
        os.dup2(log_descriptor, 2)
        os.close(log_descriptor)
        os.environ.update(variables)
        if torch := sys.modules.get("torch"):  # a new process would seed these from the system
            torch.default_generator.seed()
            importlib.import_module("numpy.random").seed()
        signal.pthread_sigmask(signal.SIG_SETMASK, self.signal_mask)
        return 0

    def poll_process(self, pid: int) -> int | None:
        """Return the exit status of a process that has ended, as `Popen.poll` does."""
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if has_ended else None


def make_inspector(script: Path | None = None) -> object:
    inspector = importlib.import_module("decentralised_ppo.sweep.inspector").Inspector(script)
    if script:
        sys.path.insert(0, str(script.parent))  # the modules beside the script shadow all others, as when it runs
    return inspector


def serve_calls(connection: Connection, instance: object) -> None:
    """Answer each call with (result, error), until the launcher ends or this process becomes a run."""
    with connection, suppress(EOFError, ConnectionError):
        while True:
            method_name, arguments, descriptor_count = connection.recv()
            descriptors = [recv_handle(connection) for _ in range(descriptor_count)]
            try:
                response: tuple[object, object] = getattr(instance, method_name)(*arguments, *descriptors), None
            except SystemExit as exit:  # after --help
                response = None, exit
            except Exception as error:  # as text, since the launcher may not be able to import its class
                response = None, str(error) if type(error).__name__ == "Stop" else f"{type(error).__name__}: {error}"
            if getattr(instance, "is_run", False):
                return
            connection.send(response)


if __name__ == "__main__":
    descriptor, role, sys.path[0], *script = sys.argv[1:]
    instance = ScriptForker() if role == "fork" else make_inspector(*map(Path, script))
    serve_calls(Connection(int(descriptor)), instance)
    if getattr(instance, "is_run", False):
        # The script stays `__main__` until the interpreter ends, as it would not with runpy, so its open files are flushed.
        main_module = sys.modules["__main__"] = ModuleType("__main__")
        main_module.__file__ = sys.argv[0]
        exec(compile(Path(sys.argv[0]).read_bytes(), sys.argv[0], "exec"), vars(main_module))
