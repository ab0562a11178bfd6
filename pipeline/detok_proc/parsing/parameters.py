"""The names and types of a tool's parameters, from its JSON Schema."""

import json
from collections.abc import Iterator
from typing import Any

from pipeline.grammars.subschemas import COMBINATORS, References, dict_at, type_of
from pipeline.messages.base import Json

TYPES = {"string", "number", "boolean", "null", "object", "array"}


class Parameters:
    """One tool's parameters. A client's schema may be invalid, and such parts are ignored."""

    def __init__(self, schema: str) -> None:
        root = json.loads(schema)
        self._references = References(root)
        self._declared: dict[str, list[Any]] = {}
        self._others = []
        for part in self._parts([root]):
            self._others.append(part.get("additionalProperties"))
            for name, each in dict_at(part, "properties").items():
                self._declared.setdefault(name, []).append(each)
        self.names = self._declared.keys()

    def types(self, name: str) -> set[str]:
        """Returns the types that a parameter may have, with integers among the numbers."""
        found: set[str] = set()
        for part in self._parts(self._declared.get(name, self._others)):
            names = [str(each).lower() for each in _as_list(part.get("type"))]
            values = [part["const"]] if "const" in part else _as_list(part.get("enum", []))
            found.update("number" if each == "integer" else each for each in names)
            found.update(type_of(json.dumps(each)) for each in values)
            if part.get("nullable") is True and "type" in part:
                found.add("null")
        return found & TYPES or TYPES

    def _parts(self, schemas: list[Any]) -> Iterator[Json]:
        """Yields the schemas, and once each those that they combine or refer to."""
        pending, seen = list(schemas), set()
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                for keyword in COMBINATORS:
                    pending += _as_list(part.get(keyword))
                pending.append(self._references.target(part))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
