"""Which engine has been sent which prefixes: a hint for routing, shared by all frontends."""

from collections.abc import Sequence
from zlib import crc32

from pipeline.planning.limits import BLOCK_SIZE

SLOTS = 1 << 20

Prefixes = list[tuple[int, int]]  # each one's length and hash, shortest first


def prefixes_of(prompt: Sequence[int], salt: str) -> Prefixes:
    """Returns a prefix at every block at first, then further apart, so a long prompt has few."""
    prefixes, start, end, digest = [], 0, BLOCK_SIZE, crc32(salt.encode())
    while end < len(prompt):  # an engine always computes the last token
        # Python hashes integers alike in every process, as it does not strings.
        digest = hash((digest, *prompt[start:end]))
        prefixes.append((end, digest))
        start, end = end, end + max(BLOCK_SIZE, 1 << end.bit_length() - 5)
    return prefixes


class PrefixIndex:
    """A hash table of a fixed size, in which a new prefix overwrites whatever had its slot.

    Keys include the engine's name, so a dead engine's prefixes are never found again.
    """

    def __init__(self, slots: "memoryview[int]") -> None:
        self._slots = slots

    def add(self, engine: str, prefixes: Prefixes) -> None:
        slots, owner = self._slots, crc32(engine.encode())
        for _, digest in prefixes:
            key = hash((owner, digest))
            slots[key % len(slots)] = key

    def longest(self, engine: str, prefixes: Prefixes) -> int:
        slots, owner = self._slots, crc32(engine.encode())
        for length, digest in reversed(prefixes):
            key = hash((owner, digest))
            if slots[key % len(slots)] == key:
                return length
        return 0
