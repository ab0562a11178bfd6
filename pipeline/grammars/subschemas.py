"""Walks a JSON schema, which may be malformed, and resolves its references."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pipeline.messages.base import Json

DEFINITIONS = ("$defs", "definitions")
COMBINATORS = ("allOf", "anyOf", "oneOf")
# The keywords with a schema or a list of them, and those with schemas by name.
HAS_SUBSCHEMAS = (*COMBINATORS, "items", "prefixItems", "additionalItems", "additionalProperties")
HAS_NAMED_SUBSCHEMAS = ("properties", "patternProperties", *DEFINITIONS)
# By the first character of a value in JSON. Any other begins a number.
TYPE_OF = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def type_of(value: str) -> str:
    """Returns the type of a value that is written in JSON."""
    return TYPE_OF.get(value[0], "number")


def list_at(node: Json, key: str) -> list[Any]:
    """Returns the keyword's value if it is a list, or else an empty list."""
    return value if isinstance(value := node.get(key), list) else []


def dict_at(node: Json, key: str) -> Json:
    """Returns the keyword's value if it is an object, or else an empty dict."""
    return value if isinstance(value := node.get(key), dict) else {}


class References:
    """Resolves `$ref` within one schema, by JSON pointer, `$anchor` or `$id`."""

    def __init__(self, root: Json) -> None:
        self._root = root
        self._by_name: Json = {}
        for node in _nested(root):
            for key, prefix in (("$anchor", "#"), ("$id", "")):
                if isinstance(name := node.get(key), str):
                    self._by_name[prefix + name] = node

    def target(self, node: Json) -> object:
        """Returns what the node's `$ref` refers to, or None."""
        if not isinstance(reference := node.get("$ref"), str):
            return None
        if reference in self._by_name:
            return self._by_name[reference]
        base, _, pointer = reference.partition("#")
        first, *steps = unquote(pointer).split("/")
        found: Any = None if first else self._by_name.get(base) if base else self._root
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return found


def walk(root: Json) -> list[Json]:
    """Returns the schema, its subschemas, and the schemas that they refer to, once each."""
    references, found, pending = References(root), {}, list[object]([root])
    while pending:
        if id(start := pending.pop()) not in found:
            for node in _nested(start):
                found[id(node)] = node
                pending.append(references.target(node))
    return list(found.values())


def _nested(node: object) -> Iterator[Json]:
    if isinstance(node, list):
        for each in node:
            yield from _nested(each)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in HAS_SUBSCHEMAS:
                yield from _nested(value)
            elif key in HAS_NAMED_SUBSCHEMAS and isinstance(value, dict):
                yield from _nested(list(value.values()))
