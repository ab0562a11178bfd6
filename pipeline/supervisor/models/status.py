"""Keeps the frontends up to date."""

import time
from collections.abc import Callable

import msgspec

from pipeline.messages.base import Message
from pipeline.messages.control import ModelLoaded
from pipeline.messages.status import Status
from pipeline.supervisor.models.manager import ModelManager
from pipeline.supervisor.processes.manager import ProcessManager

# What decides where requests go is sent at once. The gauges are sent at the first poll after this
# long, which also shows a frontend that it has a supervisor.
REPEAT_SECONDS = 0.09


class StatusPublisher:
    def __init__(
        self,
        send: Callable[[str, Message], None],
        processes: ProcessManager,
        models: ModelManager,
    ) -> None:
        self._send = send
        self._processes = processes
        self._models = models
        self._latest = Status()
        self._started_at = time.monotonic()
        self._due = 0.0

    def publish(self, draining: bool) -> None:
        models, latest = self._models, self._latest
        opened = [instance for instance in models.instances if instance.capacity]
        status = Status(
            revision=models.revision,
            started=models.started,
            draining=draining,
            frontends=[group.name for group in self._processes.frontends],
            models=models.statuses(),
            instances={instance.number: instance.status() for instance in opened},
        )
        if status == latest and time.monotonic() < self._due:
            return
        self._latest, self._due = status, time.monotonic() + REPEAT_SECONDS
        status = msgspec.structs.replace(
            status,
            processes=self._processes.processes(),
            supervisor=self._processes.supervisor(),
            totals=list(self._processes.totals.items()),
            started_at=self._started_at,
        )
        for frontend in status.frontends:
            for instance in opened:
                if frontend not in latest.frontends or instance.number not in latest.instances:
                    model = msgspec.Raw(msgspec.msgpack.encode(instance.model))
                    self._send(frontend, ModelLoaded(instance.number, model))
            self._send(frontend, status)
