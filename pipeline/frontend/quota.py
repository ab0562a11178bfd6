"""Each key's allowances for a minute, over all models and frontends."""

import time
from collections.abc import Callable
from typing import NamedTuple

from pipeline.config import Settings
from pipeline.errors import too_many_requests
from pipeline.frontend.access import tenant_names
from pipeline.ledger import Ledger, Tallies

PROBE = "probe"  # the tenant of the server's own requests, which no limit applies to


class Quota:
    """Refills evenly, up to a minute's worth. Output is not known ahead, so it can go into debt.

    It is two numbers that frontends can merge: what was spent, a sum, and the refill that
    overflowed, which only grows and so is the largest that any of them has seen.
    """

    def __init__(
        self,
        per_minute: int | None,
        unit: str,
        tallies: Tallies,
        number: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._per_minute = per_minute
        self._unit = unit
        self._tallies = tallies
        self._spent, self._overflowed = 2 * number, 2 * number + 1
        self._clock = clock

    def spend(self, amount: int) -> None:
        if self._per_minute:
            self._tallies.add(self._spent, amount)

    def check(self) -> None:
        if not self._per_minute:
            return
        rate = self._per_minute / 60
        unspent = self._clock() * rate - self._tallies.total(self._spent)
        overflowed = max(unspent, *self._tallies.shares(self._overflowed))
        self._tallies.set(self._overflowed, overflowed)
        if (left := self._per_minute - (overflowed - unspent)) < 1:
            message = f"This key is over its limit of {self._per_minute} {self._unit} a minute."
            raise too_many_requests(message, "rate_limit_exceeded", (1 - left) / rate)


class Tenant(NamedTuple):
    name: str
    number: int
    requests: Quota
    tokens: Quota


def make_tenants(settings: Settings, ledger: Ledger) -> dict[str, Tenant]:
    names, tenants = [PROBE, *tenant_names(settings)], {}
    requests, tokens = ledger.counters(2 * len(names)), ledger.counters(2 * len(names))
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
