"""Structured output: each request's token masks, which the grammar workers compute."""

import logging
import threading
import time
from collections.abc import Sequence

from pipeline.grammars.client import GrammarClient
from pipeline.grammars.protocol import Advance, Failed, Invalid, Lost, Mask, Open, OverLimit
from pipeline.messages.base import Failure
from pipeline.planning.model_info import ModelInfo

log = logging.getLogger(__name__)

SLOW_SECONDS = 0.001  # a request whose masks take longer joins a step only once its mask is there
STEP_WAIT_SECONDS = 0.04  # how long one step waits for the other masks, in all
MESSAGE_SECONDS = 0.0001  # about what it costs to ask a worker for a mask


class GrammarError(Exception):
    """There is no mask: the grammar failed or met a limit, or the mask is late."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class GrammarMatcher:
    """One request's grammar state. It is `ready` when the next mask or a failure has arrived."""

    def __init__(self, matchers: "GrammarMatchers", open_job: Open, prompt_length: int) -> None:
        self.open_job = open_job  # with all the output so far, to replay it in another worker
        self.mask: bytes | None = None
        self.failure: Failure | None = None
        self.late = False  # a step went on without its mask. The engine resets this
        self.seconds = 0.0  # to compute a mask, as a moving average
        self._matchers = matchers
        self._prompt_length = prompt_length

    @property
    def ready(self) -> bool:
        return self.failure is not None or self.mask is not None

    @property
    def slow(self) -> bool:
        return self.seconds > SLOW_SECONDS

    def can_schedule(self, tokens: Sequence[int], in_flight: int) -> bool:
        """Returns whether the next mask is ready, or will be soon enough for the next step."""
        self.prefetch(tokens)
        if self.ready and not in_flight:
            return True
        return not self.slow and self._matchers.reserve(self.seconds + MESSAGE_SECONDS)

    def prefetch(self, tokens: Sequence[int]) -> None:
        """Asks for the mask that follows these tokens, unless that has been done."""
        output = self.open_job.output
        if not self.failure and (new := list(tokens[self._prompt_length + len(output) :])):
            output += new
            self.mask = None
            self._matchers.send(Advance(self.open_job.id, new))

    def allowed(self, tokens: Sequence[int]) -> bytes:
        """Returns the next token's mask, the lowest bit first, or raises GrammarError."""
        if not (self.failure or self.late):
            self.prefetch(tokens)
            self._matchers.wait_for(self)
            self.late = not self.ready
        if self.failure or self.late or self.mask is None:
            raise GrammarError(self.failure or "grammar")
        return self.mask


class GrammarMatchers:
    """An engine's matchers. Both the engine's loop and the sampling thread use them."""

    def __init__(self, model: ModelInfo) -> None:
        self.client = GrammarClient(model)
        self._open: dict[str, GrammarMatcher] = {}
        self._lock = threading.RLock()
        self.begin_step()

    @property
    def in_use(self) -> bool:
        return bool(self._open)

    def open(self, job: Open, prompt_length: int) -> GrammarMatcher:
        """Returns a matcher, ready once its grammar is compiled and any output is replayed."""
        with self._lock:
            matcher = self._open[job.id] = GrammarMatcher(self, job, prompt_length)
            self.client.send(job)
        return matcher

    def close(self, id: str) -> None:
        with self._lock:
            if matcher := self._open.pop(id, None):
                matcher.failure = "error"  # a step in flight may still ask for its mask
                self.client.close(id)

    def send(self, job: Advance) -> None:
        with self._lock:
            if job.id in self._open:  # the other thread may have just closed it
                self.client.send(job)

    def begin_step(self) -> None:
        self._wait_left, self._reserved = STEP_WAIT_SECONDS, 0.0

    def reserve(self, seconds: float) -> bool:
        """Returns whether the next step can afford to wait this long for another mask."""
        self._reserved += seconds
        return self._reserved < STEP_WAIT_SECONDS / 2

    def wait_for(self, matcher: GrammarMatcher) -> None:
        """Waits until the matcher is ready, or the step's time for waiting is spent."""
        with self._lock:
            while not matcher.ready:
                began = time.monotonic()
                self.poll(self._wait_left)
                self._wait_left -= time.monotonic() - began
                if self._wait_left <= 0:
                    break

    def poll(self, seconds: float = 0.0) -> None:
        """Sends the jobs that are queued, and takes the replies that come within this time."""
        with self._lock:
            for reply in self.client.receive(seconds):
                if not (matcher := self._open.get(reply.id)):
                    continue
                match reply:
                    case Mask(_, bits, cpu_seconds):
                        matcher.seconds += (cpu_seconds - matcher.seconds) / 4
                        matcher.mask = bits
                    case Lost():
                        self.client.send(matcher.open_job)
                    case Invalid(id, cause) | OverLimit(id, cause):
                        log.debug("the grammar of request %s failed: %s", id, cause)
                        matcher.failure = "grammar"
                    case Failed():
                        matcher.failure = "error"
