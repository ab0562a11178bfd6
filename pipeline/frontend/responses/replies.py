"""A response, and the events that build it. A whole one is those events, unsent."""

import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from pipeline.errors import RequestError
from pipeline.frontend.chat import Json
from pipeline.frontend.http import named_event, new_id
from pipeline.frontend.openai.replies import error_body
from pipeline.frontend.responses.requests import ResponsesBody
from pipeline.frontend.stream import Event, Stream, Usage
from pipeline.messages import Part

# What the events for each kind of part are called.
STEMS = {
    "text": "output_text",
    "reasoning": "reasoning_text",
    "arguments": "function_call_arguments",
}


class Reply:
    def __init__(
        self, body: ResponsesBody, model: str, on_end: Callable[[Json], Awaitable[None]]
    ) -> None:
        self._output: list[Json] = []
        self.response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(body, name) for name in ("instructions", "max_output_tokens")},
            **{
                name: getattr(body, name)
                for name in ("previous_response_id", "temperature", "top_p")
            },
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": body.text or {"format": {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
        }
        self._on_end = on_end
        self._numbers = itertools.count()
        self._kind: str | None = None  # of the parts that the open item takes
        self._texts: list[str] = []

    async def whole(self, reply: Event, usage: Usage) -> Json:
        list(self._changes(reply, usage))
        await self._on_end(self.response)
        return self.response

    async def events(self, stream: Stream) -> AsyncIterator[bytes]:
        starts = ("created", "in_progress")
        yield self._encode(_event(name, response=self.response) for name in starts)
        try:
            async for [change] in stream:
                encoded = self._encode(self._changes(change, stream.usage()))
                if change.finish:
                    await self._on_end(self.response)
                yield encoded
        except RequestError as error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            self.response |= {"status": "failed", "error": {"code": code, "message": error.message}}
            # The client raises only on a top-level `error`, and agents look for the other.
            details = {"code": error.code, "message": error.message, "param": error.param}
            failure = {"type": "error", **details, **error_body(error)}
            yield self._encode(iter([failure, _event("failed", response=self.response)]))

    def _encode(self, events: Iterator[Json]) -> bytes:
        """Each before the next is made, since they share the items."""
        numbered = (each | {"sequence_number": next(self._numbers)} for each in events)
        return b"".join(map(named_event, numbered))

    def _changes(self, change: Event, usage: Usage) -> Iterator[Json]:
        for part in change.parts:
            if part.kind != self._kind:
                yield from self._close("completed")
                yield from self._open(part)
            if part.kind != "call":
                self._texts.append(part.text)
                yield self._text_event("delta", delta=part.text)
        if change.finish:
            status = "incomplete" if change.finish == "length" else "completed"
            if not self._output:
                yield from self._open(Part("text", ""))
            yield from self._close(status)
            self.response |= {"status": status, "usage": _usage(usage)}
            if status == "incomplete":
                self.response["incomplete_details"] = {"reason": "max_output_tokens"}
            yield _event(status, response=self.response)

    def _open(self, part: Part) -> Iterator[Json]:
        self._kind, self._texts = "arguments" if part.kind == "call" else part.kind, []
        item: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        if part.kind == "call":
            item = {"id": new_id("fc_"), "type": "function_call", "call_id": new_id("call_")}
            item |= {"name": part.text, "arguments": ""}
        elif part.kind == "reasoning":
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        self._output.append(item | {"status": "in_progress"})
        yield _event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])
        if part.kind != "call":
            yield _event("content_part.added", **self._place(), part=self._content(""))

    def _close(self, status: str) -> Iterator[Json]:
        if not self._output:
            return
        item, text = self._output[-1], "".join(self._texts)
        if self._kind == "arguments":
            item["arguments"] = text
            yield self._text_event("done", arguments=text)
        else:
            item["content"] = [self._content(text)]
            yield self._text_event("done", text=text)
            yield _event("content_part.done", **self._place(), part=item["content"][0])
        item["status"] = status
        yield _event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _text_event(self, stage: str, **fields: object) -> Json:
        fields |= {"logprobs": []} if self._kind == "text" else {}
        return _event(f"{STEMS[self._kind or 'text']}.{stage}", **self._place(), **fields)

    def _place(self) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return place if self._kind == "arguments" else place | {"content_index": 0}

    def _content(self, text: str) -> Json:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
