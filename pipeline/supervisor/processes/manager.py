"""The child processes: starts them, restarts the dead and the frozen, and tells the others."""

import itertools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from typing import NamedTuple, get_args

from pipeline import machine
from pipeline.ipc.stage import Assignment
from pipeline.ipc.transport import Mailbox
from pipeline.messages.base import Message, Role
from pipeline.messages.control import Dismissed, Progress, Replaced
from pipeline.messages.inboxes import FromChild, ToSupervisor
from pipeline.messages.status import Post, Process
from pipeline.storage import in_flight
from pipeline.supervisor.processes.child import Child, Death
from pipeline.supervisor.processes.restart_group import MAX_FAILED_STARTS, Seat, Unit
from pipeline.supervisor.processes.totals import Account, Totals

log = logging.getLogger(__name__)

# How long a killed process is waited for. One that is stuck in a driver call may never exit.
EXIT_SECONDS = 10.0


class _Killed(NamedTuple):
    """A process that has been killed, and still holds its memory and its device."""

    child: Child
    unit: Unit
    deadline: float  # after which nothing waits for its exit


class Crew:
    def __init__(self, mailbox: Mailbox[ToSupervisor], folder: str) -> None:
        self.latest_cause = ""  # of a death
        self.totals: Totals = defaultdict(dict)
        self._own_account = Account(self.totals, Post("supervisor"), os.getpid())
        self._mailbox = mailbox
        self._folder = folder
        self._units: list[Unit] = []
        self._killed: list[_Killed] = []
        self._overdue: list[Child] = []  # killed too, and kept only to be reaped
        self._numbers: defaultdict[Role, itertools.count[int]] = defaultdict(itertools.count)

    @property
    def frontends(self) -> list[Unit]:
        return [unit for unit in self._units if unit.seats[0].role == "frontend"]

    @property
    def children(self) -> list[Child]:
        return [child for unit in self._units for child in unit.children]

    @property
    def ready(self) -> bool:
        return all(unit.ready for unit in self._units)

    def is_exiting(self, units: Collection[Unit] | None = None) -> bool:
        """Whether a killed process, of these units or of any, is still worth waiting for."""
        return any(units is None or each.unit in units for each in self._killed)

    def seat(self, role: Role, model: str | None, index: int) -> Seat:
        return Seat(Post(role, model, index), role, next(self._numbers[role]))

    def hire(self, units: list[Unit]) -> None:
        self._units += units

    def dismiss(self, units: list[Unit]) -> None:
        names = [name for unit in units for name in unit.names]
        for unit in units:
            self._kill(unit)
            self._units.remove(unit)
        self._mailbox.bury(*names)
        self.tell_frontends(Dismissed(names))

    def tell_frontends(self, message: Message) -> None:
        for unit in self.frontends:
            self._mailbox.send(unit.name, message)

    def progress(self) -> list[Progress]:
        """Each frontend's latest word. One that has not spoken yet has heard nothing."""
        return [
            next((child.progress for child in unit.children), None) or Progress("", -1, [], False)
            for unit in self.frontends
        ]

    def hear(self, message: FromChild) -> None:
        for unit in self._units:
            for child in unit.children:
                if child.name == message.process:  # or else these are last words
                    child.hear(unit.check_arithmetic(message))

    def tend(self, elapsed: float) -> None:
        self._own_account.sample()
        self._own_account.report(busy_seconds=time.thread_time())
        self._reap()
        for unit in self._units:
            deaths = [x.check(elapsed, self._mailbox.is_bound(x.name)) for x in unit.children]
            # A rank's death makes the engine fail too, so the last is the likelier cause.
            if death := next(filter(None, reversed(deaths)), None):
                self._replace(unit, death)
            if not unit.children and time.monotonic() >= unit.due and not self.is_exiting([unit]):
                self._start(unit)
            if unit.ready and not unit.restarts:
                unit.first_start_seconds = min(unit.first_start_seconds, unit.children[0].age)

    def restart_largest(self, fate: str) -> None:
        """Restarts the process that has the most memory, and logs that it met this fate."""
        running = [(child, unit) for unit in self._units for child in unit.children]
        if running:
            child, unit = max(running, key=lambda each: each[0].account.memory_bytes)
            self._replace(unit, child.death(fate))

    def processes(self) -> list[Process]:
        listed = []
        for unit in self._units:
            for seat, child in itertools.zip_longest(unit.seats, unit.children):
                pid, load = (child.pid, child.load) if child else (None, {})
                place = seat.role, pid, seat.post.model, unit.replica
                memory = child.account.memory_bytes if child else 0
                listed.append(Process(*place, unit.restarts, load, seat.post.index, memory))
        return listed

    def supervisor(self) -> Process:
        memory = self._own_account.memory_bytes
        return Process("supervisor", os.getpid(), None, None, 0, {}, 0, memory)

    def kill(self) -> None:
        """Ends every process, and waits for their exits. For use after the supervisor's loop."""
        for unit in self._units:
            self._kill(unit)
        for child, _, deadline in self._killed:
            child.wait(deadline - time.monotonic())

    def _kill(self, unit: Unit) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        while unit.children:
            (child := unit.children.pop(0)).kill()
            if not child.exited:
                self._killed.append(_Killed(child, unit, deadline))

    def _reap(self) -> None:
        self._overdue = [child for child in self._overdue if not child.exited]
        self._killed = [each for each in self._killed if not each.child.exited]
        for each in [each for each in self._killed if time.monotonic() > each.deadline]:
            child = each.child
            log.error("the %s (pid %d) was killed, and has not exited", child.role, child.pid)
            self._killed.remove(each)
            self._overdue.append(child)

    def _start(self, unit: Unit) -> None:
        peers: dict[Role, list[str]] = {role: [] for role in get_args(Role)}
        for name, role in (unit.names | (unit.partner.names if unit.partner else {})).items():
            peers[role].append(name)
        # A first start may compile for hours. A later one finds that work done.
        start_timeout = 2 * unit.first_start_seconds + unit.settings.step_timeout
        ranks_file = -1
        try:
            with ExitStack() as files:
                if len(unit.seats) > 1:
                    files.callback(os.close, ranks_file := machine.shared_memory(0))
                for name, (post, role, _) in zip(unit.names, unit.seats, strict=True):
                    files.callback(os.close, notes_file := machine.shared_memory(in_flight.SIZE))
                    place = role, name, peers, self._folder
                    task = Assignment(*place, unit.settings, unit.subject, notes_file, ranks_file)
                    unit.children.append(Child(task, unit.berth, start_timeout, post, self.totals))
        except OSError as error:
            self._replace(unit, Death(f"cannot start the {unit.seats[0].role}: {error}"))
        else:
            unit.children[0].partner = unit.partner.name if unit.partner else None

    def _replace(self, unit: Unit, death: Death) -> None:
        self.latest_cause = unit.cause = death.cause
        dead, in_hand = unit.names, unit.children[0].in_hand if unit.children else {}
        delay = unit.count_death()
        self._kill(unit)
        for totals in (self.totals[seat.post] for seat in unit.seats):
            totals["restarts"] = totals.get("restarts", 0) + 1
        if not unit.failure:  # or else its model says what follows
            log.warning("%s; restarting it%s", death.cause, f" in {delay:g} s" if delay else "")
        elif unit.failed_starts > MAX_FAILED_STARTS:
            log.error("%s is still down: %s", unit.name, death.cause)
        self._mailbox.bury(*dead)
        for (name, role), successor in zip(dead.items(), unit.names, strict=True):
            news = Replaced(role, name, successor, in_hand, death.from_outside)
            self.tell_frontends(news)  # even one that has yet to start: it has statuses waiting
            for survivor in self.children:
                if survivor.role != "frontend":
                    self._mailbox.send(survivor.name, news)
