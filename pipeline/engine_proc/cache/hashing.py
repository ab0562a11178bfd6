"""The keys of the prefix cache: for each full block, a hash of its tokens and all before them."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import blake2b

from pipeline.engine_proc.scheduling.request import Request


class BlockHasher:
    """Computes each hash once, and keeps it in the request. No one can make two of them collide."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size

    def reusable(self, request: Request) -> list[bytes]:
        """The hashes of the blocks that the request could take from the cache."""
        self._extend(request, count := self._reusable_count(request))
        return (request.prompt_hashes + request.output_hashes)[:count]

    def pending(self, request: Request) -> int:
        """How many of those are still to be computed."""
        return max(0, self._reusable_count(request) - _hashed(request))

    def advance(self, request: Request, count: int) -> None:
        """Computes this many more."""
        self._extend(request, _hashed(request) + count)

    def at(self, request: Request, index: int) -> bytes:
        if index >= _hashed(request):
            self._extend(request, index + 1)
        later = index - len(request.prompt_hashes)
        return request.prompt_hashes[index] if later < 0 else request.output_hashes[later]

    def in_progress(self, running: Iterable[Request]) -> dict[int, set[bytes]]:
        """The hash of the next block of each prompt that is being prefilled, by its index."""
        hashes = defaultdict(set)
        for request in running:
            index = request.computed // self._block_size
            if index < request.prompt_length // self._block_size:
                hashes[index].add(self.at(request, index))
        return hashes

    def would_repeat(self, request: Request, in_progress: dict[int, set[bytes]]) -> bool:
        """Whether one of the blocks in progress could be a cache hit for the request."""
        count = self._reusable_count(request)
        return any(n < count and self.at(request, n) in hashes for n, hashes in in_progress.items())

    def _reusable_count(self, request: Request) -> int:
        needs_logits = (
            request.prompt_logprobs_due.start
            if request.prompt_logprobs_due
            else len(request.tokens) - 1
        )
        return needs_logits // self._block_size

    def _extend(self, request: Request, count: int) -> None:
        if (first := _hashed(request)) >= count:
            return
        size, tokens = self._block_size, request.tokens
        in_prompt = request.prompt_length // size
        key = (
            self.at(request, first - 1) if first else blake2b(request.cache_salt.encode()).digest()
        )
        for index in range(first, count):
            block = tokens[index * size : (index + 1) * size]
            key = blake2b(key + block.tobytes(), digest_size=16).digest()
            (request.prompt_hashes if index < in_prompt else request.output_hashes).append(key)


def _hashed(request: Request) -> int:
    return len(request.prompt_hashes) + len(request.output_hashes)
