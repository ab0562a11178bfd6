"""The frontend's side of the pipeline: sends requests in, and hands what comes back to streams."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Literal

import msgspec

from pipeline.checkpoint.model import Model
from pipeline.config import Settings
from pipeline.errors import RequestError
from pipeline.frontend.admission import Admission
from pipeline.frontend.generation import Generation, admit, check_scores, check_size
from pipeline.frontend.journal import Entry, Journal
from pipeline.frontend.stream import Stream
from pipeline.frontend.tokenizer_pool import TokenizerPool
from pipeline.messages import (
    Chat,
    Delta,
    Deltas,
    Found,
    Message,
    Reached,
    Refused,
    Replaced,
    Shutdown,
    Status,
    Submit,
    ToFrontend,
    Tokenize,
    Tokenized,
    request_id,
)
from pipeline.stage import SUPERVISOR

State = Literal["loading", "ok", "recovering", "draining"]

# After a timeout, how long the engine and the detokenizer get to send a reply's last text.
FLUSH_SECONDS = 1.0
FAILURES = {
    "not_finite": "The model gave no usable probabilities for this request's next token.",
    "error": "This request failed unexpectedly. The server's log has the cause.",
}


class Dispatcher:
    def __init__(
        self,
        name: str,
        settings: Settings,
        model: Model | None,
        send: Callable[[str, Message], None],
    ) -> None:
        self.status = Status()
        self.status_time = 0.0  # when the supervisor was last heard
        self.shutdown: Shutdown | None = None
        self._name = name
        self._send = send
        self._settings = settings
        self._model = model
        self._serials = itertools.count()
        self._admission = Admission(settings)
        self._tokenizers = TokenizerPool(send)
        self._journal = Journal(send, self._new_id, self._deliver)

    @property
    def model(self) -> Model:
        if not self._model:
            raise _loading()
        return self._model

    @property
    def state(self) -> State:
        if self.shutdown or self.status.draining:
            return "draining"
        if not self.status.capacity:
            return "loading"
        return "ok" if self._journal.flowing and self._tokenizers.workers else "recovering"

    def load(self) -> dict[str, int]:
        return {
            "requests": len(self._admission.tickets),
            "waiting": max(0, self._admission.waiting(self._seats())),
            "tokenizing": len(self._tokenizers),
            "streams": len(self._journal),
        }

    @asynccontextmanager
    async def generate(self, generation: Generation, tenant: str) -> AsyncIterator[Stream]:
        """Any refusal comes on entry. Whatever is unfinished on exit is aborted."""
        context = self._context_length()
        check_size(generation)
        stream = Stream(generation.prompt_count, generation.options.n or 1)
        ticket = self._admission.enter(tenant, stream, self._seats())
        entries: list[Entry] = []
        with ExitStack() as cleanup:
            cleanup.callback(self._admission.leave, ticket)
            limits = generation.options.timeout, self._settings.request_timeout
            if timeout := min(filter(None, limits), default=None):
                later = asyncio.get_running_loop().call_later
                for seconds, at_once in ((timeout, False), (timeout + FLUSH_SECONDS, True)):
                    cleanup.callback(later(seconds, self._expire, stream, entries, at_once).cancel)

            prompts = await self._token_ids(generation, context, stream)
            submits = self._submits(generation, prompts, context, tenant)
            ticket.tenant.tokens.check()  # again, or a burst would all pass before any had paid
            stream.prompt_tokens = sum(map(len, prompts))
            ticket.tenant.tokens.left -= stream.prompt_tokens
            for index, submit in enumerate(submits):
                entries.append(Entry(submit, ticket, index))
                self._journal.add(entries[-1])
                cleanup.callback(self._journal.remove, entries[-1])
            if len(self._settings.api_key) > 1 or self._settings.admin_key:
                # Another key can still take its place in the queue, and a 429 needs a status line.
                await stream.until(lambda: stream.begun)
            yield stream

    def handle(self, message: ToFrontend) -> None:
        match message:
            case Deltas(deltas):
                for delta in deltas:
                    self._journal.record(delta)
            case Tokenized() | Refused():
                self._tokenizers.answer(message)
            case Found(model):
                self._model = msgspec.msgpack.decode(model, type=Model)
            case Status():
                self.status, self.status_time = message, time.monotonic()
                self._tokenizers.use(message.tokenizers)
                self._journal.use(message.engine)
            case Replaced("tokenizer"):
                self._tokenizers.bury(message)
            case Replaced("engine" | "detokenizer"):
                self._journal.interrupt(message)
                if self._journal.broken:
                    self._send(SUPERVISOR, Reached(self._name, "broken"))
            case Shutdown():
                self.shutdown = message
                for ticket in self._admission.tickets:
                    ticket.stream.fail(_stopping(message))

    async def _token_ids(
        self, generation: Generation, context: int, stream: Stream
    ) -> list[list[int]]:
        prompts = generation.prompts
        if not isinstance(prompts, Chat) and isinstance(prompts[0], list):
            return prompts
        size = len(msgspec.msgpack.encode(prompts))
        return await self._tokenizers.encode(
            Tokenize(self._new_id(), prompts, context, size), stream
        )

    def _submits(
        self, generation: Generation, prompts: list[list[int]], context: int, tenant: str
    ) -> list[Submit]:
        """One for each choice. The journal gives them their ids."""
        salt = "" if self._settings.share_prefix_cache else tenant
        submits = []
        for index, ids in enumerate(prompts):
            choices = admit(generation, ids, self.model, context)
            text = msgspec.Raw(msgspec.msgpack.encode(generation.text_options(index, ids)))
            submits += [Submit("", ids, sampling, text, tenant, salt) for sampling in choices]
        check_scores(submits)
        return submits

    def _expire(self, stream: Stream, entries: list[Entry], at_once: bool) -> None:
        self._journal.expire(entries, at_once)
        if not entries and stream.unfinished:  # it is still with a tokenizer
            for index in range(stream.choices):
                stream.put(index, Delta("", None, "", 0, "length"))

    def _deliver(self, entry: Entry, delta: Delta) -> None:
        ticket = entry.ticket
        if not entry.output:
            self._admission.start_choice(ticket)
        if delta.token is not None:
            ticket.tenant.tokens.left -= 1
        if delta.finish:
            self._admission.finish_choice(ticket)
        if delta.finish in FAILURES:
            ticket.stream.fail(RequestError(FAILURES[delta.finish], status=500))
        else:
            ticket.stream.put(entry.index, delta)

    def _context_length(self) -> int:
        """Raises unless the server takes requests."""
        if self.state == "draining":
            raise _stopping(self.shutdown)
        if not self.status.capacity:
            raise _loading()
        return self.status.capacity.max_model_len

    def _seats(self) -> int:
        capacity = self.status.capacity
        return capacity.max_num_seqs if capacity and self.state != "recovering" else 0

    def _new_id(self) -> str:
        return request_id(self._name, next(self._serials))


def _loading() -> RequestError:
    return RequestError("The model is still loading.", status=503, code="loading")


def _stopping(shutdown: Shutdown | None) -> RequestError:
    if shutdown and shutdown.failed:
        return RequestError(shutdown.reason, status=500)
    reason = shutdown.reason if shutdown else "The server is shutting down."
    return RequestError(reason, status=503, code="draining")
