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
        process_manager: ProcessManager,
        model_manager: ModelManager,
    ) -> None:
        self._send = send
        self._process_manager = process_manager
        self._model_manager = model_manager
        self._latest = Status()
        self._started_at = time.monotonic()
        self._due = 0.0

    def publish(self, draining: bool) -> None:
        model_manager, latest = self._model_manager, self._latest
        opened = [instance for instance in model_manager.instances if instance.capacity]
        status = Status(
            revision=model_manager.revision,
            started=model_manager.started,
            draining=draining,
            frontends=[group.name for group in self._process_manager.frontends],
            models=model_manager.statuses(),
            instances={instance.number: instance.status() for instance in opened},
        )
        if status == latest and time.monotonic() < self._due:
            return
        self._latest, self._due = status, time.monotonic() + REPEAT_SECONDS
        status = msgspec.structs.replace(
            status,
            processes=self._process_manager.processes(),
            supervisor=self._process_manager.supervisor(),
            totals=list(self._process_manager.totals.items()),
            started_at=self._started_at,
        )
        for frontend in status.frontends:
            for instance in opened:
                if frontend not in latest.frontends or instance.number not in latest.instances:
                    model = msgspec.Raw(msgspec.msgpack.encode(instance.model))
                    self._send(frontend, ModelLoaded(instance.number, model))
            self._send(frontend, status)
