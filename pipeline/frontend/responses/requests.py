"""The body of a Responses request."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from pipeline.errors import RequestError
from pipeline.frontend import chat
from pipeline.frontend.chat import Effort, Json, Label
from pipeline.frontend.constraints import Format
from pipeline.frontend.generation import Generation, Options
from pipeline.messages import Chat

TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Item(Struct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[_Part] | None = None


class _Tool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _ToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[_Tool], chat.MAX_TOOLS] | None = None


class _Format(Format, omit_defaults=True):
    name: str | None = None
    strict: bool | None = None


class _Text(Struct, omit_defaults=True):
    format: _Format | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Struct):
    effort: Effort | None = None


class ResponsesBody(Options, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=chat.MAX_ITEMS)] | None = None
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: Annotated[list[_Tool], chat.MAX_TOOLS] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    previous_response_id: Label | None = None
    store: bool | None = None
    stream: bool | None = None
    metadata: Annotated[dict[Label, Label], Meta(max_length=64)] | None = None
    include: Annotated[list[Label], Meta(max_length=64)] | None = None
    prompt: None = None  # there are no stored prompts

    def conversation(self, earlier: list[Json]) -> list[Json]:
        """What a later request inherits: all but the instructions."""
        given = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        lists = (
            x for i in given or () for x in (i.content, i.summary, i.output) if isinstance(x, list)
        )
        chat.check_items(len(earlier) + len(given or ()) + sum(map(len, lists)), "input")
        if not (turns := earlier + turns_of(given or [])):
            raise RequestError("`input` is required.", "input")
        return turns

    def generation(self, turns: list[Json]) -> Generation:
        if "message.output_text.logprobs" in (self.include or ()):
            raise RequestError("Logprobs in `include` are not supported on this route.", "include")
        # Templates know one system message, and agents send instructions and a developer's too.
        count = next((n for n, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        systems = [*filter(None, [self.instructions]), *(turn["content"] for turn in turns[:count])]
        system = [{"role": "system", "content": "\n\n".join(systems)}] if systems else []
        variables = chat.thinking_variables((self.reasoning or _Reasoning()).effort)
        wanted = self.text and self.text.format
        return Generation(
            prompts=self._with_tools(
                Chat(system + turns[count:], variables=chat.as_json(variables))
            ),
            options=self.single(),
            max_tokens=self.max_output_tokens,
            constraint=wanted.constraint("text.format") if wanted else None,
            prompt_field="input",
            max_tokens_field="max_output_tokens",
        )

    def _with_tools(self, made: Chat) -> Chat:
        tools = [
            chat.make_tool(tool.type, tool.name, tool.description, tool.parameters, tool.strict)
            for tool in self.tools or ()
        ]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls
        if isinstance(choice, str):
            return chat.with_tools(made, tools, choice, None, parallel)
        if choice.type == "function":
            return chat.with_tools(made, tools, "named", [choice.name or ""], parallel)
        names = [tool.name or "" for tool in choice.tools or ()]
        return chat.with_tools(made, tools, choice.mode or "auto", names, parallel)


def turns_of(items: list[Item]) -> list[Json]:
    """The assistant's reasoning, text and calls are items of their own, and make one turn."""
    turns: list[Json] = []

    def assistant(*unless_it_has: str) -> Json:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, unless_it_has)):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    for index, item in enumerate(items):
        field = f"input[{index}]"
        match item.type or "message", item.role:
            case "message", "assistant":
                assistant("content")["content"] = _text(item.content, f"{field}.content")
            case "message", str(role):
                text = _text(item.content, f"{field}.content")
                turns.append({"role": role.replace("developer", "system"), "content": text})
            case "reasoning", _:
                if text := _text(item.content or item.summary, f"{field}.content"):
                    assistant("content", "tool_calls", "reasoning_content")["reasoning_content"] = (
                        text
                    )
            case "function_call", _:
                call = chat.make_call(item.call_id, item.name or "", item.arguments, "input")
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output", _:
                text = _text(item.output, f"{field}.output")
                turns.append({"role": "tool", "content": text, "tool_call_id": item.call_id or ""})
            case "message", None:
                raise RequestError(f"`{field}.role` is required.", f"{field}.role")
            case kind, _:
                raise RequestError(
                    f"`{field}` is of type {kind[:40]!r}, which is not supported.", field
                )
    return turns


def _text(content: str | list[_Part] | None, field: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for index, part in enumerate(content):
        if part.type not in TEXT_PARTS:
            raise chat.unsupported_part(part.type, f"{field}[{index}]")
    return "\n".join(part.text or part.refusal or "" for part in content)
