"""Every open choice, with the tokens that it has had, so that another engine can go on with it."""

import itertools
import logging
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from pipeline.errors import RequestError, unexpected_failure
from pipeline.frontend.requests.crash_isolation import CrashHistory, keeps_crashing
from pipeline.frontend.routing.admission import Ticket
from pipeline.frontend.routing.replicas import Replicas
from pipeline.messages.base import FinishReason, Message
from pipeline.messages.control import ProcessReplaced
from pipeline.messages.outputs import Delta
from pipeline.messages.requests import (
    Abort,
    Choice,
    Generate,
    Prompt,
    SamplingParams,
    Submit,
    TextOptions,
)
from pipeline.messages.status import ReplicaStatus
from pipeline.telemetry.spans import recorder

log = logging.getLogger(__name__)

# Before a request is blamed, this must get through.
CONTROL = Submit(
    [],
    Prompt([0]),
    Generate(SamplingParams(max_tokens=1)),
    msgspec.Raw(msgspec.msgpack.encode(TextOptions())),
)

_arrivals = itertools.count()


@dataclass(slots=True, eq=False)
class SequenceState:
    submit: Submit  # shared with the other choices of its prompt
    ticket: Ticket
    index: int  # among the request's choices
    seed: int = 0
    id: str | None = None  # new for each attempt, so that an old attempt's output is unknown
    replica: int = 0  # of that attempt
    output: "array[int]" = field(default_factory=lambda: array("i"))
    earlier_id: str = ""  # its request's, wherever that last was
    heard_at: float = 0.0  # of its latest token
    ending: bool = False  # its time is up
    reasoning_left: int | None = None  # tokens, if the request has a budget for them
    crashes: CrashHistory | None = None
    acquitted: bool = False
    arrival: int = field(default_factory=_arrivals.__next__)


