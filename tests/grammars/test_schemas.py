"""A schema is refused, or every way through its grammar ends in a value that it allows."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest

from pipeline.errors import RequestError
from pipeline.grammars.build import build_grammar
from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.protocol import Check
from pipeline.messages.tokenize import Chat, Constraint, Tool
from tests.support.text.properties import quick_and_slow
from tests.support.text.tokenizer import load_model

NAMES = ["a", "b", "ab", 'q"', "é", ""]
PATTERNS = ["^a$", "^(a|b)$", "^a", "b$", ".*", "^.*$", "^[ab]{2}$", "^[0-9]+$", "^$", "^\\\\$"]
VALUES = [None, True, 0, 1, 10, -1, 1.5, "", "a", "ab", "\n", [], [1], {}, {"a": 1}]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.85 else rng.random() < 0.5

    def some(pool, most=2):
        return rng.sample(pool, rng.randint(1, most))

    def bound():
        return rng.choice([-10, -1.5, -1, 0, 0.25, 1, 2, 3, 7, 10, 10.5, 100])

    def count():
        return rng.randrange(4)

    number = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
    number["multipleOf"] = lambda: rng.choice([0.5, 2, 3, 7, 0.25])
    keywords = {
        "integer": number,
        "number": number,
        "string": {
            "minLength": count,
            "maxLength": count,
            "pattern": lambda: rng.choice(PATTERNS),
        },
        "array": {
            "items": inner,
            "prefixItems": lambda: [inner() for _ in some(NAMES)],
            "minItems": count,
            "maxItems": count,
        },
        "object": {
            "properties": lambda: {name: inner() for name in some(NAMES, 3)},
            "required": lambda: some(NAMES),
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS)},
            "additionalProperties": inner,
            "minProperties": count,
            "maxProperties": count,
        },
    }
    kind = rng.choice([*TYPES, "object", "object", "object"] if depth else TYPES[2:])
    pairs = [("type", kind)] if rng.random() < 0.8 else []
    pairs += [(key, make()) for key, make in keywords.get(kind, {}).items() if rng.random() < 0.4]
    others = {
        "enum": lambda: some(VALUES, 8),
        "const": lambda: rng.choice(VALUES),
        "$ref": lambda: rng.choice(["#", "#/$defs/x"]),
    }
    if depth:
        others |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [inner(), inner()])
    pairs += [(key, make()) for key, make in others.items() if rng.random() < 0.07]
    rng.shuffle(pairs)
    return dict(pairs)


class Grammars:
    def __init__(self, folder):
        self.compiler = GrammarCompiler(load_model(folder))
        self.encode = self.compiler.tokenizer().tokenize_str
        self.pieces = [self.compiler.tokenizer().decode_bytes([id]) for id in range(1000)]
        # A walk prefers these, so that it ends, and so that it tries the names.
        self.preferred = [self.encode(each)[0] for each in '""",,]}ab01']
        self.bytes = [id for id, piece in enumerate(self.pieces) if len(piece) == 1]

    def of_schema(self, schema):
        constraint = Constraint("json", json.dumps(schema), "field")
        return build_grammar(self.compiler, Check("", "", constraint, None, "none"))

    def of_tool(self, schema, strict=False):
        chat = Chat([], [Tool("f", "", json.dumps(schema), strict)], must_call=True)
        return build_grammar(self.compiler, Check("", "", None, chat, "none"))

    def accepts(self, grammar, text):
        matcher = self.compiler.compile(grammar)
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def accepts_call(self, grammar, arguments):
        call = json.dumps({"name": "f", "arguments": arguments})
        return self.accepts(grammar, f"<tool_call>\n{call}\n</tool_call>")

    def walks(self, grammar, rng, count):
        """Random texts that the grammar allows. Those that go on for long are given up."""
        start = self.compiler.compile(grammar)
        for _ in range(count):
            matcher, text = start.deep_copy(), b""
            while len(text) < 120:
                candidates = rng.sample(self.preferred, 4) + rng.sample(self.bytes, 3)
                token = next((id for id in candidates if matcher.validate_tokens([id])), None)
                if token is None:
                    allowed = [id for id in self.bytes if matcher.validate_tokens([id])]
                    token = rng.choice(allowed) if allowed else None
                if matcher.is_accepting() and (token is None or rng.random() < 0.3):
                    yield text.decode()
                    break
                assert token is not None, f"a dead end after {text}"
                assert matcher.consume_token(token)
                text += self.pieces[token]


@pytest.fixture(scope="module")
def grammars(smollm):
    return Grammars(smollm)


def assert_valid(grammars, schema, grammar, rng, walks):
    """Returns how many walks ended. Decimals keep the oracle from rounding."""
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    texts = list(grammars.walks(grammar, rng, walks))
    for text in texts:
        value = json.loads(text, parse_float=exact_number)
        assert jsonschema.Draft202012Validator(exact).is_valid(value), text
    return len(texts)


def exact_number(text):
    if len(text.lower().partition("e")[2]) > 3:
        return float(text)
    number = Decimal(text)
    return int(number) if number == int(number) else number


