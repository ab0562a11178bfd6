"""The broker's handle on one worker process."""

import os
import resource
import signal
import socket
from typing import NoReturn

import psutil

from pipeline import logs, machine
from pipeline.grammars.channel import Channel
from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.worker import CPU_SECONDS, Worker

MEMORY_BYTES = 512 << 20  # beyond what it shares with the broker

OUT_OF_MEMORY = "needs too much memory"
_CAUSES: dict[int, str] = {
    -signal.SIGPROF: f"took over the limit of {CPU_SECONDS:g} s",
    -signal.SIGABRT: OUT_OF_MEMORY,  # Rust aborts when an allocation fails
    -signal.SIGSEGV: "has too long a chain of rules or references",  # the stack overflowed
}


class WorkerProcess:
    """A forked worker. It shares the broker's vocabulary, which is large and slow to build."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self.grammar: str | None = None  # the grammar that it has compiled
        self.memory = 0  # in bytes, as of `measure`
        self._exit_code: int | None = None
        self._oom_kills = machine.oom_kills()
        self._shared = psutil.Process().memory_info().vms
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._pid = os.fork()
            if not self._pid:
                _run(compiler, child_socket, self._shared + MEMORY_BYTES)
        parent_socket.setblocking(False)
        self.channel = Channel(parent_socket)

    @property
    def ended(self) -> bool:
        self._reap(os.WNOHANG)
        return self._exit_code is not None

    def exit_cause(self) -> str | None:
        """Returns why a worker with a closed channel ended, or None if killed from outside."""
        self._reap(0)
        if self._exit_code == -signal.SIGKILL:
            return None if machine.oom_kills() == self._oom_kills else OUT_OF_MEMORY
        return _CAUSES.get(self._exit_code or 0, "could not be processed")

    def measure(self) -> None:
        self.memory = psutil.Process(self._pid).memory_info().vms - self._shared

    def pause(self) -> None:
        os.kill(self._pid, signal.SIGSTOP)

    def resume(self) -> None:
        os.kill(self._pid, signal.SIGCONT)

    def kill(self) -> None:
        """Kills the worker without waiting. `ended` reaps it."""
        if not self.ended:
            os.kill(self._pid, signal.SIGKILL)
        self.channel.socket.close()

    def _reap(self, options: int) -> None:
        if self._exit_code is None:
            pid, status = os.waitpid(self._pid, options)
            self._exit_code = os.waitstatus_to_exitcode(status) if pid else None


def _run(compiler: GrammarCompiler, connection: socket.socket, address_space: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # keeps Rust's abort messages out of the log
        # An inherited socket would stay open after its owner has ended.
        os.closerange(3, connection.fileno())
        os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        if hard == resource.RLIM_INFINITY or address_space < hard:
            resource.setrlimit(resource.RLIMIT_AS, (address_space, hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        logs.set_title("grammar worker")
        Worker(compiler).serve(Channel(connection))
    except MemoryError:
        os.abort()
    finally:
        os._exit(1)
