"""The engine's waiting requests: in order of arrival for each tenant, and fair between them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain

from pipeline.engine_proc.request import Request


class FairQueue:
    def __init__(self) -> None:
        self.by_id: dict[str, Request] = {}
        # The tenant that has gone longest without a turn is first.
        self._lines: dict[str, OrderedDict[str, Request]] = {}

    def __len__(self) -> int:
        return len(self.by_id)

    def add(self, request: Request, *, first: bool = False) -> None:
        self.by_id[request.id] = request
        line = self._lines.setdefault(request.tenant, OrderedDict())
        line[request.id] = request
        line.move_to_end(request.id, last=not first)

    def remove(self, request: Request) -> None:
        if self.by_id.pop(request.id, None):
            line = self._lines.pop(request.tenant)
            del line[request.id]
            if line:
                self._lines[request.tenant] = line

    def in_order(self, running: Iterable[Request]) -> Iterator[Request]:
        """The tenant with the fewest running goes first, and of equals each has a turn."""
        tenants = list(self._lines)
        if len(tenants) > 1:
            tenants.sort(key=shares(running).__getitem__)
        return chain.from_iterable(self._lines[tenant].values() for tenant in tenants)


def shares(running: Iterable[Request]) -> Counter[str]:
    return Counter(request.tenant for request in running)
