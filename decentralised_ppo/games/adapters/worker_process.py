"""A forked process that runs an environment's code, and so isolates the trainer from its crashes, hangs and globals.

A worker leads its own process group. So a Ctrl-C, or a signal to the trainer's group, reaches neither it nor the simulators
that it starts, and the trainer can finish its update and save. When the worker ends, what is left of its group is killed.
"""

import atexit
import gc
import math
import multiprocessing
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from decentralised_ppo.common.signals import STOP_SIGNALS, is_stop_requested, set_parent_death_signal, set_private_handler
from decentralised_ppo.errors import Interrupted, Stop
from decentralised_ppo.games.adapters.env_wrapper import CLOSE_TIMEOUT_SECONDS
from decentralised_ppo.games.registry import wrap_env_errors

SHUTDOWN_TIMEOUT_SECONDS = 10.0  # after a stop request, the longest wait for any environment to finish a step
POLL_SECONDS = 0.1
SPIN_SECONDS = 0.003  # enough to outlast a step's inference, and not an update
ABORT_SIGNAL = signal.SIGUSR1  # makes a worker abandon its current call, and close its environments
# If the trainer is killed, its end of the pipe closes. A worker that hangs in compiled code cannot end its group itself.
WATCHDOG_SCRIPT = f"trap '' INT TERM HUP USR2; read _; sleep {math.ceil(CLOSE_TIMEOUT_SECONDS) + 1}; kill -KILL 0"
# By default a fork server would be the workers' parent. A signal to the group ends it, and them, before the run has saved.
FORK_CONTEXT = multiprocessing.get_context("fork")
_open_workers: list[WorkerProcess] = []


def spin_until_readable(pipe: Connection) -> None:
    """Poll `pipe` for up to SPIN_SECONDS, since waking an idle core can take as long as a small environment's steps."""
    poller, deadline = select.poll(), time.monotonic() + SPIN_SECONDS
    poller.register(pipe, select.POLLIN)
    while not poller.poll(0) and time.monotonic() < deadline:
        os.sched_yield()


