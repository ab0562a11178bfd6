"""Passes each message that a frontend receives to the object that handles it."""

import msgspec

from pipeline.frontend.routing.registry import ModelRegistry
from pipeline.messages.base import instance_of
from pipeline.messages.control import Evict, ModelLoaded, ProcessReplaced, Shutdown, SupervisorReply
from pipeline.messages.inboxes import ToFrontend
from pipeline.messages.outputs import Deltas
from pipeline.messages.status import Status
from pipeline.messages.tokenize import Refused, Tokenized
from pipeline.planning.model_info import ModelInfo


def dispatch_message(registry: ModelRegistry, message: ToFrontend) -> None:
    """Handles one message. Replies for an instance that has been unloaded are dropped."""
    match message:
        case Deltas(deltas):  # from one detokenizer, and so of one instance
            if engine := registry.instances.get(instance_of(deltas[0].id)):
                engine.tracker.record(deltas)
        case Tokenized(id) | Refused(id) if engine := registry.instances.get(instance_of(id)):
            engine.tokenizers.on_reply(message)
        case SupervisorReply() | Refused():
            registry.supervisor.on_reply(message)
        case Evict(model, tenant) if engine := registry.serving.get(model):
            engine.admission.evict_if_full(tenant, engine.max_running)
        case ModelLoaded(instance, model):
            registry.model_infos[instance] = msgspec.msgpack.decode(model, type=ModelInfo)
        case Status():
            registry.supervisor.on_status(message)
            registry.update_instances(message)
        case ProcessReplaced():
            for engine in registry.instances.values():
                engine.on_process_death(message)
        case Shutdown():
            registry.supervisor.on_shutdown(message)
            for ticket in registry.tickets():
                ticket.stream.fail(registry.supervisor.shutdown_error())
