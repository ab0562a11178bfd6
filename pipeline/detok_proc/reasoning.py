"""Finds the tool calls that a model begins before it has closed its reasoning."""

from collections.abc import Callable

from msgspec.structs import replace

from pipeline.detok_proc.answer import AnswerParser, Span
from pipeline.detok_proc.symbols import Symbols
from pipeline.messages import Parsing


class ReasoningCalls:
    """Passes reasoning on, but holds it back from the latest calls in it.

    Only the rest of the reply tells whether the model has made those or only drafted them.
    """

    def __init__(
        self, symbols: Symbols, options: Parsing, start: int, emit: Callable[[Span], None]
    ) -> None:
        self.start = start  # of the text that is held
        self.names: set[str] = set()  # of the calls that are held
        self.broken = False  # whether one of them is, or with none held, an attempt at one
        self._parser = AnswerParser(
            symbols, replace(options, parallel=True), start, in_reasoning=True
        )
        self._parallel = options.parallel
        self._emit = emit
        self._held: list[str] = []
        self._last = False  # whether the reasoning has no text after the calls

    def feed(self, text: str, *, last: bool = False) -> None:
        self._held.append(text)
        for span in self._parser.feed(text, last=last):
            if span.kind == "call":
                if not self._last:
                    self._release(span.start)
                    self.names, self.broken, self._last = set(), False, True
                self.names.add(span.text)
            elif span.kind == "broken":
                self.broken = True
            elif span.kind == "text":
                self._last = False
                if not self.names:
                    self._release(span.start + len(span.text))

    @property
    def conclusive(self) -> bool:
        """Whether the reasoning ends in whole calls."""
        return self._last and not self.broken

    def overruled_by(self, answer: list[Span]) -> bool:
        """Returns whether this part of the answer shows that the calls were drafts."""
        if not self.conclusive:
            return any(span.text.strip() for span in answer)
        calls = (span.text for span in answer if span.kind == "call")
        return any(name in self.names or not self._parallel for name in calls)

    def take(self) -> str:
        """Returns the text that is held, and forgets it."""
        text, self._held = "".join(self._held), []
        return text

    def _release(self, end: int) -> None:
        text, count = self.take(), end - self.start
        self._emit(Span("reasoning", text[:count]))
        self._held, self.start = [text[count:]], end
