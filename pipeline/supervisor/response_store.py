"""Finished responses, each with the conversation that a later request can go on from."""

from collections import Counter, OrderedDict, defaultdict

from pipeline.messages.control import GetResponse, PutResponse, StoredResponse, SupervisorReply

OVERHEAD_BYTES = 400  # of Python's own, for each response


class ResponseCache:
    """Private to each tenant. When it is full, the one with the most loses its least used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_tenant: defaultdict[str, OrderedDict[str, StoredResponse]] = defaultdict(
            OrderedDict
        )
        self._sizes: Counter[str] = Counter()

    def answer(self, asked: PutResponse | GetResponse) -> SupervisorReply:
        tenant, id = asked.tenant, asked.response_id
        if isinstance(asked, PutResponse):
            if _size(asked.stored) <= self._capacity:
                self._put(tenant, id, asked.stored)
            return SupervisorReply(asked.id, kept=id in self._by_tenant[tenant])
        if stored := self._by_tenant[tenant].get(id):
            self._by_tenant[tenant].move_to_end(id)
            if asked.delete:
                self._delete(tenant, id)
            if not asked.with_history:
                stored = StoredResponse(stored.response, b"")
        return SupervisorReply(asked.id, stored)

    def _put(self, tenant: str, id: str, stored: StoredResponse) -> None:
        self._by_tenant[tenant][id] = stored
        self._sizes[tenant] += _size(stored)
        while self._sizes.total() > self._capacity:
            [(most, _)] = self._sizes.most_common(1)
            self._delete(most, next(iter(self._by_tenant[most])))

    def _delete(self, tenant: str, id: str) -> None:
        self._sizes[tenant] -= _size(self._by_tenant[tenant].pop(id))


def _size(stored: StoredResponse) -> int:
    return len(stored.response) + len(stored.history) + OVERHEAD_BYTES
