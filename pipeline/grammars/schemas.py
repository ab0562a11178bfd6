"""Converts a JSON schema to an llguidance grammar that allows only values valid in the schema."""

import json
import re
from functools import partial

from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.dead_ends import check_references, remove_empty_keys
from pipeline.grammars.subschemas import Json, list_at, subschemas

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
    schema = keep_integers_exact(json.loads(json.dumps(schema)))
    check_references(schema)
    check_key_counts(schema)
    remove_empty_keys(close_objects(schema), partial(_compiles, compiler))
    return _with_options(schema)


def _with_options(schema: Json) -> Json:
    options, source = JSON_OPTIONS, json.dumps(schema, ensure_ascii=False)
    if any(map(_has_two_kinds_of_key, subschemas(schema))):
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


def keep_integers_exact(schema: Json) -> Json:
    """Clamps bounds to 2^53 in place. Raises ValueError for an integer that would be rounded."""
    for node in subschemas(schema):
        for key, sign in BOUNDS.items():
            if isinstance(node.get(key), int) and node[key] * sign > MAX_EXACT_INTEGER:
                node[key] = MAX_EXACT_INTEGER * sign
        if _has_huge_integer([node.get(key) for key in ("const", "enum", *BOUNDS)]):
            raise ValueError("an integer beyond 2^53 cannot be held exactly")
    return schema


def _has_huge_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_huge_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def check_key_counts(schema: Json) -> None:
    """Raises ValueError if an object could meet `minProperties` by repeating a key."""
    for node in subschemas(schema):
        required = {key for key in list_at(node, "required") if isinstance(key, str)}
        if isinstance(least := node.get("minProperties"), int) and least > len(required) + 1:
            raise ValueError("`minProperties` may be at most one more than the keys in `required`")


def close_objects(schema: Json) -> Json:
    """Limits objects to their declared keys, in place. A small model would invent keys forever."""
    nodes = subschemas(schema)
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
