"""One child process, and whether it is dead or frozen."""

import contextlib
import os
import signal
import subprocess
from typing import NamedTuple

import msgspec
import psutil

from pipeline import machine
from pipeline.ipc.stage import HEARTBEAT_SECONDS, Assignment, Reception, spawn
from pipeline.messages.base import InHand, Role
from pipeline.messages.control import Failed, Heartbeat, Paired, Progress, Ready
from pipeline.messages.inboxes import FromChild
from pipeline.messages.status import Capacity, Post
from pipeline.supervisor.models.placement import Berth
from pipeline.supervisor.processes.totals import Account, Totals

MODULES: dict[Role, str] = {
    "frontend": "pipeline.frontend",
    "tokenizer": "pipeline.tokenizer_proc",
    "engine": "pipeline.engine_proc",
    "rank": "pipeline.engine_proc.worker",
    "detokenizer": "pipeline.detok_proc",
}


# How many times --freeze-timeout a text stage may spend on one request, which can be megabytes.
TEXT_PATIENCE = 3


class Death(NamedTuple):
    cause: str
    from_outside: bool = False  # it was stopped, or killed and not for its memory


class Child:
    def __init__(
        self, assignment: Assignment, berth: Berth, start_timeout: float, post: Post, totals: Totals
    ) -> None:
        self.name, self.role, self.post = assignment.name, assignment.role, post
        self.ready = False
        self.failure: str | None = None  # its own report, after which it waits to be ended
        self.load: dict[str, int] = {}
        self.capacity: Capacity | None = None  # an engine's
        self.partner: str | None = None  # whom an engine or a detokenizer takes for the other
        self.progress: Progress | None = None  # a frontend's
        # In seconds that the supervisor was there to see:
        self.age = self.silence = self._stopped = self._unbound = 0.0
        self._settings = assignment.settings
        self._start_timeout = start_timeout
        self._notes = assignment.open_notes()
        self.in_hand: InHand = {}  # as of the latest check
        self._oom_kills = machine.oom_kills()
        # Idle thread pools in the text stages and in numpy would compete with the kernels.
        quiet = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
        files = [assignment.notes_file]
        if assignment.ranks_file >= 0:
            files.append(assignment.ranks_file)
        if isinstance(reception := assignment.subject, Reception):
            files += [reception.listener, reception.ledger_file]
        environment = {**quiet, **os.environ, **berth.environment}
        # Not through the pipe, which a long chat template would fill until the child reads it.
        with open(machine.shared_memory(0), "wb") as file:
            file.write(msgspec.json.encode(assignment))
            file.seek(0)
            descriptor = file.fileno()
            self._process = spawn(MODULES[self.role], environment, pass_fds=[*files, descriptor])
        self.pid = self._process.pid
        self.account = Account(totals, post, self.pid)
        if berth.cpus:  # before it has threads, which inherit this, or has touched much memory
            with contextlib.suppress(OSError):  # the container's CPUs can have changed
                os.sched_setaffinity(self.pid, berth.cpus)
        assert self._process.stdin
        self._lifeline = self._process.stdin  # the child ends itself when this closes
        with contextlib.suppress(BrokenPipeError):  # `check` will report it
            self._lifeline.write(b"%d\n" % descriptor)
            self._lifeline.flush()

    @property
    def has_worked(self) -> bool:
        return self._notes.written

    @property
    def lifeline(self) -> int:
        """A pipe that loses its reader when the child dies."""
        return self._lifeline.fileno()

    def hear(self, message: FromChild) -> None:
        self.silence = 0.0
        match message:
            case Ready(_, capacity):
                self.ready, self.capacity = True, capacity
            case Paired(_, partner):
                self.partner = partner
            case Heartbeat(_, load, busy_seconds):
                self.load = load
                counters = load if self.role == "engine" else {}
                self.account.report(busy_seconds=busy_seconds, **counters)
            case Progress():
                self.progress = message
            case Failed(_, cause):
                self.failure = cause

    def check(self, elapsed: float, bound: bool) -> Death | None:
        """Why it must be replaced, if it must. `bound` is whether its socket is in the folder."""
        self.age += elapsed
        self.silence += elapsed
        self.account.sample()
        code = self._process.poll()
        in_hand, self.in_hand = self.in_hand, self._notes.read()
        if in_hand != self.in_hand:  # a long step has ended, and its heartbeat is yet to come
            self.silence = 0.0
        if self.failure:
            return Death(self.failure)
        if code is not None:
            fate = f"exited with status {code}"
            if code < 0:
                fate = f"was ended by signal {-code} ({signal.strsignal(-code)})"
            return self.death(
                fate, code == -signal.SIGKILL and machine.oom_kills() == self._oom_kills
            )
        self._stopped = self._stopped + elapsed if self._is_stopped() else 0.0
        if self._stopped > self._settings.freeze_timeout:
            return self.death(f"was stopped for {self._stopped:.0f} s", from_outside=True)
        if not self._stopped and self.silence > self._patience():
            fate = "was frozen" if self.ready else "had not started"
            return self.death(f"{fate} after {self.silence:.0f} s")
        if bound:
            self._unbound = 0.0
        elif self.ready and self.silence < 2 * HEARTBEAT_SECONDS:  # it binds only between steps
            self._unbound += elapsed
        if self._unbound > self._settings.freeze_timeout:
            return self.death(f"had no socket for {self._unbound:.0f} s", from_outside=True)
        return None

    def _is_stopped(self) -> bool:
        if self.silence < 2 * HEARTBEAT_SECONDS:
            return False
        status = psutil.Process(self.pid).status()
        return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def _patience(self) -> float:
        """How long it may be silent. A step can rightly take long, and so can a start."""
        if not self.ready:
            return self._start_timeout
        if self.role == "rank":  # the engine is in the same step, and is judged for it
            return self._settings.step_timeout + self._settings.freeze_timeout
        if not self.in_hand:
            return self._settings.freeze_timeout
        if self.role == "engine":
            return self._settings.step_timeout
        return TEXT_PATIENCE * self._settings.freeze_timeout

    def death(self, fate: str, from_outside: bool = False) -> Death:
        return Death(f"the {self.role} (pid {self.pid}) {fate}", from_outside)

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    @property
    def exited(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        """Does not wait: a process that is in a driver call can take any time to exit."""
        if not self.exited:
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.close()
        self._notes.close()
