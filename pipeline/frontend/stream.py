"""The one internal event stream that every API dialect's replies are made from."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.json import encode

from pipeline.errors import RequestError
from pipeline.messages import Delta, FinishReason, Part, ScoredPiece, Tokenized, merge_parts

# Unread pieces of text are joined at this many, since each costs far more than its characters.
LOOSE_PIECES = 256

WriteNow = Callable[[bytes], bool]  # false if the client is behind


class Event(NamedTuple):
    choice: int
    parts: list[Part]
    finish: FinishReason | None
    scores: Sequence[ScoredPiece] = ()
    stop_string: str | None = None

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if part.kind == "text"])


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int  # of those


@dataclass(slots=True)
class _Choice:
    parts: list[Part] = field(default_factory=list)  # unread, as are the scores
    scores: list[ScoredPiece] = field(default_factory=list)
    merged: int = 0  # how many of the parts have been
    finish: FinishReason | None = None
    stop_string: str | None = None
    cached_tokens: int | None = None  # at first: a resumed request finds its own work in the cache


class Stream:
    """A request's choices. Text that arrives while the reader is busy is merged, not queued."""

    def __init__(self, prompts: int, choices_per_prompt: int) -> None:
        self.choices = self.unfinished = prompts * choices_per_prompt
        self.prompt_tokens = self.output_tokens = self._reasoning_tokens = 0
        self.tokenized = Tokenized("")
        self.begun = False  # whether the engine has answered
        self.error: RequestError | None = None
        self.timed_out = self.reached_a_limit = False
        self.scheduled_at = self.first_token_at = self.ended_at = 0.0  # 0 until then
        # For a choice, how to write its text at once, and what surrounds that as JSON. Waking the
        # reader costs several times as much.
        self.outlets: dict[int, tuple[WriteNow, tuple[bytes, bytes]]] = {}
        self._idle = False  # whether the reader has sent all that it has read
        self._choices_per_prompt = choices_per_prompt
        self._choices = [_Choice() for _ in range(self.choices)]
        self._unread: dict[int, None] = {}  # the choices that have news, in order
        self._changed = asyncio.Event()

    def add_choices(self, count: int) -> None:
        self._choices += [_Choice() for _ in range(count)]
        self.choices += count
        self.unfinished += count

    def put(self, index: int, delta: Delta) -> None:
        if self.error:
            return
        self.output_tokens += delta.token is not None
        if self._idle and (outlet := self.outlets.get(index)) and len(delta.parts) == 1:
            [part], (write_now, frame) = delta.parts, outlet
            plain = part.kind == "text" and not (delta.finish or delta.scores)
            if plain and write_now(encode(part.text).join(frame)):
                return
        choice = self._choices[index]
        if choice.cached_tokens is None:
            choice.cached_tokens = delta.cached_tokens
            self.begun = True
            if delta.scheduled_at and delta.token is not None and not self.first_token_at:
                self.scheduled_at, self.first_token_at = delta.scheduled_at, time.monotonic()
            self.wake()
        if not (delta.parts or delta.finish or delta.scores):
            return
        if delta.parts:
            self._reasoning_tokens += delta.parts[0].kind == "reasoning"
            choice.parts += delta.parts
        if len(choice.parts) > choice.merged + LOOSE_PIECES:
            choice.parts = merge_parts(choice.parts)
            choice.merged = len(choice.parts)
        choice.scores += delta.scores or ()
        if delta.finish:
            choice.finish, choice.stop_string = delta.finish, delta.stop_string
            self.unfinished -= 1
            self.reached_a_limit |= delta.finish == "length"
            self.ended_at = 0.0 if self.unfinished else time.monotonic()
        self._unread[index], self._idle = None, False
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self.wake()

    def check(self) -> None:
        if self.error:
            raise self.error

    def wake(self) -> None:
        self._changed.set()

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self._choices[:: self._choices_per_prompt]
        cached = sum(choice.cached_tokens or 0 for choice in firsts)
        return Usage(self.prompt_tokens, cached, self.output_tokens, self._reasoning_tokens)

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises RequestError if the request fails first."""
        while not condition():
            self.check()
            self._changed.clear()
            await self._changed.wait()

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Raises RequestError if the request fails, after yielding the text that came before."""
        while self.unfinished or self._unread:
            self._idle = True
            try:
                await self.until(self._unread.__len__)
            finally:
                self._idle = False
            events = [self._read(index) for index in self._unread]
            self._unread.clear()
            yield events

    async def collect(self) -> list[Event]:
        """One event for each choice, with all its text."""
        await self.until(lambda: not self.unfinished)
        return [self._read(index) for index in range(self.choices)]

    def _read(self, index: int) -> Event:
        choice = self._choices[index]
        parts = merge_parts(choice.parts) if len(choice.parts) > 1 else choice.parts
        event = Event(index, parts, choice.finish, choice.scores, choice.stop_string)
        choice.parts, choice.scores, choice.merged = [], [], 0
        return event