class WorkerProcess:
    """Calls the methods of its own copy of `target`, which has `close` and calls its `on_progress` while it works."""

    def __init__(self, env_id: str, target: Any, spins: bool = False) -> None:
        self.env_id, self.target, self.spins = env_id, target, spins
        self.is_busy = False  # with a call, as each of the two processes sees it
        self.progress_time = FORK_CONTEXT.RawValue("d")
        self.pipe, child_pipe = FORK_CONTEXT.Pipe()
        self.process = FORK_CONTEXT.Process(target=self.run_child, args=(child_pipe, os.getpid()))  # a daemon cannot fork
        with child_pipe:
            self.process.start()
        self.pid = self.process.pid or 0
        os.setpgid(self.pid, self.pid)  # before any call, and so before the environment can start a process
        self.watchdog = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG_SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self.pid,
        )
        _open_workers.append(self)
        atexit.unregister(close_workers)
        atexit.register(close_workers, _open_workers)  # it must run before `multiprocessing` joins its children

    def run_child(self, pipe: Connection, trainer_pid: int) -> None:
        def handle_signal(number: int, _: Any) -> None:
            """A scheduler sends a stop signal to every process of a job, and only the trainer acts on it."""
            if number == ABORT_SIGNAL and self.is_busy:
                self.is_busy = False
                raise KeyboardInterrupt

        set_private_handler([*STOP_SIGNALS, ABORT_SIGNAL], handle_signal)
        set_parent_death_signal(ABORT_SIGNAL)
        self.pipe.close()
        while _open_workers:  # or they would not see the trainer's death
            _open_workers.pop().close_pipes()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a background group is stopped if it reads the terminal
        torch.set_num_threads(1)  # a pool of threads does not survive a fork
        gc.freeze()  # or the collector traverses, and so copies, every object that the worker inherited
        self.target.on_progress = self.record_progress
        try:
            with suppress(EOFError, OSError, KeyboardInterrupt):
                self.serve_calls(pipe)
        finally:
            self.is_busy = False
            self.target.close()
            gc.collect()  # which flushes the files that an environment left open
            if os.getppid() != trainer_pid and os.getpgrp() == os.getpid():
                os.killpg(0, signal.SIGKILL)

    def serve_calls(self, pipe: Connection) -> None:
        while request := pipe.recv():
            self.is_busy = True
            try:
                with wrap_env_errors(self.env_id):
                    reply = getattr(self.target, request[0])(request[1])
            except Stop as error:
                reply = str(error)  # as text, since an exception may not pickle
            self.is_busy = False
            pipe.send(reply)
            if self.spins:
                spin_until_readable(pipe)

    def record_progress(self) -> None:
        self.progress_time.value = time.monotonic()

    def send_call(self, method: str, argument: Any) -> None:
        self.record_progress()
        self.is_busy = True
        with suppress(OSError):  # `receive_reply` reports a worker that has died
            self.pipe.send((method, argument))

    def receive_reply(self, timeout_seconds: float = math.inf) -> Any:
        deadline = time.monotonic() + timeout_seconds
        try:
            while not self.pipe.poll(POLL_SECONDS):
                if not self.process.is_alive():
                    raise EOFError  # a child of the environment may be holding the pipe open
                if time.monotonic() > deadline:
                    raise self.make_error(f"--env-id {self.env_id} has not replied for {timeout_seconds:.0f} seconds")
                if is_stop_requested() and time.monotonic() - self.progress_time.value > SHUTDOWN_TIMEOUT_SECONDS:
                    message = f"--env-id {self.env_id} has not finished a step for {SHUTDOWN_TIMEOUT_SECONDS:g} seconds"
                    raise self.make_error(message)
            reply = self.pipe.recv()
        except EOFError, OSError:
            self.process.join(1)  # a dying process closes its pipe just before its exit code can be read
            code = self.process.exitcode or 0
            cause = f"signal {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            raise self.make_error(f"a worker process of --env-id {self.env_id} died ({cause})") from None
        self.is_busy = False
        if isinstance(reply, str):
            raise self.make_error(reply)
        return reply

    def make_error(self, message: str) -> Stop:
        """After a stop request, a failure is an interruption: the scheduler's signal may have ended the simulator."""
        if signal_number := is_stop_requested():
            return Interrupted(f"{message}, so the run stopped without saving; its last checkpoint is kept", signal_number)
        return Stop(message)

    def call_method(self, method: str, argument: Any, timeout_seconds: float = math.inf) -> Any:
        self.send_call(method, argument)
        return self.receive_reply(timeout_seconds)

    def request_exit(self) -> None:
        self.record_progress()
        with suppress(OSError):
            if not self.is_busy:
                self.pipe.send(None)
            elif self.process.is_alive():
                os.kill(self.pid, ABORT_SIGNAL)
        self.pipe.close()

    def wait_for_exit(self) -> None:
        while self.process.is_alive() and time.monotonic() - self.progress_time.value < CLOSE_TIMEOUT_SECONDS + 1:
            self.process.join(POLL_SECONDS)

    def kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # the unreaped watchdog keeps the id from being reused
        self.process.kill()
        self.process.join()
        self.watchdog.wait()
        self.close_pipes()

    def close_pipes(self) -> None:
        self.pipe.close()
        if self.watchdog.stdin:
            self.watchdog.stdin.close()

    def close(self) -> None:
        close_workers([self])


def close_workers(workers: Iterable[WorkerProcess]) -> None:
    """Let `workers` close their environments, all at once, and then kill whatever remains."""
    workers = [worker for worker in workers if worker in _open_workers]
    try:
        for worker in workers:
            worker.request_exit()
        for worker in workers:
            worker.wait_for_exit()
    finally:
        for worker in workers:
            _open_workers.remove(worker)
            worker.kill_group()
