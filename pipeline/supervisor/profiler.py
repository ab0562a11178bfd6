"""Takes a profile: has every process record its spans, and gathers them into one trace."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterator

from pipeline.errors import RequestError
from pipeline.ipc.stage import SUPERVISOR
from pipeline.messages.base import Message, frontend_of
from pipeline.messages.control import SetProfiling, Spans, StartProfile, SupervisorReply
from pipeline.supervisor.background import in_thread
from pipeline.supervisor.processes.manager import ProcessManager
from pipeline.telemetry.spans import recorder
from pipeline.telemetry.trace import ProfiledProcess, build_trace

MOST_BYTES = 12 << 20  # of spans, which are about three times that as JSON
PATIENCE_SECONDS = 10.0  # for a process that is in a long step when the profile ends


class Profiler:
    def __init__(
        self, send: Callable[[str, Message], None], process_manager: ProcessManager
    ) -> None:
        self._send = send
        self._process_manager = process_manager
        self._profile = ""  # the id of the one that is running
        self._deadline = math.inf
        self._watched: dict[str, ProfiledProcess] = {}
        self._size = 0

    def begin(self, asked: StartProfile) -> Generator[None, None, SupervisorReply]:
        """Its steps yield while they wait. Raises RequestError."""
        if self._profile:
            message = "A profile is already running. `DELETE /admin/profile` ends it."
            if time.monotonic() >= self._deadline:
                message = "The last profile is still being gathered. Try again in a moment."
            raise RequestError(message, status=409, code="profile_running")
        self._profile, self._deadline, self._size = asked.id, time.monotonic() + asked.seconds, 0
        return self._steps(asked)

    def end(self, profile: str | None = None) -> None:
        if profile in (None, self._profile):
            self._deadline = 0.0

    def handle(self, spans: Spans) -> None:
        if spans.profile == self._profile and (process := self._watched.get(spans.process)):
            process.batches.append(spans.batch)
            process.complete = spans.last
            self._size += len(spans.batch)

    def _steps(self, asked: StartProfile) -> Generator[None, None, SupervisorReply]:
        start, notes = time.monotonic(), []
        try:
            yield from self._record(SetProfiling(asked.id, True, asked.torch))
            end = time.monotonic()
            if self._size > MOST_BYTES:
                notes.append(f"The profile reached its size limit after {end - start:.1f} s.")
            yield from self._gather(SetProfiling(asked.id, False))
            watched, self._watched = list(self._watched.values()), {}
            for process in (each for each in watched if not each.complete):
                outcome = "does not answer" if process.frozen else "ended"
                notes.append(f"{process.name} {outcome}, so its last spans are missing.")
            trace = in_thread(build_trace, watched, start, end, notes)
            while not trace.done():
                yield
            if error := trace.exception():
                raise RequestError(f"The trace could not be built: {error!r}", status=500)
            return SupervisorReply(asked.id, trace=trace.result())
        finally:
            recorder.stop(SUPERVISOR)
            self._profile, self._watched = "", {}

    def _record(self, watch: SetProfiling) -> Iterator[None]:
        self._watched[SUPERVISOR] = ProfiledProcess(SUPERVISOR, SUPERVISOR, os.getpid())
        recorder.start(watch.profile)
        while True:
            for (
                child
            ) in self._process_manager.children:  # again and again, since some start meanwhile
                if child.ready and child.name not in self._watched:
                    self._watched[child.name] = ProfiledProcess(
                        child.name, child.role, child.pid, child.worker_id.model
                    )
                    self._send(child.name, watch)
            yield
            for spans in recorder.take(SUPERVISOR):
                self.handle(spans)
            wanted = frontend_of(watch.profile) in (
                group.name for group in self._process_manager.frontends
            )
            if time.monotonic() >= self._deadline or self._size > MOST_BYTES or not wanted:
                self.end()
                return

    def _gather(self, watch: SetProfiling) -> Iterator[None]:
        for spans in recorder.stop(SUPERVISOR):
            self.handle(spans)
        waiting, deadline = self._watched.keys() - {SUPERVISOR}, time.monotonic() + PATIENCE_SECONDS
        for name in waiting:
            self._send(name, watch)
        while waiting and time.monotonic() < deadline:
            yield
            alive = {child.name for child in self._process_manager.children}
            waiting = {name for name in waiting & alive if not self._watched[name].complete}
        for name in waiting:
            self._watched[name].frozen = True
