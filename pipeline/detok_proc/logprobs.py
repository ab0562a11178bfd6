"""Echoed prompts, and the text that goes with each logprob."""

import codecs
from collections.abc import Iterator
from itertools import chain

from pipeline.messages.outputs import PieceLogprobs, TokenLogprobs
from pipeline.messages.requests import Echo
from pipeline.text.vocabulary import Vocabulary

TOKENS_PER_YIELD = 256  # between two chances for other requests


def with_bytes(vocabulary: Vocabulary, entry: TokenLogprobs, offset: int) -> PieceLogprobs:
    """Returns the logprobs with each token's bytes in place of its id."""
    top = [(vocabulary.spelling(token), logprob) for token, logprob in entry.top]
    return PieceLogprobs(vocabulary.spelling(entry.token), offset, entry.logprob, top)


class EchoedPrompt:
    """An echoed prompt's text and logprobs, computed once for all its choices."""

    def __init__(self, vocabulary: Vocabulary, echo: Echo) -> None:
        self.text = ""
        # One for each token, if the prompt's logprobs were asked for. The first token has none.
        first = PieceLogprobs(vocabulary.spelling(echo.prompt[0]), 0, None, [])
        self.pieces = [first] if echo.logprobs else []
        self._vocabulary = vocabulary
        self._echo = echo
        self._offsets: list[int] = []
        self._decoding = self._decode()
        self._converting: Iterator[None] | None = None

    def prepare(self, logprobs: list[TokenLogprobs] | None = None) -> Iterator[None]:
        """Fills in `text`, and `pieces` from the prompt's logprobs. Yields to other requests."""
        if logprobs and self._echo.logprobs:
            self._converting = self._converting or self._convert(logprobs)
        # Other choices share these generators. `chain` keeps them open if this caller is dropped.
        yield from chain(self._decoding, self._converting or ())

    def _decode(self) -> Iterator[None]:
        vocabulary, echo = self._vocabulary, self._echo
        if echo.text is not None and not echo.logprobs:
            self.text = echo.text
            return
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        texts, length = [], 0
        for count, token in enumerate(echo.prompt, 1):
            piece = vocabulary.spelling(token)
            if token in vocabulary.names:
                if echo.text is not None and not echo.text.startswith(piece.decode(), length):
                    piece = b""  # such as a BOS that the tokenizer added
            elif vocabulary.adds_prefix_space and not length:
                piece = piece.removeprefix(b" ")
            self._offsets.append(length)
            texts.append(utf8.decode(piece))
            length += len(texts[-1])
            if not count % TOKENS_PER_YIELD:
                yield
        self.text = "".join(texts) + utf8.decode(b"", True) if echo.text is None else echo.text

    def _convert(self, logprobs: list[TokenLogprobs]) -> Iterator[None]:
        for entry, offset in zip(logprobs, self._offsets[1:], strict=False):
            self.pieces.append(with_bytes(self._vocabulary, entry, min(offset, len(self.text))))
            if not len(self.pieces) % TOKENS_PER_YIELD:
                yield
