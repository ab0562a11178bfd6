"""Holds a request's output to its grammar."""

import time
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher

from pipeline.checkpoint.matchers import Matchers

SLOW_SECONDS = 0.001


class GrammarError(Exception):
    """The grammar met one of llguidance's limits on the work for a token."""


class Guide:
    """A mask usually takes microseconds. Where it takes long, it is made beside the loop."""

    def __init__(self, matcher: LLMatcher, start: int, slow_lane: Executor) -> None:
        self._matcher = matcher
        self._consumed = start  # of the output
        self._slow_lane = slow_lane
        self._seconds = 0.0  # a running mean
        self._ahead: Future[bytes] | None = None

    @property
    def slow(self) -> bool:
        return self._seconds > SLOW_SECONDS

    def prepared(self, tokens: Sequence[int], in_flight: int) -> bool:
        """Whether a step can take the request now. If not, its mask is under way."""
        if not self._ahead and self.slow:
            if in_flight:
                return False
            self._ahead = self._slow_lane.submit(self._compute, tokens)
        ahead = self._ahead  # the thread that draws may take it
        return not ahead or ahead.done()

    def allowed(self, tokens: Sequence[int]) -> bytes:
        """One bit for each token that may follow these, the lowest first."""
        ahead, self._ahead = self._ahead, None
        return ahead.result() if ahead else self._compute(tokens)

    def _compute(self, tokens: Sequence[int]) -> bytes:
        began = time.thread_time()
        self._matcher.consume_tokens(list(tokens[self._consumed :]))
        self._consumed = len(tokens)
        mask = self._matcher.compute_bitmask()
        self._seconds += (time.thread_time() - began - self._seconds) / 4
        if self._matcher.is_error():  # its mask would allow the end token
            raise GrammarError
        return mask

    def begin(self, tokens: Sequence[int]) -> None:
        """Replays any output, and keeps the first mask."""
        self._ahead = Future()
        self._ahead.set_result(self._compute(tokens))


class Guides:
    """Compiles, and replays a resumed request's output, in a thread, so that steps go on."""

    def __init__(self, matchers: Matchers) -> None:
        self._compile = lru_cache(maxsize=8)(matchers.compile)
        self._compiler, self._slow_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def start(self, grammar: str, tokens: Sequence[int], prompt_length: int) -> Future[Guide]:
        def build() -> Guide:
            matcher = self._compile(grammar).deep_copy()
            guide = Guide(matcher, prompt_length, self._slow_lane)
            guide.begin(tokens)
            return guide

        return self._compiler.submit(build)
