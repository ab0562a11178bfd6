"""Frontends with no process around them, which serve one model named m."""

import os
from contextlib import contextmanager

import msgspec

from pipeline import machine
from pipeline.config import Config, Settings
from pipeline.frontend.routing.registry import ModelRegistry
from pipeline.messages.control import ModelLoaded
from pipeline.messages.status import Capacity, InstanceStatus, ModelStatus, Status
from pipeline.storage import shared_counters
from pipeline.storage.shared_counters import SharedCounters


@contextmanager
def counters_per_frontend(count):
    """Yields each frontend's SharedCounters, whose arrays stay usable afterwards."""
    file = machine.shared_memory(shared_counters.SIZE)
    try:
        yield [SharedCounters(file, frontend_index, count) for frontend_index in range(count)]
    finally:
        os.close(file)


def make_registry(name, model, send, counters=None, **flags):
    config = Config.of_one_model(Settings(model_dir="m", served_model_name=("m",), **flags))
    registry = ModelRegistry(name, config, counters or SharedCounters(), send)
    registry.handle(ModelLoaded(1, msgspec.Raw(msgspec.msgpack.encode(model))))
    return registry


def serving(replicas, tokenizers=("t",), frontends=("f",)):
    return Status(
        started=True,
        frontends=list(frontends),
        models={"m": ModelStatus("loaded", 1)},
        instances={1: InstanceStatus(Capacity(100, 4, 160), list(tokenizers), replicas)},
    )
