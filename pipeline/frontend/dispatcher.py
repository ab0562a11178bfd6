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
from pipeline.frontend.admission import Admission, Ticket
from pipeline.frontend.generation import Generation
from pipeline.frontend.journal import Entry, Journal
from pipeline.frontend.stream import Stream
from pipeline.frontend.submits import make_submits
from pipeline.frontend.tokenizer_pool import TokenizerPool
from pipeline.messages import (
    Chat,
    Delta,
    Deltas,
    Found,
    Ids,
    Message,
    Reached,
    Refused,
    Replaced,
    Shutdown,
    Status,
    Texts,
    ToFrontend,
    Tokenize,
    Tokenized,
    request_id,
)
from pipeline.stage import SUPERVISOR

State = Literal["loading", "ok", "recovering", "draining"]

# After a timeout, how long the engine and the detokenizer get to send a reply's last text.
FLUSH_SECONDS = 1.0
MOST_TOKENIZED = 65536
FAILURES = {
    "not_finite": "The model gave no usable probabilities for this request's next token.",
    "grammar": "This request's schema or grammar became too complex to follow.",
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

    def served_name(self, requested: str | None) -> str:
        names = self.model.names
        if requested and requested not in names:
            message = f"The model {requested[:200]!r} does not exist. This server has: "
            raise RequestError(
                f"{message}{', '.join(names)}.", "model", status=404, code="model_not_found"
            )
        return requested or names[0]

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
        generation.check()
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

            tokenized = stream.tokenized = await self._prepare(generation, context, ticket)
            salt = "" if self._settings.share_prefix_cache else tenant
            submits = make_submits(generation, tokenized, self.model, context, tenant, salt)
            self._admission.add_choices(ticket, len(submits) - stream.choices)
            ticket.tenant.tokens.check()  # again, or a burst would all pass before any had paid
            stream.prompt_tokens = tokenized.prompt_tokens or sum(map(len, tokenized.prompts))
            ticket.tenant.tokens.left -= stream.prompt_tokens
            for index, submit in enumerate(submits):
                entries.append(Entry(submit, ticket, index))
                self._journal.add(entries[-1])
                cleanup.callback(self._journal.remove, entries[-1])
            if len(self._settings.api_key) > 1 or self._settings.admin_key:
                # Another key can still take its place in the queue, and a 429 needs a status line.
                await stream.until(lambda: stream.begun)
            yield stream

    async def tokenize(self, prompts: Texts | Chat | Ids, tenant: str) -> Tokenized:
        """For the routes that generate nothing. They take somewhat more than the context holds."""
        limit = max(MOST_TOKENIZED, 2 * self._context_length())
        ticket = self._admission.enter(tenant, Stream(1, 1), self._seats())
        try:
            return await self._tokenizers.ask(
                Tokenize(self._new_id(), prompts, limit, tenant), ticket.stream
            )
        except RequestError as error:
            if error.code == "context_length_exceeded":
                error.message = f"The prompt is too long to count: the limit is {limit} tokens."
            raise
        finally:
            self._admission.leave(ticket)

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

    async def _prepare(self, generation: Generation, context: int, ticket: Ticket) -> Tokenized:
        prompts, constraint = generation.prompts, generation.constraint
        if isinstance(prompts, list) and not constraint:
            return Tokenized("", prompts)
        text = Texts([]) if isinstance(prompts, list) else prompts
        job = Tokenize(self._new_id(), text, context, ticket.tenant.name, constraint)
        tokenized = await self._tokenizers.ask(job, ticket.stream)
        if isinstance(prompts, list) and tokenized.grammar:
            tokenized.prompts = prompts
        return tokenized

    def _expire(self, stream: Stream, entries: list[Entry], at_once: bool) -> None:
        self._journal.expire(entries, at_once)
        if not entries and stream.unfinished:  # it is still with a tokenizer
            for index in range(stream.choices):
                stream.put(index, Delta("", None, [], 0, "length"))

    def _deliver(self, entry: Entry, delta: Delta) -> None:
        ticket = entry.ticket
        if not entry.output:
            self._admission.start_choice(ticket)
        if delta.token is not None:
            ticket.tenant.tokens.left -= 1
        if delta.finish:
            self._admission.finish_choice(ticket)
        if delta.finish in FAILURES:
            status = 400 if delta.finish == "grammar" else 500
            ticket.stream.fail(RequestError(FAILURES[delta.finish], status=status))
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
