"""How often each token occurs in a sequence that grows."""

from array import array
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray


class TokenCounts:
    """Counts from position `start` on. It holds 8 bytes for each distinct token."""

    def __init__(self, start: int) -> None:
        self._start = self._end = start
        self._ids, self._counts = array("i"), array("i")  # in the order of the ids

    def update(self, tokens: "array[int]") -> tuple[NDArray[np.intp], NDArray[np.intc]]:
        """Returns the distinct ids and their counts, having read only the tokens that are new."""
        # The first time, or after drafts that were counted and then not committed.
        if not self._ids or len(tokens) < self._end:
            ids, counts = np.unique(tokens[self._start :], return_counts=True)
            self._ids, self._counts = (array("i", x.astype("i").tobytes()) for x in (ids, counts))
        else:
            for token in tokens[self._end :]:
                self._add(token)
        self._end = len(tokens)
        return np.array(self._ids, np.intp), np.array(self._counts)

    def _add(self, token: int) -> None:
        index = bisect_left(self._ids, token)
        if index < len(self._ids) and self._ids[index] == token:
            self._counts[index] += 1
        else:
            self._ids.insert(index, token)
            self._counts.insert(index, 1)
