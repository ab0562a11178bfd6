"""Reads a value in JSON, or in a notation close to it, and writes it as JSON while it arrives.

Valid JSON is copied byte for byte. Python's and Gemma's notations and a trailing comma are
converted. Whatever could have two meanings raises BrokenCallError.
"""

import json
import re

from pipeline.detok_proc.parsing.parameters import TYPES, Parameters
from pipeline.detok_proc.parsing.reader import SPACE, Reader, Reading, Write
from pipeline.detok_proc.parsing.symbols import Symbols
from pipeline.grammars.subschemas import type_of

MAX_DEPTH = 100  # so that the call fits in a later request, whose depth has a limit
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
ODD_NUMBER = re.compile(r"[+-]?([\d_.]+(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
WORD = re.compile(r"[\w.+$-]*")
GEMMA_WORD = re.compile(r'[^][{}:,<"\ud800-\udfff]*')
IN_QUOTES = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
IN_GEMMA_QUOTES = re.compile(r"[^<\ud800-\udfff]*")
HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
HEX_ESCAPES = {"u": 4, "x": 2, "U": 8}  # how many digits each has

_encode = json.JSONEncoder(ensure_ascii=False).encode


class BrokenCallError(Exception):
    """The model began a call, and the rest is malformed or ambiguous."""


class ValueReader:
    """Streams values and object keys from a Reader as JSON."""

    def __init__(self, reader: Reader, symbols: Symbols) -> None:
        self._reader = reader
        self._symbols = symbols
        self._unquoted = False  # whether the last value was one of Gemma's strings without quotes

    def value(self, write: Write, depth: int = 0, types: set[str] = TYPES) -> Reading[None]:
        """Reads any value. `types` are those that a bare word may have."""
        if (yield from self._reader.peek()) in ("{", "["):
            yield from self.container(write, depth, None)
        elif not (yield from self._quoted(write)):
            return (yield from self._scalar(write, depth, types))
        self._unquoted = False

    def key(self) -> Reading[str]:
        """Reads an object's key, and returns it as JSON."""
        pieces: list[str] = []
        if (yield from self._quoted(pieces.append)):
            return "".join(pieces)
        word = yield from self._word()
        if not word or not (yield from self._reader.peek()):
            raise BrokenCallError
        return f'"{escape(word.rstrip(), self._symbols)}"'

    def container(self, write: Write, depth: int, parameters: Parameters | None) -> Reading[None]:
        """Reads an array, or an object, whose `parameters` may be known."""
        reader = self._reader
        if depth >= MAX_DEPTH:
            raise BrokenCallError
        write(opening := (yield from reader.take()))
        closing, self._unquoted = "}" if opening == "{" else "]", False
        gap = yield from reader.take_while(SPACE)  # held, since its comma may be a trailing one
        names, seen = parameters.names if parameters else (), set()
        while not (yield from reader.accept(closing)):
            write(gap)
            types = TYPES
            if opening == "{":
                is_json = (yield from reader.peek()) == '"'
                write(key := (yield from self.key()))
                name = json.loads(key)
                if self._unquoted and names and name not in names:
                    raise BrokenCallError  # it may be more of that string
                if name in seen and (self._unquoted or not is_json):
                    raise BrokenCallError
                seen.add(name)
                if parameters and self._symbols.quote and not is_json:
                    types = parameters.types(name)
                write((yield from reader.take_while(SPACE)))
                if not (yield from reader.accept(":")):
                    raise BrokenCallError
                write(":" + (yield from reader.take_while(SPACE)))
            yield from self.value(write, depth + 1, types)
            gap = yield from reader.take_while(SPACE)
            if (yield from reader.accept(",")):
                gap += "," + (yield from reader.take_while(SPACE))
            elif (yield from reader.peek()) != closing:
                write(gap)
                raise BrokenCallError
        write(gap.replace(",", "") + closing)

    def _word(self) -> Reading[str]:
        return self._reader.take_while(GEMMA_WORD if self._symbols.quote else WORD)

    def _scalar(self, write: Write, depth: int, types: set[str]) -> Reading[None]:
        written = yield from self._word()
        word = CONSTANTS.get(stripped := written.rstrip(), stripped)
        self._unquoted = not SCALAR.fullmatch(word)
        if depth and not (yield from self._reader.peek()):  # it may be only the start of one
            raise BrokenCallError
        kind = "number" if self._unquoted else type_of(word)  # what else the word could be
        if word and "string" in types and kind not in types:
            self._unquoted = True
            write(f'"{escape(stripped, self._symbols)}"')
        elif not self._unquoted:
            write(word + written[len(stripped) :])
        elif depth and word and self._symbols.quote and not ODD_NUMBER.fullmatch(word):
            write(f'"{escape(word, self._symbols)}"')
        else:
            write(written)
            raise BrokenCallError

    def _quoted(self, write: Write) -> Reading[bool]:
        """Reads a string, if one is next."""
        reader, gemma_quote = self._reader, self._symbols.quote
        if (yield from reader.peek()) in IN_QUOTES:
            yield from self._string(write)
            return True
        if not (yield from reader.accept(gemma_quote)):
            return False
        write('"')
        while not (yield from reader.accept(gemma_quote)):  # Gemma's strings have no escapes
            run = (yield from reader.take_some(IN_GEMMA_QUOTES)) or (yield from reader.take())
            if not run:
                raise BrokenCallError
            write(escape(run, self._symbols))
        write('"')
        return True

    def _string(self, write: Write) -> Reading[None]:
        reader, escapes = self._reader, set()
        quote = yield from reader.take()
        write('"')
        pieces = []
        while True:
            if run := (yield from reader.take_some(IN_QUOTES[quote])):
                piece = escape(run, self._symbols)
            elif (yield from reader.accept("\\")):
                letter, piece = yield from self._escape()
                escapes.add(letter)
            elif (yield from reader.accept(quote)):
                break
            else:
                raise BrokenCallError
            pieces.append(piece)
            write(piece)
        # In "C:\Users\new" one backslash is plainly itself, so the other may be too. The first
        # is escaped already, so a closing quote would make valid JSON of a wrong value.
        if "" in escapes and not escapes.isdisjoint("\\bfnrtu"):
            raise BrokenCallError
        write('"')
        if "u" in escapes and re.search("[\ud800-\udfff]", json.loads(f'"{"".join(pieces)}"')):
            raise BrokenCallError  # half of a surrogate pair is no character

    def _escape(self) -> Reading[tuple[str, str]]:
        """Reads what follows a backslash. Returns its letter, or "" if it has none, and JSON."""
        reader = self._reader
        letter = yield from reader.peek()
        if letter in ("", "0"):
            raise BrokenCallError
        if letter in "'\"\\/bfnrt":
            yield from reader.take()
            return letter, "'" if letter == "'" else f"\\{letter}"
        if letter not in HEX_ESCAPES:
            return "", "\\\\"
        text = yield from reader.take()
        while len(text) <= HEX_ESCAPES[letter] and (yield from reader.peek()) in HEX_DIGITS:
            text += yield from reader.take()
        if len(text) <= HEX_ESCAPES[letter] and (yield from reader.peek()):
            return "", f"\\\\{text}"
        if letter != "u":  # Python's escape for a character, or part of a path or a pattern
            raise BrokenCallError
        return letter, f"\\{text}"


def escape(text: str, symbols: Symbols) -> str:
    """Returns the text as the inside of a JSON string."""
    return _encode(text.translate(symbols.names))[1:-1]


def to_json(text: str, symbols: Symbols) -> str | None:
    """Returns a whole text as JSON, or None unless it is one value."""
    pieces: list[str] = []
    reader = Reader()
    reader.feed(text.strip(), last=True, truncated=False)
    try:
        next(ValueReader(reader, symbols).value(pieces.append), None)
    except BrokenCallError:
        return None
    return None if reader.has_unread else "".join(pieces)
