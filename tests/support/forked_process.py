"""A Python process that is forked from the test's own, which saves the seconds that importing torch takes."""

import atexit
import gc
import os
import resource
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import torch

from decentralised_ppo.common.signals import STOP_SIGNALS

CAN_FORK = sys.platform == "linux" and not torch.cuda.device_count()  # with a GPU, autograd refuses to run after a fork


class ForkedPopen(subprocess.Popen):
    """`Popen`, but `[sys.executable, SCRIPT, ...]`, or the same with `-m MODULE` or `-c CODE`, runs in a fork with no exec.

    The child is a real process, with its own signals, limits, streams and exit status. It keeps the test's imported modules
    and monkeypatches, so a test of imports, of interpreter shutdown or of a variable that is read at import needs `Popen`.
    """

    def __init__(self, command, *, env=None, preexec_fn=None, **options):
        if CAN_FORK and str(command[0]) == sys.executable:
            preexec_fn = partial(run_in_child, [*map(str, command[1:])], env, preexec_fn)
            options["restore_signals"] = False  # Python ignores SIGPIPE and SIGXFSZ
        super().__init__(command, env=env, preexec_fn=preexec_fn, **options)


def run_forked(command, **options):
    """Return what `subprocess.run(command, capture_output=True, text=True)` would, from a `ForkedPopen`."""
    with ForkedPopen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def limit_address_space():
    """As a `preexec_fn`, leave the child about 1 GiB to allocate once torch is loaded."""
    initial_size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() if CAN_FORK else 5 * 2**30
    resource.setrlimit(resource.RLIMIT_AS, (initial_size + 2**30,) * 2)


def run_in_child(arguments, env, preexec_fn):
    """Run the program in place of the exec that `Popen` would do next, and exit with its status."""
    status = 1
    try:
        if preexec_fn:
            preexec_fn()
        reset_process_state(dict(os.environ if env is None else env))
        run_as_main(*arguments)
        status = 0
    except SystemExit as exit:
        status = exit.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(status)


def reset_process_state(env):
    """Drop the descriptors, streams, handlers and environment that a new interpreter would not inherit from pytest."""
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != null_descriptor:  # one is the pipe on which `Popen` waits for the exec
            os.dup2(null_descriptor, descriptor, inheritable=False)  # not closed, since pytest's objects still own the numbers
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, closefd=False)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    atexit._clear()
    gc.enable()  # `Popen` disables it around the fork
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))


def run_as_main(target, *arguments):
    """Do what `python TARGET ARGUMENTS` does."""
    is_script = target not in ("-c", "-m")
    sys.argv = [target, *(arguments if is_script else arguments[1:])]
    sys.path.insert(0, str(Path(target).resolve().parent) if is_script else os.getcwd())
    if is_script:
        runpy.run_path(os.path.abspath(target), run_name="__main__")
    elif target == "-m":
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        exec(arguments[0], {"__name__": "__main__"})
