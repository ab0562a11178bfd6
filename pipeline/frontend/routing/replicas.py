"""A copy's replicas, as a frontend knows them: which take work, and which is kept for a trial."""

import time

from msgspec.structs import replace

from pipeline.frontend.routing.router import Router
from pipeline.messages.requests import Prompt
from pipeline.messages.status import Capacity, ReplicaStatus

# How long batches stay halved after crashes that no one request causes.
BATCH_LIMIT_SECONDS = 300.0


class Replicas:
    def __init__(self, router: Router, instance: int, capacity: Capacity) -> None:
        self.all: list[ReplicaStatus] = []
        self.court: int | None = None  # the one where this frontend tries suspects
        self._router = router
        self._reservations = router.reservations(instance)
        self._capacity = capacity
        self._max_open, self._limited_until = 0, 0.0

    def mark_dead(self, process: str) -> int | None:
        """Returns the replica that the dead process belonged to, if it is one of these."""
        for number, replica in enumerate(self.all):
            if process in (replica.engine, replica.detokenizer):
                self.all[number] = replace(replica, state="starting")
                return number
        return None

    def available(self) -> dict[int, str]:
        """The engines that take any request. No frontend uses one that another has for a trial."""
        return {
            number: replica.engine
            for number, replica in enumerate(self.all)
            if replica.state == "ready" and not self.reserved(number)
        }

    def reserved(self, number: int) -> bool:
        return self._reservations.total(number) > 0

    def hold_court(self, number: int | None) -> None:
        for replica, change in ((self.court, -1), (number, 1)):
            if replica is not None:
                self._reservations.add(replica, change)
        self.court = number

    def open_court(self) -> int | None:
        """The replica for a trial, if it is ready. Frontends take turns, in the order of seats."""
        if self.court is None or self.all[self.court].state != "ready":
            return None
        reservations = self._reservations
        return (
            None
            if any(reservations.shares(self.court)[: reservations.frontend_index])
            else self.court
        )

    def limit_batches(self, size: int) -> None:
        self._max_open, self._limited_until = size, time.monotonic() + BATCH_LIMIT_SECONDS

    def choose(self, prompt: Prompt) -> int | None:
        engines = self.available()
        if time.monotonic() < self._limited_until:
            engines = {
                n: x for n, x in engines.items() if self._router.open.total(n) < self._max_open
            }
        return self._router.choose(prompt, engines, self._capacity) if engines else None

    def count(self, number: int, change: int) -> None:
        self._router.open.add(number, change)
