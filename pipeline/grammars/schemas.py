"""Converts a JSON schema to an llguidance grammar that allows only values valid in the schema."""

import json
import re
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter

from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.subschemas import COMBINATORS, References, dict_at, list_at, walk
from pipeline.messages.base import Json

# No free whitespace, which a small model would write without end, and no approximations.
JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": False,
}
# Even so, an additional key may be "\u0061", and evade what the schema says of "a". Only this
# option prevents that, but a string then cannot have the rarer control characters.
NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
RARE_CONTROL_CHARACTER = re.compile(r"\\(u00|x)(0|1|7[fF])|\x7f")  # in a schema's JSON
ADDITIONAL_KEY_KEYWORDS = {"additionalProperties", "patternProperties", "minProperties"}
BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
MAX_EXACT_INTEGER = 2**53  # llguidance holds numbers as floats


def json_grammar(compiler: GrammarCompiler, schema: Json) -> Json:
    """Returns the grammar. Some faults raise ValueError, and the rest show when it is compiled."""
    schema = json.loads(json.dumps(schema))  # a copy
    keep_integers_exact(schema)
    check_references(schema)
    for node in walk(schema):  # an object must not meet `minProperties` by repeating a key
        required = {key for key in list_at(node, "required") if isinstance(key, str)}
        if isinstance(least := node.get("minProperties"), int) and least > len(required) + 1:
            raise ValueError("`minProperties` may be at most one more than the keys in `required`")
    remove_empty_keys(compiler, close_objects(schema))
    return _with_options(schema)


def _with_options(schema: Json) -> Json:
    options, source = JSON_OPTIONS, json.dumps(schema, ensure_ascii=False)
    if any(map(_has_two_kinds_of_key, walk(schema))):
        options = options if RARE_CONTROL_CHARACTER.search(source) else options | NO_UNICODE_ESCAPES
    return {"json_schema": schema | {"x-guidance": options}}


def _has_two_kinds_of_key(node: Json) -> bool:
    declares = node.get("properties") or node.get("patternProperties") or node.get("required")
    return bool(declares) and node.get("additionalProperties") is not False


def _compiles(compiler: GrammarCompiler, schema: Json, prefix: str) -> bool:
    """Returns whether the schema compiles, and some token can follow the prefix."""
    matcher = compiler.compile(json.dumps({"grammars": [_with_options(schema)]}))
    matcher.consume_tokens(compiler.tokenizer().tokenize_str(prefix))
    matcher.compute_bitmask()
    return not matcher.is_error()


def keep_integers_exact(schema: Json) -> None:
    """Clamps bounds to 2^53 in place. Raises ValueError for an integer that would be rounded."""
    for node in walk(schema):
        for key, sign in BOUNDS.items():
            if isinstance(node.get(key), int) and node[key] * sign > MAX_EXACT_INTEGER:
                node[key] = MAX_EXACT_INTEGER * sign
        if _has_huge_integer([node.get(key) for key in ("const", "enum", *BOUNDS)]):
            raise ValueError("an integer beyond 2^53 cannot be held exactly")


def _has_huge_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def close_objects(schema: Json) -> Json:
    """Limits objects to their declared keys, in place. A small model would invent keys forever."""
    nodes = walk(schema)
    if not any(map(_combines, nodes)):
        for node in nodes:
            declared, required = node.get("properties"), node.get("required", [])
            if isinstance(declared, dict) and declared and isinstance(required, list):
                complete = all(isinstance(key, str) and key in declared for key in required)
                if complete and ADDITIONAL_KEY_KEYWORDS.isdisjoint(node):
                    node["additionalProperties"] = False
    return schema


def _combines(node: Json) -> bool:
    """Returns whether an object may be described in several places, so none has all its keys."""
    beside_properties = {"anyOf", "$ref"} if node.keys() & {"properties", "required"} else set()
    return not ({"allOf", "oneOf"} | beside_properties).isdisjoint(node)


def check_references(schema: Json) -> None:
    """Raises ValueError for an endless `$ref`. llguidance would begin a value that cannot end."""
    nodes, references = walk(schema), References(schema)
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


def remove_empty_keys(compiler: GrammarCompiler, schema: Json) -> None:
    """Rewrites in place, with the same meaning, each object that allows no further key.

    llguidance would allow a comma before it finds that no key can follow.
    """
    nodes, compiles = walk(schema), partial(_compiles, compiler)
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
