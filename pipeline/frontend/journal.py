"""Every open choice, with the tokens that it has had, so that another engine can go on with it."""

import heapq
import itertools
import logging
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from pipeline.errors import RequestError
from pipeline.frontend.admission import Ticket
from pipeline.frontend.suspicion import Suspicion, keeps_crashing
from pipeline.messages import Abort, Delta, Message, Replaced, Sampling, Submit, TextOptions

log = logging.getLogger(__name__)

# Before a request is blamed, this must get through.
CONTROL = Submit(
    "", [0], Sampling(max_tokens=1), msgspec.Raw(msgspec.msgpack.encode(TextOptions()))
)
# How long the batch stays halved after crashes that no one request causes.
CAUTION_SECONDS = 300.0

_arrivals = itertools.count()


@dataclass(slots=True, eq=False)
class Entry:
    submit: Submit
    ticket: Ticket
    index: int  # among the request's choices
    id: str | None = None  # new for each attempt, so that an old attempt's output is unknown
    output: "array[int]" = field(default_factory=lambda: array("i"))
    ending: bool = False  # its time is up
    suspicion: Suspicion | None = None
    acquitted: bool = False
    arrival: int = field(default_factory=_arrivals.__next__)


class Journal:
    """An entry is live in the engine, or held here. While one is on trial, it alone is live."""

    def __init__(
        self,
        send: Callable[[str, Message], None],
        new_id: Callable[[], str],
        deliver: Callable[[Entry, Delta], None],
    ) -> None:
        self.broken = False  # even the control crashes a stage
        self._deliver = deliver
        self._send = send
        self._new_id = new_id
        self._engine: str | None = None
        self._live: dict[str, Entry] = {}
        self._held: dict[Entry, None] = {}
        self._on_trial: dict[Entry, None] = {}
        self._verdicts: dict[Entry, RequestError] = {}  # by the control that each waits for
        self._most_live, self._cautious_until = 0, 0.0

    def __len__(self) -> int:
        return len(self._live) + len(self._held)

    @property
    def flowing(self) -> bool:
        """Whether a new entry would go straight to an engine."""
        return bool(self._engine) and not self._on_trial

    def add(self, entry: Entry) -> None:
        self._held[entry] = None
        self._dispatch()

    def remove(self, entry: Entry) -> None:
        self._withdraw(entry)
        self._held.pop(entry, None)
        self._on_trial.pop(entry, None)
        self._dispatch()

    def expire(self, entries: list[Entry], at_once: bool = False) -> None:
        """Through the engine if it can be, so that the detokenizer lets go of what it holds."""
        for entry in entries:
            entry.ending = True
            if self._engine and entry.id and not at_once:
                self._send(self._engine, Abort(entry.id, "length"))
            elif entry.id or entry in self._held:
                self.remove(entry)
                self._deliver(entry, Delta("", None, [], 0, "length"))

    def record(self, delta: Delta) -> None:
        entry = self._live.get(delta.id)
        if entry is None:
            return
        if entry.submit is CONTROL:
            entry.ticket.stream.fail(self._verdicts.pop(entry))
        else:
            self._deliver(entry, delta)
        if delta.finish:
            log.debug("%s ended: %s", delta.id, delta.finish)
            if delta.finish == "length":  # of the other endings, the engine may not know
                del self._live[delta.id]
                entry.id = None
            self.remove(entry)
        elif delta.token is not None:
            entry.output.append(delta.token)
            if entry.suspicion and entry in self._on_trial:
                self._judge(entry, entry.suspicion)

    def use(self, engine: str | None) -> None:
        if engine and not self._engine:
            self._engine = engine
            self._dispatch()

    def interrupt(self, death: Replaced) -> None:
        """Holds everything until `use` names an engine."""
        live = dict(self._live)
        for entry in live.values():
            self._hold(entry)
        self._engine = None
        if death.role == "engine" and not (death.in_hand or death.from_outside):
            # Between steps, any of its requests could have been the cause.
            death = replace(death, in_hand={id: len(each.output) for id, each in live.items()})
        for id in death.in_hand:
            if id in live:
                self._suspect(id, live[id], death)
        self.expire([entry for entry in self._held if entry.ending])

    def _suspect(self, id: str, entry: Entry, death: Replaced) -> None:
        suspicion = entry.suspicion = entry.suspicion or Suspicion()
        if suspicion.convicts(death, death.in_hand[id], len(entry.output)):
            self.remove(entry)
            if entry.submit is CONTROL:
                self.broken = True
                return
            control = Entry(CONTROL, entry.ticket, 0, suspicion=Suspicion(on_trial=True))
            self._verdicts[control] = keeps_crashing(id, death.role)
            self._held[control] = None
            self._on_trial = {control: None} | self._on_trial
        elif suspicion.on_trial:
            self._on_trial[entry] = None
            if entry.acquitted and len(death.in_hand) > 1 and not death.from_outside:
                # It ran alone, so the batch is the cause, as when that runs out of memory.
                self._most_live = len(death.in_hand) // 2
                self._cautious_until = time.monotonic() + CAUTION_SECONDS

    def _judge(self, entry: Entry, suspicion: Suspicion) -> None:
        if len(entry.output) > suspicion.position:  # it is past where the stage died
            entry.suspicion, entry.acquitted = None, True
            del self._on_trial[entry]
            if self._on_trial:
                self._hold(entry)
                if entry.ending:
                    self.expire([entry])
            self._dispatch()

    def _dispatch(self) -> None:
        if not (self._engine and self._held):
            return
        if self._on_trial:
            due = [] if self._live else [next(iter(self._on_trial))]
        else:
            cautious = time.monotonic() < self._cautious_until
            room = self._most_live - len(self._live) if cautious else len(self._held)
            due = heapq.nsmallest(room, self._held, key=lambda entry: entry.arrival)
        for entry in due:
            del self._held[entry]
            entry.id = self._new_id()
            self._live[entry.id] = entry
            output = entry.output.tolist()
            self._send(self._engine, replace(entry.submit, id=entry.id, output=output))
            log.debug("%s submitted, after %d tokens of output", entry.id, len(output))

    def _hold(self, entry: Entry) -> None:
        self._withdraw(entry)
        self._held[entry] = None

    def _withdraw(self, entry: Entry) -> None:
        if entry.id and self._engine:
            del self._live[entry.id]
            self._send(self._engine, Abort(entry.id))
        entry.id = None
