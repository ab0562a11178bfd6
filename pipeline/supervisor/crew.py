"""The child processes: starts them, restarts the dead and the frozen, and tells the others."""

import itertools
import logging
import os
import time
from collections import defaultdict
from typing import get_args

from pipeline import machine, notes
from pipeline.messages import (
    Dismissed,
    FromChild,
    Message,
    Post,
    Process,
    Progress,
    Replaced,
    Role,
    ToSupervisor,
)
from pipeline.stage import Assignment
from pipeline.supervisor.child import Child, Death
from pipeline.supervisor.totals import Account, Totals
from pipeline.supervisor.unit import MAX_FAILED_STARTS, Seat, Unit
from pipeline.transport import Mailbox

log = logging.getLogger(__name__)


class Crew:
    def __init__(self, mailbox: Mailbox[ToSupervisor], folder: str) -> None:
        self.latest_cause = ""  # of a death
        self.totals: Totals = defaultdict(dict)
        self._own_account = Account(self.totals, Post("supervisor"), os.getpid())
        self._mailbox = mailbox
        self._folder = folder
        self._units: list[Unit] = []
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

    def seat(self, role: Role, model: str | None, index: int) -> Seat:
        return Seat(Post(role, model, index), role, next(self._numbers[role]))

    def hire(self, units: list[Unit]) -> None:
        self._units += units

    def dismiss(self, units: list[Unit]) -> None:
        names = [name for unit in units for name in unit.names]
        for unit in units:
            unit.kill()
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
        for child in self.children:
            if child.name == message.process:  # or else these are last words
                child.hear(message)

    def tend(self, elapsed: float) -> None:
        self._own_account.sample()
        self._own_account.report(busy_seconds=time.thread_time())
        for unit in self._units:
            deaths = [child.check(elapsed) for child in unit.children]
            # A rank's death makes the engine fail too, so the last is the likelier cause.
            if death := next(filter(None, reversed(deaths)), None):
                self._replace(unit, death)
            if not unit.children and time.monotonic() >= unit.due:
                self._start(unit)
            if unit.ready and not unit.restarts:
                unit.first_start_seconds = min(unit.first_start_seconds, unit.children[0].age)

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
        for unit in self._units:
            unit.kill()

    def _start(self, unit: Unit) -> None:
        peers: dict[Role, list[str]] = {role: [] for role in get_args(Role)}
        for name, role in (unit.names | (unit.partner.names if unit.partner else {})).items():
            peers[role].append(name)
        # A first start may compile for hours. A later one finds that work done.
        start_timeout = 2 * unit.first_start_seconds + unit.settings.step_timeout
        try:
            for name, (post, role, _) in zip(unit.names, unit.seats, strict=True):
                file = machine.shared_memory(notes.SIZE)
                task = Assignment(
                    role, name, peers, self._folder, unit.settings, unit.subject, file
                )
                try:
                    unit.children.append(Child(task, unit.berth, start_timeout, post, self.totals))
                finally:
                    os.close(file)
        except OSError as error:
            self._replace(unit, Death(f"cannot start the {unit.seats[0].role}: {error}"))
        else:
            unit.children[0].partner = unit.partner.name if unit.partner else None

    def _replace(self, unit: Unit, death: Death) -> None:
        self.latest_cause = unit.cause = death.cause
        dead, in_hand = unit.names, unit.children[0].in_hand if unit.children else {}
        delay = unit.retire()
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
