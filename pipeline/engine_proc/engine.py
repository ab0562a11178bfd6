"""The engine loop: schedule, run, commit."""

import time
from collections import deque
from concurrent.futures import Future, wait

from pipeline.engine_proc.backends.base import Backend
from pipeline.engine_proc.guide import Guide, Guides
from pipeline.engine_proc.request import Chunk, Request
from pipeline.engine_proc.scheduler import Scheduler
from pipeline.messages import (
    Abort,
    Opened,
    Paired,
    Replaced,
    Step,
    Submit,
    ToEngine,
    Watch,
    frontend_of,
)
from pipeline.notes import Notes
from pipeline.stage import SUPERVISOR, Outgoing, Stage
from pipeline.telemetry.spans import recorder


class Engine(Stage[ToEngine]):
    def __init__(
        self, name: str, detokenizer: str, backend: Backend, guides: Guides, notes: Notes
    ) -> None:
        self._name = name
        self._detokenizer = detokenizer
        self._backend = backend
        self._guides = guides
        self._notes = notes
        self._compiling: dict[str, tuple[Request, Future[Guide]]] = {}  # oldest first
        self._scheduler = Scheduler(backend.limits)
        self._in_flight: deque[list[Chunk]] = deque()
        self._steps = self._batched = self._batch_size = 0
        self._report = Step(name, [], [])  # what the detokenizer has not yet been told
        self._dead_frontends: set[str] = set()  # their last messages can come after the news

    @property
    def busy(self) -> bool:
        return (
            bool(self._in_flight or self._report.outputs or self._compiling)
            or self._scheduler.has_work
        )

    def load(self) -> dict[str, int]:
        own = {"steps": self._steps, "batched_requests": self._batched}
        own["batch_size"] = self._batch_size if self.busy else 0
        return self._scheduler.load() | self._backend.load() | own

    def watch(self, watch: Watch) -> None:
        self._backend.watch(watch)

    def handle(self, message: ToEngine) -> Outgoing:
        match message:
            case Submit(id) if frontend_of(id) not in self._dead_frontends:
                for request in Request.submitted(message):
                    output = request.tokens[request.prompt_length :].tolist()
                    self._report.opened.append(Opened(request.id, message.text_options, output))
                    self._add(request)
            case Abort(id, finish):
                if id in self._compiling:
                    request, guide = self._compiling.pop(id)
                    guide.cancel()
                    self._report.outputs.append(request.report(None, finish))
                elif last := self._scheduler.abort(id, finish):
                    self._report.outputs.append(last)
            case Replaced("frontend", dead):
                self._dead_frontends.add(dead)
                for id in [*self._scheduler.ids(), *self._compiling]:
                    if frontend_of(id) == dead:
                        self.handle(Abort(id))
            case Replaced("detokenizer", self._detokenizer, successor):
                self._detokenizer = successor
                return [(SUPERVISOR, Paired(self._name, successor))]
        return ()

    def work(self) -> Outgoing:
        if self._compiling:
            self._admit_compiled()
        with recorder.span("schedule"):
            chunks = self._scheduler.schedule()
        if chunks:
            self._run(chunks)
        can_run_ahead = chunks and len(self._in_flight) < self._backend.limits.max_steps_in_flight
        if self._in_flight and not can_run_ahead:
            self._commit()
        elif not chunks and self._scheduler.has_work:
            time.sleep(0.001)  # every request is waiting for its mask
        if not self._report.outputs:
            return ()
        report, self._report = self._report, Step(self._name, [], [])
        return [(self._detokenizer, report)]

    def _add(self, request: Request) -> None:
        if grammar := request.sampling.grammar:
            guide = self._guides.start(grammar, request.tokens, request.prompt_length)
            self._compiling[request.id] = request, guide
        else:
            self._scheduler.add(request)

    def _admit_compiled(self) -> None:
        patience = 0 if self._scheduler.has_work else 0.005
        for request, guide in list(self._compiling.values()):
            if wait([guide], patience).not_done:
                return
            del self._compiling[request.id]
            if guide.exception():
                self._report.outputs.append(request.report(None, "grammar"))
            else:
                request.guide = guide.result()
                self._scheduler.add(request)
            patience = 0

    def _run(self, chunks: list[Chunk]) -> None:
        self._steps += 1
        self._batched += len(chunks)
        self._batch_size = len(chunks)
        self._in_flight.append(chunks)
        self._note_what_is_in_flight()
        with recorder.span("forward", _sizes(chunks) if recorder.on else None):
            self._backend.forward(chunks)
        if len(self._in_flight) > 1:
            self._commit()  # a draw's penalties and mask depend on the token before it
        with recorder.span("sample"):
            self._backend.sample(chunks)

    def _commit(self) -> None:
        with recorder.span("wait for the device"):
            results = self._backend.wait()
        with recorder.span("commit"):
            self._report.outputs += self._scheduler.commit(self._in_flight.popleft(), results)
        if not self._in_flight:
            self._notes.write({})

    def _note_what_is_in_flight(self) -> None:
        """Within a prompt, the position is negative."""
        chunks = (chunk for step in self._in_flight for chunk in step)
        self._notes.write(
            {c.request.id: c.end - c.drafts - c.request.prompt_length for c in chunks}
        )


def _sizes(chunks: list[Chunk]) -> dict[str, int]:
    return {"requests": len(chunks), "tokens": sum([len(chunk.tokens) for chunk in chunks])}
