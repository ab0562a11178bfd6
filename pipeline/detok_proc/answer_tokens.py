"""Tells which tokens make up a chat's text, so that its logprobs add up to that text."""

import codecs
from collections import deque
from typing import NamedTuple

from pipeline.detok_proc.parsing.answer import Span


class _Byte(NamedTuple):
    token: int  # its index in the output
    value: int
    ends_token: bool


class _Token(NamedTuple):
    number: int  # its index in the output
    piece: bytes
    symbol: str  # a marker has this in place of a piece
    last: bool
    start: int | None  # its position in the reply, unless it begins inside a character


class AnswerTokens:
    """Follows each character of a reply's text, as its bytes, from its token to the client."""

    def __init__(self, symbol_texts: dict[int, str]) -> None:
        self._symbol_texts = symbol_texts
        self._tokens: list[_Token] = []  # since the last text, and so perhaps no part of any
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._undecoded: list[_Byte] = []
        self._unparsed: deque[list[_Byte]] = deque()
        self._position = 0  # of the first that is unparsed
        self._unsent: deque[list[_Byte]] = deque()
        self._sent: list[_Byte] = []  # of a token whose other bytes may yet be sent

    def add(self, number: int, piece: bytes, symbol: str, last: bool, start: int | None) -> None:
        """Takes the output's next token."""
        self._tokens.append(_Token(number, piece, symbol, last, start))

    def keep(self, span: Span) -> None:
        """Notes that the parser has found this to be text, and what came before it to be none."""
        tokens, self._tokens = self._tokens, []
        for index in reversed(range(len(tokens))):
            if (start := tokens[index].start) is not None and start <= span.start:
                del tokens[:index]
                self._utf8.reset()
                self._undecoded, self._unparsed, self._position = [], deque(), start
                break
        for token in tokens:
            self._split(token)
        for _ in range(span.start - self._position):
            self._unparsed.popleft()
        self._position = span.start + len(span.text)
        for character in span.text:
            source = self._unparsed.popleft()
            if ord(character) in self._symbol_texts:  # a marker's text is in ASCII
                self._unsent.extend([byte] for byte in source)
            else:
                self._unsent.append(source)

    def send(self, count: int, last: bool) -> list[tuple[int, bytes]]:
        """Notes that so many characters go out. Returns the tokens that this completes."""
        tokens = []
        for _ in range(count):
            for byte in self._unsent.popleft():
                if self._sent and self._sent[0].token != byte.token:
                    tokens.append(self._complete())
                self._sent.append(byte)
                if byte.ends_token:
                    tokens.append(self._complete())
        if last and self._sent:
            tokens.append(self._complete())
        return tokens

    def _split(self, token: _Token) -> None:
        """Adds a token's characters to those that are unparsed."""
        for byte in _bytes_of(token.number, token.piece):
            self._undecoded.append(byte)
            self._decoded(self._utf8.decode(bytes([byte.value])))
        if token.symbol or token.last:
            self._decoded(self._utf8.decode(b"", final=True))
        if token.symbol:
            text = self._symbol_texts[ord(token.symbol)]
            self._unparsed.append(_bytes_of(token.number, text.encode()))

    def _decoded(self, characters: str) -> None:
        """More than one come together only after bytes that are not UTF-8."""
        if not characters:
            return
        # The byte that showed the others to be invalid may begin the next character.
        waiting = len(self._utf8.getstate()[0])
        source = self._undecoded[: len(self._undecoded) - waiting]
        del self._undecoded[: len(source)]
        first = len(source) - len(characters) + 1
        self._unparsed.append(source[:first])
        self._unparsed.extend([byte] for byte in source[first:])

    def _complete(self) -> tuple[int, bytes]:
        sent, self._sent = self._sent, []
        return sent[0].token, bytes(byte.value for byte in sent)


def _bytes_of(token: int, piece: bytes) -> list[_Byte]:
    return [_Byte(token, value, count == len(piece)) for count, value in enumerate(piece, 1)]
