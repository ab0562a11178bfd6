"""The detokenizer stage: one engine step in, one message for each frontend out."""

import logging
from collections import defaultdict

import msgspec

from pipeline.checkpoint.markup import Markup
from pipeline.checkpoint.vocabulary import Vocabulary
from pipeline.detok_proc.reply import Symbols
from pipeline.detok_proc.scores import describe, echo_prompt
from pipeline.detok_proc.text import TextStream
from pipeline.messages import (
    Delta,
    Deltas,
    Opened,
    Output,
    Paired,
    Part,
    Replaced,
    Step,
    TextOptions,
    ToDetokenizer,
    frontend_of,
)
from pipeline.notes import Notes
from pipeline.stage import SUPERVISOR, Outgoing, Stage

log = logging.getLogger(__name__)


class Detokenizer(Stage[ToDetokenizer]):
    def __init__(
        self, name: str, engine: str, vocabulary: Vocabulary, markup: Markup, notes: Notes
    ) -> None:
        self._name = name
        self._engine = engine
        self._vocabulary = vocabulary
        self._symbols = Symbols(markup, vocabulary)
        self._notes = notes
        self._options = msgspec.msgpack.Decoder(TextOptions)
        self._streams: dict[str, TextStream] = {}

    def load(self) -> dict[str, int]:
        return {"streams": len(self._streams)}

    def handle(self, message: ToDetokenizer) -> Outgoing:
        match message:
            case Step(self._engine):  # a dead engine's last steps can come after the news
                return self._step(message)
            case Replaced("engine", self._engine, successor):
                self._engine = successor
                self._streams.clear()
                return [(SUPERVISOR, Paired(self._name, successor))]
        return ()

    def _step(self, step: Step) -> Outgoing:
        deltas = defaultdict(list)
        for opened in step.opened:
            self._notes.write({opened.id: len(opened.output)})
            try:
                self._streams[opened.id] = self._open(opened)
            except Exception:
                deltas[frontend_of(opened.id)].append(_failure(opened.id))
        for output in step.outputs:
            stream = self._streams.get(output.id)
            if stream is None:  # it met a stop string, and the engine has not yet heard
                continue
            self._notes.write({output.id: stream.tokens})
            try:
                delta = self._delta(stream, output)
            except Exception:
                delta = _failure(output.id)
            if delta.finish:
                del self._streams[output.id]
            if delta.finish != "abort":
                deltas[frontend_of(output.id)].append(delta)
        self._notes.write({})
        return [(frontend, Deltas(its_own)) for frontend, its_own in deltas.items()]

    def _open(self, opened: Opened) -> TextStream:
        """A resumed request's output is replayed in silence, to hold back what was held before."""
        stream = TextStream(
            self._vocabulary, self._symbols, self._options.decode(opened.text_options)
        )
        if opened.output and stream.echo:
            prompt, _ = echo_prompt(self._vocabulary, stream.echo, [])
            stream.echo, stream.length = None, len(prompt)
        for token in opened.output:
            stream.push(token, None)
        return stream

    def _delta(self, stream: TextStream, output: Output) -> Delta:
        prompt, pieces = "", None
        if stream.echo:
            prompt, pieces = echo_prompt(self._vocabulary, stream.echo, output.scores or [])
            stream.echo, stream.length = None, len(prompt)
        if output.scores and output.token is not None:
            pieces = [*(pieces or ()), describe(self._vocabulary, output.scores[-1], stream.length)]
        parts, finish = stream.push(output.token, output.finish)
        if prompt:
            parts.insert(0, Part("text", prompt))
        matched = stream.stops.matched if stream.stops else None
        ending = finish, pieces, matched, output.scheduled_at, stream.reasoning
        return Delta(output.id, output.token, parts, output.cached_tokens, *ending)


def _failure(request: str) -> Delta:
    log.exception("could not detokenize request %s", request)
    return Delta(request, None, [], 0, "error")
