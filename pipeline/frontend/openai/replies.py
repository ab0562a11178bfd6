"""Replies, whole and streamed, and errors."""

import time
from collections.abc import AsyncIterator, Iterator
from typing import ClassVar

from msgspec.json import encode

from pipeline.errors import RequestError
from pipeline.frontend.chat import Json
from pipeline.frontend.http import event, new_id
from pipeline.frontend.openai import logprobs
from pipeline.frontend.openai.requests import StreamOptions
from pipeline.frontend.stream import Event, Stream, Usage, WriteNow
from pipeline.messages import Part


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return {"error": details}


class Reply:
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, fingerprint: str) -> None:
        self._head: Json = {"id": new_id(f"{self.id_prefix}-"), "created": int(time.time())}
        self._head |= {"model": model, "system_fingerprint": fingerprint}

    def whole(self, choices: list[Event], usage: Usage) -> Json:
        return self._head | {
            "object": self.whole_object,
            "choices": [self.whole_choice(choice) for choice in choices],
            "usage": _usage(usage),
        }

    async def events(
        self, stream: Stream, options: StreamOptions | None, write_now: WriteNow
    ) -> AsyncIterator[bytes]:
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
                if options.continuous_usage_stats:
                    continue
                for index in {each.choice for each in batch} - stream.outlets.keys():
                    [blank] = self.chunk_choices(Event(index, [Part("text", "\0")], None))
                    before, _, after = event(chunk | {"choices": [blank]}).rpartition(encode("\0"))
                    stream.outlets[index] = write_now, (before, after)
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

    def __init__(self, model: str, fingerprint: str) -> None:
        super().__init__(model, fingerprint)
        self._calls: dict[int, int] = {}  # so far, for each choice that has opened

    def whole_choice(self, choice: Event) -> Json:
        calls: list[Json] = []
        for part in choice.parts:
            if part.kind == "call":
                calls.append(_call(part.text))
            elif part.kind == "arguments":
                calls[-1]["function"]["arguments"] += part.text
        content = choice.text or (None if calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reasoning := "".join(part.text for part in choice.parts if part.kind == "reasoning"):
            message |= _reasoning(reasoning)
        if calls:
            message["tool_calls"] = calls
        scores = logprobs.for_chat(choice.scores) if choice.scores else None
        return _choice(choice.choice, _reason(choice, len(calls)), scores, message=message)

    def chunk_choices(self, change: Event) -> Iterator[Json]:
        # The role waits for the first token: benchmarks take any chunk for that token.
        index = change.choice
        if index not in self._calls:
            self._calls[index] = 0
            yield _choice(index, None, delta={"role": "assistant", "content": ""})
        scores = logprobs.for_chat(change.scores) if change.scores else None
        for part in change.parts or [Part("text", "")] * bool(scores):
            yield _choice(index, None, scores, delta=self._delta(index, part))
            scores = None
        if change.finish:
            yield _choice(index, _reason(change, self._calls[index]), delta={})

    def _delta(self, choice: int, part: Part) -> Json:
        if part.kind == "text":
            return {"content": part.text}
        if part.kind == "reasoning":
            return _reasoning(part.text)
        self._calls[choice] += part.kind == "call"
        call = _call(part.text) if part.kind == "call" else {"function": {"arguments": part.text}}
        return {"tool_calls": [{"index": self._calls[choice] - 1} | call]}


def _call(name: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


def _reasoning(text: str) -> Json:
    """vLLM has the first name, and SGLang and llama.cpp the second."""
    return {"reasoning": text, "reasoning_content": text}


def _reason(last: Event, calls: int) -> str | None:
    return "tool_calls" if calls and last.finish == "stop" else last.finish


def _choice(index: int, finish: str | None, scores: Json | None = None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": scores, "finish_reason": finish}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
