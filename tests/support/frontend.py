"""Frontends with no process around them, which serve one model named m."""

import os
from contextlib import contextmanager

import msgspec

from pipeline import machine
from pipeline.config import Config, Settings
from pipeline.frontend.routing.registry import Switchboard
from pipeline.messages.control import Found
from pipeline.messages.status import Capacity, CopyStatus, ModelStatus, Status
from pipeline.storage import shared_counters
from pipeline.storage.shared_counters import Ledger


@contextmanager
def shared_ledgers(count):
    """What is taken from them stays usable afterwards."""
    file = machine.shared_memory(shared_counters.SIZE)
    try:
        yield [Ledger(file, seat, count) for seat in range(count)]
    finally:
        os.close(file)


def switchboard(name, model, send, own_ledger=None, **flags):
    config = Config.of_one_model(Settings(model_dir="m", served_model_name=("m",), **flags))
    board = Switchboard(name, config, own_ledger or Ledger(), send)
    board.handle(Found(1, msgspec.Raw(msgspec.msgpack.encode(model))))
    return board


def serving(replicas, tokenizers=("t",), frontends=("f",)):
    return Status(
        started=True,
        frontends=list(frontends),
        models={"m": ModelStatus("loaded", 1)},
        copies={1: CopyStatus(Capacity(100, 4, 160), list(tokenizers), replicas)},
    )
