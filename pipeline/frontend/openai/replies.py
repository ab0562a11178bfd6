"""Replies, whole and streamed, and errors."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any, ClassVar

from pipeline.errors import RequestError
from pipeline.frontend.http import event
from pipeline.frontend.openai import logprobs
from pipeline.frontend.openai.requests import StreamOptions
from pipeline.frontend.stream import Event, Stream, Usage

Json = dict[str, Any]


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


class Reply:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str) -> None:
        id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head: Json = {"id": id, "created": int(time.time()), "model": model}

    def whole(self, choices: list[Event], usage: Usage) -> Json:
        return self._head | {
            "object": self.whole_object,
            "choices": [self.whole_choice(choice) for choice in choices],
            "usage": _usage(usage),
        }

    async def events(self, stream: Stream, options: StreamOptions | None) -> AsyncIterator[bytes]:
        """A failure ends the stream with an error and no [DONE], so it cannot pass for a reply."""
        options = options or StreamOptions()
        chunk = self._head | {"object": self.chunk_object}
        if options.include_usage:
            chunk["usage"] = None
        try:
            async for batch in stream:
                if options.continuous_usage_stats:
                    chunk["usage"] = _usage(stream.usage())
                choices = (choice for each in batch for choice in self.chunk_choices(each))
                yield b"".join(event(chunk | {"choices": [choice]}) for choice in choices)
        except RequestError as error:
            yield event(error_body(error))
            return
        if options.include_usage:
            yield event(chunk | {"choices": [], "usage": _usage(stream.usage())})
        yield b"data: [DONE]\n\n"

    def whole_choice(self, choice: Event) -> Json:
        raise NotImplementedError

    def chunk_choices(self, change: Event) -> Iterator[Json]:
        raise NotImplementedError


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def whole_choice(self, choice: Event) -> Json:
        scores = logprobs.for_completion(choice.scores) if choice.scores else None
        return _choice(choice.choice, choice.finish, scores, text=choice.text)

    def chunk_choices(self, change: Event) -> Iterator[Json]:
        yield self.whole_choice(change)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._opened: set[int] = set()

    def whole_choice(self, choice: Event) -> Json:
        message = {"role": "assistant", "content": choice.text, "refusal": None}
        scores = logprobs.for_chat(choice.scores) if choice.scores else None
        return _choice(choice.choice, choice.finish, scores, message=message)

    def chunk_choices(self, change: Event) -> Iterator[Json]:
        # The role waits for the first token: benchmarks take any chunk for that token.
        if change.choice not in self._opened:
            self._opened.add(change.choice)
            yield _choice(change.choice, None, delta={"role": "assistant", "content": ""})
        if change.text or change.scores:
            scores = logprobs.for_chat(change.scores) if change.scores else None
            yield _choice(change.choice, None, scores, delta={"content": change.text})
        if change.finish:
            yield _choice(change.choice, change.finish, delta={})


def _choice(index: int, finish: str | None, scores: Json | None = None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": scores, "finish_reason": finish}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
