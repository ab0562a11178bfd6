"""What a tool's JSON Schema says of its parameters: their names and their types."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = {"string", "number", "boolean", "null", "object", "array"}
# By the first character of a value in JSON. Any other begins a number.
TYPE_OF = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class Parameters:
    """The schema is a client's, and need not be valid. What makes no sense in it is left out."""

    def __init__(self, schema: str) -> None:
        self._root = json.loads(schema)
        self._declared: dict[str, list[Any]] = {}
        self._others = []
        for part in self._parts([self._root]):
            self._others.append(part.get("additionalProperties"))
            if isinstance(properties := part.get("properties"), dict):
                for name, each in properties.items():
                    self._declared.setdefault(name, []).append(each)
        self.names = self._declared.keys()

    def types(self, name: str) -> set[str]:
        """Returns the types that a parameter may have, with integers among the numbers."""
        found: set[str] = set()
        for part in self._parts(self._declared.get(name, self._others)):
            named = [str(each).lower() for each in _listed(part.get("type"))]
            values = [part["const"]] if "const" in part else _listed(part.get("enum", []))
            found.update("number" if each == "integer" else each for each in named)
            found.update(type_of(json.dumps(each)) for each in values)
            if part.get("nullable") is True and "type" in part:
                found.add("null")
        return found & TYPES or TYPES

    def _parts(self, schemas: list[Any]) -> Iterator[Schema]:
        """Yields the schemas, and once each those that they combine or refer to."""
        pending, seen = list(schemas), set()
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _listed(part.get(keyword))
                pending.append(self._resolve(part.get("$ref")))

    def _resolve(self, reference: object) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            if not isinstance(target, dict):
                return None
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        return target


def type_of(value: str) -> str:
    """Returns the type of a value that is written in JSON."""
    return TYPE_OF.get(value[0], "number")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
