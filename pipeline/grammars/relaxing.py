"""Holds a tool that is not strict to as much of its schema as llguidance can enforce."""

import json
from functools import cache

from pipeline.grammars.matchers import GrammarCompiler
from pipeline.grammars.schemas import json_grammar
from pipeline.grammars.subschemas import (
    DEFINITIONS,
    NAMING,
    NESTING,
    Json,
    References,
    listed,
    named,
    subschemas,
)

# Without one of these, a key that the schema allows could count as an additional one.
DECLARE_KEYS = {"patternProperties", "then", "else", "dependencies", "dependentSchemas"}
# llguidance takes each of these alone, and not in every combination.
FRAGILE = ("minProperties", "maxProperties", "patternProperties")


def relax(matchers: GrammarCompiler, schema: Json) -> Json:
    """The grammar of the schema, which loses more and more, in place, until it compiles."""
    for drop in (None, _drop_unsupported, _drop_combinations, _drop_properties):
        if drop:
            drop(matchers, schema)
        if grammar := _grammar(matchers, schema):
            return grammar
    return json_grammar(matchers, {"type": "object"})


def _grammar(matchers: GrammarCompiler, schema: Json) -> Json | None:
    try:
        grammar = json_grammar(matchers, schema)
    except ValueError:
        return None
    return None if matchers.problem(grammar) else grammar


def _drop_unsupported(matchers: GrammarCompiler, schema: Json) -> None:
    """Drops each keyword that llguidance refuses even by itself."""

    @cache
    def supported(keyword: str) -> bool:
        return bool(_grammar(matchers, json.loads(keyword)))

    references = References(schema)
    for node in subschemas(schema):
        for key, value in list(node.items()):
            if key == "$ref":
                keep = references.target(node) is not None
            else:
                keep = supported(json.dumps({key: _without_subschemas(key, value)}))
            if not keep:
                _drop(node, key)


def _without_subschemas(key: str, value: object) -> object:
    if key in NAMING and isinstance(value, dict):
        return {name: {} if isinstance(each, dict) else each for name, each in value.items()}
    if key in NESTING and isinstance(value, list):
        return [{}][: len(value)]
    return {} if key in NESTING and isinstance(value, dict) else value


def _drop_combinations(matchers: GrammarCompiler, schema: Json) -> None:
    for node in subschemas(schema):
        for key in node.keys() & FRAGILE:
            _drop(node, key)
        if "oneOf" in node:
            node["allOf"] = [*listed(node, "allOf"), {"anyOf": node.pop("oneOf")}]


def _drop_properties(matchers: GrammarCompiler, schema: Json) -> None:
    """Lets each argument whose schema still fails have any value."""
    properties = named(schema, "properties")
    definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
    for name, own in properties.items():
        alone = {"type": "object", "properties": {name: own}, "required": [name]}
        if own is not False and not _grammar(matchers, alone | definitions):
            properties[name] = {}


def _drop(node: Json, key: str) -> None:
    del node[key]
    if key in DECLARE_KEYS:
        node["additionalProperties"] = True
