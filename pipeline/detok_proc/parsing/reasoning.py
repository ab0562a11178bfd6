"""Finds the tool calls that a model begins before it has closed its reasoning."""

from collections.abc import Callable
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from pipeline.detok_proc.parsing.answer import AnswerParser, ParsedSpan
from pipeline.detok_proc.parsing.symbols import Symbols
from pipeline.messages.requests import Parsing


class ReasoningCalls:
    """Streams reasoning, but holds it back from its first tool call on.

    Only the rest of the reply shows whether the model meant those calls or only drafted them.
    """

    def __init__(
        self, symbols: Symbols, options: Parsing, start: int, emit: Callable[[ParsedSpan], None]
    ) -> None:
        self.start = start  # of the latest calls
        self.names: set[str] = set()  # of the latest calls
        self.broken = False  # whether one of the latest calls, or an attempt at one, is broken
        self._symbols, self._options = symbols, replace(options, parallel=True)
        self._parser = self._new_parser()
        self._parallel = options.parallel
        self._emit = emit
        self._earlier: list[str] = []  # each has calls, and the text up to the next ones
        self._held: list[str] = []  # from the latest calls on
        self._calls_are_last = False  # whether the reasoning has no text after the calls

    def feed(self, text: str, *, last: bool = False) -> None:
        self._held.append(text)
        for span in self._parser.feed(text, last=last):
            if span.kind == "call":
                if not self._calls_are_last:
                    self._release(span.start)
                    self.names, self.broken, self._calls_are_last = set(), False, True
                self.names.add(span.text)
            elif span.kind == "broken":
                self.broken = True
            elif span.kind == "text":
                self._calls_are_last = False
                if not self.names:
                    self._release(span.start + len(span.text))

    @property
    def ends_in_calls(self) -> bool:
        """Whether the reasoning ends in whole calls."""
        return self._calls_are_last and not self.broken

    def are_drafts(self, answer: list[ParsedSpan]) -> bool:
        """Returns whether this part of the answer shows that the calls were drafts."""
        if not self.ends_in_calls:
            return any(span.text.strip() for span in answer)
        calls = (span.text for span in answer if span.kind == "call")
        return any(name in self.names or not self._parallel for name in calls)

    def release_earlier(self, *, commit: bool) -> None:
        """Emits what precedes the latest calls. With `commit`, each call in it is emitted once."""
        calls: dict[tuple[str, str], list[ParsedSpan]] = {}
        for text in self._earlier:
            if commit and self._parallel:
                spans = self._new_parser().feed(text, last=True)
                calls |= _whole_calls(spans)
                if not any(span.kind == "broken" for span in spans):
                    text = "\n" + "".join(span.text for span in spans if span.kind == "text")
            self._emit(ParsedSpan("reasoning", text))
        if calls:
            latest = _whole_calls(self._new_parser().feed("".join(self._held), last=True))
            for key, spans in calls.items():
                if key not in latest:
                    for span in spans:
                        self._emit(span)

    def take(self) -> str:
        """Returns the text from the latest calls on, and forgets it."""
        text, self._held = "".join(self._held), []
        return text

    def _release(self, end: int) -> None:
        text, count = self.take(), end - self.start
        if self.names:
            self._earlier.append(text[:count])
        else:
            self._emit(ParsedSpan("reasoning", text[:count]))
        self._held, self.start = [text[count:]], end

    def _new_parser(self) -> AnswerParser:
        return AnswerParser(self._symbols, self._options, self.start, in_reasoning=True)


def _whole_calls(spans: list[ParsedSpan]) -> dict[tuple[str, str], list[ParsedSpan]]:
    """Returns the spans of each whole call, by its name and its arguments without spacing."""
    starts = [index for index, span in enumerate(spans) if span.kind == "call"]
    whole = {}
    for start, end in pairwise([*starts, len(spans)]):
        name, *rest = spans[start:end]
        if not any(span.kind == "broken" and span.text for span in rest):
            arguments = "".join(span.text for span in rest if span.kind == "arguments")
            key = name.text, msgspec.json.format(arguments, indent=-1)
            whole[key] = [name, ParsedSpan("arguments", arguments)]
    return whole
