"""Splits a reply into reasoning, text and tool calls. How it was chunked makes no difference."""

from contextlib import suppress

from pipeline.checkpoint.markup import GEMMA_QUOTE, MARKERS, Markup
from pipeline.checkpoint.vocabulary import Vocabulary
from pipeline.detok_proc.calls import CallReader, NotACallError
from pipeline.detok_proc.reader import Reader, Reading
from pipeline.messages import Parsing, Part, PartKind, merge_parts

# Of a marker, in a reply that is cut off. Less is likelier to be text.
SHORTEST_STUMP = 3


class Symbols:
    """A marker token is read as a lone surrogate, which no decoded text can contain."""

    def __init__(self, markup: Markup, vocabulary: Vocabulary) -> None:
        self.markup = markup
        ids = [id for name, id in markup.tokens.items() if name in MARKERS]
        self.of_token = {id: chr(0xD800 + n) for n, id in enumerate(ids)}
        self.texts = {
            ord(symbol): vocabulary.pieces[id].decode() for id, symbol in self.of_token.items()
        }

    def spell(self, text: str) -> str:
        parts = self.markup.split(text)
        return "".join(self.of_token[part] if isinstance(part, int) else part for part in parts)


class ReplyParser:
    def __init__(self, symbols: Symbols, options: Parsing) -> None:
        self._symbols = symbols
        self.satisfied = False  # it has the one call that the request allows
        self.thinking = options.reasoning == "open"  # whether the reasoning is open
        self._options = options
        self._calling = options.must_call  # whether a call has been made, or must be
        self._syntax = syntax = symbols.markup.calls
        self._opening, self._closing = symbols.spell(syntax.opening), symbols.spell(syntax.closing)
        self._parts: list[Part] = []
        self._reader = Reader()
        quote = symbols.spell(GEMMA_QUOTE) if symbols.markup.family == "gemma" else ""
        self._calls = CallReader(self._reader, self._emit, self._closing, quote)
        self._reading = self._reply()

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> list[Part]:
        self._reader.feed(text)
        self._reader.ended = last
        if cut:
            self._reader.shortest_stump = 1 if self._calling else SHORTEST_STUMP
        with suppress(EOFError):
            next(self._reading, None)
        parts, self._parts = merge_parts(self._parts), []
        return parts

    def _emit(self, kind: PartKind, text: str) -> None:
        if text := text.translate(self._symbols.texts):
            self._parts.append(Part(kind, text))
            self._calling |= kind == "call"

    def _reply(self) -> Reading[None]:
        reader, options = self._reader, self._options
        space = ""
        if thinking := options.reasoning != "none" and self._symbols.markup.thinking:
            opening, closing = map(self._symbols.spell, thinking)
            space = yield from self._space()
            # Gemma's opening is a token and a word, and the token already counts.
            self.thinking |= (
                (yield from reader.peek()) == opening[0] in self._symbols.of_token.values()
            )
            self.thinking = options.reasoning == "open" or (yield from reader.accept(opening))
            if self.thinking:
                yield from reader.skip_space()
                yield from self._text_until(closing, "reasoning")
                self.thinking = False
                if options.formatted:
                    yield from reader.accept(self._symbols.markup.gap_after_thinking)
                else:
                    yield from reader.take_while("\n".__eq__)
                space = ""
        if options.tools and self._opening and not options.formatted:
            while not self.satisfied:
                space = yield from self._text_until(self._opening, "text", space)
                yield from self._calls_or_text(space + self._opening)
                space = ""
        elif options.tools:  # only the start of the reply can be a call
            space += yield from self._space()
            if not self._opening:
                yield from self._calls_or_text(space)
                space = ""
            while not self.satisfied and (yield from reader.accept(self._opening)):
                yield from self._calls_or_text(self._opening)
                space = ""
        if self.satisfied:
            return
        self._emit("text", space)
        while True:
            self._emit("text", (yield from reader.take()))

    def _calls_or_text(self, opening: str) -> Reading[None]:
        """What turns out to be no call is text, `opening` included."""
        reader = self._reader
        reader.record = [opening]
        try:
            yield from self._read_calls()
        except NotACallError:
            self._emit("text", "".join(reader.record))
        except EOFError:
            if reader.record is not None and not self._is_a_stump("".join(reader.record)):
                self._emit("text", "".join(reader.record))
            raise
        reader.record = None

    def _is_a_stump(self, text: str) -> bool:
        """Whether it is a call that was cut off before its name was given out."""
        if self._reader.shortest_stump is None:
            return False
        compact = "".join(text.split())
        heads = (self._syntax.head(name).replace(" ", "") for name in self._options.tools)
        return bool(self._opening) or any(head.startswith(compact) for head in heads)

    def _read_calls(self) -> Reading[None]:
        reader, syntax = self._reader, self._syntax
        single = not self._options.parallel or syntax.separator is None
        yield from reader.skip_space()
        if syntax.listed and (yield from reader.accept("[")):
            while (yield from reader.skip_space()) == "{":
                yield from self._calls.read_object()
                if single:
                    break
                yield from reader.take_while(lambda character: character in ", \n")
                reader.record = []
            reader.record = None
            if not single:
                yield from reader.accept("]")
        elif "{" in syntax.before_name:
            yield from self._calls.read_object(None if self._opening else self._options.tools)
        else:
            yield from self._calls.read_named(syntax.before_name)
        self.satisfied = single
        if not single:
            yield from reader.take_while(lambda each: each == "}" or each.isspace())  # one too many
            yield from reader.accept(self._closing)
            yield from reader.skip_space()

    def _space(self) -> Reading[str]:
        """Leading whitespace, which is text if the reply has nothing else."""
        space: list[str] = []
        self._reader.record = space
        try:
            yield from self._reader.skip_space()
        except EOFError:
            self._emit("text", "".join(space))
            raise
        self._reader.record = None
        return "".join(space)

    def _text_until(self, marker: str, kind: PartKind, space: str = "") -> Reading[str]:
        """Returns the whitespace before the marker, which belongs to that."""
        held = [space]
        try:
            while not (yield from self._reader.accept(marker)):
                held.append(character := (yield from self._reader.take()))
                if not character.isspace():
                    self._emit(kind, "".join(held))
                    held = []
        except EOFError:
            self._emit(kind, "".join(held))
            raise
        return "".join(held)
