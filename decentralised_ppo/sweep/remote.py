"""The launcher's side of `server.py`: objects in another process, and runs that are forked there."""

import ast
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import takewhile
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from decentralised_ppo.errors import Stop
from decentralised_ppo.storage.script_sources import PACKAGE, list_imported_modules, read_script_sources

SERVER_PATH = Path(__file__).with_name("server.py")
STDERR_DESCRIPTOR = 2
STOCK_ASSIGNMENT = b'os.environ.setdefault("GOMP_SPINCOUNT", "1000")'  # which the server repeats


class RemoteObject:
    """Forwards method calls to a server process. `arguments` are its ROLE, DIRECTORY and optional SCRIPT."""

    def __init__(self, python: Sequence[str], environment: Mapping[str, str], *arguments: str | Path) -> None:
        self.location = arguments[-1]
        self.connection, child_connection = Pipe()
        with child_connection:
            self.process = subprocess.Popen(
                [*python, SERVER_PATH, str(child_connection.fileno()), *arguments],
                env={name: value for name, value in environment.items() if name != "PYTHONSAFEPATH"},
                stdin=subprocess.DEVNULL,
                stdout=STDERR_DESCRIPTOR,  # environments print as they load, and a dry run's commands need standard output
                pass_fds=[child_connection.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the launcher, which calls `close`
            )

    def __getattr__(self, method_name: str) -> Any:
        return partial(self.call_method, method_name)

    def call_method(self, method_name: str, *arguments: Any, descriptors: Sequence[int] = ()) -> Any:
        """The method receives copies of the file `descriptors` after its `arguments`."""
        try:
            self.connection.send((method_name, arguments, len(descriptors)))
            for descriptor in descriptors:
                send_handle(self.connection, descriptor, self.process.pid)
            result, error = self.connection.recv()
        except EOFError, ConnectionError:
            raise Stop(f"the process that runs {self.location} ended with exit status {self.process.wait()}") from None
        if error is not None:
            raise error if isinstance(error, SystemExit) else Stop(error)
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class ForkedProcess:
    """What a pool uses of `subprocess.Popen`. The server reaps the process only in `poll`, so `pid` cannot be reused."""

    def __init__(self, server: RemoteObject, pid: int) -> None:
        self.pid, self.poll = pid, partial(server.poll_process, pid)

    def send_signal(self, signal_number: signal.Signals) -> None:
        with suppress(ProcessLookupError):  # the server was killed
            os.kill(self.pid, signal_number)


def is_preload_safe(script: Path) -> bool:
    """Return whether `script` does nothing that must precede its import of torch, such as setting a variable."""
    sources = read_script_sources(script)
    statements = ast.parse(sources[Path(script.name)]).body
    names = (name.partition(".")[0] for statement in statements for name in list_imported_modules(statement))
    earlier_names = takewhile(lambda name: name not in ("torch", PACKAGE), names)
    text = b"".join(sources.values()).replace(STOCK_ASSIGNMENT, b"")
    return sys.stdlib_module_names.issuperset(earlier_names) and not re.search(rb"\b(environ|putenv|sys\.path)\b", text)


class ForkServers(ExitStack):
    """A server for each snapshot, from its first run until this context exits."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__()
        self.environment = environment
        self.servers: dict[tuple[str | Path, ...], RemoteObject] = {}

    def fork_run(self, command: Sequence[str], variables: dict[str, str], descriptors: Sequence[int]) -> ForkedProcess | None:
        """Start `command` with more environment `variables`, or return None if it needs an interpreter of its own.

        The first of `descriptors` is its log, and it holds the others open.
        """
        if sys.platform != "linux" or sys.executable not in command:
            return None
        script_index = command.index(sys.executable) + 1
        python, argv, script = command[:script_index], list(command[script_index:]), Path(command[script_index])
        if not is_preload_safe(script):
            return None
        key: tuple[str | Path, ...] = (*python, script.parent)
        if key not in self.servers:
            server = RemoteObject(python, self.environment, "fork", script.resolve().parent)
            self.servers[key] = self.enter_context(closing(server))
        return ForkedProcess(self.servers[key], self.servers[key].start_script(argv, variables, descriptors=descriptors))
