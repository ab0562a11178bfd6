"""Decides whether a request causes a stage's crashes, or was only in flight at the time."""

import logging
from collections import defaultdict

from pipeline.errors import RequestError
from pipeline.messages.base import Role
from pipeline.messages.control import ProcessReplaced

log = logging.getLogger(__name__)

# An external kill says little about a request, but the request may have provoked a watchdog.
EXTERNAL_KILL_WEIGHT = 0.2


class CrashHistory:
    """The crashes that one request was in flight for.

    After two crashes with no progress between them, the request is quarantined and retried alone.
    It is blamed if it then crashes a stage twice at the same position.
    """

    def __init__(self, *, quarantined: bool = False) -> None:
        self.quarantined = quarantined
        self.position = 0  # at the latest crash
        self._delivered = -1  # the tokens that the client had at the latest crash
        self._isolated_crashes: defaultdict[tuple[Role, int], float] = defaultdict(float)

    def record_crash(self, death: ProcessReplaced, position: int, delivered: int = 0) -> bool:
        """Records a crash, and returns whether the request is to blame."""
        if self.quarantined and len(death.in_flight) == 1:
            key = death.role, position
            self._isolated_crashes[key] += EXTERNAL_KILL_WEIGHT if death.from_outside else 1
            if round(self._isolated_crashes[key], 3) >= 2:
                return True
        # The last tokens before a crash can be lost with the process, so either sign will do.
        stuck = delivered == self._delivered or position == self.position
        self.quarantined |= stuck and self._delivered >= 0
        self.position, self._delivered = position, delivered
        return False


def keeps_crashing(request: str, role: Role) -> RequestError:
    """Logs and returns a blamed request's error: a 422, since clients and proxies retry a 5xx."""
    log.error("request %s keeps crashing the %s, and is refused", request, role)
    message = f"This request crashes or freezes the server's {role} each time. Do not retry it."
    headers = {"x-should-retry": "false"}
    return RequestError(message, status=422, code="request_crashes_server", headers=headers)