@quick_and_slow("seeds", 300)
def test_a_generated_schemas_grammar_allows_only_valid_values(grammars, seeds):
    ended = 0
    for seed in range(seeds):
        rng = random.Random(seed)
        schema = random_schema(rng) | {"$defs": {"x": random_schema(rng, 1)}}
        try:
            grammar = grammars.of_schema(schema)
        except RequestError:
            continue
        ended += assert_valid(grammars, schema, grammar, rng, 6)
    assert ended > 2 * seeds


AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
CLOSED = {"additionalProperties": False}


@pytest.mark.parametrize(
    "schema",
    [
        AGE | CLOSED | {"patternProperties": {"^age$": {"minimum": 0}}},
        AGE | CLOSED | {"patternProperties": {"^(age|id)$": {"type": "integer", "minimum": 0}}},
        {"allOf": [AGE, CLOSED | {"patternProperties": {"^age$": {"minimum": 0}}}]},
        {"type": "object", "properties": {"age": AGE}, "patternProperties": {".*": False}},
    ],
)
def test_an_object_with_room_for_no_further_key_ends(grammars, schema):
    assert assert_valid(grammars, schema, grammars.of_schema(schema), random.Random(0), 20) > 15


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ({"$ref": "#/$defs/x"}, "refers only to itself"),
        ({"$anchor": "me", "anyOf": [False, {"$ref": "#me"}]}, "refers only to itself"),
        (AGE | {"properties": {"age": {"$ref": "#/$defs/x"}}}, "contain itself"),
        ({"type": "array", "items": {"$ref": "#/$defs/x"}, "minItems": 1}, "contain itself"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
    ],
)
def test_a_subschema_with_a_dead_end_is_refused(grammars, definition, cause):
    schema = {"properties": {"a": {"$ref": "#/$defs/x"}}, "$defs": {"x": definition}}
    with pytest.raises(RequestError, match=cause):
        grammars.of_schema(schema)


def test_a_recursive_schema_that_can_end_is_accepted(grammars):
    schema = AGE | {"properties": {"age": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
    assert grammars.accepts(grammars.of_schema(schema), '{"age": {"age": null}}')


def test_an_escape_cannot_make_a_declared_key_an_additional_one(grammars):
    schema = AGE | {"additionalProperties": True}
    assert grammars.accepts(grammars.of_schema(schema), '{"age": 1, "é\\n": "old"}')
    assert not grammars.accepts(grammars.of_schema(schema), '{"age": 1, "\\u0061ge": "old"}')
    schema["properties"] = {"age": {"const": "\x1b"}}
    assert grammars.accepts(grammars.of_schema(schema), '{"age": "\\u001B"}')


WORD = {"type": "string"}
PETS = {name: {"properties": {name: WORD}, "required": [name]} for name in ("cat", "dog")}


@pytest.mark.parametrize(
    ("subschema", "valid", "invalid"),
    [
        ({"type": "array", "items": WORD, "uniqueItems": True}, ["a"], [1]),
        (WORD | {"format": "path", "maxLength": 3}, "/a", "/long"),
        (WORD | {"pattern": "^(?!x)", "minLength": 1}, "a", ""),
        (WORD | {"not": {"const": "x"}}, "a", 1),
        ({"additionalProperties": WORD, "propertyNames": {"maxLength": 1}}, {"a": "b"}, {"a": 1}),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a"),
        ({"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]}, {"dog": "a"}, {}),
        (AGE | CLOSED | {"patternProperties": {"(?=x)": WORD}}, {"age": 1, "x": "a"}, {}),
        (AGE | {"if": AGE, "then": PETS["cat"]}, {"age": 1, "cat": "a"}, {}),
        ({"additionalProperties": WORD, "minProperties": 2}, {"a": "", "b": ""}, {"a": 1}),
        (AGE | {"required": True}, {"age": 1}, {"age": "a"}),
        ({"type": "integer", "enum": [2**60]}, 2**60, "a"),
        (WORD | {"$ref": "#/$defs/absent"}, "a", 1),
        ({"type": "str", "maxLength": 1}, "a", "ab"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, 1, None),
    ],
)
def test_a_required_call_gets_the_enforceable_part_of_its_schema(
    grammars, subschema, valid, invalid
):
    schema = {"properties": {"a": subschema, "b": WORD}, "required": ["a", "b"], "$defs": PETS}
    grammar = grammars.of_tool(schema)
    assert grammars.accepts_call(grammar, {"a": valid, "b": ""})
    assert not grammars.accepts_call(grammar, {"a": valid, "b": 1})
    assert invalid is None or not grammars.accepts_call(grammar, {"a": invalid, "b": ""})
    with pytest.raises(RequestError, match="The schema of f"):
        grammars.of_tool(schema, strict=True)


@quick_and_slow("seeds", 40)
def test_a_required_call_takes_any_generated_schema(grammars, seeds):
    texts = []
    for seed in range(seeds):
        rng = random.Random(seed)
        grammar = grammars.of_tool({"properties": {"a": random_schema(rng)}, "required": ["a"]})
        texts += grammars.walks(grammar, rng, 1)
    assert len(texts) > seeds // 4
    assert all('"arguments": {"a": ' in text for text in texts)
