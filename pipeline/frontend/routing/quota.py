"""Each key's allowances for a minute, over all models and frontends."""

import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from pipeline.config import Settings
from pipeline.errors import too_many_requests
from pipeline.frontend.http.auth import tenant_names
from pipeline.storage.shared_counters import CounterArray, SharedCounters

PROBE = "probe"  # the tenant of the server's own requests, which no limit applies to
FIRST_RESERVATION, LATER_RESERVATION = 256, 16  # tokens


class Quota:
    """Refills evenly, up to a minute's worth. A long prompt can take it into debt.

    It is two numbers that frontends can merge: what was spent, a sum, and the refill that
    overflowed, which only grows and so is the largest that any of them has seen.
    """

    def __init__(
        self,
        per_minute: int | None,
        unit: str,
        array: CounterArray,
        number: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.per_minute = per_minute
        self._unit = unit
        self._array = array
        self._spent, self._overflowed = 2 * number, 2 * number + 1
        self._clock = clock

    def spend(self, amount: int) -> None:
        if self.per_minute:
            self._array.add(self._spent, amount)

    def left(self) -> float:
        if not self.per_minute:
            return math.inf
        unspent = self._clock() * self.per_minute / 60 - self._array.total(self._spent)
        overflowed = max(unspent, *self._array.shares(self._overflowed))
        self._array.set(self._overflowed, overflowed)
        return self.per_minute - (overflowed - unspent)

    def check(self, needed: int = 1) -> None:
        """Raises a 429 unless that much is left."""
        if self.per_minute and (shortfall := needed - self.left()) > 0:
            message = f"This key is over its limit of {self.per_minute} {self._unit} a minute."
            raise too_many_requests(
                message, "rate_limit_exceeded", 60 * shortfall / self.per_minute
            )


class Reservation:
    """The output tokens that a request has paid for and not yet had."""

    __slots__ = ("_quota", "tokens")

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self.tokens = 0 if quota.per_minute else sys.maxsize

    def open(self, max_tokens: int, explicit: bool) -> None:
        """Reserves for an output of at most `most` tokens, or raises a 429.

        A limit that the client set is reserved whole, if a minute's allowance covers it. Any other
        reply pays as it goes, or one chat with no limit would lock out the rest of its key.
        """
        if per_minute := self._quota.per_minute:
            if not (explicit and max_tokens <= per_minute):
                max_tokens = min(max_tokens, FIRST_RESERVATION, math.ceil(per_minute / 4))
            self._quota.check(max(1, max_tokens))
            self._quota.spend(max_tokens)
            self.tokens += max_tokens

    def extend(self) -> bool:
        """Reserves a few more tokens. False if the allowance has none."""
        more = int(min(LATER_RESERVATION, max(0, self._quota.left())))
        self._quota.spend(more)
        self.tokens += more
        return more > 0

    def refund(self) -> None:
        self._quota.spend(-self.tokens)
        self.tokens = 0


class Tenant(NamedTuple):
    name: str
    number: int
    requests: Quota
    tokens: Quota


def make_tenants(settings: Settings, counters: SharedCounters) -> dict[str, Tenant]:
    names, tenants = [PROBE, *tenant_names(settings)], {}
    requests, tokens = counters.counters(2 * len(names)), counters.counters(2 * len(names))
    for number, name in enumerate(names):
        limits = settings.requests_per_minute, settings.tokens_per_minute
        per_minute = (None, None) if name == PROBE else limits
        tenants[name] = Tenant(
            name,
            number,
            Quota(per_minute[0], "requests", requests, number),
            Quota(per_minute[1], "tokens", tokens, number),
        )
    return tenants
