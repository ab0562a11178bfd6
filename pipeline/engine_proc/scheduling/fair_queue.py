"""The engine's waiting requests: in order of arrival for each tenant, and fair between them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from operator import attrgetter, itemgetter

from pipeline.engine_proc.scheduling.request import Request


class FairQueue:
    def __init__(self) -> None:
        self.by_id: dict[str, Request] = {}
        # The tenant that has gone longest without a turn is first.
        self._lines: dict[str, OrderedDict[str, Request]] = {}

    def __len__(self) -> int:
        return len(self.by_id)

    def add(self, request: Request) -> None:
        """One that has run before goes to the head of its tenant's line."""
        self.by_id[request.id] = request
        line = self._lines.setdefault(request.tenant, OrderedDict())
        line[request.id] = request
        line.move_to_end(request.id, last=not request.has_run)

    def remove(self, request: Request) -> None:
        if self.by_id.pop(request.id, None):
            line = self._lines.pop(request.tenant)
            del line[request.id]
            if line:
                self._lines[request.tenant] = line

    def in_order(self, running: Iterable[Request], preempted: bool = False) -> Iterator[Request]:
        """The tenant with the fewest running goes first, and of equals each has a turn.

        With `preempted`, only the requests that have run before, which head each tenant's line.
        """
        tenants = list(self._lines)
        if len(tenants) > 1:
            tenants.sort(key=shares(running).__getitem__)
        lines: Iterable[Iterable[Request]] = (self._lines[tenant].values() for tenant in tenants)
        if preempted:
            lines = (takewhile(attrgetter("has_run"), line) for line in lines)
        return chain.from_iterable(lines)


def shares(running: Iterable[Request]) -> Counter[str]:
    return Counter(map(attrgetter("tenant"), running))


def preemption_order(running: Iterable[Request], keep: int = 0) -> list[Request]:
    """Each next is the youngest of the tenant with the most left, down to `keep` for each.

    `running` has the oldest first.
    """
    counts, ranked = Counter[str](), []
    for request in running:
        counts[request.tenant] += 1
        if counts[request.tenant] > keep:
            ranked.append((counts[request.tenant], request))
    ranked.sort(key=itemgetter(0))
    return [request for _, request in reversed(ranked)]
