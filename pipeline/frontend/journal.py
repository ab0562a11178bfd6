"""Every open choice, with the tokens that it has had, so that another engine can go on with it."""

import itertools
import logging
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from pipeline.frontend.admission import Ticket
from pipeline.frontend.suspicion import Suspicion, keeps_crashing
from pipeline.messages import Abort, Delta, Message, Replaced, Submit

log = logging.getLogger(__name__)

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
    arrival: int = field(default_factory=_arrivals.__next__)


class Journal:
    """An entry is live in the engine, or held here. While one is on trial, it alone is live."""

    def __init__(
        self,
        send: Callable[[str, Message], None],
        new_id: Callable[[], str],
        deliver: Callable[[Entry, Delta], None],
    ) -> None:
        self._deliver = deliver
        self._send = send
        self._new_id = new_id
        self._engine: str | None = None
        self._live: dict[str, Entry] = {}
        self._held: dict[Entry, None] = {}
        self._on_trial: dict[Entry, None] = {}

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
        if entry in self._on_trial:
            del self._on_trial[entry]
            self._dispatch()

    def expire(self, entries: list[Entry]) -> None:
        """Through the engine if it can be, so that the detokenizer lets go of what it holds."""
        for entry in entries:
            entry.ending = True
            if self._engine and entry.id:
                self._send(self._engine, Abort(entry.id, "length"))
            elif entry in self._held:
                self.remove(entry)
                self._deliver(entry, Delta("", None, "", 0, "length"))

    def record(self, delta: Delta) -> None:
        entry = self._live.get(delta.id)
        if entry is None:
            return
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
        live, in_hand = dict(self._live), death.in_hand
        if in_hand is None:
            in_hand = {id: len(entry.output) for id, entry in live.items()}
        for entry in live.values():
            self._hold(entry)
        self._engine = None
        for id, position in in_hand.items():
            if not (caught := live.get(id)):
                continue
            suspicion = caught.suspicion = caught.suspicion or Suspicion()
            if suspicion.convicts(death.role, position, len(caught.output), len(in_hand) == 1):
                self.remove(caught)
                caught.ticket.stream.fail(keeps_crashing(id, death.role))
            elif suspicion.on_trial:
                self._on_trial[caught] = None
        self.expire([entry for entry in self._held if entry.ending])

    def _judge(self, entry: Entry, suspicion: Suspicion) -> None:
        if len(entry.output) > suspicion.position:  # it is past where the stage died
            entry.suspicion = None
            del self._on_trial[entry]
            if self._on_trial:
                self._hold(entry)
                if entry.ending:
                    self.expire([entry])
            self._dispatch()

    def _dispatch(self) -> None:
        if not self._engine:
            return
        if not self._on_trial:
            due = sorted(self._held, key=lambda entry: entry.arrival)
        else:
            due = [] if self._live else [next(iter(self._on_trial))]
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
