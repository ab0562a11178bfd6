"""Holds a request's output to its grammar."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache

from llguidance import LLMatcher

from pipeline.checkpoint.matchers import Matchers


class GrammarError(Exception):
    """The grammar met one of llguidance's limits on the work for a token."""


class NumberLimit:
    """Ends a JSON number that has more digits than a float holds. A small model may never."""

    MOST_DIGITS = 20

    def __init__(self, matchers: Matchers) -> None:
        self._tokenizer = matchers.load()
        self._digits, self._letters = (
            int.from_bytes(matchers.compile(f"start: /{each}+/").compute_bitmask(), "little")
            for each in ("[0-9]", "[a-df-z]")
        )

    def apply(self, mask: bytes, output: Sequence[int]) -> bytes:
        if not output or not self._digits >> output[-1] & 1:
            return mask
        end = self._tokenizer.decode_bytes(list(output))[-self.MOST_DIGITS :]
        allowed = int.from_bytes(mask, "little")
        in_a_string = allowed & self._letters
        if len(end) < self.MOST_DIGITS or not end.isdigit() or in_a_string:
            return mask
        return (allowed & ~self._digits or allowed).to_bytes(len(mask), "little")


class Guide:
    def __init__(
        self, matcher: LLMatcher, start: int, consumed: int, numbers: NumberLimit | None
    ) -> None:
        self._matcher = matcher
        self._start = start  # of the output
        self._consumed = consumed
        self._numbers = numbers

    def allowed(self, tokens: Sequence[int]) -> bytes:
        """One bit for each token that may follow these, the lowest first."""
        self._matcher.consume_tokens(list(tokens[self._consumed :]))
        self._consumed = len(tokens)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # its mask would allow the end token
            raise GrammarError
        recent = tokens[max(self._start, len(tokens) - NumberLimit.MOST_DIGITS) :]
        return self._numbers.apply(mask, recent) if self._numbers else mask


class Guides:
    """Compiles, and replays a resumed request's output, in a thread, so that steps go on."""

    def __init__(self, matchers: Matchers) -> None:
        self._compile = lru_cache(maxsize=8)(matchers.compile)
        self._numbers = cache(lambda: NumberLimit(matchers))
        self._thread = ThreadPoolExecutor(1)

    def start(self, grammar: str, prompt_length: int, output: list[int]) -> Future[Guide]:
        def build() -> Guide:
            matcher = self._compile(grammar).deep_copy()
            matcher.consume_tokens(output)
            numbers = self._numbers() if '"json_schema":' in grammar else None
            return Guide(matcher, prompt_length, prompt_length + len(output), numbers)

        return self._thread.submit(build)
