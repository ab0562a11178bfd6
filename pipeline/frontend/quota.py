"""A key's allowance for each minute."""

import time
from collections.abc import Callable

from pipeline.errors import too_many_requests


class Quota:
    """Refills evenly, up to a minute's worth. Output is not known ahead, so it can go into debt."""

    def __init__(
        self, per_minute: int | None, unit: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.left = float(per_minute or 0)  # callers subtract what they use
        self._per_minute = per_minute
        self._unit = unit
        self._clock = clock
        self._refilled = clock()

    def check(self) -> None:
        if not self._per_minute:
            return
        now, rate = self._clock(), self._per_minute / 60
        self.left = min(self.left + (now - self._refilled) * rate, self._per_minute)
        self._refilled = now
        if self.left < 1:
            message = f"This key is over its limit of {self._per_minute} {self._unit} a minute."
            raise too_many_requests(message, "rate_limit_exceeded", (1 - self.left) / rate)
