"""The tools of a Responses request. The model sees every client-side tool as a function."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from pipeline.frontend.api.common import chat
from pipeline.messages.base import Json
from pipeline.messages.tokenize import Tool

# OpenAI's servers run these, and agents offer some by default. They are left out.
HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
TOOL_SEARCH = "tool_search"


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ToolDefinition(Struct):
    """An entry of `tools`, of any type."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None  # of a custom tool's input
    execution: Literal["server", "client"] | None = None  # of a tool search
    tools: "list[ToolDefinition] | None" = None  # of a namespace
    namespace: str | None = None  # in `tool_choice`

    @property
    def hosted(self) -> bool:
        """Whether OpenAI would run the tool. The model sees deferred tools, so needs no search."""
        search = self.type == TOOL_SEARCH and self.execution != "client"
        return search or self.type.startswith(HOSTED)

    def echo(self) -> Json:
        """Returns the tool as a response lists it: the given keys, and all keys for a function."""
        fields: Json = msgspec.structs.asdict(self)
        if self.tools:
            fields["tools"] = [each.echo() for each in self.tools]
        always = ("description", "parameters", "strict") if self.type == "function" else ()
        return {key: value for key, value in fields.items() if value is not None or key in always}


class Callee(NamedTuple):
    """A tool's type and name, as the client knows them."""

    type: str
    name: str
    namespace: str | None


class ToolSet:
    """Gives each tool one name for the model: its own, or `namespace.name` if names collide."""

    def __init__(self, declared: list[ToolDefinition], added: list[ToolDefinition]) -> None:
        """A tool that the conversation `added` replaces an earlier tool of the same name."""
        later = dict(_flattened(added))
        flat = [each for each in _flattened(declared) if each[0] not in later] + list(later.items())
        self._uses = Counter(callee.name for callee, _ in flat)
        self.callees = {self.name(x.name, x.namespace): x for x, _ in flat}
        self._by_namespace: defaultdict[str | None, list[str]] = defaultdict(list)
        for name, callee in self.callees.items():
            self._by_namespace[callee.namespace].append(name)
        self.functions = [_function(self.name(x.name, x.namespace), tool) for x, tool in flat]

    def name(self, name: str, namespace: str | None) -> str:
        return f"{namespace}.{name}" if namespace and self._uses[name] > 1 else name

    def chosen(self, choice: ToolDefinition) -> list[str]:
        """Returns the model's names for the tools in an entry of `tool_choice`."""
        if choice.type == "namespace":
            return self._by_namespace[choice.name]
        return [self.name(choice.name or choice.type, choice.namespace)]


def custom_input(arguments: str) -> str | None:
    """Returns a custom tool's input from its arguments, or None if they are not one string."""
    try:
        [text] = msgspec.json.decode(arguments, type=dict[str, str]).values()
    except ValueError:
        return None
    return text


def _flattened(tools: list[ToolDefinition]) -> Iterator[tuple[Callee, ToolDefinition]]:
    for tool in tools:
        if tool.type == "namespace":
            for index, inner in enumerate(tool.tools or ()):
                # The namespace's description is shown once, with its first tool.
                description = chat.lines(None if index else tool.description, inner.description)
                inner = msgspec.structs.replace(inner, description=description)
                yield Callee(inner.type, inner.name or "", tool.name), inner
        elif not tool.hosted:
            name = TOOL_SEARCH if tool.type == TOOL_SEARCH else tool.name or ""
            yield Callee(tool.type, name, None), tool


def _function(name: str, tool: ToolDefinition) -> Tool:
    if tool.type != "custom":
        kind = "function" if tool.type == TOOL_SEARCH else tool.type
        return chat.make_tool(kind, name, tool.description, tool.parameters, tool.strict)
    description = "The tool's whole input, as plain text."
    if tool.format and tool.format.definition:
        syntax, grammar = tool.format.syntax, tool.format.definition
        description += f" It must match this {syntax} grammar:\n{grammar}"
    properties = {"input": {"type": "string", "description": description}}
    schema = {"type": "object", "properties": properties, "required": ["input"]}
    return chat.make_tool("function", name, tool.description, schema, False)
