"""Runs the detokenizer's parser on a reply that is written out as text."""

import json
from functools import cache

from pipeline.detok_proc.parsing.symbols import Symbols
from pipeline.detok_proc.stop_strings import StopList
from pipeline.detok_proc.text import TextStream
from pipeline.messages.outputs import merge_parts
from pipeline.messages.requests import Parsing, TextOptions
from pipeline.text.chat_format import LLAMA_CALL, MARKERS, ChatFormat
from pipeline.text.vocabulary import Vocabulary

TOKENS = {name: 256 + n for n, name in enumerate((*MARKERS, LLAMA_CALL))}
SPECIAL = (LLAMA_CALL, "[CALL_ID]")  # these have no text
PIECES = [bytes([n]) for n in range(256)] + [(n not in SPECIAL) * n.encode() for n in TOKENS]
THINKING = {"gemma": ("<|channel>thought", "<channel|>"), "mistral": ("[THINK]", "[/THINK]")}
TYPED = {
    "properties": {
        "s": {"type": "string"},
        "t": {"type": "string"},
        "n": {"type": "number"},
        "b": {"type": "boolean"},
        "o": {"$ref": "#/$defs/O"},
        "l": {"type": "array"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "choice": {"enum": ["1", "2"]},
        "id": {"type": "integer"},
        "input": {"type": "object"},
    },
    "$defs": {"O": {"anyOf": [{"type": "object"}, {"$ref": "#/$defs/O"}]}},
}
DEFAULTS = {"reasoning": "possible", "tools": ["f", "g", "h"], "schemas": {"h": json.dumps(TYPED)}}


def make_stream(vocabulary, chat_format, options):
    return TextStream(vocabulary, Symbols(chat_format, vocabulary), options, StopList(options.stop))


@cache
def symbols(family, as_tokens):
    thinking = THINKING.get(family, ("<think>", "</think>"))
    chat_format = ChatFormat(family, thinking, TOKENS if as_tokens else {})
    return Symbols(chat_format, Vocabulary(PIECES, False, {}))


class Reply:
    """A reply's text as tokens of up to `size` bytes, and a TextStream to read them."""

    def __init__(self, family, text, as_tokens=True, size=1, stop=(), **parsing):
        self.symbols, self.pieces = symbols(family, as_tokens), list(PIECES)
        self.options = TextOptions(list(stop), parsing=Parsing(**DEFAULTS | parsing))
        self.tokens = self.tokenize(text, size)
        self.stream = self.new_stream()

    def new_stream(self):
        vocabulary = Vocabulary(self.pieces, False, {})
        return TextStream(vocabulary, self.symbols, self.options, StopList(self.options.stop))

    def tokenize(self, text, size):
        tokens = []
        for part in self.symbols.chat_format.split(text):
            if isinstance(part, int):
                tokens.append(part)
                continue
            data = part.encode(errors="surrogateescape")
            for start in range(0, len(data), size):
                tokens.append(len(self.pieces))
                self.pieces.append(data[start : start + size])
        return tokens

    def steps(self, ending="stop"):
        """Yields the parts and the finish reason for each token."""
        steps = [(token, None) for token in self.tokens]
        if ending == "length" and steps:
            steps[-1] = self.tokens[-1], ending
        else:
            steps.append((0 if ending == "stop" else None, ending))
        for token, finish in steps:
            parts, finish = self.stream.push(token, finish)
            yield parts, finish
            if finish:
                return

    def read(self, ending="stop"):
        steps = list(self.steps(ending))
        return pairs([part for parts, _ in steps for part in parts]), steps[-1][1]


def pairs(parts):
    return [(part.kind, part.text) for part in merge_parts(parts)]


def parse(family, text, ending="stop", token_modes=(True, False), **options):
    """Returns the parts and the finish reason, which must not depend on the tokenization."""
    results = [
        Reply(family, text, as_tokens, size, **options).read(ending)
        for as_tokens in token_modes
        for size in (1, 2, 3, 7, 10**6)
    ]
    assert results == results[:1] * len(results)
    return results[0]


def call(name, arguments):
    return [("call", name), ("arguments", arguments)]
