import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.tokenizer_proc.tool_schemas import simplify_tool

POINT = {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}


def simplified(schema, **root):
    parameters = {"type": "object", "properties": {"p": schema}, **root}
    return simplify_tool({"name": "f", "description": "Does it.", "parameters": parameters})


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (POINT, POINT),
        ({"$ref": "#/$defs/P", "description": "Where"}, POINT | {"description": "Where"}),
        ({"allOf": [{"$ref": "#/$defs/P"}]}, POINT),
        ({"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]}, POINT | {"nullable": True}),
        ({"items": {"$ref": "#/$defs/P"}}, {"type": "array", "items": POINT}),
        ({"type": ["string", "null"]}, {"type": "string", "nullable": True}),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, {"type": "string | integer"}),
        ({"const": "a"}, {"type": "string", "enum": ["a"]}),
        ({"enum": [1, 2]}, {"type": "integer", "description": 'JSON Schema: {"enum": [1, 2]}'}),
        (True, {"type": "any"}),
    ],
)
def test_a_value_gets_one_type_and_keeps_its_meaning(schema, expected):
    function = simplified(schema, **{"$defs": {"P": POINT}})
    assert function["parameters"] == {"type": "object", "properties": {"p": expected}}
    assert function["description"] == "Does it."


def test_recursive_or_exploding_references_keep_their_definitions():
    tree = {"type": "object", "properties": {"child": {"$ref": "#/$defs/0"}}}
    doubling = {
        str(n): {"properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "ab"}}
        for n in range(40)
    }
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)}
    for definitions in ({"0": tree}, doubling, chain):
        function = simplified({"$ref": "#/$defs/0"}, **{"$defs": definitions})
        assert json.dumps(definitions) in function["description"]
        assert len(json.dumps(function)) < 10 * len(json.dumps(definitions))


KEYWORDS = ["type", "properties", "items", "required", "anyOf", "allOf", "$ref", "enum", "const"]
values = st.recursive(
    st.sampled_from([None, True, 1, "object", "array", "null", "#", "#/properties/p"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from([*KEYWORDS, "description"]), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=100)
@given(schema=values)
def test_a_malformed_schema_still_gets_a_type(schema):
    kind = simplified(schema)["parameters"]["properties"]["p"]["type"]
    assert isinstance(kind, str)
    assert kind
