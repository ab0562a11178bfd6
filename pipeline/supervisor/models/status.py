"""Keeps the frontends up to date."""

import time
from collections.abc import Callable

import msgspec

from pipeline.messages.base import Message
from pipeline.messages.control import Found
from pipeline.messages.status import Status
from pipeline.supervisor.models.manager import Catalog
from pipeline.supervisor.processes.manager import Crew

# What decides where requests go is sent at once. The gauges are sent at the first poll after this
# long, which also shows a frontend that it has a supervisor.
REPEAT_SECONDS = 0.09


class Announcer:
    def __init__(self, send: Callable[[str, Message], None], crew: Crew, catalog: Catalog) -> None:
        self._send = send
        self._crew = crew
        self._catalog = catalog
        self._latest = Status()
        self._born = time.monotonic()
        self._due = 0.0

    def announce(self, draining: bool) -> None:
        catalog, latest = self._catalog, self._latest
        opened = [copy for copy in catalog.copies if copy.capacity]
        status = Status(
            revision=catalog.revision,
            started=catalog.started,
            draining=draining,
            frontends=[unit.name for unit in self._crew.frontends],
            models=catalog.statuses(),
            copies={copy.number: copy.status() for copy in opened},
        )
        if status == latest and time.monotonic() < self._due:
            return
        self._latest, self._due = status, time.monotonic() + REPEAT_SECONDS
        status = msgspec.structs.replace(
            status,
            processes=self._crew.processes(),
            supervisor=self._crew.supervisor(),
            totals=list(self._crew.totals.items()),
            born=self._born,
        )
        for frontend in status.frontends:
            for copy in opened:
                if frontend not in latest.frontends or copy.number not in latest.copies:
                    model = msgspec.Raw(msgspec.msgpack.encode(copy.model))
                    self._send(frontend, Found(copy.number, model))
            self._send(frontend, status)
