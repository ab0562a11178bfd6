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
from pipeline.frontend.context import current_context
from pipeline.frontend.requests.engine_client import EngineClient
from pipeline.frontend.routing import prefix_index
from pipeline.frontend.routing.admission import Admission
from pipeline.frontend.routing.quota import make_tenants
from pipeline.frontend.routing.router import Router
from pipeline.ipc.stage import SUPERVISOR
from pipeline.messages.base import Message, instance_of, request_id
from pipeline.messages.control import (
    EndProfile,
    Evict,
    ModelCommand,
    ModelLoaded,
    ProcessReplaced,
    Shutdown,
    SupervisorReply,
    SupervisorRequest,
)
from pipeline.messages.inboxes import ToFrontend
from pipeline.messages.outputs import Deltas
from pipeline.messages.status import Status
from pipeline.messages.tokenize import Refused, Tokenized
from pipeline.planning.model_info import ModelInfo
from pipeline.storage.shared_counters import SharedCounters
from pipeline.telemetry.request_metrics import RequestMetrics

State = Literal["loading", "ok", "recovering", "draining"]

NO_INSTANCE = 0  # in the ids of questions for the supervisor


class ModelRouting(NamedTuple):
    """What a model's copies share."""

    settings: Settings
    admission: Admission
    router: Router


class ModelRegistry:
    def __init__(
        self,
        name: str,
        config: Config,
        counters: SharedCounters,
        send: Callable[[str, Message], None],
    ) -> None:
        self.status = Status()
        self.status_time = 0.0  # when the supervisor was last heard
        self.shutdown: Shutdown | None = None
        self._name = name
        self._send = send
        self._serials = itertools.count()
        self._questions: dict[str, tuple[Message, asyncio.Future[SupervisorReply | Refused]]] = {}
        self._found: dict[int, ModelInfo] = {}  # until a status says more
        self._instances: dict[int, EngineClient] = {}
        self._names = {
            n: each.name for each in config.models for n in each.settings.served_model_name
        }
        self._routing: dict[str, ModelRouting] = {}
        self.request_metrics = RequestMetrics(counters, [each.name for each in config.models])
        tenants = make_tenants(config.server, counters)
        index = prefix_index.PrefixIndex(counters.table(prefix_index.SLOTS))
        for each in config.models:
            evict_at = partial(self._evict_at, each.name)
            self._routing[each.name] = ModelRouting(
                each.settings,
                Admission(each.settings.max_queue, tenants, counters, evict_at),
                Router(each.settings.data_parallel_size, counters, index),
            )

    @property
    def serving(self) -> dict[str, EngineClient]:
        """The loaded models, in the order in which they are declared."""
        return {
            name: self._instances[x.serving] for name, x in self.status.models.items() if x.serving
        }

    @property
    def state(self) -> State:
        """One model that can answer is enough. So is none, if none is loaded."""
        if self._draining:
            return "draining"
        if not self.status.started:
            return "loading"
        serving = self.serving.values()
        return "ok" if not serving or any(each.max_running for each in serving) else "recovering"

    @property
    def _draining(self) -> bool:
        return bool(self.shutdown or self.status.draining)

    @property
    def busy_instances(self) -> list[int]:
        return [number for number, instance in self._instances.items() if instance.busy]

    def stats(self) -> dict[str, int]:
        serving, instances = self.serving, self._instances.values()
        waiting = (
            self._routing[name].admission.waiting(each.max_running)
            for name, each in serving.items()
        )
        return {
            "requests": sum(len(line.admission.tickets) for line in self._routing.values()),
            # It is the whole server's, and the frontends' gauges are summed.
            "waiting": sum(max(0, n) for n in waiting)
            if self.status.frontends[:1] == [self._name]
            else 0,
            "tokenizing": sum(len(each.tokenizers) for each in instances),
            "streams": sum(len(each.tracker) for each in instances),
        }

    def declared_name(self, requested: str) -> str:
        if requested not in self._names:
            message = f"The model {requested[:200]!r} does not exist. This server has: "
            message += f"{', '.join(self._names)}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return self._names[requested]

    def find(self, requested: str | None) -> tuple[EngineClient, str]:
        """Also the name to reply with. Use it before any `await`, or it may be unloaded by then."""
        name = self.declared_name(requested) if requested else next(iter(self._routing))
        current_context().model = name
        self.refuse_if_draining()
        self.refuse_if_starting()
        if not (instance := self.status.models[name].serving):
            state = self.status.models[name].state
            message = f"The model {name!r} is not loaded: its state is {state!r}."
            raise RequestError(message, "model", status=503, code="model_not_loaded")
        return self._instances[instance], requested or name

    def refuse_if_draining(self) -> None:
        if self._draining:
            raise self._stopping()

    def refuse_if_starting(self) -> None:
        if not self.status.started:
            raise RequestError("The server is still loading.", status=503, code="loading")

    async def ask(self, question: SupervisorRequest) -> SupervisorReply:
        """For what the supervisor owns. Gives the question its id."""
        question.id = id = request_id(self._name, NO_INSTANCE, next(self._serials))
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
                if instance := self._instances.get(instance_of(deltas[0].id)):
                    instance.tracker.record(deltas)
            case Tokenized(id) | Refused(id) if instance := self._instances.get(instance_of(id)):
                instance.tokenizers.answer(message)
            case SupervisorReply() | Refused():
                self._answer(message)
            case Evict(model, tenant) if model in self.serving:
                self._routing[model].admission.evict_if_full(
                    tenant, self.serving[model].max_running
                )
            case ModelLoaded(number, model):
                self._found[number] = msgspec.msgpack.decode(model, type=ModelInfo)
            case Status():
                self._update(message)
            case ProcessReplaced():
                for each in self._instances.values():
                    each.on_process_death(message)
            case Shutdown():
                self.shutdown = message
                self._refuse_questions(Message)
                for line in self._routing.values():
                    for ticket in line.admission.tickets:
                        ticket.stream.fail(self._stopping())

    def _update(self, status: Status) -> None:
        self.status, self.status_time = status, time.monotonic()
        for number in self._instances.keys() - status.instances.keys():
            self._instances.pop(number).close()
        for number, instance in status.instances.items():
            if model := self._found.pop(number, None):
                line = self._routing[model.names[0]]
                self._instances[number] = EngineClient(
                    self._name,
                    number,
                    model,
                    instance.capacity,
                    *line,
                    self.request_metrics,
                    self._send,
                )
            self._instances[number].update(instance)
        if status.draining:  # a load can take hours, and would hold up the drain
            self._refuse_questions(ModelCommand)

    def _answer(self, reply: SupervisorReply | Refused) -> None:
        if (asked := self._questions.pop(reply.id, None)) and not asked[1].done():
            asked[1].set_result(reply)

    def _refuse_questions(self, kind: type[Message]) -> None:
        for id, (question, _) in list(self._questions.items()):
            if isinstance(question, kind):
                self._answer(Refused.because(id, self._stopping()))

    def _evict_at(self, model: str, frontend_index: int, tenant: int) -> None:
        self._send(self.status.frontends[frontend_index], Evict(model, tenant))

    def _stopping(self) -> RequestError:
        if self.shutdown and self.shutdown.failed:
            return RequestError(self.shutdown.reason, status=500)
        reason = self.shutdown.reason if self.shutdown else "The server is shutting down."
        return RequestError(reason, status=503, code="draining")
