"""Puts tools, calls and their results in the shape that a model's template expects."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any

import msgspec

from pipeline.checkpoint.markup import SYNTAX, Family
from pipeline.messages import Chat
from pipeline.tokenizer_proc.schemas import Json

INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result comes back in <tool_response> tags."""


def for_template(
    chat: Chat, family: Family, shield: Callable[[Any], Any]
) -> tuple[list[Json], list[Json] | None]:
    """The messages and the tools, shielded before any markers are added."""
    messages = [_with_parsed_arguments(message) for message in chat.messages]
    functions = [
        {
            "name": tool.name,
            "description": tool.description,
            "parameters": json.loads(tool.parameters),
        }
        for tool in chat.tools
    ]
    messages, functions = shield([messages, functions])
    if family == "generic":
        return _as_plain_text(messages, functions), None
    if family.startswith("mistral"):
        _shorten_ids(messages)
    return messages, [{"type": "function", "function": each} for each in functions] or None


def _with_parsed_arguments(message: Json) -> Json:
    """Templates expect an object. Arguments that are not JSON stay a string."""
    for call in message.get("tool_calls", ()):
        with contextlib.suppress(msgspec.DecodeError):
            call["function"]["arguments"] = msgspec.json.decode(call["function"]["arguments"])
    return message


def _shorten_ids(messages: list[Json]) -> None:
    """Mistral's templates take only nine letters and digits."""
    for message in messages:
        owners = [(call, "id") for call in message.get("tool_calls", ())]
        for owner, key in [(message, "tool_call_id")] if message["role"] == "tool" else owners:
            id = owner.get(key, "")
            if len(id) != 9 or not id.isalnum():
                owner[key] = hashlib.sha256(id.encode()).hexdigest()[:9]


def _as_plain_text(messages: list[Json], functions: list[Json]) -> list[Json]:
    """For a template that knows no tools, and would drop them."""
    turns: list[tuple[Json, list[str]]] = []
    for message in messages:
        if message["role"] == "tool":
            if not turns or turns[-1][0]["role"] != "tool":
                turns.append(({"role": "tool"}, []))
            turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            calls = map(_written_call, message.pop("tool_calls", ()))
            turns.append((message, [*filter(None, [message["content"]]), *calls]))
    plain = [
        turn | {"role": turn["role"].replace("tool", "user"), "content": "\n".join(texts)}
        for turn, texts in turns
    ]
    if functions:
        instructions = INSTRUCTIONS.format(tools="\n".join(map(_dump, functions)))
        if plain[0]["role"] in ("system", "developer"):
            plain[0]["content"] += f"\n\n{instructions}"
        else:
            plain.insert(0, {"role": "system", "content": instructions})
    return plain


def _written_call(call: Json) -> str:
    syntax = SYNTAX["generic"]
    return f"{syntax.opening}\n{_dump(call['function'])}\n{syntax.closing}"


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
