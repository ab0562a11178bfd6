"""One request's text, a token at a time."""

import codecs
from typing import Literal

from pipeline.checkpoint.vocabulary import Vocabulary
from pipeline.detok_proc.reply import ReplyParser, Symbols
from pipeline.detok_proc.stop_strings import StopStrings
from pipeline.messages import FinishReason, Part, TextOptions


class TextStream:
    """Holds back only an unfinished character, or what could become a stop string or a marker."""

    def __init__(self, vocabulary: Vocabulary, symbols: Symbols, options: TextOptions) -> None:
        self.tokens = 0
        self.length = 0  # characters so far, sent or held
        self.reasoning: Literal["open", "closed"] | None = None  # as in Delta, for the last token
        self.echo = options.echo  # until it is sent
        self.stops = StopStrings(options.stop) if options.stop else None
        self._pieces = vocabulary.pieces
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = ReplyParser(symbols, options.parsing) if options.parsing else None
        self._symbols = symbols.of_token if options.parsing else {}
        self._min_tokens = options.min_tokens
        self._drop_first_space = vocabulary.pads_text and not options.continues_prompt

    def push(
        self, token: int | None, finish: FinishReason | None
    ) -> tuple[list[Part], FinishReason | None]:
        """Returns what to send, and the finish reason, which a stop string can bring about."""
        text = self._decode(token, finish)
        if self._parser:
            cut = finish in ("length", "timeout")
            thought = self._parser.thinking
            parts = self._parser.feed(text, last=finish is not None, cut=cut)
            self.reasoning = "open" if self._parser.thinking else "closed" if thought else None
            if token is None or finish == "stop":
                self.reasoning = None
            finish = "stop" if self._parser.satisfied else finish
        else:
            parts = [Part("text", text)] if text else []
        if self.stops and self.tokens > self._min_tokens:
            return _until_a_stop(self.stops, parts, finish)
        return parts, finish

    def _decode(self, token: int | None, finish: FinishReason | None) -> str:
        piece, symbol = b"", ""
        if token is not None:
            self.tokens += 1
            if finish != "stop":  # the token that ends a reply is not part of it
                symbol = self._symbols.get(token, "")
                piece = b"" if symbol else self._pieces[token]
        if self._drop_first_space and piece:
            piece, self._drop_first_space = piece.removeprefix(b" "), False
        text = self._utf8.decode(piece, final=bool(finish or symbol)) + symbol
        self.length += len(text)
        return text


def _until_a_stop(
    stops: StopStrings, parts: list[Part], finish: FinishReason | None
) -> tuple[list[Part], FinishReason | None]:
    """Stop strings apply to the answer's text, and not to reasoning or to calls."""
    safe = []
    for part in parts:
        if part.kind != "text":
            safe += [Part("text", stops.held), part]
            stops.held = ""
            continue
        text, stopped = stops.scan(part.text)
        safe.append(Part("text", text))
        if stopped:
            stops.held, finish = "", "stop"
            break
    if finish:
        safe.append(Part("text", stops.held))
    return [part for part in safe if part.text], finish
