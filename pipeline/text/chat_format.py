"""A model's format for tool calls and reasoning, detected from its chat template."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

ToolFormat = Literal[
    "gemma", "llama", "mistral", "mistral-list", "hermes", "qwen-xml", "glm", "generic"
]

GEMMA_QUOTE = '<|"|>'
GEMMA_RESULT = "<|tool_response>"  # the model's turn ends with this after a tool call
LLAMA_CALL = "<|python_tag|>"  # may come before a call, and has no text
# If a marker is in the vocabulary, only its token counts as the marker, and not the same text.
MARKERS = (
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"),
    *("<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>", GEMMA_QUOTE, GEMMA_RESULT),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)


class CallSyntax(Struct, frozen=True):
    """The text of a call: opening, before_name, NAME, before_arguments, ARGS, after, closing."""

    opening: str
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after: str = "}"
    closing: str = ""
    separator: str | None = ""  # None if a turn has only one call
    listed: bool = False  # one opening, and then the calls in a JSON list

    def head(self, name: str) -> str:
        """Returns the text between a call's opening and its arguments."""
        return self.before_name + name + self.before_arguments


_HERMES = CallSyntax(
    "<tool_call>", '\n{"name": "', after="}\n", closing="</tool_call>", separator="\n"
)
SYNTAX: dict[ToolFormat, CallSyntax] = {
    "gemma": CallSyntax("<|tool_call>", "call:", "", "", "<tool_call|>"),
    "llama": CallSyntax("", before_arguments='", "parameters": ', separator=None),
    "mistral": CallSyntax("[TOOL_CALLS]", "", "[ARGS]", ""),
    "mistral-list": CallSyntax("[TOOL_CALLS]", separator=", ", listed=True),
    "hermes": _HERMES,
    # These two also have a tag for each argument. Under a grammar they write one JSON object.
    "qwen-xml": CallSyntax(
        "<tool_call>", "\n<function=", ">\n", "\n</function>\n", "</tool_call>", "\n"
    ),
    "glm": CallSyntax("<tool_call>", "", "\n", "\n", "</tool_call>", "\n"),
    # No separator: given a newline as an alternative to EOS, a small model never stops calling.
    "generic": replace(_HERMES, separator=""),
}
_THINKING = [("<|channel>thought", "<channel|>"), ("<think>", "</think>"), ("[THINK]", "[/THINK]")]


class ChatFormat(Struct, frozen=True):
    """How a model writes tool calls and reasoning."""

    family: ToolFormat = "generic"
    thinking: tuple[str, str] | None = None  # the markers that open and close the reasoning
    tokens: dict[str, int] = {}  # the ids of the markers that are single tokens

    @property
    def calls(self) -> CallSyntax:
        return SYNTAX[self.family]

    @property
    def gap_after_thinking(self) -> str:
        return "\n\n" if self.thinking and self.thinking[1] == "</think>" else ""

    def split(self, text: str) -> list[str | int]:
        """Splits the text into plain text and the ids of marker tokens."""
        pattern = "|".join(map(re.escape, self.tokens)) or "(?!)"
        return [self.tokens.get(part, part) for part in re.split(f"({pattern})", text) if part]


def detect_chat_format(template: str | None, added_tokens: dict[str, int]) -> ChatFormat:
    source = template or ""
    thinking = next((pair for pair in _THINKING if pair[1] in source), None)
    if thinking is None and "<think>" in source:
        thinking = "<think>", "</think>"
    tokens = {name: added_tokens[name] for name in (*MARKERS, LLAMA_CALL) if name in added_tokens}
    return ChatFormat(_family(source), thinking, tokens)


def _family(source: str) -> ToolFormat:
    """Returns the template's tool call format, or "generic" if it has none that is known."""
    if not re.search(r"\btools\b", source):
        return "generic"
    if "<|tool_call>" in source:
        return "gemma"
    if "[TOOL_CALLS]" in source:
        return "mistral" if "[ARGS]" in source else "mistral-list"
    if "<tool_call>" in source:
        if "<function=" in source:
            return "qwen-xml"
        return "glm" if "<arg_key>" in source else "hermes"
    return "llama" if "ipython" in source and '"parameters"' in source else "generic"
