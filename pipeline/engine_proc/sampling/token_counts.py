"""Token counts for the repetition, presence and frequency penalties."""

from array import array
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray


class TokenCounts:
    """Counts a growing sequence's tokens from `start` on, in 8 bytes for each distinct token."""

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
                index = bisect_left(self._ids, token)
                if index == len(self._ids) or self._ids[index] != token:
                    self._ids.insert(index, token)
                    self._counts.insert(index, 0)
                self._counts[index] += 1
        self._end = len(tokens)
        return np.array(self._ids, np.intp), np.array(self._counts)
