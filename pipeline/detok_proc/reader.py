"""Lets a parser be written as if it had the whole text, though that arrives in pieces.

Each method is a generator, which yields when it needs another character.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]


class Reader:
    def __init__(self) -> None:
        self.ended = False
        # At the end, this much of a literal is taken for that literal, cut short.
        self.shortest_stump: int | None = None
        self.record: list[str] | None = None  # what has been read, while a parser wants to know
        self._unread: list[str] = []  # the next character is last

    def feed(self, text: str) -> None:
        self._unread[:0] = reversed(text)

    def peek(self) -> Reading[str]:
        """Raises EOFError at the end."""
        while not self._unread:
            if self.ended:
                raise EOFError
            yield
        return self._unread[-1]

    def take(self) -> Reading[str]:
        yield from self.peek()
        if self.record is not None:
            self.record.append(self._unread[-1])
        return self._unread.pop()

    def take_while(self, wanted: Callable[[str], bool]) -> Reading[str]:
        taken = []
        while wanted((yield from self.peek())):
            taken.append((yield from self.take()))
        return "".join(taken)

    def skip_space(self) -> Reading[str]:
        """Returns the character after it, unread."""
        yield from self.take_while(str.isspace)
        return (yield from self.peek())

    def accept(self, literal: str) -> Reading[bool]:
        """Reads it if it is next, and otherwise nothing."""
        for count, character in enumerate(literal):
            while len(self._unread) <= count:
                if self.ended:
                    if self.shortest_stump is not None and count >= self.shortest_stump:
                        raise EOFError
                    return False
                yield
            if self._unread[-1 - count] != character:
                return False
        for _ in literal:
            yield from self.take()
        return bool(literal)
