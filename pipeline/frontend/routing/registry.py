"""A frontend's view of the whole server: finds each request's model, and each message's request."""

import asyncio
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import msgspec

from pipeline.config import Config, Settings
from pipeline.errors import RequestError
from pipeline.frontend.context import this_visit
from pipeline.frontend.requests.engine_client import Dispatcher
from pipeline.frontend.routing import prefix_index
from pipeline.frontend.routing.admission import Admission
from pipeline.frontend.routing.quota import make_tenants
from pipeline.frontend.routing.router import Router
from pipeline.ipc.stage import SUPERVISOR
from pipeline.messages.base import Message, copy_of, request_id
from pipeline.messages.control import (
    Answer,
    EndProfile,
    Evict,
    Found,
    Order,
    Question,
    Replaced,
    Shutdown,
)
from pipeline.messages.inboxes import ToFrontend
from pipeline.messages.outputs import Deltas
from pipeline.messages.status import Status
from pipeline.messages.tokenize import Refused, Tokenized
from pipeline.planning.model_info import Model
from pipeline.storage.shared_counters import Ledger
from pipeline.telemetry.request_metrics import Meters

State = Literal["loading", "ok", "recovering", "draining"]

NO_COPY = 0  # in the ids of questions for the supervisor


class _Line(NamedTuple):
    """What a model's copies share."""

    settings: Settings
    admission: Admission
    router: Router


