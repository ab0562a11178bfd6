"""Finds the sequence that crashes a replica, by retrying each quarantined sequence alone."""

import msgspec
from msgspec.structs import replace

from pipeline.errors import RequestError
from pipeline.frontend.requests.crash_history import CrashHistory, keeps_crashing
from pipeline.frontend.requests.sequence import SequenceState
from pipeline.frontend.routing.replicas import Replicas
from pipeline.messages.control import ProcessReplaced
from pipeline.messages.requests import Generate, Prompt, SamplingParams, Submit, TextOptions

_PLAIN_TEXT = msgspec.Raw(msgspec.msgpack.encode(TextOptions()))
# A harmless request. It must get through a replica before a request is blamed for crashing it.
CANARY = Submit([], Prompt([0]), Generate(SamplingParams(max_tokens=1)), _PLAIN_TEXT)


class CrashIsolator:
    """Keeps the quarantined sequences, and a replica reserved for their isolated retries."""

    def __init__(self, replicas: Replicas) -> None:
        self.quarantined: dict[SequenceState, None] = {}  # in the order of their retries
        self._replicas = replicas
        # By canary, the sequence that fails if the canary gets through, and its error.
        self._blamed: dict[SequenceState, tuple[SequenceState, RequestError]] = {}
        self._faulty: set[int] = set()  # the replicas that even a canary has crashed

    @property
    def all_replicas_faulty(self) -> bool:
        return 0 < len(self._replicas.all) == len(self._faulty)

    def next_retry(self) -> tuple[SequenceState, int] | None:
        """Returns the sequence to retry alone and its replica, or None if none can start now."""
        replica = self._replicas.ready_for_isolation()
        if replica is None or any(sequence.id for sequence in self.quarantined):
            return None
        return next(iter(self.quarantined)), replica

    def on_crash(
        self, death: ProcessReplaced, replica: int, lost: dict[str, SequenceState]
    ) -> list[SequenceState]:
        """Records a crash that lost these sequences, and returns the sequences to submit next."""
        if death.role == "engine" and not (death.in_flight or death.from_outside):
            # Between steps, any of the engine's sequences could have been the cause.
            death = replace(death, in_flight={id: len(each.output) for id, each in lost.items()})
        retries = list(lost.values())
        for id, position in death.in_flight.items():
            if not (sequence := lost.get(id)):
                continue
            crashes = sequence.crashes = sequence.crashes or CrashHistory()
            if not crashes.record_crash(death, position, len(sequence.output)):
                if crashes.quarantined:
                    self._quarantine(sequence, death)
            elif sequence.submit is CANARY:
                retries.remove(sequence)
                self._on_canary_crash(sequence)
            else:
                canary = SequenceState(CANARY, sequence.ticket, 0)
                canary.crashes = CrashHistory(quarantined=True)
                self._blamed[canary] = sequence, keeps_crashing(id, death.role)
                self.quarantined = {canary: None} | self.quarantined
                retries.append(canary)
        if self.quarantined and self._replicas.isolation_replica is None:
            self._replicas.reserve(replica)
        return retries

    def on_token(self, sequence: SequenceState, crashes: CrashHistory) -> bool:
        """Releases a sequence that is past the position of its crashes. Returns whether it did."""
        if sequence not in self.quarantined or len(sequence.output) <= crashes.position:
            return False
        sequence.crashes, sequence.passed_isolation = None, True
        self._faulty.clear()
        self.release(sequence)
        return True

    def on_canary_success(self, canary: SequenceState) -> SequenceState:
        """Fails the request that the canary has shown to be the cause, and returns its sequence."""
        sequence, error = self._blamed.pop(canary)
        sequence.ticket.stream.fail(error)
        self._faulty.clear()
        return sequence

    def release(self, sequence: SequenceState) -> None:
        """Ends the sequence's quarantine, if any, and frees the replica after the last one."""
        if sequence in self.quarantined:
            del self.quarantined[sequence]
            if not self.quarantined:
                self._replicas.reserve(None)

    def _quarantine(self, sequence: SequenceState, death: ProcessReplaced) -> None:
        self.quarantined[sequence] = None
        if sequence.passed_isolation and len(death.in_flight) > 1 and not death.from_outside:
            # It ran well alone, so the batch is the cause, as when a batch runs out of memory.
            self._replicas.limit_batches(len(death.in_flight) // 2)

    def _on_canary_crash(self, canary: SequenceState) -> None:
        """The replica is at fault, so the blamed sequence starts afresh on another replica."""
        self._blamed.pop(canary)[0].crashes = CrashHistory(quarantined=True)
        self._faulty.add(canary.replica)
        self.release(canary)
        if self.quarantined:
            healthy = set(range(len(self._replicas.all))) - self._faulty
            self._replicas.reserve(min(healthy, default=canary.replica))
