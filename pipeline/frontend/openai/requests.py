"""The bodies of chat and completion requests. Null means absent."""

from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct

from pipeline.errors import RequestError
from pipeline.frontend.generation import Generation, Options
from pipeline.frontend.json_limits import check_shape
from pipeline.messages import Chat

MAX_CHAT_ITEMS = 16384  # messages, and content parts and tool calls, in all

TokenLimit = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(Options, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None

    def generation(self) -> Generation:
        raise NotImplementedError

    def _generation(self, **fields: Any) -> Generation:
        name = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        generation = Generation(
            options=self, max_tokens=getattr(self, name), max_tokens_field=name, **fields
        )
        if generation.max_tokens == 0 and not generation.echo:
            raise RequestError(f"`{name}` can be 0 only with `echo`.", name)
        return generation


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: Alternatives | bool | None = None
    echo: bool | None = None

    def generation(self) -> Generation:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        kinds = set(map(type, prompts))
        if len(kinds) > 1:
            raise RequestError("`prompt` mixes strings, token ids and lists of ids.", "prompt")
        listed = cast(list[str] | list[list[int]], [prompts] if kinds == {int} else prompts)
        return self._generation(
            prompts=listed,
            prompt_field="prompt",
            default_max_tokens=16,
            logprobs=None
            if self.logprobs is None or self.logprobs is False
            else int(self.logprobs),
            echo=bool(self.echo),
        )


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(Struct):
    name: str
    arguments: str | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    function_call: _Function | None = None  # the older form of one tool call


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        lists = (x for m in self.messages for x in (m.content, m.tool_calls) if isinstance(x, list))
        if len(self.messages) + sum(map(len, lists)) > MAX_CHAT_ITEMS:
            message = f"`messages` has over {MAX_CHAT_ITEMS} messages, parts and tool calls."
            raise RequestError(message, "messages")
        turns = [_turn(each, f"messages[{index}]") for index, each in enumerate(self.messages)]
        return self._generation(
            prompts=Chat(turns),
            prompt_field="messages",
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


def _turn(message: _Message, field: str) -> dict[str, Any]:
    """A message as chat templates expect it: the content is a string, and no key is empty."""
    calls = message.tool_calls or (
        [_ToolCall(message.function_call)] if message.function_call else []
    )
    turn = msgspec.structs.asdict(message) | {"refusal": None, "function_call": None}
    turn["content"] = _text(message, f"{field}.content")
    turn["tool_calls"] = [_call(call) for call in calls] or None
    return {key: value for key, value in turn.items() if value is not None}


def _text(message: _Message, field: str) -> str:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"`{field}` is required in a {message.role} message.", field)
    if not isinstance(message.content, list):
        return message.content or message.refusal or ""
    texts = []
    for index, part in enumerate(message.content):
        text = {"text": part.text, "refusal": part.refusal}.get(part.type)
        if text is None:
            field = f"{field}[{index}]"
            raise RequestError(
                f"`{field}` has no text. Its type is {part.type[:40]!r}; images, audio and files "
                "are not supported.",
                field,
            )
        texts.append(text)
    return "\n".join(texts)


def _call(call: _ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or "{}"
    check_shape(arguments.encode(), "A tool call's `arguments`", "messages")
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})
