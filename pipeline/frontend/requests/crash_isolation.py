"""Tells a request that crashes a stage from those that happen to be there when it dies."""

import logging
from collections import defaultdict

from pipeline.errors import RequestError
from pipeline.messages.base import Role
from pipeline.messages.control import ProcessReplaced

log = logging.getLogger(__name__)

# A kill from outside says little about a request, but a watchdog's could still be its doing.
WEIGHT_FROM_OUTSIDE = 0.2


class CrashHistory:
    """Caught in two deaths with no progress between, a request is tried alone.

    If it then dies twice at the same position, it is the cause.
    """

    def __init__(self, *, quarantined: bool = False) -> None:
        self.quarantined = quarantined
        self.position = 0  # at the latest death
        self._delivered = -1  # the tokens that its client had then
        self._deaths_alone: defaultdict[tuple[Role, int], float] = defaultdict(float)

    def record_crash(self, death: ProcessReplaced, position: int, delivered: int = 0) -> bool:
        """Records a death."""
        if self.quarantined and len(death.in_flight) == 1:
            place = death.role, position
            self._deaths_alone[place] += WEIGHT_FROM_OUTSIDE if death.from_outside else 1
            if round(self._deaths_alone[place], 3) >= 2:
                return True
        # The last tokens before a crash can be lost with the process, so either sign will do.
        stuck = delivered == self._delivered or position == self.position
        self.quarantined |= stuck and self._delivered >= 0
        self.position, self._delivered = position, delivered
        return False


def keeps_crashing(request: str, role: Role) -> RequestError:
    """Not a 5xx, which clients and proxies send again."""
    log.error("request %s keeps crashing the %s, and is refused", request, role)
    return RequestError(
        f"This request crashes or freezes the server's {role} each time. Do not retry it.",
        status=422,
        code="request_crashes_server",
        headers={"x-should-retry": "false"},
    )
