"""The body of a Messages request."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from pipeline.errors import RequestError
from pipeline.frontend import chat
from pipeline.frontend.chat import Effort, Json
from pipeline.frontend.constraints import Format
from pipeline.frontend.generation import Generation, Options, StopString
from pipeline.messages import Chat

# Claude Code starts its system prompt with this line. It differs each time, and would leave
# nothing after it for the prefix cache.
BILLING = re.compile(r"^x-anthropic-billing-header.*\n?", re.MULTILINE)


class _Block(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    # Of a tool_use:
    id: str | None = None
    name: str | None = None
    input: Any = None
    # Of a tool_result:
    tool_use_id: str | None = None
    content: "str | list[_Block] | None" = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted"] | None = None


class _OutputConfig(Struct):
    format: Format | None = None
    effort: Effort | None = None


class CountBody(Options, kw_only=True):
    messages: Annotated[list[_Message], chat.Items]
    model: str | None = None
    system: str | list[_Block] | None = None
    tools: Annotated[list[_Tool], chat.MAX_TOOLS] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: Format | None = None  # the earlier name of output_config.format
    # These do not change a count, but some clients send a whole request to be counted.
    max_tokens: int | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=256)] | None = None

    def chat(self) -> Chat:
        contents = [self.system or "", *(message.content for message in self.messages)]
        chat.check_items(sum(map(_count, contents)), "messages")
        turns: list[Json] = []
        if system := BILLING.sub("", _text(_blocks(self.system or ""), "system")):
            turns.append({"role": "system", "content": system})
        for index, message in enumerate(self.messages):
            for place, block in enumerate(_blocks(message.content)):
                _add(turns, message.role, block, f"messages[{index}].content[{place}]")
        if not turns:
            raise RequestError("`messages` has no content.", "messages")

        prefill = chat.is_prefill(turns[-1])
        variables = chat.thinking_variables((self.output_config or _OutputConfig()).effort)
        variables["enable_thinking"] = bool(self.thinking and self.thinking.type != "disabled")
        made = Chat(
            turns, ending="continue" if prefill else "reply", variables=chat.as_json(variables)
        )
        tools = [
            chat.make_tool(
                "function" if tool.type in (None, "custom") else tool.type or "",
                *(tool.name, tool.description, tool.input_schema, tool.strict),
            )
            for tool in self.tools or ()
        ]
        choice = self.tool_choice or _ToolChoice("auto")
        mode = {"any": "required", "tool": "named"}.get(choice.type, choice.type)
        only = [choice.name or ""] if mode == "named" else None
        return chat.with_tools(made, tools, mode, only, not choice.disable_parallel_tool_use)


class MessagesBody(CountBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stream: bool | None = None

    def generation(self) -> Generation:
        self.stop = self.stop_sequences or self.stop
        wanted = (self.output_config and self.output_config.format) or self.output_format
        return Generation(
            prompts=self.chat(),
            options=self.single(),
            max_tokens=self.max_tokens,
            clamps=True,  # it is required, so agents send the most that any model allows
            constraint=wanted.constraint("output_config") if wanted else None,
            prompt_field="messages",
        )


def _add(turns: list[Json], role: str, block: _Block, field: str) -> None:
    """Blocks in a row with the same role are one turn, even across messages."""
    if block.type == "tool_result":
        text = "Error: " * bool(block.is_error) + _text(
            _blocks(block.content or ""), f"{field}.content"
        )
        turns.append({"role": "tool", "content": text, "tool_call_id": block.tool_use_id or ""})
        return
    if not turns or turns[-1]["role"] != role:
        turns.append({"role": role, "content": ""})
    turn = turns[-1]
    if block.type == "tool_use":
        call = chat.make_call(
            block.id, block.name or "", chat.as_json(block.input or {}), "messages"
        )
        turn.setdefault("tool_calls", []).append(call)
    elif block.type == "thinking":
        turn.setdefault("reasoning_content", block.thinking or "")
    elif block.type == "text" and block.text is not None:
        turn["content"] += "\n" * bool(turn["content"]) + block.text
    elif block.type != "redacted_thinking":
        raise chat.unsupported_part(block.type, field)


def _blocks(content: str | list[_Block]) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else content


def _count(content: object) -> int:
    return 1 + sum(_count(each.content) for each in content) if isinstance(content, list) else 1


def _text(blocks: list[_Block], field: str) -> str:
    for index, block in enumerate(blocks):
        if block.type != "text" or block.text is None:
            raise chat.unsupported_part(block.type, f"{field}[{index}]")
    return "\n".join(block.text or "" for block in blocks)
