"""Finished responses, each with the conversation that a later request can go on from."""

from collections import Counter, OrderedDict, defaultdict

from pipeline.messages.control import Answer, Keep, Recall, Stored

OVERHEAD_BYTES = 400  # of Python's own, for each response


class Store:
    """Private to each tenant. When it is full, the one with the most loses its least used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shelves: defaultdict[str, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: Counter[str] = Counter()

    def answer(self, asked: Keep | Recall) -> Answer:
        tenant, id = asked.tenant, asked.response_id
        if isinstance(asked, Keep):
            if _size(asked.stored) <= self._capacity:
                self._put(tenant, id, asked.stored)
            return Answer(asked.id, kept=id in self._shelves[tenant])
        if stored := self._shelves[tenant].get(id):
            self._shelves[tenant].move_to_end(id)
            if asked.delete:
                self._delete(tenant, id)
            if not asked.with_history:
                stored = Stored(stored.response, b"")
        return Answer(asked.id, stored)

    def _put(self, tenant: str, id: str, stored: Stored) -> None:
        self._shelves[tenant][id] = stored
        self._sizes[tenant] += _size(stored)
        while self._sizes.total() > self._capacity:
            [(most, _)] = self._sizes.most_common(1)
            self._delete(most, next(iter(self._shelves[most])))

    def _delete(self, tenant: str, id: str) -> None:
        self._sizes[tenant] -= _size(self._shelves[tenant].pop(id))


def _size(stored: Stored) -> int:
    return len(stored.response) + len(stored.history) + OVERHEAD_BYTES
