"""Numbers that all frontends keep together, in shared memory that the supervisor holds.

Each frontend writes only its own share of a number, and reads the others'. So there is no lock for
a dead process to hold, no message on a request's path, and a restart loses nothing.
"""

import mmap
from collections.abc import Sequence

SIZE = 1 << 28  # only the pages that are touched take memory


class Tallies:
    """A row of numbers."""

    def __init__(self, cells: "memoryview[float]", seat: int, seats: int) -> None:
        self._cells = cells
        self.seat, self._seats = seat, seats

    def __len__(self) -> int:
        return len(self._cells) // self._seats

    def add(self, index: int, amount: float) -> None:
        self._cells[index * self._seats + self.seat] += amount

    def set(self, index: int, own: float) -> None:
        self._cells[index * self._seats + self.seat] = own

    def shares(self, index: int) -> Sequence[float]:
        return self._cells[index * self._seats : (index + 1) * self._seats].tolist()

    def total(self, index: int) -> float:
        return sum(self._cells[index * self._seats : (index + 1) * self._seats])

    def totals(self) -> list[float]:
        seats = (self._cells[seat :: self._seats].tolist() for seat in range(self._seats))
        return list(map(sum, zip(*seats, strict=True)))


class Ledger:
    """Hands out memory in turn, so every frontend must ask for the same things in one order."""

    def __init__(self, descriptor: int = -1, seat: int = 0, seats: int = 1) -> None:
        """With no descriptor, it is private to this process."""
        self._memory = memoryview(mmap.mmap(descriptor, SIZE))
        self._seat, self._seats = seat, seats
        self._offset = 0

    def counters(self, count: int) -> Tallies:
        return Tallies(self.table(count * self._seats).cast("B").cast("d"), self._seat, self._seats)

    def gauges(self, count: int) -> Tallies:
        """For open requests: what this seat's last frontend had of those is gone."""
        tallies = self.counters(count)
        for index in range(count):
            tallies.set(index, 0)
        return tallies

    def table(self, count: int) -> "memoryview[int]":
        """64-bit integers that anyone may write."""
        start, self._offset = self._offset, self._offset + 8 * count
        return self._memory[start : self._offset].cast("q")
