"""NVIDIA's Multi-Process Service, which overlaps several processes' kernels. Slurm jobs pickle this module by value."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

from decentralised_ppo.common.signals import STOP_SIGNALS
from decentralised_ppo.sweep.pool import Connection

CONTROL = "nvidia-cuda-mps-control"
MAX_CLIENTS, MAX_CLIENTS_BEFORE_VOLTA = 48, 16  # of one server on one GPU
VOLTA_MAJOR_VERSION = 7  # of its compute capability
TIMEOUT_SECONDS = 30  # for any response from CUDA or from a daemon
MAX_DIRECTORY_LENGTH = 60  # the path of a socket inside it must fit in 108 bytes

# Opens a context as a run would, and prints the GPU's UUID and major compute capability, without importing torch.
CLIENT = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("libcuda.so.1")
def call_driver(name, *arguments):
    if status := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} gave CUDA error {status}")
device, major, context, identity = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p(), ctypes.create_string_buffer(16)
COMPUTE_CAPABILITY_MAJOR = 75
call_driver("cuInit", 0)
call_driver("cuDeviceGet", ctypes.pointer(device), 0)
call_driver("cuDeviceGetUuid", identity, device)
call_driver("cuDeviceGetAttribute", ctypes.pointer(major), COMPUTE_CAPABILITY_MAJOR, device)
call_driver("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
call_driver("cuDevicePrimaryCtxRelease_v2", device)
print(uuid.UUID(bytes=identity.raw), major.value)
"""

# Runs a daemon until its own standard input closes. The launcher and every run hold that pipe open, so the daemon exits
# after the last of them, however they exit. It is a string because a Slurm job may not have the package's files.
SUPERVISOR = """
import contextlib, os, shutil, signal, subprocess, sys, time
control, directory, timeout, *ignored = sys.argv[1:]
timeout = float(timeout)
for number in ignored:
    signal.signal(int(number), signal.SIG_IGN)
def send_command(command):
    with contextlib.suppress(subprocess.TimeoutExpired):
        return subprocess.run([control], input=command, capture_output=True, timeout=timeout).returncode == 0
def wait_until_ready(daemon):
    deadline = time.monotonic() + timeout
    while daemon.poll() is None and time.monotonic() < deadline:
        if send_command(b"get_server_list\\n"):
            return True
        time.sleep(0.05)
with contextlib.ExitStack() as stack:
    stack.callback(shutil.rmtree, directory, ignore_errors=True)
    log = stack.enter_context(open(os.path.join(directory, "output"), "w+", errors="replace"))
    daemon = subprocess.Popen([control, "-f"], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    stack.enter_context(daemon)
    stack.enter_context(contextlib.suppress(ProcessLookupError))
    stack.callback(os.killpg, daemon.pid, signal.SIGKILL)  # if it, or its server, has not quit
    if not wait_until_ready(daemon):
        log.seek(0)
        print(*log.read().strip().splitlines()[-1:] or ["its daemon does not answer"], flush=True)
        sys.exit(1)
    with contextlib.suppress(BrokenPipeError):
        print("ready", flush=True)
    sys.stdin.read()
    if send_command(b"quit\\n"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.wait(timeout)
"""


class UnavailableError(Exception):
    """An NVIDIA program, or CUDA itself, failed or timed out."""


def run_command(command: list[str], environment: dict[str, str], stdin_text: str = "") -> str:
    try:
        env = os.environ | environment
        result = subprocess.run(command, input=stdin_text, capture_output=True, text=True, env=env, timeout=TIMEOUT_SECONDS)
    except OSError as error:
        raise UnavailableError(f"{command[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise UnavailableError(f"timed out after {TIMEOUT_SECONDS} s") from error
    if result.returncode:
        *_, cause = f"exit status {result.returncode}", *(result.stderr or result.stdout).strip().splitlines()
        raise UnavailableError(cause)
    return result.stdout


def make_python_command(program: str) -> list[str]:
    return [sys.executable, "-P", "-c", program]


def identify_gpu(gpu: str) -> tuple[str, int]:
    """Return a name for `gpu` that MPS does not renumber, and its maximum number of clients."""
    uuid, major = run_command(make_python_command(CLIENT), {"CUDA_VISIBLE_DEVICES": gpu}).split()[-2:]
    name = gpu if gpu.startswith("MIG-") else f"GPU-{uuid}"
    return name, MAX_CLIENTS if int(major) >= VOLTA_MAJOR_VERSION else MAX_CLIENTS_BEFORE_VOLTA


def is_daemon_running() -> bool:
    """Return whether the user or the site runs a daemon at the pipe directory that a run would use."""
    with suppress(UnavailableError):
        run_command([CONTROL], {}, "get_server_list\n")
        return True
    return False


def start_daemon(name: str, exit_stack: ExitStack) -> Connection:
    """Start a daemon for the GPU `name`. It exits once `exit_stack` is closed and its runs have exited."""
    directory = tempfile.mkdtemp(prefix="mps", dir=None if len(tempfile.gettempdir()) <= MAX_DIRECTORY_LENGTH else "/tmp")
    exit_stack.callback(shutil.rmtree, directory, ignore_errors=True)
    environment = {"CUDA_VISIBLE_DEVICES": name, "CUDA_MPS_PIPE_DIRECTORY": directory, "CUDA_MPS_LOG_DIRECTORY": directory}
    command = [
        *make_python_command(SUPERVISOR),
        CONTROL,
        directory,
        str(TIMEOUT_SECONDS),
        *(str(int(number)) for number in STOP_SIGNALS),
    ]
    pipe, env = subprocess.PIPE, os.environ | environment
    supervisor = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True, start_new_session=True)
    exit_stack.callback(stop_supervisor, supervisor)
    assert supervisor.stdin and supervisor.stdout
    with supervisor.stdout:
        if (response := supervisor.stdout.readline().strip()) != "ready":
            raise UnavailableError(response or "its daemon could not be run")
    return Connection(environment, (supervisor.stdin.fileno(),))


def stop_supervisor(supervisor: subprocess.Popen[str]) -> None:
    assert supervisor.stdin
    supervisor.stdin.close()
    with suppress(subprocess.TimeoutExpired):  # a run's orphaned process may hold the pipe; the daemon exits after it
        supervisor.wait(2 * TIMEOUT_SECONDS)


def connect_to_mps(name: str, exit_stack: ExitStack) -> Connection:
    """Return a connection to the GPU `name` through the running daemon, or else through a new one."""
    if not shutil.which(CONTROL):
        raise UnavailableError(f"{CONTROL} is not on the PATH")
    with ExitStack() as pending_stack:
        connection = Connection({"CUDA_VISIBLE_DEVICES": name}) if is_daemon_running() else start_daemon(name, pending_stack)
        # A daemon starts its server for the first client, and a client that cannot reach it silently runs without MPS.
        run_command(make_python_command(CLIENT), connection.environment)
        if not run_command([CONTROL], connection.environment, "get_server_list\n").strip():
            raise UnavailableError("its daemon started no server")
        exit_stack.push(pending_stack.pop_all())
    return connection
