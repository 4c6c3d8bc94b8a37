"""The package's logger, and how a command fails: with one line that names the cause, and no traceback."""

import logging
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path

# The messages of torch's CPU and CUDA allocators, oneDNN, cuBLAS, the system, the dynamic loader and a thread without a stack.
OUT_OF_MEMORY_PATTERN = re.compile(
    "can't allocate memory|Cannot allocate memory|out of memory|bad_alloc|ALLOC_FAILED|failed to map segment|"
    "can't start new thread"
)


class Stop(Exception):
    """Ends the program with one line and no traceback."""

    status = 1  # the exit status


class Interrupted(Stop):
    """A request to stop that took effect immediately, before the current work could be saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number


class ConsoleHandler(logging.Handler):
    """Writes warnings and errors to standard error, and other messages to standard output."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # the terminal may have hung up, or the pipe closed
            print(self.format(record), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout, flush=True)


logger = logging.getLogger("decentralised_ppo")
logger.addHandler(ConsoleHandler())
logger.setLevel(logging.INFO)
logger.propagate = False  # some environments configure the root logger, which would repeat each message


def get_first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(OUT_OF_MEMORY_PATTERN.search(str(error)))


def log_error(message: str) -> None:
    """Log `message` as one line."""
    logger.error("error: " + " ".join(filter(None, map(str.strip, message.splitlines()))))


def command[**Inputs](main: Callable[Inputs, int]) -> Callable[Inputs, int]:
    """Make a command's `main` return an exit status for a `Stop`, Ctrl-C, a closed pipe or a failed allocation."""

    @wraps(main)
    def run_main(*args: Inputs.args, **kwargs: Inputs.kwargs) -> int:
        try:
            return main(*args, **kwargs)
        except Stop as stop:
            log_error(str(stop))
            return stop.status
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            advice = "raise the memory limit, or lower the sizes that the command takes, such as --env-kwargs and --num-envs"
            log_error(f"ran out of memory ({str(error)[:200] or type(error).__name__}); {advice}")
            return 1

    return run_main


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into a `Stop` that names `path`."""
    try:
        yield
    except OSError as error:
        raise Stop(f"cannot use {path}: {error.strerror or error}") from error
