"""Finds schemas for which llguidance would allow a prefix that nothing can complete."""

from collections.abc import Callable
from functools import cache
from graphlib import CycleError, TopologicalSorter

from pipeline.grammars.subschemas import COMBINATORS, Json, References, dict_at, list_at, subschemas


def check_references(schema: Json) -> None:
    """Raises ValueError if a reference leads back to itself, with no way to end."""
    nodes, references = subschemas(schema), References(schema)
    in_place = {
        id(node): [id(references.target(node))]
        + [id(each) for key in COMBINATORS for each in list_at(node, key)]
        for node in nodes
    }
    try:
        TopologicalSorter(in_place).prepare()
    except CycleError:
        raise ValueError("nothing can satisfy it, since a `$ref` refers only to itself") from None

    endless = {id(node): node for node in reversed(nodes)}  # inner ones first, to need few rounds
    count = None
    while count != (count := len(endless)):
        for node in list(endless.values()):
            needs = [[references.target(node)], *([each] for each in _required_parts(node))]
            needs += [list_at(node, key) for key in ("anyOf", "oneOf") if list_at(node, key)]
            if all(any(id(each) not in endless for each in options) for options in needs):
                del endless[id(node)]
    if endless:
        raise ValueError("nothing can satisfy it, since a `$ref` makes a value contain itself")


def _required_parts(node: Json) -> list[object]:
    """Returns the subschemas that every value of the node must satisfy somewhere."""
    parts, properties = list(list_at(node, "allOf")), dict_at(node, "properties")
    if node.get("type") == "object":
        parts += [properties.get(key) for key in list_at(node, "required") if isinstance(key, str)]
    if node.get("type") == "array" and isinstance(least := node.get("minItems"), int) and least > 0:
        parts += [*list_at(node, "prefixItems"), node.get("items")][:least]
    return parts


def remove_empty_keys(schema: Json, compiles: Callable[[Json, str], bool]) -> None:
    """Rewrites in place, with the same meaning, each object that allows no further key.

    llguidance would allow a comma before it finds that no key can follow. `compiles(schema, text)`
    returns whether the schema compiles and some token can follow the text.
    """
    nodes = subschemas(schema)
    # Of the whole schema, since a combinator can bring any of them into one object.
    names = {name: False for node in nodes for name in dict_at(node, "properties")}
    names |= {n: False for node in nodes for n in list_at(node, "required") if isinstance(n, str)}

    def has_no_key(keywords: Json) -> bool:
        probe = {"type": "object", "minProperties": 1} | keywords
        return compiles(probe, "") and not compiles(probe, "{")

    @cache
    def listed_names(pattern: str) -> list[str] | None:
        """Returns the names that the pattern matches, or None if it matches any beyond `names`."""
        others = {"patternProperties": {pattern: True}, "additionalProperties": False}
        if not has_no_key({"properties": names} | others):
            return None
        return [name for name in names if compiles({"const": name, "pattern": pattern}, "")]

    for node in nodes:
        if not (patterns := dict_at(node, "patternProperties")):
            continue
        if has_no_key({"patternProperties": dict.fromkeys(patterns, False)}):
            node["additionalProperties"] = False
        for pattern in list(patterns):
            if (matches := listed_names(pattern)) is not None:
                values, properties = patterns.pop(pattern), node.setdefault("properties", {})
                for name in matches if isinstance(properties, dict) else ():
                    properties[name] = {"allOf": [properties.get(name, True), values]}
