"""The tokenizer stage: answers every Tokenize with the ids or with the reason for refusing."""

import logging
from collections import deque
from collections.abc import Iterator

from pipeline.checkpoint.model import Model
from pipeline.errors import RequestError
from pipeline.messages import (
    Abort,
    Message,
    Refused,
    Replaced,
    Tokenize,
    Tokenized,
    ToTokenizer,
    frontend_of,
)
from pipeline.notes import Notes
from pipeline.stage import Outgoing, Stage
from pipeline.tokenizer_proc.checks import GrammarChecks
from pipeline.tokenizer_proc.jobs import Jobs, Steps

log = logging.getLogger(__name__)


class Tokenizer(Stage[ToTokenizer]):
    """Works a prompt at a time. Tenants take turns, as do sizes, so no flood holds up the rest."""

    def __init__(self, model: Model, notes: Notes) -> None:
        self._jobs = Jobs(model)
        self._checks = GrammarChecks(model)
        self._notes = notes
        self._open: dict[str, tuple[Tokenize, Steps, Tokenized]] = {}
        self._lanes: dict[tuple[str, int], deque[str]] = {}  # the first has the next turn

    @property
    def busy(self) -> bool:
        return bool(self._lanes or self._checks)

    def load(self) -> dict[str, int]:
        return {"waiting": len(self._open) + len(self._checks)}

    def handle(self, message: ToTokenizer) -> Outgoing:
        match message:
            case Tokenize(id):
                done = Tokenized(id)
                self._open[id] = message, self._jobs.steps(message, done), done
                size_class = (message.size >> 10).bit_length() // 3
                self._lanes.setdefault((message.tenant, size_class), deque()).append(id)
            case Abort(id):
                self._open.pop(id, None)
                self._checks.cancel(id)
            case Replaced(_, dead):
                for id in [*self._open, *self._checks.ids()]:
                    if frontend_of(id) == dead:
                        self.handle(Abort(id))
        return ()

    def work(self) -> Iterator[tuple[str, Message]]:
        if self._lanes:
            lane = self._lanes.pop(key := next(iter(self._lanes)))
            if reply := self._advance(id := lane.popleft()):
                yield frontend_of(id), reply
            elif id in self._open:
                lane.append(id)
            if lane:
                self._lanes[key] = lane
        if self._checks:
            for reply in self._checks.finished(0.0 if self._lanes else 0.002):
                yield frontend_of(reply.id), reply

    def _advance(self, id: str) -> Tokenized | Refused | None:
        """Runs one step. Returns the reply, if that was all."""
        if id not in self._open:
            return None
        job, steps, done = self._open[id]
        reply: Tokenized | Refused | None
        self._notes.write({id: 0})
        try:
            return next(steps)
        except StopIteration:
            reply = None if self._checks.start(job, done) else done
        except RequestError as error:
            reply = Refused.because(id, error)
        except BaseException:  # even a Rust panic must not take the stage from everyone else
            log.exception("could not tokenize request %s", id)
            reply = Refused(id, "The prompt could not be tokenized.", None, 500, None)
        finally:
            self._notes.write({})
        del self._open[id]
        return reply
