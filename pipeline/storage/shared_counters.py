"""Counters that all frontends share, in memory that the supervisor holds.

Each frontend writes only its own share of a counter, and reads the others'. So there is no lock for
a dead process to hold, no message on a request's path, and a restart loses nothing.
"""

import mmap
from collections.abc import Sequence

SIZE = 1 << 28  # only the pages that are touched take memory


class CounterArray:
    """An array of counters. `add` and `set` change this frontend's share of one."""

    def __init__(self, cells: "memoryview[float]", frontend_index: int, frontends: int) -> None:
        self._cells = cells
        self.frontend_index, self._frontends = frontend_index, frontends

    def __len__(self) -> int:
        return len(self._cells) // self._frontends

    def add(self, index: int, amount: float) -> None:
        self._cells[index * self._frontends + self.frontend_index] += amount

    def set(self, index: int, value: float) -> None:
        self._cells[index * self._frontends + self.frontend_index] = value

    def shares(self, index: int) -> Sequence[float]:
        return self._cells[index * self._frontends : (index + 1) * self._frontends].tolist()

    def total(self, index: int) -> float:
        return sum(self._cells[index * self._frontends : (index + 1) * self._frontends])

    def totals(self) -> list[float]:
        shares = (self._cells[n :: self._frontends].tolist() for n in range(self._frontends))
        return list(map(sum, zip(*shares, strict=True)))


class SharedCounters:
    """Allocates shared memory in order, so all frontends must make the same calls."""

    def __init__(self, descriptor: int = -1, frontend_index: int = 0, frontends: int = 1) -> None:
        """With no descriptor, the memory is private to this process."""
        self._memory = memoryview(mmap.mmap(descriptor, SIZE))
        self._frontend_index, self._frontends = frontend_index, frontends
        self._offset = 0

    def counters(self, count: int) -> CounterArray:
        cells = self.table(count * self._frontends).cast("B").cast("d")
        return CounterArray(cells, self._frontend_index, self._frontends)

    def gauges(self, count: int) -> CounterArray:
        """Allocates gauges, and zeroes this frontend's share, since its requests died with it."""
        array = self.counters(count)
        for index in range(count):
            array.set(index, 0)
        return array

    def table(self, count: int) -> "memoryview[int]":
        """Allocates 64-bit integers that any frontend may write."""
        start, self._offset = self._offset, self._offset + 8 * count
        return self._memory[start : self._offset].cast("q")
