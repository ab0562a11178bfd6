"""Reads one tool call, in any of the formats, and gives its arguments as JSON while they come."""

import json
import re
from collections.abc import Callable, Collection

from pipeline.detok_proc.reader import Reader, Reading
from pipeline.messages import PartKind

ARGUMENT_KEYS = ("arguments", "parameters")
NAME = re.compile(r"[\w.:/-]+", re.ASCII)
SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)

Write = Callable[[str], None]


class NotACallError(Exception):
    """Raised only before the name has been given out."""


class CallReader:
    def __init__(
        self, reader: Reader, emit: Callable[[PartKind, str], None], closing: str, quote: str
    ) -> None:
        """`quote` is Gemma's, whose strings have no escapes and whose keys have no quotes."""
        self._reader = reader
        self._emit = emit
        self._closing = closing
        self._quote = quote

    def read_object(self, bare_names: Collection[str] | None = None) -> Reading[None]:
        """{"name": ..., "arguments": ...}, in either order.

        With no marker before it, it could be an answer in JSON. Then it needs one of `bare_names`,
        and arguments.
        """
        reader, name, announced, sent = self._reader, "", False, False
        arguments: list[str] = []  # until they can be given out
        if not (yield from reader.accept("{")):
            raise NotACallError
        while (yield from reader.skip_space()) == '"':
            key = yield from self._whole_value()
            yield from reader.take_while(lambda character: character in ": \n\t")
            if not announced and key not in ("name", "type", "id", *ARGUMENT_KEYS):
                raise NotACallError
            if key not in ARGUMENT_KEYS:
                value = yield from self._whole_value()
                name = name or (value if key == "name" else "")
            if name and not announced and (bare_names is None or arguments or key in ARGUMENT_KEYS):
                self._announce(name, bare_names)
                announced = True
            if key in ARGUMENT_KEYS:
                streams = announced and not sent and (yield from reader.peek()) == "{"
                sent |= streams
                yield from self._value(self._write_arguments if streams else arguments.append)
            yield from reader.take_while(lambda character: character in ", \n\t")
        if not announced:
            raise NotACallError
        if not sent:
            self._write_arguments(_unwrapped("".join(arguments)))
        yield from reader.accept("}")

    def read_named(self, prefix: str) -> Reading[None]:
        """The name, then perhaps markers and an id, then the arguments."""
        yield from self._reader.accept(prefix)
        self._announce((yield from self._reader.take_while(lambda each: bool(NAME.match(each)))))
        while (yield from self._reader.peek()) != "{":
            if (yield from self._reader.accept(self._closing)):
                return self._write_arguments("{}")
            yield from self._reader.take()
        return (yield from self._value(self._write_arguments))

    def _announce(self, name: str, names: Collection[str] | None = None) -> None:
        if not NAME.fullmatch(name) or (names is not None and name not in names):
            raise NotACallError
        self._reader.record = None
        self._emit("call", name)

    def _write_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _whole_value(self) -> Reading[str]:
        """A string's content as written, or else nothing."""
        pieces: list[str] = []
        yield from self._value(pieces.append)
        return "".join(pieces[1:-1]) if pieces[:1] == ['"'] else ""

    def _value(self, write: Write) -> Reading[None]:
        reader, depth = self._reader, 0
        while not (yield from reader.accept(self._closing)):  # the model may leave a brace out
            if (yield from reader.accept(self._quote)):
                yield from self._raw_string(write)
            elif (character := (yield from reader.peek())) == '"':
                yield from self._json_string(write)
            elif character in "{}[]:," or character.isspace():
                depth += (character in "{[") - (character in "}]")
                write((yield from reader.take()))
            else:
                yield from self._word(write)
            if depth <= 0:
                return

    def _json_string(self, write: Write) -> Reading[None]:
        write((yield from self._reader.take()))
        while (character := (yield from self._reader.take())) != '"':
            write(character + ((yield from self._reader.take()) if character == "\\" else ""))
        write('"')

    def _raw_string(self, write: Write) -> Reading[None]:
        write('"')
        while not (yield from self._reader.accept(self._quote)):
            write(json.dumps((yield from self._reader.take()), ensure_ascii=False)[1:-1])
        write('"')

    def _word(self, write: Write) -> Reading[None]:
        word = yield from self._reader.take()
        word += yield from self._reader.take_while(lambda character: character not in "{}[]:,")
        is_key = (yield from self._reader.peek()) == ":"
        if self._quote and (is_key or not SCALAR.fullmatch(word.strip())):
            word = "null" if word == "None" else json.dumps(word.strip(), ensure_ascii=False)
        write(word)


def _unwrapped(arguments: str) -> str:
    """Some models write them as a string of JSON, or as null."""
    try:
        value = json.loads(arguments or "null") if arguments[:1] != "{" else arguments
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, str) and value else arguments if value else "{}"
