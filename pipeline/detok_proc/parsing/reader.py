"""Lets a parser be written as if it had the whole text, though that arrives in pieces.

Each reading method is a generator, which yields when it needs more text.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], None]

MIN_PARTIAL_MARKER = 3
ANYTHING = re.compile(".*", re.DOTALL)
SPACE = re.compile(r"[ \t\r\n]*")


class Reader:
    """A cursor over streamed text. Every pattern must be `[class]*`, to match across pieces."""

    def __init__(self, position: int = 0) -> None:
        self.ended = False
        self.truncated = False  # whether a limit ended the text
        # A partial marker at least this long is dropped from the end of a truncated text.
        # A shorter one is more likely to be text.
        self.min_partial_marker = MIN_PARTIAL_MARKER
        self.record: list[str] | None = None  # if set, collects the text that is read
        self._text = ""
        self._index = 0  # in `_text`
        self._before = position  # how many characters came before `_text`

    @property
    def position(self) -> int:
        """How many characters have been read."""
        return self._before + self._index

    @property
    def has_unread(self) -> bool:
        return self._index < len(self._text)

    def feed(self, text: str, last: bool, truncated: bool) -> None:
        self.ended, self.truncated = last, truncated
        self._before += self._index
        self._text, self._index = self._text[self._index :] + text, 0

    def peek(self) -> Reading[str]:
        """Returns the next character without reading it, or "" at the end."""
        while self._index == len(self._text):
            if self.ended:
                return ""
            yield
        return self._text[self._index]

    def take(self) -> Reading[str]:
        """Reads one character, or "" at the end."""
        return self._advance(len((yield from self.peek())))

    def take_some(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads as much of a run as has arrived. Returns "" only if the run is over."""
        yield from self.peek()
        match = pattern.match(self._text, self._index)
        return self._advance(match.end() - self._index if match else 0)

    def take_while(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads a whole run."""
        pieces = []
        while piece := (yield from self.take_some(pattern)):
            pieces.append(piece)
        return "".join(pieces)

    def sees(self, literal: str) -> Reading[bool]:
        """Returns whether the literal is next. The empty one never is."""
        while not self._text.startswith(literal, self._index):
            rest = self._text[self._index : self._index + len(literal)]
            if not literal.startswith(rest):
                return False
            if self.ended:
                if self.truncated and len(rest) >= self.min_partial_marker:
                    self._text = self._text[: self._index]
                return False
            yield
        return bool(literal)

    def sees_any(self, literals: Iterable[str]) -> Reading[str]:
        """Returns the first of the literals that is next, or ""."""
        for literal in literals:
            if (yield from self.sees(literal)):
                return literal
        return ""

    def accept(self, literal: str) -> Reading[bool]:
        """Reads the literal if it is next, and otherwise nothing."""
        return (yield from self.sees(literal)) and bool(self._advance(len(literal)))

    def copy_until(
        self, markers: tuple[str, ...], write: Callable[[str, int], None], space: str = ""
    ) -> Reading[tuple[str, str]]:
        """Writes `space` and the text up to a marker or the end, each piece with its position.

        Returns the whitespace before the marker, which is not written, and the unread marker.
        """
        plain, held, start = _without_initials(markers), [space], self.position - len(space)
        while True:
            if not (run := (yield from self.take_some(plain))):
                if marker := (yield from self.sees_any(markers)):
                    return "".join(held), marker
                if not (run := (yield from self.take())):
                    write("".join(held), start)
                    return "", ""
            if stripped := run.rstrip() if markers else run:
                write(text := "".join(held) + stripped, start)
                held, start = [], start + len(text)
            held.append(run[len(stripped) :])

    def _advance(self, count: int) -> str:
        text = self._text[self._index : self._index + count]
        self._index += count
        if self.record is not None:
            self.record.append(text)
        return text


@cache
def _without_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join(marker[:1] for marker in markers))
    return re.compile(f"[^{initials}]*") if initials else ANYTHING
