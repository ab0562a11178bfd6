"""BlockPool against a plain model of it, under any sequence of calls."""

from collections import Counter

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pipeline.engine_proc.cache.block_pool import BlockPool

SIZE, GROUPS, PER_PAGE = 5, 2, 2
KEYS = [bytes([n]) for n in range(5)]


class PoolAgainstAPlainModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(SIZE, GROUPS)
        self.held = Counter()
        self.cached = {}  # (group, key): block
        self.released = []  # pages with cached blocks that nobody holds, oldest first

    def cached_pages(self):
        return sorted({block // PER_PAGE for block in self.cached.values()})

    @precondition(lambda self: len(self.held) < SIZE)
    @rule(group=st.integers(0, GROUPS - 1), keys=st.lists(st.sampled_from(KEYS), max_size=PER_PAGE))
    def allocate_and_publish(self, group, keys):
        must_evict = len(self.held) + len(self.released) == SIZE
        page = self.pool.allocate(group)
        assert page in range(SIZE)
        assert page not in self.held
        if must_evict:
            assert page == self.released.pop(0)
            self.cached = {k: b for k, b in self.cached.items() if b // PER_PAGE != page}
        assert page not in self.released
        self.held[page] = 1
        for block, key in enumerate(keys, page * PER_PAGE):
            self.pool.publish(page, block, key)
            self.cached.setdefault((group, key), block)

    @precondition(lambda self: self.cached)
    @rule(data=st.data())
    def share(self, data):
        pages = data.draw(st.lists(st.sampled_from(self.cached_pages()), max_size=3))
        self.pool.share(np.array(pages, np.int32))
        self.held.update(pages)
        self.released = [other for other in self.released if other not in pages]

    @precondition(lambda self: self.held)
    @rule(data=st.data(), count=st.integers(1, 3))
    def release(self, data, count):
        pages = data.draw(st.permutations(sorted(self.held.elements())))[:count]
        if count == 1:
            self.pool.release(*pages)
        else:
            self.pool.release_all(np.array(pages, np.int32))
        self.held -= Counter(pages)
        freed = [page for page in dict.fromkeys(pages) if page not in self.held]
        self.released += [page for page in freed if page in self.cached_pages()]

    @invariant()
    def agrees(self):
        assert self.pool.free == SIZE - len(self.held)
        assert self.pool.references.tolist() == [self.held[page] for page in range(SIZE)]
        for group in range(GROUPS):
            blocks = [*(self.cached.get((group, key)) for key in KEYS), None]
            for first in range(len(KEYS)):
                found = self.pool.find(group, KEYS[first:]).tolist()
                assert found == blocks[first : blocks.index(None, first)]


TestBlockPool = PoolAgainstAPlainModel.TestCase
TestBlockPool.settings = settings(max_examples=60)
