"""The child processes: starts them, restarts the dead and the frozen, and says who is ready."""

import logging
import os
import time
from collections import Counter
from typing import get_args

import msgspec

from pipeline import machine, notes
from pipeline.checkpoint.model import Model
from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.messages import (
    Capacity,
    Failed,
    Found,
    Heartbeat,
    Paired,
    Process,
    Ready,
    Replaced,
    Role,
    Status,
    ToSupervisor,
)
from pipeline.stage import Assignment
from pipeline.supervisor.child import Child, Death
from pipeline.supervisor.unit import Seat, Unit
from pipeline.transport import Mailbox

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 6
# With a longer context, one prompt can keep a tokenizer busy for long enough to be noticed.
LONG_CONTEXT = 16384


class StageDiedError(Exception):
    """A child process ended and cannot come back, and so the server cannot go on."""


class Crew:
    """Begins as the frontend alone, so that the port answers while the model is found."""

    def __init__(
        self, settings: Settings, mailbox: Mailbox[ToSupervisor], folder: str, listener: int
    ) -> None:
        self.latest_cause = ""  # of a death
        self._settings = settings
        self._mailbox = mailbox
        self._folder = folder
        self._listener = listener
        self._model: Model | None = None
        self._units = [Unit(Seat("frontend", 0))]
        self._partners: dict[str, str] = {}  # whom an engine or a detokenizer takes for the other
        self._capacity: Capacity | None = None
        self._started = False  # whether all have been ready

    @property
    def frontend(self) -> str:
        return self._peers()["frontend"][0]

    def child(self, name: str) -> Child | None:
        children = (child for unit in self._units for child in unit.children)
        return next((child for child in children if child.name == name), None)

    def hire(self, settings: Settings, model: Model) -> None:
        self._settings, self._model = settings, model
        self._mailbox.send(self.frontend, Found(msgspec.Raw(msgspec.msgpack.encode(model))))
        # The engine is the first rank. On Neuron it drives the others too.
        ranks = settings.ranks - 1 if settings.device == "cpu" else 0
        self._units += [
            Unit(Seat("engine", 0), *(Seat("rank", n) for n in range(ranks))),
            Unit(Seat("detokenizer", 0)),
            *(Unit(Seat("tokenizer", n)) for n in range(_tokenizer_count(settings, model))),
        ]

    def hear(self, message: ToSupervisor) -> None:
        if not (child := self.child(message.process)):  # last words
            return
        child.silence = 0.0
        match message:
            case Ready(_, Capacity(length)) if length < self._promised_length():
                child.failure = (
                    f"the engine came back with room for {length} tokens in a request, "
                    f"and had {self._promised_length()}"
                )
            case Ready(_, capacity):
                child.ready = True
                self._capacity = self._capacity or capacity
            case Paired(name, partner):
                self._partners[name] = partner
            case Heartbeat(_, load):
                child.load = load
            case Failed(_, cause):
                child.failure = cause

    def tend(self, elapsed: float) -> None:
        for unit in self._units:
            deaths = [child.check(elapsed) for child in unit.children]
            if any(deaths):
                self._replace(unit, deaths)
            if not unit.children and time.monotonic() >= unit.due:
                self._start(unit)
            if unit.ready and not unit.restarts:
                unit.first_start_seconds = min(unit.first_start_seconds, unit.children[0].age)
        self._started |= bool(self._model) and all(unit.ready for unit in self._units)

    def status(self, draining: bool) -> Status:
        processes: list[Process] = []
        loads: dict[Role, Counter[str]] = {}
        ready: dict[Role, list[str]] = {role: [] for role in get_args(Role)}
        for unit in self._units:
            for name, role in unit.names.items():
                child = self.child(name)
                model = self._model.names[0] if self._model and role != "frontend" else None
                processes.append(Process(role, child.pid if child else None, model, unit.restarts))
                if child and child.load:
                    loads.setdefault(role, Counter()).update(child.load)
                if unit.ready:
                    ready[role].append(name)
        paired = [
            engine
            for engine, detokenizer in zip(ready["engine"], ready["detokenizer"], strict=False)
            if (self._partners[engine], self._partners[detokenizer]) == (detokenizer, engine)
        ]
        return Status(
            processes=processes,
            load={role: dict(load) for role, load in loads.items()},
            capacity=self._capacity if self._started else None,
            tokenizers=ready["tokenizer"],
            engine=paired[0] if paired else None,
            draining=draining,
        )

    def kill(self) -> None:
        for unit in self._units:
            unit.kill()

    def _start(self, unit: Unit) -> None:
        peers = self._peers()
        # A first start may compile for hours. A later one finds that work done.
        start_timeout = 2 * unit.first_start_seconds + self._settings.step_timeout
        for name, role in unit.names.items():
            assignment = Assignment(
                role,
                name,
                peers,
                self._folder,
                self._settings,
                self._model,
                notes.create_file(),
                self._listener if role == "frontend" else None,
            )
            try:
                unit.children.append(Child(assignment, start_timeout))
            except OSError as error:
                raise StageDiedError(f"cannot start the {role}: {error}") from None
            finally:
                os.close(assignment.notes_file)
            if role in ("engine", "detokenizer"):
                [self._partners[name]] = peers["detokenizer" if role == "engine" else "engine"]

    def _replace(self, unit: Unit, deaths: list[Death | None]) -> None:
        # A rank's death makes the engine fail too, so the last is the likelier cause.
        cause, from_outside = next(death for death in reversed(deaths) if death)
        if not self._started:
            raise StartupError(cause)
        self.latest_cause, in_hand = cause, unit.children[0].in_hand
        dead = unit.names
        delay = unit.retire()
        if unit.failed_starts >= MAX_FAILED_STARTS:
            raise StageDiedError(f"gave up after {MAX_FAILED_STARTS} failed starts: {cause}")
        log.warning("%s; restarting it%s", cause, f" in {delay:g} s" if delay else "")
        for (name, role), successor in zip(dead.items(), unit.names, strict=True):
            news = Replaced(role, name, successor, in_hand, from_outside)
            self._mailbox.forget(name)
            self._partners.pop(name, None)
            for survivor in (child for each in self._units for child in each.children):
                self._mailbox.send(survivor.name, news)

    def _peers(self) -> dict[Role, list[str]]:
        peers: dict[Role, list[str]] = {role: [] for role in get_args(Role)}
        for unit in self._units:
            for name, role in unit.names.items():
                peers[role].append(name)
        return peers

    def _promised_length(self) -> int:
        """Open requests were admitted on the strength of it."""
        return self._capacity.max_model_len if self._capacity else 0


def _tokenizer_count(settings: Settings, model: Model) -> int:
    context = settings.max_model_len or model.architecture.max_positions
    least = 2 if context > LONG_CONTEXT else 1
    return settings.tokenizer_workers or max(least, min(4, 1 + machine.usable_cores() // 8))
