"""Which blocks hold each request's KV: prefix hits, growth, sliding windows and release."""

from array import array
from hashlib import blake2b

from pipeline.engine_proc.block_pool import BlockPool
from pipeline.engine_proc.request import Request, Table
from pipeline.sizing.limits import Limits

# In a table, a block that has left the window.
RELEASED = -1


class BlockTables:
    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._groups = limits.groups
        self._slides = any(group.window for group in limits.groups)
        self.pools = [BlockPool(group.blocks) for group in limits.groups]

    def cached_length(self, request: Request) -> int:
        """The longest prefix that is cached, short of the first position that needs logits."""
        hashes = self._hashes(request, self._reusable_blocks(request))
        longest = 0
        last_missing = [-1] * len(self.pools)
        for index, prefix_hash in enumerate(hashes):
            length = (index + 1) * self._block_size
            usable = True
            for group, pool in enumerate(self.pools):
                if pool.find(prefix_hash) is None:
                    if self._groups[group].window is None:
                        return longest
                    last_missing[group] = index
                usable &= last_missing[group] < self._first_needed(group, length)
            if usable:
                longest = length
        return longest

    def would_repeat(self, request: Request, other: Request) -> bool:
        """Whether the block that `other` is computing could be a cache hit for `request`."""
        index = other.computed // self._block_size
        if index >= min(self._reusable_blocks(request), other.prompt_length // self._block_size):
            return False
        return self._hash(request, index) == self._hash(other, index)

    def plan(self, request: Request, cached_length: int, running: list[Request]) -> list[Table]:
        """Its tables with the cached prefix, if the rest fits beside what `running` still needs."""
        hashes = self._hashes(request, cached_length // self._block_size)
        tables = []
        for group, pool in enumerate(self.pools):
            first = self._first_needed(group, cached_length)
            hits = [block for key in hashes[first:] if (block := pool.find(key)) is not None]
            table = array("i", [RELEASED] * first + hits)
            span = self._groups[group].span
            needed = min(span, self._lacking(table, request.known) + sum(map(pool.is_free, hits)))
            promised = (min(span, self._lacking(x.block_tables[group], x.known)) for x in running)
            if needed + sum(promised) > pool.free:
                return []
            tables.append(table)
        return tables

    def open(self, request: Request, tables: list[Table]) -> None:
        for pool, table in zip(self.pools, tables, strict=True):
            for block in table:
                if block != RELEASED:
                    pool.share(block)
        request.block_tables = tables

    def grow(self, request: Request, length: int) -> bool:
        """Makes room for `length` positions in every group, or changes nothing."""
        if length > len(request.block_tables[0]) * self._block_size:
            lacking = self._lacking(request.block_tables[0], length)
            if any(pool.free < lacking for pool in self.pools):
                return False
            for pool, table in zip(self.pools, request.block_tables, strict=True):
                table.extend(pool.allocate() for _ in range(lacking))
        return True

    def commit(self, request: Request, start: int, end: int) -> None:
        """Publishes the blocks that these positions filled, and frees what left a window."""
        if end % self._block_size >= end - start and not self._slides:
            return
        filled = range(start // self._block_size, end // self._block_size)
        for group, pool in enumerate(self.pools):
            table = request.block_tables[group]
            for index in filled:
                pool.publish(table[index], self._hash(request, index))
            for index in range(self._first_needed(group, start), self._first_needed(group, end)):
                pool.release(table[index])
                table[index] = RELEASED

    def close(self, request: Request) -> None:
        for pool, table in zip(self.pools, request.block_tables, strict=True):
            # The end is evicted first, since it is of no use without the beginning.
            for block in reversed(table):
                if block != RELEASED:
                    pool.release(block)
        request.block_tables = []

    def _reusable_blocks(self, request: Request) -> int:
        needs_logits = request.unscored.start if request.unscored else len(request.tokens) - 1
        return needs_logits // self._block_size

    def _hash(self, request: Request, index: int) -> bytes:
        if index >= len(request.block_hashes):
            self._hashes(request, index + 1)
        return request.block_hashes[index]

    def _lacking(self, table: Table, length: int) -> int:
        return max(0, -(-length // self._block_size) - len(table))

    def _first_needed(self, group: int, position: int) -> int:
        return self._groups[group].first_block(position, self._block_size)

    def _hashes(self, request: Request, count: int) -> list[bytes]:
        """Each hash covers a block and all before it. No one can make two of them collide."""
        hashes, size = request.block_hashes, self._block_size
        for index in range(len(hashes), count):
            parent = hashes[-1] if hashes else blake2b(request.cache_salt.encode()).digest()
            tokens = request.tokens[index * size : (index + 1) * size]
            hashes.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
        return hashes[:count]
