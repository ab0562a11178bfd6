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
        self._queues: dict[str, OrderedDict[str, Request]] = {}

    def __len__(self) -> int:
        return len(self.by_id)

    def add(self, request: Request) -> None:
        """One that has run before goes to the head of its tenant's line."""
        self.by_id[request.id] = request
        queue = self._queues.setdefault(request.tenant, OrderedDict())
        queue[request.id] = request
        queue.move_to_end(request.id, last=not request.has_run)

    def remove(self, request: Request) -> None:
        if self.by_id.pop(request.id, None):
            queue = self._queues.pop(request.tenant)
            del queue[request.id]
            if queue:
                self._queues[request.tenant] = queue

    def in_order(self, running: Iterable[Request], preempted: bool = False) -> Iterator[Request]:
        """The tenant with the fewest running goes first, and of equals each has a turn.

        With `preempted`, only the requests that have run before, which head each tenant's line.
        """
        tenants = list(self._queues)
        if len(tenants) > 1:
            tenants.sort(key=count_by_tenant(running).__getitem__)
        queues: Iterable[Iterable[Request]] = (self._queues[tenant].values() for tenant in tenants)
        if preempted:
            queues = (takewhile(attrgetter("has_run"), queue) for queue in queues)
        return chain.from_iterable(queues)


def count_by_tenant(running: Iterable[Request]) -> Counter[str]:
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
