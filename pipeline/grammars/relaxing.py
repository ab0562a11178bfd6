"""Enforces as much of a non-strict tool's schema as llguidance can."""

import json
from functools import cache

from pipeline.grammars import subschemas
from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.schemas import json_grammar
from pipeline.grammars.subschemas import References, dict_at, list_at
from pipeline.messages.base import Json

# If one of these is dropped, a key that the schema allows could count as an additional key.
DECLARE_KEYS = {"patternProperties", "then", "else", "dependencies", "dependentSchemas"}
# llguidance accepts each of these alone, but not in every combination.
UNSAFE_IN_COMBINATION = ("minProperties", "maxProperties", "patternProperties")


def relax(compiler: GrammarCompiler, schema: Json) -> Json:
    """Returns the schema's grammar, after dropping keywords in place until it compiles."""
    for drop in (_drop_unsupported, _drop_combinations, _drop_properties):
        if grammar := _grammar(compiler, schema):
            return grammar
        drop(compiler, schema)
    return _grammar(compiler, schema) or json_grammar(compiler, {"type": "object"})


def _grammar(compiler: GrammarCompiler, schema: Json) -> Json | None:
    try:
        grammar = json_grammar(compiler, schema)
    except ValueError:
        return None
    return None if compiler.find_error(grammar) else grammar


def _drop_unsupported(compiler: GrammarCompiler, schema: Json) -> None:
    """Drops each keyword that llguidance refuses even by itself."""

    @cache
    def supported(keyword: str) -> bool:
        return bool(_grammar(compiler, json.loads(keyword)))

    references = References(schema)
    for node in subschemas.walk(schema):
        for key, value in list(node.items()):
            if key == "$ref":
                keep = references.target(node) is not None
            else:
                keep = supported(json.dumps({key: _without_subschemas(key, value)}))
            if not keep:
                _drop(node, key)


def _without_subschemas(key: str, value: object) -> object:
    if key in subschemas.HAS_NAMED_SUBSCHEMAS and isinstance(value, dict):
        return {name: {} if isinstance(each, dict) else each for name, each in value.items()}
    if key in subschemas.HAS_SUBSCHEMAS and isinstance(value, list):
        return [{}][: len(value)]
    return {} if key in subschemas.HAS_SUBSCHEMAS and isinstance(value, dict) else value


def _drop_combinations(compiler: GrammarCompiler, schema: Json) -> None:
    for node in subschemas.walk(schema):
        for key in node.keys() & UNSAFE_IN_COMBINATION:
            _drop(node, key)
        if "oneOf" in node:
            node["allOf"] = [*list_at(node, "allOf"), {"anyOf": node.pop("oneOf")}]


def _drop_properties(compiler: GrammarCompiler, schema: Json) -> None:
    """Lets each argument whose schema still fails have any value."""
    properties = dict_at(schema, "properties")
    definitions = {key: schema[key] for key in subschemas.DEFINITIONS if key in schema}
    for name, subschema in properties.items():
        alone = {"type": "object", "properties": {name: subschema}, "required": [name]}
        if subschema is not False and not _grammar(compiler, alone | definitions):
            properties[name] = {}


def _drop(node: Json, key: str) -> None:
    del node[key]
    if key in DECLARE_KEYS:
        node["additionalProperties"] = True
