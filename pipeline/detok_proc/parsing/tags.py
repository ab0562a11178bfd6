"""Reads arguments that each have a tag, as in Qwen's XML format and in GLM's.

A string has no quotes there, so only the tool's schema tells 7 from "7".
"""

import re

from pipeline.detok_proc.parsing.parameters import Parameters
from pipeline.detok_proc.parsing.reader import SPACE, Reader, Reading, Write
from pipeline.detok_proc.parsing.symbols import Symbols
from pipeline.detok_proc.parsing.values import CONSTANTS, BrokenCallError, escape, to_json
from pipeline.grammars.subschemas import type_of

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
KEY = re.compile(r"[^<>\n\ud800-\udfff]*")
NO_TAG = re.compile(r"[^<\ud800-\udfff]*")


class TagReader:
    """Writes one call's arguments as a JSON object."""

    def __init__(
        self, reader: Reader, symbols: Symbols, parameters: Parameters, write: Write, xml: bool
    ) -> None:
        self._reader = reader
        self._symbols = symbols
        self._parameters = parameters
        self._write = write
        self._xml = xml
        self._key_tags = (PARAMETER, ">") if xml else symbols.arg_key
        self._value_tags = ("", END_PARAMETER) if xml else symbols.arg_value
        self._endings = (END_FUNCTION, symbols.closing)
        self._seen: set[str] = set()

    def read(self) -> Reading[None]:
        """Reads up to the tag that ends the call."""
        reader = self._reader
        self._write("{")
        key = yield from self._key()
        while key is not None:
            if key in self._seen:
                raise BrokenCallError
            self._write(f'{", " if self._seen else ""}"{escape(key, self._symbols)}": ')
            self._seen.add(key)
            key = (yield from self._value(key)) or (yield from self._key())
        if not (yield from reader.sees_any(self._endings)):  # more arguments could have come
            raise BrokenCallError
        self._write("}")

    def _key(self) -> Reading[str | None]:
        reader, (opening, closing) = self._reader, self._key_tags
        if not (yield from reader.accept(opening)):
            return None
        key = (yield from reader.take_while(KEY)).strip()
        if not (yield from reader.accept(closing)):
            raise BrokenCallError
        return key

    def _value(self, key: str) -> Reading[str | None]:
        """Reads and writes a value. Returns the next key, if that is what ended it."""
        reader, types = self._reader, self._parameters.types(key)
        if self._xml:
            yield from reader.accept("\n")
        else:
            yield from reader.take_while(SPACE)
            if not (yield from reader.accept(self._value_tags[0])):
                raise BrokenCallError
        if types == {"string"}:
            self._write('"')
            following = yield from self._text(lambda text: self._write(escape(text, self._symbols)))
            self._write('"')
        else:
            pieces: list[str] = []
            following = yield from self._text(pieces.append)
            self._write_typed("".join(pieces), types)
        return following

    def _text(self, write: Write) -> Reading[str | None]:
        """Reads a value's text. It has no escapes, so a tag ends it only if the call goes on."""
        reader, (key_opening, key_closing), end = self._reader, self._key_tags, self._value_tags[1]
        newline = ""  # held back: in the XML format, the last newline is not part of the value
        while True:
            may_be_unclosed = newline or not self._xml
            if (yield from reader.accept(end)):
                text = end + (yield from reader.take_while(SPACE))
                goes_on = yield from reader.sees_any((key_opening, *self._endings))
                if goes_on or not (yield from reader.peek()):
                    return None
            elif may_be_unclosed and (yield from reader.accept(key_opening)):
                key, names = (yield from reader.take_while(KEY)), self._parameters.names
                is_new = key and key not in self._seen and (key in names or not names)
                if is_new and (yield from reader.accept(key_closing)):
                    if not self._xml:  # the whitespace before it may or may not be in the value
                        raise BrokenCallError
                    return key
                text = key_opening + key
            elif newline and (yield from reader.accept(END_FUNCTION)):
                text = END_FUNCTION + (yield from reader.take_while(SPACE))
                if (yield from reader.sees(self._symbols.closing)):
                    return None
            elif not (text := (yield from reader.take_some(NO_TAG)) or (yield from reader.take())):
                raise BrokenCallError
            text = newline + text
            newline = "\n" if self._xml and text.endswith("\n") else ""
            write(text.removesuffix(newline))

    def _write_typed(self, text: str, types: set[str]) -> None:
        stripped = text.strip()
        value = to_json(stripped, self._symbols)
        if "string" in types:  # so only an exact value of another allowed type is not a string
            exact = value == stripped or stripped in CONSTANTS
            if not (value and exact and type_of(value) in types - {"string"}):
                value = None
        elif stripped.lower() in CONSTANTS.values():
            value = stripped.lower()
        elif value is None and stripped.startswith(("{", "[")):
            self._write(text)
            raise BrokenCallError
        self._write(value or f'"{escape(text, self._symbols)}"')
