"""Decides which tokens each step computes. It holds no tensors and knows no device."""

import time
from collections.abc import Iterator
from itertools import islice

from pipeline.engine_proc.block_tables import BlockTables
from pipeline.engine_proc.fair_queue import FairQueue, shares
from pipeline.engine_proc.request import IN_FLIGHT, Chunk, Request, Result
from pipeline.messages import FinishReason, Output
from pipeline.sizing.limits import Limits

# How far down the queue to look for short prompts that can pass a long one.
OVERTAKING_DEPTH = 16


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tables = BlockTables(limits)
        self._waiting = FairQueue()
        self._running: dict[str, Request] = {}  # oldest first
        self._leaving: set[Request] = set()  # no longer running, but a step still uses its blocks
        self._longest_held = max(group.span for group in limits.groups) * limits.block_size
        self._preemptions = self._computed_tokens = self._drafts = self._accepted = 0
        # The step that is being put together:
        self._chunks: list[Chunk] = []
        self._budget = 0
        self._out_of_blocks = False

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def load(self) -> dict[str, int]:
        pools = self._tables.pools
        return {
            "waiting": len(self._waiting),
            "running": len(self._running),
            "kv_blocks": sum(pool.size for pool in pools),
            "kv_blocks_used": sum(pool.size - pool.free for pool in pools),
            "preemptions": self._preemptions,
            "computed_tokens": self._computed_tokens,
            "draft_tokens": self._drafts,
            "accepted_draft_tokens": self._accepted,
        }

    def add(self, request: Request) -> None:
        self._waiting.add(request)

    def ids(self) -> list[str]:
        return [*self._running, *self._waiting.by_id]

    def abort(self, request_id: str, reason: FinishReason) -> Output | None:
        request = self._running.get(request_id) or self._waiting.by_id.get(request_id)
        return self._finish(request, None, reason) if request else None

    def schedule(self) -> list[Chunk]:
        """Streams go first, so that a prompt delays them by one step at most."""
        self._chunks, self._out_of_blocks = [], False
        self._budget = self._limits.max_num_batched_tokens
        self._even_out_tenants()
        decoding: list[Request] = []
        prefilling: list[Request] = []
        for request in self._running.values():
            if (gap := request.gap) > 0:
                (decoding if gap == 1 else prefilling).append(request)
        for request in decoding:
            guide = request.guide
            if not guide or guide.prepared(request.tokens, request.tokens_in_flight):
                self._decode(request)
        if prefilling:
            oldest, *others = prefilling
            self._let_shorter_prompts_pass(oldest, others)
            self._advance(oldest)
        while (next_up := next(self._candidates(), None)) and self._admit(next_up):
            pass
        if self._limits.draft_rows and self._chunks:
            self._add_drafts()
        return self._chunks

    def commit(self, chunks: list[Chunk], results: list[Result]) -> list[Output]:
        outputs: list[Output] = []
        for chunk, result in zip(chunks, results, strict=True):
            request = chunk.request
            request.steps_in_flight -= 1
            request.tokens_in_flight -= chunk.samples
            end = chunk.end - chunk.drafts
            self._commit(request, chunk.start, end, result, outputs)
            if chunk.drafts:
                for position, later in enumerate(result.then, end):
                    self._commit(request, position, position + 1, later, outputs)
                request.scheduled = request.computed
                request.drafter.record(len(result.then))
                self._accepted += len(result.then)
            if request in self._leaving:
                self._release(request)
        return outputs

    def _commit(
        self, request: Request, start: int, end: int, result: Result, outputs: list[Output]
    ) -> None:
        if request.id not in self._running and request.id not in self._waiting.by_id:
            return
        if result.failure:
            outputs.append(self._finish(request, None, result.failure))
            return
        self._tables.commit(request, start, end)
        request.computed = end
        if result.scores:
            request.unsent_scores += result.scores
        if result.token is not None:
            outputs.append(self._append(request, result.token))

    def _append(self, request: Request, token: int) -> Output:
        if not request.sampling.max_tokens:  # it wanted only the prompt's scores
            del request.unsent_scores[request.prompt_length - 1 :]
            return self._finish(request, None, "length")
        request.tokens.append(token)
        if reason := request.finish_reason():
            return self._finish(request, token, reason)
        return request.report(token)

    def _decode(self, request: Request) -> None:
        """`_advance` for one token, which is most of what the host does in a step."""
        start = request.scheduled
        has_room = start % self._limits.block_size and request.id in self._running
        if self._budget and (has_room or self._make_room(request, start + 1)):
            token = IN_FLIGHT if request.tokens_in_flight else request.tokens[start]
            self._take(Chunk(request, start, start + 1, [token], True))

    def _advance(self, request: Request) -> None:
        """Adds as much of a running request to the step as the budget allows."""
        start = request.scheduled
        end = start + min(request.gap, self._budget)
        if request.unscored:
            end = min(end, start + self._limits.most_scored(start))
        if end == start or not self._make_room(request, end):
            return
        tokens = request.tokens[start:end].tolist()
        if end > len(request.tokens):
            tokens.append(IN_FLIGHT)
        chunk = Chunk(request, start, end, tokens, samples=end == request.known)
        if unscored := request.unscored:
            count = max(0, end - unscored.start)
            chunk.scored, request.unscored = unscored[:count], unscored[count:]
        self._take(chunk)

    def _take(self, chunk: Chunk) -> None:
        request = chunk.request
        request.scheduled = chunk.end
        request.steps_in_flight += 1
        request.tokens_in_flight += chunk.samples
        self._budget -= len(chunk.tokens)
        self._computed_tokens += len(chunk.tokens)
        self._chunks.append(chunk)

    def _add_drafts(self) -> None:
        """Last, so that guesses take only the rows and the blocks that nothing else wants."""
        rows = self._limits.most_rows_with_drafts(max(chunk.end for chunk in self._chunks))
        rows -= self._limits.max_num_batched_tokens - self._budget
        for chunk in self._chunks:
            request = chunk.request
            left = request.prompt_length + request.sampling.max_tokens - chunk.end - 1
            if min(rows, left) < 1 or request.id not in self._running or not chunk.takes_drafts:
                continue
            drafts = request.drafter.propose(request.tokens, min(rows, left))
            if drafts and self._tables.grow(request, chunk.end + len(drafts)):
                chunk.tokens += drafts
                chunk.drafts = len(drafts)
                request.scheduled = chunk.end = chunk.end + len(drafts)
                rows -= len(drafts)
                self._drafts += len(drafts)

    def _make_room(self, request: Request, length: int) -> bool:
        """Preempts requests until this one fits, or is preempted itself."""
        while request.id in self._running:
            if self._tables.grow(request, length):
                return True
            self._out_of_blocks = True
            if self._leaving:  # blocks will come back when a step ends
                break
            self._preempt()
        return False

    def _even_out_tenants(self) -> None:
        """A tenant need not wait for one that has two more running, whose streams may be long."""
        while self._running and not self._leaving and (request := next(self._candidates(), None)):
            counts = shares(self._running.values())
            most, count = counts.most_common(1)[0]
            surplus = count - counts[request.tenant] - 1
            if surplus < 1 or self._has_room(request):
                return
            # Pausing streams is no use if it still would not fit.
            theirs = [each.known for each in self._running.values() if each.tenant == most]
            free = min(pool.free for pool in self._tables.pools) * self._limits.block_size
            if min(request.known, self._longest_held) > free + sum(theirs[-surplus:]):
                return
            self._preempt()

    def _has_room(self, request: Request) -> bool:
        running = list(self._running.values())
        return len(running) < self._limits.max_num_seqs and bool(
            self._tables.plan(request, self._tables.cached_length(request), running)
        )

    def _preempt(self) -> None:
        """The youngest request of the tenant with the most goes back to the queue."""
        counts = shares(self._running.values())
        youngest = max(reversed(self._running.values()), key=lambda each: counts[each.tenant])
        del self._running[youngest.id]
        self._waiting.add(youngest, first=True)
        self._release(youngest)
        self._preemptions += 1

    def _candidates(self) -> Iterator[Request]:
        """Those waiting, in order, less any whose prefix is being prefilled and will be cached."""
        if not self._waiting:
            return
        running = self._running.values()
        prefilling = [each for each in running if each.computed < each.prompt_length]
        for request in self._waiting.in_order(running):
            if not any(self._tables.would_repeat(request, other) for other in prefilling):
                yield request

    def _let_shorter_prompts_pass(self, oldest: Request, others: list[Request]) -> None:
        """Half of the budget can go to prompts with under half as much left as the oldest."""
        reserved = min(oldest.gap, self._budget - self._budget // 2)
        self._budget -= reserved
        for request in others:
            self._advance(request)
        for request in list(islice(self._candidates(), OVERTAKING_DEPTH)):
            if not any(self._tables.would_repeat(request, chunk.request) for chunk in self._chunks):
                self._admit(request, longest_gap=oldest.gap // 2)
        self._budget += reserved

    def _admit(self, request: Request, longest_gap: int | None = None) -> bool:
        full = len(self._running) >= self._limits.max_num_seqs or not self._budget
        if full or self._out_of_blocks or request in self._leaving:
            return False
        cached = self._tables.cached_length(request)
        if longest_gap is not None and request.known - cached > longest_gap:
            return False
        if not (tables := self._tables.plan(request, cached, list(self._running.values()))):
            return False
        self._tables.open(request, tables)
        request.scheduled = request.computed = cached
        if request.cached_tokens is None:
            request.cached_tokens, request.scheduled_at = cached, time.monotonic()
        self._waiting.remove(request)
        self._running[request.id] = request
        self._advance(request)
        return True

    def _finish(self, request: Request, token: int | None, reason: FinishReason) -> Output:
        self._running.pop(request.id, None)
        self._waiting.remove(request)
        self._release(request)
        return request.report(token, reason)

    def _release(self, request: Request) -> None:
        """Frees its blocks, but only after the last step that uses them has ended."""
        if request.steps_in_flight:
            self._leaving.add(request)
            return
        self._leaving.discard(request)
        if request.block_tables:
            self._tables.close(request)
