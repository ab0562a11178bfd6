"""Narrows a JSON schema to the keys that it declares. A small model would invent more for ever."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

SPEAK_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def close_objects(schema: Json) -> Json:
    """In place. What the result allows, the original allows too."""
    nodes = list(_subschemas(schema))
    if not any(map(_combines, nodes)):
        for node in nodes:
            declared, required = node.get("properties"), node.get("required", [])
            if isinstance(declared, dict) and declared and isinstance(required, list):
                complete = all(isinstance(key, str) and key in declared for key in required)
                if complete and SPEAK_OF_OTHER_KEYS.isdisjoint(node):
                    node["additionalProperties"] = False
    return schema


def _combines(node: Json) -> bool:
    """Whether one object can be described in several places, so that none has all its keys."""
    beside_properties = {"anyOf", "$ref"} if "properties" in node else set()
    return not ({"allOf", "oneOf"} | beside_properties).isdisjoint(node)


def _subschemas(node: object) -> Iterator[Json]:
    if isinstance(node, list):
        for each in node:
            yield from _subschemas(each)
    elif isinstance(node, dict):
        yield node
        for key in ("items", "prefixItems", "anyOf", "additionalProperties"):
            yield from _subschemas(node.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := node.get(key), dict):
                yield from _subschemas(list(named.values()))
