"""The one internal event stream that every API dialect's replies are made from."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.errors import RequestError
from pipeline.messages import Delta, FinishReason, ScoredPiece

# Unread pieces of text are joined at this many, since each costs far more than its characters.
LOOSE_PIECES = 256


class Event(NamedTuple):
    choice: int
    text: str
    finish: FinishReason | None
    scores: Sequence[ScoredPiece] = ()


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


@dataclass(slots=True)
class _Choice:
    texts: list[str] = field(default_factory=list)  # unread, as are the scores
    scores: list[ScoredPiece] = field(default_factory=list)
    finish: FinishReason | None = None
    cached_tokens: int | None = None  # at first: a resumed request finds its own work in the cache


class Stream:
    """A request's choices. Text that arrives while the reader is busy is merged, not queued."""

    def __init__(self, prompts: int, choices_per_prompt: int) -> None:
        self.choices = self.unfinished = prompts * choices_per_prompt
        self.prompt_tokens = self.output_tokens = 0
        self.begun = False  # whether the engine has answered
        self._choices_per_prompt = choices_per_prompt
        self._choices = [_Choice() for _ in range(self.choices)]
        self._unread: dict[int, None] = {}  # the choices that have news, in order
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def put(self, index: int, delta: Delta) -> None:
        if self._error:
            return
        choice = self._choices[index]
        self.output_tokens += delta.token is not None
        if choice.cached_tokens is None:
            choice.cached_tokens = delta.cached_tokens
            self.begun = True
            self.wake()
        if not (delta.text or delta.finish or delta.scores):
            return
        choice.texts.append(delta.text)
        if len(choice.texts) > LOOSE_PIECES:
            choice.texts = ["".join(choice.texts)]
        choice.scores += delta.scores or ()
        if delta.finish:
            choice.finish = delta.finish
            self.unfinished -= 1
        self._unread[index] = None
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self._choices[:: self._choices_per_prompt]
        cached = sum(choice.cached_tokens or 0 for choice in firsts)
        return Usage(self.prompt_tokens, cached, self.output_tokens)

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises RequestError if the request fails first."""
        while not condition():
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Raises RequestError if the request fails, after yielding the text that came before."""
        while self.unfinished or self._unread:
            await self.until(self._unread.__len__)
            events = [self._read(index) for index in self._unread]
            self._unread.clear()
            yield events

    async def collect(self) -> list[Event]:
        """One event for each choice, with all its text."""
        await self.until(lambda: not self.unfinished)
        return [self._read(index) for index in range(self.choices)]

    def _read(self, index: int) -> Event:
        choice = self._choices[index]
        event = Event(index, "".join(choice.texts), choice.finish, choice.scores)
        choice.texts, choice.scores = [], []
        return event
