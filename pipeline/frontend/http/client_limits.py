"""Keeps a frontend within its open files, and within a budget for what clients have not read."""

import logging
import os
import resource
import time
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter
from typing import Protocol

log = logging.getLogger(__name__)

UNSENT_BUDGET_BYTES = 192 << 20
SPARE_FILES = 32  # for new connections, and for sockets to restarted stages
WARNING_SECONDS = 60.0


class Client(Protocol):
    @property
    def busy(self) -> bool: ...

    @property
    def unsent_bytes(self) -> int: ...

    def close_idle(self) -> None: ...

    def cut_off(self) -> None: ...


def limit_unsent(clients: Iterable[Client]) -> None:
    """Cuts off those that hold the most, until the rest fit in the budget."""
    holders = sorted((x for x in clients if x.unsent_bytes), key=attrgetter("unsent_bytes"))
    total = sum(each.unsent_bytes for each in holders)
    while total > UNSENT_BUDGET_BYTES:
        total -= (largest := holders.pop()).unsent_bytes
        largest.cut_off()


class OpenFiles:
    """Out of files, the event loop would reset every new connection and report nothing."""

    def __init__(self) -> None:
        self._clients: dict[Client, None] = {}  # the least recently active first
        self._next_warning = 0.0

    def touch(self, client: Client) -> None:
        self._clients.pop(client, None)
        self._clients[client] = None

    def remove(self, client: Client) -> None:
        self._clients.pop(client, None)

    def make_room(self) -> None:
        """Near the limit, closes the connections that have been idle for longest."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        try:
            os.close(lowest_free := os.open("/", os.O_PATH))
        except OSError:
            lowest_free = limit
        if (shortfall := lowest_free + SPARE_FILES - limit) <= 0:
            return
        # The newest may have a request that is not yet read.
        older = islice(self._clients, max(0, len(self._clients) - SPARE_FILES))
        for client in list(islice((each for each in older if not each.busy), shortfall)):
            self.remove(client)
            client.close_idle()
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + WARNING_SECONDS
            log.warning(
                "near the limit of %d open files (ulimit -n): idle connections are closed, "
                "and new ones are reset if none is idle",
                limit,
            )
