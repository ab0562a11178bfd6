"""The tokenizer stage: answers every Tokenize with the ids or with the reason for refusing."""

import contextlib
import heapq
import logging
import time
from typing import Any

import msgspec

from pipeline.errors import RequestError
from pipeline.messages import Abort, Chat, Refused, Tokenize, Tokenized, ToTokenizer, frontend_of
from pipeline.notes import Notes
from pipeline.stage import Outgoing, Stage
from pipeline.tokenizer_proc.encoder import Encoder
from pipeline.tokenizer_proc.template import ChatTemplate

log = logging.getLogger(__name__)

# A job lets smaller ones pass for one second for each this many bytes, so none starves.
DEFERRAL_BYTES = 20_000


class Tokenizer(Stage[ToTokenizer]):
    """Works a prompt at a time, and on small requests first, so a large one holds up nobody."""

    def __init__(self, encoder: Encoder, template: ChatTemplate | None, notes: Notes) -> None:
        self._encoder = encoder
        self._template = template
        self._notes = notes
        self._jobs: dict[str, tuple[Tokenize, Tokenized]] = {}
        self._turns: list[tuple[float, str]] = []  # a heap

    @property
    def busy(self) -> bool:
        return bool(self._turns)

    def load(self) -> dict[str, int]:
        return {"waiting": len(self._jobs)}

    def handle(self, message: ToTokenizer) -> Outgoing:
        match message:
            case Tokenize(id):
                self._jobs[id] = message, Tokenized(id, [])
                due = time.monotonic() + message.size / DEFERRAL_BYTES
                heapq.heappush(self._turns, (due, id))
            case Abort(id):
                self._jobs.pop(id, None)
            case _:
                self._jobs = {
                    id: job for id, job in self._jobs.items() if frontend_of(id) != message.dead
                }
        return ()

    def work(self) -> Outgoing:
        _, id = self._turns[0]
        reply = None
        if id in self._jobs:
            self._notes.write({id: 0})
            reply = self._advance(*self._jobs[id])
            self._notes.write({})
            if reply is None:
                return ()
            del self._jobs[id]
        heapq.heappop(self._turns)
        return [(frontend_of(id), reply)] if reply else ()

    def _advance(self, job: Tokenize, done: Tokenized) -> Tokenized | Refused | None:
        """None if it has more prompts."""
        try:
            if isinstance(job.prompts, Chat):
                done.prompts.append(self._encode_chat(job.prompts, job.max_model_len))
            else:
                prompt = job.prompts[len(done.prompts)]
                done.prompts.append(self._encoder.encode_prompt(prompt, job.max_model_len))
                if len(done.prompts) < len(job.prompts):
                    return None
        except RequestError as error:
            return Refused.because(job.id, error)
        except BaseException:  # even a Rust panic must not take the stage from everyone else
            log.exception("could not tokenize request %s", job.id)
            return Refused(job.id, "The prompt could not be tokenized.", None, 500, None)
        return done

    def _encode_chat(self, chat: Chat, limit: int) -> list[int]:
        if self._template is None:
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        self._encoder.check_size(len(msgspec.msgpack.encode(chat)), limit)
        messages = self._encoder.shield([_parse_calls(each) for each in chat.messages])
        return self._encoder.encode_chat(self._template.render(messages), limit)


def _parse_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Templates expect a call's arguments as an object. Ones that are not JSON stay a string."""
    for call in message.get("tool_calls", ()):
        with contextlib.suppress(msgspec.DecodeError):
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return message
