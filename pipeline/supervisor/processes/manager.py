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
from pipeline.ipc.stage import ProcessArgs
from pipeline.ipc.transport import Mailbox
from pipeline.messages.base import Message, Role
from pipeline.messages.control import FrontendStatus, ProcessesRemoved, ProcessReplaced
from pipeline.messages.inboxes import FromChild, ToSupervisor
from pipeline.messages.status import ProcessStatus, WorkerId
from pipeline.storage import in_flight
from pipeline.supervisor.processes.child import ChildProcess, Death
from pipeline.supervisor.processes.restart_group import MAX_FAILED_STARTS, RestartGroup, WorkerSpec
from pipeline.supervisor.processes.totals import ProcessCounters, Totals

log = logging.getLogger(__name__)

# How long a killed process is waited for. One that is stuck in a driver call may never exit.
EXIT_SECONDS = 10.0


class _Killed(NamedTuple):
    """A process that has been killed, and still holds its memory and its device."""

    child: ChildProcess
    group: RestartGroup
    deadline: float  # after which nothing waits for its exit


class ProcessManager:
    def __init__(self, mailbox: Mailbox[ToSupervisor], folder: str) -> None:
        self.latest_cause = ""  # of a death
        self.totals: Totals = defaultdict(dict)
        self._supervisor_counters = ProcessCounters(
            self.totals, WorkerId("supervisor"), os.getpid()
        )
        self._mailbox = mailbox
        self._folder = folder
        self._groups: list[RestartGroup] = []
        self._killed: list[_Killed] = []
        self._overdue: list[ChildProcess] = []  # killed too, and kept only to be reaped
        self._numbers: defaultdict[Role, itertools.count[int]] = defaultdict(itertools.count)

    @property
    def frontends(self) -> list[RestartGroup]:
        return [group for group in self._groups if group.specs[0].role == "frontend"]

    @property
    def children(self) -> list[ChildProcess]:
        return [child for group in self._groups for child in group.children]

    @property
    def ready(self) -> bool:
        return all(group.ready for group in self._groups)

    def is_exiting(self, groups: Collection[RestartGroup] | None = None) -> bool:
        """Whether a killed process, of these units or of any, is still worth waiting for."""
        return any(groups is None or each.group in groups for each in self._killed)

    def spec(self, role: Role, model: str | None, index: int) -> WorkerSpec:
        return WorkerSpec(WorkerId(role, model, index), role, next(self._numbers[role]))

    def add(self, groups: list[RestartGroup]) -> None:
        self._groups += groups

    def remove(self, groups: list[RestartGroup]) -> None:
        names = [name for group in groups for name in group.names]
        for group in groups:
            self._kill(group)
            self._groups.remove(group)
        self._mailbox.remove(*names)
        self.send_to_frontends(ProcessesRemoved(names))

    def send_to_frontends(self, message: Message) -> None:
        for group in self.frontends:
            self._mailbox.send(group.name, message)

    def frontend_statuses(self) -> list[FrontendStatus]:
        """Each frontend's latest word. One that has not spoken yet has heard nothing."""
        return [
            next((child.frontend_status for child in group.children), None)
            or FrontendStatus("", -1, [], False)
            for group in self.frontends
        ]

    def handle(self, message: FromChild) -> None:
        for group in self._groups:
            for child in group.children:
                if child.name == message.process:  # or else these are last words
                    child.handle(group.check_arithmetic(message))

    def poll(self, elapsed: float) -> None:
        self._supervisor_counters.sample()
        self._supervisor_counters.report(busy_seconds=time.thread_time())
        self._reap()
        for group in self._groups:
            deaths = [x.check(elapsed, self._mailbox.is_bound(x.name)) for x in group.children]
            # A rank's death makes the engine fail too, so the last is the likelier cause.
            if death := next(filter(None, reversed(deaths)), None):
                self._replace(group, death)
            if (
                not group.children
                and time.monotonic() >= group.restart_at
                and not self.is_exiting([group])
            ):
                self._start(group)
            if group.ready and not group.restarts:
                group.first_start_seconds = min(group.first_start_seconds, group.children[0].age)

    def restart_largest(self, outcome: str) -> None:
        """Restarts the process that has the most memory, and logs that it met this fate."""
        running = [(child, group) for group in self._groups for child in group.children]
        if running:
            child, group = max(running, key=lambda each: each[0].counters.memory_bytes)
            self._replace(group, child.death(outcome))

    def processes(self) -> list[ProcessStatus]:
        listed = []
        for group in self._groups:
            for spec, child in itertools.zip_longest(group.specs, group.children):
                pid, load = (child.pid, child.load) if child else (None, {})
                place = spec.role, pid, spec.worker_id.model, group.replica
                memory = child.counters.memory_bytes if child else 0
                listed.append(
                    ProcessStatus(*place, group.restarts, load, spec.worker_id.index, memory)
                )
        return listed

    def supervisor(self) -> ProcessStatus:
        memory = self._supervisor_counters.memory_bytes
        return ProcessStatus("supervisor", os.getpid(), None, None, 0, {}, 0, memory)

    def kill(self) -> None:
        """Ends every process, and waits for their exits. For use after the supervisor's loop."""
        for group in self._groups:
            self._kill(group)
        for child, _, deadline in self._killed:
            child.wait(deadline - time.monotonic())

    def _kill(self, group: RestartGroup) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        while group.children:
            (child := group.children.pop(0)).kill()
            if not child.exited:
                self._killed.append(_Killed(child, group, deadline))

    def _reap(self) -> None:
        self._overdue = [child for child in self._overdue if not child.exited]
        self._killed = [each for each in self._killed if not each.child.exited]
        for each in [each for each in self._killed if time.monotonic() > each.deadline]:
            child = each.child
            log.error("the %s (pid %d) was killed, and has not exited", child.role, child.pid)
            self._killed.remove(each)
            self._overdue.append(child)

    def _start(self, group: RestartGroup) -> None:
        peers: dict[Role, list[str]] = {role: [] for role in get_args(Role)}
        for name, role in (group.names | (group.peer.names if group.peer else {})).items():
            peers[role].append(name)
        # A first start may compile for hours. A later one finds that work done.
        start_timeout = 2 * group.first_start_seconds + group.settings.step_timeout
        ranks_file = -1
        try:
            with ExitStack() as files:
                if len(group.specs) > 1:
                    files.callback(os.close, ranks_file := machine.shared_memory(0))
                for name, (worker_id, role, _) in zip(group.names, group.specs, strict=True):
                    files.callback(
                        os.close, in_flight_file := machine.shared_memory(in_flight.SIZE)
                    )
                    place = role, name, peers, self._folder
                    task = ProcessArgs(
                        *place,
                        group.settings,
                        group.role_args,
                        in_flight_file,
                        ranks_file,
                        group.memory_plan,
                    )
                    group.children.append(
                        ChildProcess(task, group.placement, start_timeout, worker_id, self.totals)
                    )
        except OSError as error:
            self._replace(group, Death(f"cannot start the {group.specs[0].role}: {error}"))
        else:
            group.children[0].peer = group.peer.name if group.peer else None

    def _replace(self, group: RestartGroup, death: Death) -> None:
        self.latest_cause = group.cause = death.cause
        dead, in_flight = group.names, group.children[0].in_flight if group.children else {}
        delay = group.record_death()
        self._kill(group)
        for totals in (self.totals[spec.worker_id] for spec in group.specs):
            totals["restarts"] = totals.get("restarts", 0) + 1
        if not group.failure:  # or else its model says what follows
            log.warning("%s; restarting it%s", death.cause, f" in {delay:g} s" if delay else "")
        elif group.failed_starts > MAX_FAILED_STARTS:
            log.error("%s is still down: %s", group.name, death.cause)
        self._mailbox.remove(*dead)
        for (name, role), successor in zip(dead.items(), group.names, strict=True):
            notice = ProcessReplaced(role, name, successor, in_flight, death.from_outside)
            self.send_to_frontends(
                notice
            )  # even one that has yet to start: it has statuses waiting
            for survivor in self.children:
                if survivor.role != "frontend":
                    self._mailbox.send(survivor.name, notice)
