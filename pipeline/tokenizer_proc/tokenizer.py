"""The tokenizer stage: answers every Tokenize with the ids or with the reason for refusing."""

import logging
from collections import deque
from collections.abc import Iterator

from pipeline.errors import RequestError, StartupError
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
from pipeline.tokenizer_proc.jobs import GRAMMAR_SECONDS, Jobs, Steps

log = logging.getLogger(__name__)


class Tokenizer(Stage[ToTokenizer]):
    """Works a prompt at a time. Tenants take turns, as do sizes, so no flood holds up the rest."""

    def __init__(self, jobs: Jobs, notes: Notes) -> None:
        self._jobs = jobs
        self._notes = notes
        self._open: dict[str, tuple[Steps, Tokenized]] = {}
        self._lanes: dict[tuple[str, int], deque[str]] = {}  # the first has the next turn
        self._parked: deque[str] = deque()  # waiting for their grammars, oldest first

    @property
    def busy(self) -> bool:
        return bool(self._lanes or self._parked or self._jobs.overdue)

    def load(self) -> dict[str, int]:
        return {"waiting": len(self._open)}

    def handle(self, message: ToTokenizer) -> Outgoing:
        match message:
            case Tokenize(id):
                done = Tokenized(id)
                self._open[id] = self._jobs.steps(message, done), done
                size_class = (message.size >> 10).bit_length() // 3
                self._lanes.setdefault((message.tenant, size_class), deque()).append(id)
            case Abort(id):
                self._open.pop(id, None)
            case Replaced(_, dead):
                for id in [id for id in self._open if frontend_of(id) == dead]:
                    del self._open[id]
        return ()

    def work(self) -> Iterator[tuple[str, Message]]:
        if overdue := self._jobs.overdue:
            message = (
                f"The schema or grammar took over the limit of {GRAMMAR_SECONDS:g} s to compile."
            )
            yield frontend_of(overdue), Refused.because(overdue, RequestError(message))
            raise StartupError("a tokenizer cannot stop compiling a grammar")
        if self._lanes:
            lane = self._lanes.pop(key := next(iter(self._lanes)))
            reply = self._advance(id := lane.popleft())
            if reply is True:
                self._parked.append(id)
            elif reply:
                yield frontend_of(id), reply
            elif id in self._open:
                lane.append(id)
            if lane:
                self._lanes[key] = lane
        if self._parked and (reply := self._advance(self._parked[0])) is not True:
            id = self._parked.popleft()
            if reply:
                yield frontend_of(id), reply

    def _advance(self, id: str) -> Tokenized | Refused | bool | None:
        """The reply, or what the step yielded."""
        if id not in self._open:
            return None
        steps, done = self._open[id]
        reply: Tokenized | Refused = done
        self._note(id)
        try:
            return next(steps)
        except StopIteration:
            pass
        except RequestError as error:
            reply = Refused.because(id, error)
        except BaseException:  # even a Rust panic must not take the stage from everyone else
            log.exception("could not tokenize request %s", id)
            reply = Refused(id, "The prompt could not be tokenized.", None, 500, None)
        finally:
            self._note()
        del self._open[id]
        return reply

    def _note(self, *ids: str) -> None:
        checking = self._jobs.checking or ()
        self._notes.write(dict.fromkeys([*ids, *checking[:1]], 0))
