"""Finished responses, each with the conversation that a later request can go on from."""

from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

import msgspec

from pipeline.errors import RequestError
from pipeline.frontend.chat import Json

OVERHEAD_BYTES = 400  # of Python's own, for each response


class Stored(NamedTuple):
    response: bytes  # JSON, as are the turns
    turns: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.turns) + OVERHEAD_BYTES


class Store:
    """Private to each tenant. When it is full, the one with the most loses its least used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._shelves: defaultdict[str, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: Counter[str] = Counter()

    def put(self, tenant: str, response: Json, turns: list[Json]) -> None:
        stored = Stored(msgspec.json.encode(response), msgspec.json.encode(turns))
        if stored.size > self._capacity:
            return
        self._shelves[tenant][response["id"]] = stored
        self._sizes[tenant] += stored.size
        while self._sizes.total() > self._capacity:
            [(most, _)] = self._sizes.most_common(1)
            self.delete(most, next(iter(self._shelves[most])))

    def get(self, tenant: str, id: str, field: str | None = None) -> Stored:
        shelf = self._shelves[tenant]
        if id not in shelf:
            message = f"There is no stored response {id[:80]!r}. It may have been dropped."
            raise RequestError(message, field, status=404, code="previous_response_not_found")
        shelf.move_to_end(id)
        return shelf[id]

    def delete(self, tenant: str, id: str) -> None:
        self._sizes[tenant] -= self.get(tenant, id).size
        del self._shelves[tenant][id]
