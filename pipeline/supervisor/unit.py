"""Processes that start and restart together: a stage, or an engine with its ranks."""

import math
import time
from typing import NamedTuple

from pipeline.messages import Role
from pipeline.supervisor.child import Child

# Seconds before a restart, by the number of early deaths in a row before this one.
BACK_OFF = (0.0, 0.25, 0.5, 1.0, 2.0, 4.0)
# A process that lives this long, or gets to work on a request, has not died early.
SETTLED_SECONDS = 10.0


class Seat(NamedTuple):
    role: Role
    number: int


class Unit:
    def __init__(self, *seats: Seat) -> None:
        self.seats = seats
        self.children: list[Child] = []  # one for each seat, or none while a restart waits
        self.restarts = 0
        self.failed_starts = 0  # in a row
        self.due = 0.0
        self.first_start_seconds = math.inf
        self._early_deaths = 0

    @property
    def ready(self) -> bool:
        return bool(self.children) and all(child.ready for child in self.children)

    @property
    def names(self) -> dict[str, Role]:
        """New for each restart, so that nothing meant for a dead process reaches its successor."""
        suffix = f".{self.restarts}" if self.restarts else ""
        return {f"{role}-{number}{suffix}": role for role, number in self.seats}

    def retire(self) -> float:
        """Ends its processes, and returns the seconds until they are started again."""
        leader = self.children[0]
        self.failed_starts = 0 if self.ready else self.failed_starts + 1
        if self.ready and (leader.has_worked or leader.age > SETTLED_SECONDS):
            self._early_deaths = 0
        delay = BACK_OFF[min(self._early_deaths, len(BACK_OFF) - 1)]
        self._early_deaths += 1
        self.kill()
        self.restarts += 1
        self.due = time.monotonic() + delay
        return delay

    def kill(self) -> None:
        while self.children:
            self.children.pop(0).kill()
