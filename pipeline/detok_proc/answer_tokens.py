"""Finds which tokens make up a chat's answer, so that its logprobs cover exactly that text."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from pipeline.detok_proc.parsing.answer import Span

MARKER = b"\xff"  # in place of a marker token's bytes. It always decodes as one character


class _Byte(NamedTuple):
    token: int  # its index in the output
    value: int
    ends_token: bool


class _Token(NamedTuple):
    token_index: int  # in the output
    piece: bytes
    start: int | None  # its position in the reply, unless it begins inside a character


class AnswerTokens:
    """Tracks the token of each byte of a reply, through the parser and the stop strings."""

    def __init__(self, symbol_texts: dict[int, str]) -> None:
        self._symbol_texts = symbol_texts
        self._tokens: list[_Token] = []  # since the last span, so they may not be answer text
        self._unparsed: deque[_Byte] = deque()
        self._position = 0  # of the first unparsed character, in the reply
        self._unsent: deque[list[_Byte]] = deque()  # by character
        self._sent: list[_Byte] = []  # of a token whose other bytes may yet be sent

    def add(self, token_index: int, piece: bytes, start: int | None) -> None:
        """Records the output's next token."""
        self._tokens.append(_Token(token_index, piece, start))

    def keep(self, span: Span) -> None:
        """Records that the span is answer text, and that the text skipped before it is not."""
        tokens, self._tokens = self._tokens, []
        for index in reversed(range(len(tokens))):
            if (start := tokens[index].start) is not None and start <= span.start:
                del tokens[:index]
                self._unparsed, self._position = deque(), start
                break
        for token in tokens:
            self._unparsed += _bytes_of(token.token_index, token.piece)
        for _ in range(span.start - self._position):
            self._pop_character()
        self._position = span.start + len(span.text)
        for character in span.text:
            source = self._pop_character()
            if (text := self._symbol_texts.get(ord(character))) is not None:  # which is ASCII
                self._unsent.extend([byte] for byte in _bytes_of(source[0].token, text.encode()))
            else:
                self._unsent.append(source)

    def send(self, count: int, last: bool) -> list[tuple[int, bytes]]:
        """Records that `count` characters were sent. Returns each completed token and its bytes."""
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

    def _pop_character(self) -> list[_Byte]:
        """Pops the next character's bytes, or the invalid bytes that decode as one U+FFFD."""
        size = 1
        if self._unparsed[0].value >= 0x80:
            head = bytes(byte.value for byte in islice(self._unparsed, 4))
            while size < len(head) and len(head[: size + 1].decode(errors="replace")) == 1:
                size += 1
        return [self._unparsed.popleft() for _ in range(size)]

    def _complete(self) -> tuple[int, bytes]:
        sent, self._sent = self._sent, []
        return sent[0].token, bytes(byte.value for byte in sent)


def _bytes_of(token: int, piece: bytes) -> list[_Byte]:
    return [_Byte(token, value, count == len(piece)) for count, value in enumerate(piece, 1)]