class RequestTracker:
    """An entry is live in an engine, or held here. One on trial has its engine to itself."""

    def __init__(
        self,
        replicas: Replicas,
        send: Callable[[str, Message], None],
        new_id: Callable[[], str],
        deliver: Callable[[SequenceState, Delta], None],
        observe_gap: Callable[[float, int], None],
    ) -> None:
        self._replicas = replicas
        self._deliver = deliver
        self._observe_gap = observe_gap
        self._send = send
        self._new_id = new_id
        self._live: dict[str, SequenceState] = {}
        self._held: dict[SequenceState, None] = {}
        self._on_trial: dict[SequenceState, None] = {}
        # By the control that each waits for:
        self._verdicts: dict[SequenceState, tuple[SequenceState, RequestError]] = {}
        self._faulty: set[int] = set()  # the replicas that even the control has crashed

    def __len__(self) -> int:
        return len(self._live) + len(self._held)

    @property
    def broken(self) -> bool:
        return 0 < len(self._replicas.all) == len(self._faulty)

    def add(self, entries: list[SequenceState]) -> None:
        self._held |= dict.fromkeys(entries)
        self._dispatch()

    def remove(self, entries: list[SequenceState]) -> None:
        for entry in entries:
            self._drop(entry)
        self._dispatch()

    def expire(self, entries: list[SequenceState], at_once: bool = False) -> None:
        """Through the engine if it can be, so that the detokenizer lets go of what it holds."""
        for entry in entries:
            entry.ending = True
            if entry.id and not at_once:
                self._send(self._replicas.all[entry.replica].engine, Abort(entry.id, "timeout"))
            elif entry.id or entry in self._held:
                self._end(entry, "timeout")
        self._dispatch()

    def record(self, deltas: list[Delta]) -> None:
        now, before = time.monotonic(), []
        for delta in deltas:
            if not (entry := self._live.get(delta.id)):
                continue
            if delta.token is not None:
                before.append(entry.heard_at)
                entry.heard_at = now
                reservation = entry.ticket.reservation
                if reservation.tokens <= 0 and not self._reserve_more(entry):
                    continue
                reservation.tokens -= 1
            try:
                special = delta.finish or delta.reasoning or entry.crashes or not entry.output
                if special or delta.token is None:
                    self._record(entry, delta)
                else:  # in mid-stream, which is most of a frontend's work
                    entry.output.append(delta.token)
                    entry.ticket.stream.put(entry.index, delta)
            except Exception:
                log.exception("could not deliver a token of %s", delta.id)
                entry.ticket.stream.fail(unexpected_failure())
        for moment, count in Counter(before).items():  # a step's tokens nearly all have one gap
            if moment:
                self._observe_gap(now - moment, count)

    def _record(self, entry: SequenceState, delta: Delta) -> None:
        if entry.submit is CONTROL:
            accused, verdict = self._verdicts.pop(entry)
            accused.ticket.stream.fail(verdict)
            self._drop(accused)
            self._faulty.clear()
        else:
            self._deliver(entry, delta)
        if delta.finish:
            log.debug("%s ended: %s", delta.id, delta.finish)
            self._withdraw(entry, engine_knows=delta.finish == "length")
            self.remove([entry])
        elif delta.token is not None:
            entry.output.append(delta.token)
            if entry.crashes and entry in self._on_trial:
                self._judge(entry, entry.crashes)
            if delta.reasoning == "open" and entry.reasoning_left is not None:
                entry.reasoning_left -= 1
                if entry.reasoning_left <= 0:
                    self._close_reasoning(entry)

    def _reserve_more(self, entry: SequenceState) -> bool:
        """False, having ended the choice, if its key's rate limit allows no more output."""
        if entry.submit is CONTROL or entry.ticket.reservation.extend():
            return True
        self._end(entry, "length")
        self._dispatch()
        return False

    def _close_reasoning(self, entry: SequenceState) -> None:
        """Submits it again, with the tokens that end the reasoning as if the model wrote them."""
        stream, entry.reasoning_left = entry.ticket.stream, None
        ending = stream.tokenized.reasoning_end
        if len(entry.output) + len(ending) >= entry.submit.task.sampling.max_tokens:
            self._end(entry, "length")
        else:
            self._hold(entry)
            entry.output.extend(ending)
            entry.ticket.reservation.tokens -= len(ending)
            stream.output_tokens += len(ending)
            stream.reasoning_tokens += len(ending)
        self._dispatch()

    def _end(self, entry: SequenceState, finish: FinishReason) -> None:
        """Without the engine, so text that the detokenizer holds back is not sent."""
        self._drop(entry)
        self._deliver(entry, Delta("", None, [], 0, finish))

    def use(self, states: list[ReplicaStatus]) -> None:
        """Called with every status, since other frontends' trials begin and end unannounced."""
        replicas = self._replicas
        replicas.all = list(states)
        if replicas.court is not None and states[replicas.court].state == "failing":
            replicas.hold_court(next(iter(replicas.flowing()), replicas.court))
        self._clear_courts()
        self._dispatch()

    def interrupt(self, death: ProcessReplaced) -> None:
        if (replica := self._replicas.lose(death.dead)) is None:
            return
        live = {id: entry for id, entry in self._live.items() if entry.replica == replica}
        for entry in live.values():
            self._hold(entry)
        if death.role == "engine" and not (death.in_flight or death.from_outside):
            # Between steps, any of its requests could have been the cause.
            death = replace(death, in_flight={id: len(each.output) for id, each in live.items()})
        for id in death.in_flight:
            if id in live:
                self._suspect(id, live[id], death)
        if self._on_trial and self._replicas.court is None:
            self._replicas.hold_court(replica)
        self._clear_courts()
        self._dispatch()

    def close(self) -> None:
        for entry in [*self._live.values(), *self._held]:
            self._drop(entry)

    def _suspect(self, id: str, entry: SequenceState, death: ProcessReplaced) -> None:
        crashes = entry.crashes = entry.crashes or CrashHistory()
        if not crashes.convicts(death, death.in_flight[id], len(entry.output)):
            if crashes.on_trial:
                self._on_trial[entry] = None
                if entry.acquitted and len(death.in_flight) > 1 and not death.from_outside:
                    # It ran alone, so the batch is the cause, as when that runs out of memory.
                    self._replicas.limit_batches(len(death.in_flight) // 2)
        elif entry.submit is not CONTROL:
            control = SequenceState(CONTROL, entry.ticket, 0, crashes=CrashHistory(on_trial=True))
            self._verdicts[control] = entry, keeps_crashing(id, death.role)
            self._held[control] = None
            self._on_trial = {control: None} | self._on_trial
        else:  # the replica is at fault, so the accused is tried afresh on another
            self._verdicts.pop(entry)[0].crashes = CrashHistory(on_trial=True)
            self._faulty.add(entry.replica)
            self._drop(entry)
            others = set(range(len(self._replicas.all))) - self._faulty
            self._replicas.hold_court(
                min(others, default=entry.replica) if self._on_trial else None
            )

    def _judge(self, entry: SequenceState, crashes: CrashHistory) -> None:
        if len(entry.output) > crashes.position:  # it is past where the stage died
            entry.crashes, entry.acquitted = None, True
            self._faulty.clear()
            self._end_trial(entry)
            self._clear_courts()
            self._dispatch()

    def _clear_courts(self) -> None:
        """Takes others off the replicas that trials need. What has run out of time ends here."""
        numbers = range(len(self._replicas.all))
        if reserved := set(filter(self._replicas.reserved, numbers)):
            for entry in list(self._live.values()):
                if entry.replica in reserved and entry not in self._on_trial:
                    self._hold(entry)
        if ending := [entry for entry in self._held if entry.ending]:
            self.expire(ending)

    def _dispatch(self) -> None:
        if not self._held:
            return
        court = self._replicas.open_court()
        if court is not None and not any(entry.id for entry in self._on_trial):
            self._submit([self._assign(next(iter(self._on_trial)), court)])
        if not self._replicas.flowing():
            return
        groups: defaultdict[tuple[int, int], list[SequenceState]] = defaultdict(list)
        for entry in sorted(self._held, key=lambda entry: entry.arrival):
            if entry not in self._on_trial:
                if (replica := self._replicas.choose(entry.submit.prompt)) is None:
                    break
                groups[id(entry.submit), replica].append(self._assign(entry, replica))
        for group in groups.values():
            self._submit(group)

    def _assign(self, entry: SequenceState, replica: int) -> SequenceState:
        del self._held[entry]
        entry.id, entry.replica = self._new_id(), replica
        self._live[entry.id] = entry
        recorder.rename(entry.id, entry.earlier_id)
        entry.earlier_id = entry.id
        self._replicas.count(replica, 1)
        return entry

    def _submit(self, entries: list[SequenceState]) -> None:
        """Sends one prompt's choices to their engine in one message, which has the prompt once."""
        choices = [Choice(x.id or "", x.seed, x.output.tolist()) for x in entries]
        engine = self._replicas.all[entries[0].replica].engine
        self._send(engine, replace(entries[0].submit, choices=choices))
        for each in choices:
            log.debug(
                "%s submitted to %s, after %d tokens of output", each.id, engine, len(each.output)
            )

    def _hold(self, entry: SequenceState) -> None:
        self._withdraw(entry)
        self._held[entry] = None

    def _drop(self, entry: SequenceState) -> None:
        self._withdraw(entry)
        self._held.pop(entry, None)
        if entry in self._on_trial:
            self._end_trial(entry)

    def _end_trial(self, entry: SequenceState) -> None:
        del self._on_trial[entry]
        if not self._on_trial:
            self._replicas.hold_court(None)

    def _withdraw(self, entry: SequenceState, engine_knows: bool = False) -> None:
        if entry.id:
            del self._live[entry.id]
            self._replicas.count(entry.replica, -1)
            if not engine_knows:
                self._send(self._replicas.all[entry.replica].engine, Abort(entry.id))
        entry.id = None
