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
CANARY = Submit(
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
    previous_id: str = ""  # its request's, wherever that last was
    last_token_at: float = 0.0  # of its latest token
    ending: bool = False  # its time is up
    reasoning_left: int | None = None  # tokens, if the request has a budget for them
    crashes: CrashHistory | None = None
    passed_isolation: bool = False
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
        self._quarantined: dict[SequenceState, None] = {}
        # By the control that each waits for:
        self._verdicts: dict[SequenceState, tuple[SequenceState, RequestError]] = {}
        self._faulty: set[int] = set()  # the replicas that even the control has crashed

    def __len__(self) -> int:
        return len(self._live) + len(self._held)

    @property
    def broken(self) -> bool:
        return 0 < len(self._replicas.all) == len(self._faulty)

    def add(self, sequences: list[SequenceState]) -> None:
        self._held |= dict.fromkeys(sequences)
        self._dispatch()

    def remove(self, sequences: list[SequenceState]) -> None:
        for sequence in sequences:
            self._drop(sequence)
        self._dispatch()

    def expire(self, sequences: list[SequenceState], immediately: bool = False) -> None:
        """Through the engine if it can be, so that the detokenizer lets go of what it holds."""
        for sequence in sequences:
            sequence.ending = True
            if sequence.id and not immediately:
                self._send(
                    self._replicas.all[sequence.replica].engine, Abort(sequence.id, "timeout")
                )
            elif sequence.id or sequence in self._held:
                self._end(sequence, "timeout")
        self._dispatch()

    def record(self, deltas: list[Delta]) -> None:
        now, before = time.monotonic(), []
        for delta in deltas:
            if not (sequence := self._live.get(delta.id)):
                continue
            if delta.token is not None:
                before.append(sequence.last_token_at)
                sequence.last_token_at = now
                reservation = sequence.ticket.reservation
                if reservation.tokens <= 0 and not self._reserve_more(sequence):
                    continue
                reservation.tokens -= 1
            try:
                special = delta.finish or delta.reasoning or sequence.crashes or not sequence.output
                if special or delta.token is None:
                    self._record(sequence, delta)
                else:  # in mid-stream, which is most of a frontend's work
                    sequence.output.append(delta.token)
                    sequence.ticket.stream.put(sequence.index, delta)
            except Exception:
                log.exception("could not deliver a token of %s", delta.id)
                sequence.ticket.stream.fail(unexpected_failure())
        for moment, count in Counter(before).items():  # a step's tokens nearly all have one gap
            if moment:
                self._observe_gap(now - moment, count)

    def _record(self, sequence: SequenceState, delta: Delta) -> None:
        if sequence.submit is CANARY:
            accused, verdict = self._verdicts.pop(sequence)
            accused.ticket.stream.fail(verdict)
            self._drop(accused)
            self._faulty.clear()
        else:
            self._deliver(sequence, delta)
        if delta.finish:
            log.debug("%s ended: %s", delta.id, delta.finish)
            self._withdraw(sequence, engine_knows=delta.finish == "length")
            self.remove([sequence])
        elif delta.token is not None:
            sequence.output.append(delta.token)
            if sequence.crashes and sequence in self._quarantined:
                self._judge(sequence, sequence.crashes)
            if delta.reasoning == "open" and sequence.reasoning_left is not None:
                sequence.reasoning_left -= 1
                if sequence.reasoning_left <= 0:
                    self._close_reasoning(sequence)

    def _reserve_more(self, sequence: SequenceState) -> bool:
        """False, having ended the choice, if its key's rate limit allows no more output."""
        if sequence.submit is CANARY or sequence.ticket.reservation.extend():
            return True
        self._end(sequence, "length")
        self._dispatch()
        return False

    def _close_reasoning(self, sequence: SequenceState) -> None:
        """Submits it again, with the tokens that end the reasoning as if the model wrote them."""
        stream, sequence.reasoning_left = sequence.ticket.stream, None
        ending = stream.tokenized.reasoning_end
        if len(sequence.output) + len(ending) >= sequence.submit.task.sampling.max_tokens:
            self._end(sequence, "length")
        else:
            self._hold(sequence)
            sequence.output.extend(ending)
            sequence.ticket.reservation.tokens -= len(ending)
            stream.output_tokens += len(ending)
            stream.reasoning_tokens += len(ending)
        self._dispatch()

    def _end(self, sequence: SequenceState, finish: FinishReason) -> None:
        """Without the engine, so text that the detokenizer holds back is not sent."""
        self._drop(sequence)
        self._deliver(sequence, Delta("", None, [], 0, finish))

    def update(self, states: list[ReplicaStatus]) -> None:
        """Called with every status, since other frontends' trials begin and end unannounced."""
        replicas = self._replicas
        replicas.all = list(states)
        if replicas.court is not None and states[replicas.court].state == "failing":
            replicas.hold_court(next(iter(replicas.available()), replicas.court))
        self._clear_courts()
        self._dispatch()

    def interrupt(self, death: ProcessReplaced) -> None:
        if (replica := self._replicas.mark_dead(death.dead)) is None:
            return
        live = {id: sequence for id, sequence in self._live.items() if sequence.replica == replica}
        for sequence in live.values():
            self._hold(sequence)
        if death.role == "engine" and not (death.in_flight or death.from_outside):
            # Between steps, any of its requests could have been the cause.
            death = replace(death, in_flight={id: len(each.output) for id, each in live.items()})
        for id in death.in_flight:
            if id in live:
                self._suspect(id, live[id], death)
        if self._quarantined and self._replicas.court is None:
            self._replicas.hold_court(replica)
        self._clear_courts()
        self._dispatch()

    def close(self) -> None:
        for sequence in [*self._live.values(), *self._held]:
            self._drop(sequence)

    def _suspect(self, id: str, sequence: SequenceState, death: ProcessReplaced) -> None:
        crashes = sequence.crashes = sequence.crashes or CrashHistory()
        if not crashes.record_crash(death, death.in_flight[id], len(sequence.output)):
            if crashes.quarantined:
                self._quarantined[sequence] = None
                if (
                    sequence.passed_isolation
                    and len(death.in_flight) > 1
                    and not death.from_outside
                ):
                    # It ran alone, so the batch is the cause, as when that runs out of memory.
                    self._replicas.limit_batches(len(death.in_flight) // 2)
        elif sequence.submit is not CANARY:
            control = SequenceState(
                CANARY, sequence.ticket, 0, crashes=CrashHistory(quarantined=True)
            )
            self._verdicts[control] = sequence, keeps_crashing(id, death.role)
            self._held[control] = None
            self._quarantined = {control: None} | self._quarantined
        else:  # the replica is at fault, so the accused is tried afresh on another
            self._verdicts.pop(sequence)[0].crashes = CrashHistory(quarantined=True)
            self._faulty.add(sequence.replica)
            self._drop(sequence)
            others = set(range(len(self._replicas.all))) - self._faulty
            self._replicas.hold_court(
                min(others, default=sequence.replica) if self._quarantined else None
            )

    def _judge(self, sequence: SequenceState, crashes: CrashHistory) -> None:
        if len(sequence.output) > crashes.position:  # it is past where the stage died
            sequence.crashes, sequence.passed_isolation = None, True
            self._faulty.clear()
            self._end_trial(sequence)
            self._clear_courts()
            self._dispatch()

    def _clear_courts(self) -> None:
        """Takes others off the replicas that trials need. What has run out of time ends here."""
        numbers = range(len(self._replicas.all))
        if reserved := set(filter(self._replicas.reserved, numbers)):
            for sequence in list(self._live.values()):
                if sequence.replica in reserved and sequence not in self._quarantined:
                    self._hold(sequence)
        if ending := [sequence for sequence in self._held if sequence.ending]:
            self.expire(ending)

    def _dispatch(self) -> None:
        if not self._held:
            return
        court = self._replicas.open_court()
        if court is not None and not any(sequence.id for sequence in self._quarantined):
            self._submit([self._assign(next(iter(self._quarantined)), court)])
        if not self._replicas.available():
            return
        groups: defaultdict[tuple[int, int], list[SequenceState]] = defaultdict(list)
        for sequence in sorted(self._held, key=lambda sequence: sequence.arrival):
            if sequence not in self._quarantined:
                if (replica := self._replicas.choose(sequence.submit.prompt)) is None:
                    break
                groups[id(sequence.submit), replica].append(self._assign(sequence, replica))
        for group in groups.values():
            self._submit(group)

    def _assign(self, sequence: SequenceState, replica: int) -> SequenceState:
        del self._held[sequence]
        sequence.id, sequence.replica = self._new_id(), replica
        self._live[sequence.id] = sequence
        recorder.rename(sequence.id, sequence.previous_id)
        sequence.previous_id = sequence.id
        self._replicas.count(replica, 1)
        return sequence

    def _submit(self, sequences: list[SequenceState]) -> None:
        """Sends one prompt's choices to their engine in one message, which has the prompt once."""
        choices = [Choice(x.id or "", x.seed, x.output.tolist()) for x in sequences]
        engine = self._replicas.all[sequences[0].replica].engine
        self._send(engine, replace(sequences[0].submit, choices=choices))
        for each in choices:
            log.debug(
                "%s submitted to %s, after %d tokens of output", each.id, engine, len(each.output)
            )

    def _hold(self, sequence: SequenceState) -> None:
        self._withdraw(sequence)
        self._held[sequence] = None

    def _drop(self, sequence: SequenceState) -> None:
        self._withdraw(sequence)
        self._held.pop(sequence, None)
        if sequence in self._quarantined:
            self._end_trial(sequence)

    def _end_trial(self, sequence: SequenceState) -> None:
        del self._quarantined[sequence]
        if not self._quarantined:
            self._replicas.hold_court(None)

    def _withdraw(self, sequence: SequenceState, engine_knows: bool = False) -> None:
        if sequence.id:
            del self._live[sequence.id]
            self._replicas.count(sequence.replica, -1)
            if not engine_knows:
                self._send(self._replicas.all[sequence.replica].engine, Abort(sequence.id))
        sequence.id = None
