"""Tells the supervisor which requests a stage was working on when it died.

A message would not do: a process that crashes loses what it has not yet flushed.
"""

import mmap

import msgspec

from pipeline.messages.base import InFlight

SIZE = 1 << 20
HEADER = 4  # the length of what follows


class InFlightRecord:
    """A stage's in-flight requests, in shared memory, or private memory with no descriptor."""

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)
        self._encode = msgspec.msgpack.Encoder().encode

    @property
    def written(self) -> bool:
        return any(self._memory[:HEADER])

    def write(self, in_flight: InFlight) -> None:
        encoded = self._encode(in_flight)[: SIZE - HEADER]
        self._memory[: HEADER + len(encoded)] = len(encoded).to_bytes(HEADER) + encoded

    def read(self) -> InFlight:
        length = int.from_bytes(self._memory[:HEADER])
        try:
            return msgspec.msgpack.decode(self._memory[HEADER : HEADER + length], type=InFlight)
        except (msgspec.DecodeError, UnicodeDecodeError):  # not yet written, or only in part
            return {}

    def close(self) -> None:
        self._memory.close()