class Switchboard:
    def __init__(
        self, name: str, config: Config, ledger: Ledger, send: Callable[[str, Message], None]
    ) -> None:
        self.status = Status()
        self.status_time = 0.0  # when the supervisor was last heard
        self.shutdown: Shutdown | None = None
        self._name = name
        self._send = send
        self._serials = itertools.count()
        self._questions: dict[str, tuple[Message, asyncio.Future[Answer | Refused]]] = {}
        self._found: dict[int, Model] = {}  # until a status says more
        self._copies: dict[int, Dispatcher] = {}
        self._names = {
            n: each.name for each in config.models for n in each.settings.served_model_name
        }
        self._lines: dict[str, _Line] = {}
        self.meters = Meters(ledger, [each.name for each in config.models])
        tenants = make_tenants(config.server, ledger)
        index = prefix_index.PrefixIndex(ledger.table(prefix_index.SLOTS))
        for each in config.models:
            evict_at = partial(self._evict_at, each.name)
            self._lines[each.name] = _Line(
                each.settings,
                Admission(each.settings.max_queue, tenants, ledger, evict_at),
                Router(each.settings.data_parallel_size, ledger, index),
            )

    @property
    def serving(self) -> dict[str, Dispatcher]:
        """The loaded models, in the order in which they are declared."""
        return {
            name: self._copies[x.serving] for name, x in self.status.models.items() if x.serving
        }

    @property
    def state(self) -> State:
        """One model that can answer is enough. So is none, if none is loaded."""
        if self._draining:
            return "draining"
        if not self.status.started:
            return "loading"
        serving = self.serving.values()
        return "ok" if not serving or any(each.seats for each in serving) else "recovering"

    @property
    def _draining(self) -> bool:
        return bool(self.shutdown or self.status.draining)

    @property
    def busy_copies(self) -> list[int]:
        return [number for number, copy in self._copies.items() if copy.busy]

    def load(self) -> dict[str, int]:
        serving, copies = self.serving, self._copies.values()
        waiting = (
            self._lines[name].admission.waiting(each.seats) for name, each in serving.items()
        )
        return {
            "requests": sum(len(line.admission.tickets) for line in self._lines.values()),
            # It is the whole server's, and the frontends' gauges are summed.
            "waiting": sum(max(0, n) for n in waiting)
            if self.status.frontends[:1] == [self._name]
            else 0,
            "tokenizing": sum(len(each.tokenizers) for each in copies),
            "streams": sum(len(each.journal) for each in copies),
        }

    def declared_name(self, requested: str) -> str:
        if requested not in self._names:
            message = f"The model {requested[:200]!r} does not exist. This server has: "
            message += f"{', '.join(self._names)}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return self._names[requested]

    def find(self, requested: str | None) -> tuple[Dispatcher, str]:
        """Also the name to reply with. Use it before any `await`, or it may be unloaded by then."""
        name = self.declared_name(requested) if requested else next(iter(self._lines))
        this_visit().model = name
        self.refuse_if_draining()
        self.refuse_if_starting()
        if not (copy := self.status.models[name].serving):
            state = self.status.models[name].state
            message = f"The model {name!r} is not loaded: its state is {state!r}."
            raise RequestError(message, "model", status=503, code="model_not_loaded")
        return self._copies[copy], requested or name

    def refuse_if_draining(self) -> None:
        if self._draining:
            raise self._stopping()

    def refuse_if_starting(self) -> None:
        if not self.status.started:
            raise RequestError("The server is still loading.", status=503, code="loading")

    async def ask(self, question: Question) -> Answer:
        """For what the supervisor owns. Gives the question its id."""
        question.id = id = request_id(self._name, NO_COPY, next(self._serials))
        self._questions[id] = question, asyncio.get_running_loop().create_future()
        try:
            self._send(SUPERVISOR, question)
            reply = await self._questions[id][1]
        finally:
            self._questions.pop(id, None)
        if isinstance(reply, Refused):
            raise reply.error()
        return reply

    def end_profile(self, profile: str | None = None) -> None:
        self._send(SUPERVISOR, EndProfile(profile))

    def handle(self, message: ToFrontend) -> None:
        match message:
            case Deltas(deltas):  # from one detokenizer, and so of one copy
                if copy := self._copies.get(copy_of(deltas[0].id)):
                    copy.journal.record(deltas)
            case Tokenized(id) | Refused(id) if copy := self._copies.get(copy_of(id)):
                copy.tokenizers.answer(message)
            case Answer() | Refused():
                self._answer(message)
            case Evict(model, tenant) if model in self.serving:
                self._lines[model].admission.trim(tenant, self.serving[model].seats)
            case Found(number, model):
                self._found[number] = msgspec.msgpack.decode(model, type=Model)
            case Status():
                self._update(message)
            case Replaced():
                for each in self._copies.values():
                    each.bury(message)
            case Shutdown():
                self.shutdown = message
                self._refuse_questions(Message)
                for line in self._lines.values():
                    for ticket in line.admission.tickets:
                        ticket.stream.fail(self._stopping())

    def _update(self, status: Status) -> None:
        self.status, self.status_time = status, time.monotonic()
        for number in self._copies.keys() - status.copies.keys():
            self._copies.pop(number).close()
        for number, copy in status.copies.items():
            if model := self._found.pop(number, None):
                line = self._lines[model.names[0]]
                self._copies[number] = Dispatcher(
                    self._name, number, model, copy.capacity, *line, self.meters, self._send
                )
            self._copies[number].use(copy)
        if status.draining:  # a load can take hours, and would hold up the drain
            self._refuse_questions(Order)

    def _answer(self, reply: Answer | Refused) -> None:
        if (asked := self._questions.pop(reply.id, None)) and not asked[1].done():
            asked[1].set_result(reply)

    def _refuse_questions(self, kind: type[Message]) -> None:
        for id, (question, _) in list(self._questions.items()):
            if isinstance(question, kind):
                self._answer(Refused.because(id, self._stopping()))

    def _evict_at(self, model: str, seat: int, tenant: int) -> None:
        self._send(self.status.frontends[seat], Evict(model, tenant))

    def _stopping(self) -> RequestError:
        if self.shutdown and self.shutdown.failed:
            return RequestError(self.shutdown.reason, status=500)
        reason = self.shutdown.reason if self.shutdown else "The server is shutting down."
        return RequestError(reason, status=503, code="draining")
