"""The bodies of chat and completion requests. Null means absent."""

from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct

from pipeline.errors import RequestError
from pipeline.frontend import chat
from pipeline.frontend.chat import Effort, Json
from pipeline.frontend.constraints import ConstrainedOptions
from pipeline.frontend.generation import Generation
from pipeline.frontend.parsing import decode, parse
from pipeline.messages import Chat, Texts

TokenLimit = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(ConstrainedOptions, kw_only=True):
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
            options=self,
            max_tokens=getattr(self, name),
            max_tokens_field=name,
            constraint=self.constraint(),
            **fields,
        )
        if generation.max_tokens == 0 and not generation.echo:
            raise RequestError(f"`{name}` can be 0 only with `echo`.", name)
        return generation


class CompletionBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: Alternatives | bool | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    def generation(self) -> Generation:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        kinds = set(map(type, prompts))
        if len(kinds) > 1:
            raise RequestError("`prompt` mixes strings, token ids and lists of ids.", "prompt")
        ids = cast(list[list[int]], [prompts] if kinds == {int} else prompts)
        texts = Texts(cast(list[str], prompts), self.add_special_tokens is not False)
        return self._generation(
            prompts=texts if kinds == {str} else ids,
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
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    function_call: _Function | None = None  # the older form of one tool call


class _Declaration(Struct):
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Declaration | None = None

    @property
    def declared(self) -> _Declaration:
        return self.function or _Declaration()


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], chat.MAX_TOOLS]


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[_Message], chat.Items]
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[_Tool], chat.MAX_TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return self._generation(
            prompts=self.chat(),
            prompt_field="messages",
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )

    def chat(self) -> Chat:
        lists = (x for m in self.messages for x in (m.content, m.tool_calls) if isinstance(x, list))
        chat.check_items(len(self.messages) + sum(map(len, lists)), "messages")
        turns = [_turn(each, f"messages[{index}]") for index, each in enumerate(self.messages)]
        variables = chat.thinking_variables(self.reasoning_effort) | (
            self.chat_template_kwargs or {}
        )
        made = Chat(turns, ending=self._ending(turns[-1]), variables=chat.as_json(variables))
        tools = [
            chat.make_tool(tool.type, *msgspec.structs.astuple(tool.declared))
            for tool in self.tools or ()
        ]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls
        if isinstance(choice, str):
            return chat.with_tools(made, tools, choice, None, parallel)
        allowed = choice.allowed_tools
        names = [each.declared.name or "" for each in (allowed.tools if allowed else [choice])]
        return chat.with_tools(made, tools, allowed.mode if allowed else "named", names, parallel)

    def _ending(self, last: Json) -> Literal["reply", "continue", "none"]:
        """Unless told otherwise, a last message from the assistant is a prefill."""
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` and `add_generation_prompt` cannot both be true."
            raise RequestError(message, "continue_final_message")
        silent = self.continue_final_message is None and self.add_generation_prompt is None
        if self.continue_final_message or (silent and chat.is_prefill(last)):
            return "continue"
        return "none" if self.add_generation_prompt is False else "reply"


def _turn(message: _Message, field: str) -> Json:
    """A message as chat templates expect it: the content is a string, and no key is empty."""
    calls = message.tool_calls or (
        [_ToolCall(message.function_call)] if message.function_call else []
    )
    turn = {
        "role": message.role.replace("function", "tool"),
        "content": _text(message, f"{field}.content"),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            chat.make_call(call.id, call.function.name, call.function.arguments, "messages")
            for call in calls
        ]
        or None,
    }
    return {key: value for key, value in turn.items() if value is not None}


def _text(message: _Message, field: str) -> str:
    if message.content is None and message.role not in ("assistant", "function"):
        raise RequestError(f"`{field}` is required in a {message.role} message.", field)
    if not isinstance(message.content, list):
        return message.content or message.refusal or ""
    texts = []
    for index, part in enumerate(message.content):
        text = {"text": part.text, "refusal": part.refusal}.get(part.type)
        if text is None:
            raise chat.unsupported_part(part.type, f"{field}[{index}]")
        texts.append(text)
    return "\n".join(texts)


class _Either(Struct):
    messages: msgspec.Raw = msgspec.Raw(b"null")


def parse_either(raw: bytes) -> ChatBody | CompletionBody:
    """For the routes that take both."""
    is_chat = decode(raw, _Either).messages != _Either().messages
    if is_chat:
        return parse(raw, ChatBody, checked=True)
    return parse(raw, CompletionBody, checked=True)
