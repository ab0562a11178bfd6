"""Narrows a JSON schema, in place. Whatever the result allows, the original allows too."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

SPEAK_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
EXACT = 2**53  # llguidance holds numbers as floats


def keep_integers_exact(schema: Json) -> Json:
    """Raises ValueError if it asks for an integer that llguidance would round."""
    for node in _subschemas(schema):
        for key, sign in BOUNDS.items():
            if isinstance(node.get(key), int) and node[key] * sign > EXACT:
                node[key] = EXACT * sign
        if _has_huge_integer([node.get(key) for key in ("const", "enum", *BOUNDS)]):
            raise ValueError("an integer beyond 2^53 cannot be held exactly")
    return schema


def _has_huge_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT


def close_objects(schema: Json) -> Json:
    """To the keys that they declare. A small model would invent more for ever."""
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
    beside_properties = {"anyOf", "$ref"} if node.keys() & {"properties", "required"} else set()
    return not ({"allOf", "oneOf"} | beside_properties).isdisjoint(node)


def _subschemas(node: object) -> Iterator[Json]:
    if isinstance(node, list):
        for each in node:
            yield from _subschemas(each)
    elif isinstance(node, dict):
        yield node
        for key in ("items", "prefixItems", "anyOf", "allOf", "oneOf", "additionalProperties"):
            yield from _subschemas(node.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := node.get(key), dict):
                yield from _subschemas(list(named.values()))
