"""The models that a frontend serves."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from pipeline.config import Config
from pipeline.errors import RequestError
from pipeline.frontend.context import current_context
from pipeline.frontend.requests.engine_client import EngineClient, ModelRouting
from pipeline.frontend.routing import prefix_index
from pipeline.frontend.routing.admission import Admission, Ticket
from pipeline.frontend.routing.quota import make_tenants
from pipeline.frontend.routing.router import Router
from pipeline.frontend.routing.supervisor_client import SupervisorClient
from pipeline.messages.base import Message
from pipeline.messages.control import Evict
from pipeline.messages.status import Status
from pipeline.planning.model_info import ModelInfo
from pipeline.storage.shared_counters import SharedCounters
from pipeline.telemetry.request_metrics import RequestMetrics


class ModelRegistry:
    """Finds the EngineClient for a model's name, as models are loaded and unloaded."""

    def __init__(
        self,
        frontend: str,
        config: Config,
        counters: SharedCounters,
        send: Callable[[str, Message], None],
    ) -> None:
        self.supervisor = SupervisorClient(frontend, send)
        self.instances: dict[int, EngineClient] = {}
        self.model_infos: dict[int, ModelInfo] = {}  # of instances that no status has listed yet
        self.request_metrics = RequestMetrics(counters, [each.name for each in config.models])
        self._frontend = frontend
        self._send = send
        self._aliases: dict[str, str] = {}
        self._routing: dict[str, ModelRouting] = {}
        tenants = make_tenants(config.server, counters)
        index = prefix_index.PrefixIndex(counters.table(prefix_index.SLOTS))
        for model in config.models:
            name, settings = model.name, model.settings
            self._aliases |= dict.fromkeys(settings.served_model_name, name)
            self._routing[name] = ModelRouting(
                settings,
                Admission(settings.max_queue, tenants, counters, partial(self._evict_at, name)),
                Router(settings.data_parallel_size, counters, index),
                partial(self.request_metrics.gaps.observe, name),
            )

    @property
    def serving(self) -> dict[str, EngineClient]:
        """The loaded models, in the order in which they are declared."""
        models = self.supervisor.status.models
        return {name: self.instances[x.serving] for name, x in models.items() if x.serving}

    @property
    def state(self) -> Literal["loading", "ok", "recovering", "draining"]:
        """The server's state. It is "ok" if any model can answer, or if none is loaded."""
        if self.supervisor.draining:
            return "draining"
        if not self.supervisor.status.started:
            return "loading"
        serving = self.serving.values()
        return "ok" if not serving or any(each.max_running for each in serving) else "recovering"

    @property
    def busy_instances(self) -> list[int]:
        return [number for number, engine in self.instances.items() if engine.busy]

    def tickets(self) -> list[Ticket]:
        """Returns the tickets of this frontend's open requests, for all models."""
        return [ticket for each in self._routing.values() for ticket in each.admission.tickets]

    def stats(self) -> dict[str, int]:
        """Returns the gauges for this frontend's heartbeat."""
        # Frontends' gauges are summed, so only the first reports the queue that all of them share.
        first = self.supervisor.status.frontends[:1] == [self._frontend]
        return {
            "requests": len(self.tickets()),
            "waiting": sum(each.occupancy.queued for each in self.serving.values()) if first else 0,
            "tokenizing": sum(len(each.tokenizers) for each in self.instances.values()),
            "streams": sum(len(each.tracker) for each in self.instances.values()),
        }

    def declared_name(self, requested: str) -> str:
        """Returns the main name of the model that is served under this name. Raises a 404."""
        if requested not in self._aliases:
            message = f"The model {requested[:200]!r} does not exist. This server has: "
            message += f"{', '.join(self._aliases)}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return self._aliases[requested]

    def find(self, requested: str | None) -> tuple[EngineClient, str]:
        """Returns a model's client, and the name to reply with. Any `await` may unload it."""
        name = self.declared_name(requested) if requested else next(iter(self._routing))
        current_context().model = name
        self.supervisor.refuse_if_draining()
        self.supervisor.refuse_if_starting()
        if not (model := self.supervisor.status.models[name]).serving:
            message = f"The model {name!r} is not loaded: its state is {model.state!r}."
            raise RequestError(message, "model", status=503, code="model_not_loaded")
        return self.instances[model.serving], requested or name

    def update_instances(self, status: Status) -> None:
        """Creates, updates and closes clients, to match the instances in the status."""
        for number in self.instances.keys() - status.instances.keys():
            self.instances.pop(number).close()
        for number, instance in status.instances.items():
            if model := self.model_infos.pop(number, None):
                routing = self._routing[model.names[0]]
                self.instances[number] = EngineClient(
                    self._frontend, number, model, instance.capacity, routing, self._send
                )
            self.instances[number].update(instance)

    def _evict_at(self, model: str, frontend_index: int, tenant: int) -> None:
        self._send(self.supervisor.status.frontends[frontend_index], Evict(model, tenant))
