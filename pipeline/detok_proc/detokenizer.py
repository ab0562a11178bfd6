"""The detokenizer stage: turns each engine step into one message for each frontend.

Slow work, such as a long replay or many echoes, goes into a backlog that runs in time slices.
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from pipeline.detok_proc.logprobs import TOKENS_PER_YIELD, EchoedPrompt, with_bytes
from pipeline.detok_proc.parsing.symbols import Symbols
from pipeline.detok_proc.stop_strings import StopList
from pipeline.detok_proc.text import TextStream
from pipeline.ipc.stage import SUPERVISOR, Outgoing, Stage
from pipeline.messages.base import frontend_of
from pipeline.messages.control import PeerUpdated, ProcessReplaced
from pipeline.messages.inboxes import ToDetokenizer
from pipeline.messages.outputs import Delta, Deltas, NewSequence, Output, Part, StepOutput
from pipeline.messages.requests import TextOptions
from pipeline.storage.in_flight import InFlightRecord
from pipeline.text.chat_format import ChatFormat
from pipeline.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.01  # for one request in a step, and for all backlogs between two steps
SLICE_ECHO = 2**20  # echoed characters per slice, since the time to send them is not measured
LOGPROB_WEIGHT = 50  # an echoed logprob costs as much to send as this many characters


class _Request:
    """The state that the choices of one prompt share."""

    def __init__(self, vocabulary: Vocabulary, options: TextOptions) -> None:
        self.options = options
        self.stop_list = StopList(options.stop)
        self.echo = EchoedPrompt(vocabulary, options.echo) if options.echo else None
        self.plain = not (options.stop or options.parsing)  # then every token is cheap
        self.backlogged: deque[_Choice] = deque()  # served round-robin


@dataclass(slots=True)
class _Choice:
    id: str
    request: _Request
    stream: TextStream
    unsent_echo: EchoedPrompt | None
    backlog: deque[Iterator[None]] = field(default_factory=deque)  # each job yields to pause


class Detokenizer(Stage[ToDetokenizer]):
    """Keeps a TextStream for each open sequence of one engine."""

    def __init__(
        self, name: str, engine: str, vocab: Vocabulary, format: ChatFormat, record: InFlightRecord
    ) -> None:
        self._name = name
        self._engine = engine
        self._vocab = vocab
        self._symbols = Symbols(format, vocab)
        self._in_flight_record = record
        self._options = msgspec.msgpack.Decoder(TextOptions)
        self._choices: dict[str, _Choice] = {}
        self._backlogged: deque[_Request] = deque()  # served round-robin
        self._deltas: dict[str, list[Delta]] = defaultdict(list)  # unsent, by frontend
        self._echoed = 0  # the size of the echoes in `_deltas`

    @property
    def busy(self) -> bool:
        return bool(self._backlogged)

    def stats(self) -> dict[str, int]:
        return {"streams": len(self._choices)}

    def handle(self, message: ToDetokenizer) -> Outgoing:
        match message:
            case StepOutput(self._engine):  # a replaced engine's late steps are ignored
                was_backlogged = bool(self._backlogged)
                if message.opened:
                    self._add_sequences(message.opened)
                self._process_outputs(message.outputs)
                # Steps that have piled up must not each wait for a slice.
                return self.work() if self._backlogged and not was_backlogged else self._send()
            case ProcessReplaced("engine", self._engine, successor):
                self._engine = successor
                self._choices.clear()
                self._backlogged.clear()
                return [(SUPERVISOR, PeerUpdated(self._name, successor))]
        return ()

    def work(self) -> Outgoing:
        """Works on the backlogs for one slice."""
        deadline = time.thread_time() + SLICE_SECONDS
        while self._backlogged and self._echoed < SLICE_ECHO and time.thread_time() < deadline:
            self._run_next(self._backlogged.popleft())
        return self._send()

    def _send(self) -> Outgoing:
        self._in_flight_record.write({})
        outgoing = [(frontend, Deltas(deltas)) for frontend, deltas in self._deltas.items()]
        self._deltas.clear()
        self._echoed = 0
        return outgoing

    def _add_sequences(self, opened: list[NewSequence]) -> None:
        request, options = None, None
        for each in opened:
            self._in_flight_record.write({each.id: len(each.output)})
            try:
                if request is None or each.text_options != options:
                    request = _Request(self._vocab, self._options.decode(each.text_options))
                    options = each.text_options
                stream = TextStream(self._vocab, self._symbols, request.options, request.stop_list)
            except Exception:
                self._fail(each.id)
                continue
            choice = self._choices[each.id] = _Choice(each.id, request, stream, request.echo)
            if each.output:
                self._defer(choice, self._replay(choice, each.output))

    def _process_outputs(self, outputs: list[Output]) -> None:
        spent: dict[_Request, float] = {}
        for output in outputs:
            choice = self._choices.get(output.id)
            if choice is None:  # it hit a stop string, and the abort has not reached the engine
                continue
            waits = choice.backlog or choice.unsent_echo
            if output.finish == "abort":
                del self._choices[output.id]
            elif choice.request.plain and not waits:
                self._push(choice, output)
            elif waits or (so_far := spent.get(choice.request, 0.0)) > SLICE_SECONDS:
                self._defer(choice, self._push_later(choice, output))
            else:
                began = time.perf_counter()
                self._push(choice, output)
                spent[choice.request] = so_far + time.perf_counter() - began

    def _defer(self, choice: _Choice, job: Iterator[None]) -> None:
        if not choice.backlog:
            if not choice.request.backlogged:
                self._backlogged.append(choice.request)
            choice.request.backlogged.append(choice)
        choice.backlog.append(job)

    def _run_next(self, request: _Request) -> None:
        choice = request.backlogged.popleft()
        if choice.id in self._choices:
            try:
                next(choice.backlog[0])
            except StopIteration:
                choice.backlog.popleft()
            except Exception:
                self._fail(choice.id)
            if choice.backlog:
                request.backlogged.append(choice)
        if request.backlogged:
            self._backlogged.append(request)

    def _replay(self, choice: _Choice, output: list[int]) -> Iterator[None]:
        """Rebuilds a resumed choice's state from its output, and sends none of that again."""
        if echo := choice.unsent_echo:
            yield from echo.prepare()
            choice.unsent_echo, choice.stream.length = None, len(echo.text)
        for start in range(0, len(output), TOKENS_PER_YIELD):
            if start:
                yield
            self._in_flight_record.write({choice.id: len(output)})
            for token in output[start : start + TOKENS_PER_YIELD]:
                choice.stream.push(token, None)

    def _push_later(self, choice: _Choice, output: Output) -> Iterator[None]:
        if choice.unsent_echo:
            yield from choice.unsent_echo.prepare(output.logprobs)
        self._push(choice, output)

    def _push(self, choice: _Choice, output: Output) -> None:
        stream, echo, pieces = choice.stream, choice.unsent_echo, None
        self._in_flight_record.write({output.id: stream.tokens})
        try:
            if echo:
                choice.unsent_echo, stream.length, pieces = None, len(echo.text), echo.pieces[:]
                entries = len(pieces) * (1 + len(pieces[-1].top)) if pieces else 0
                self._echoed += len(echo.text) + entries * LOGPROB_WEIGHT
            length = stream.length
            parts, finish = stream.push(output.token, output.finish)
            if output.logprobs and output.token is not None:
                offset = length if stream.answer_tokens is None else stream.tokens - 1
                pieces = [*(pieces or ()), with_bytes(self._vocab, output.logprobs[-1], offset)]
        except Exception:
            self._fail(output.id)
            return
        if echo and echo.text:
            parts.insert(0, Part("text", echo.text))
        if finish:
            del self._choices[output.id]
        delta = Delta(
            output.id,
            output.token,
            parts,
            output.cached_tokens,
            finish,
            pieces,
            stream.stops.matched,
            output.scheduled_at,
            stream.reasoning,
            stream.answer_tokens,
        )
        self._deltas[frontend_of(output.id)].append(delta)

    def _fail(self, id: str) -> None:
        log.exception("could not detokenize request %s", id)
        self._choices.pop(id, None)
        self._deltas[frontend_of(id)].append(Delta(id, None, [], 0, "error"))
