"""Tells a request that crashes a stage from those that happen to be there when it dies."""

import logging

from pipeline.errors import RequestError
from pipeline.messages import Role

log = logging.getLogger(__name__)


class Suspicion:
    """Caught in two deaths with no progress between, a request is tried alone.

    If it then dies twice at the same position, it is the cause.
    """

    def __init__(self) -> None:
        self.on_trial = False
        self.position = 0  # at the latest death
        self._delivered = -1  # the tokens that its client had then
        self._deaths_alone: set[tuple[Role, int]] = set()

    def convicts(self, role: Role, position: int, delivered: int = 0, alone: bool = True) -> bool:
        """Records a death."""
        if self.on_trial and alone:
            if (role, position) in self._deaths_alone:
                return True
            self._deaths_alone.add((role, position))
        # The last tokens before a crash can be lost with the process, so either sign will do.
        stuck = delivered == self._delivered or position == self.position
        self.on_trial |= stuck and self._delivered >= 0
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
