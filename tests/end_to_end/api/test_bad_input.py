"""Bad requests get a 4xx that names the cause."""

import gzip
import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.frontend.api.openai.requests import ChatBody
from pipeline.frontend.http.unknown_fields import NOT_IMPLEMENTED
from tests.support.server import CHAT, COMPLETIONS, HI, strict_json

GOOD = {CHAT: {"messages": HI, "max_tokens": 2}, COMPLETIONS: {"prompt": "Hi", "max_tokens": 2}}

BAD_VALUES = {
    "temperature": [-0.1, 2.1, "hot", True],
    "top_p": [-1e-9, 1.01],
    "min_p": [-1, 2],
    "top_k": [-2, 1.5],
    "n": [0, 257],
    "seed": ["1", 0.5],
    "max_tokens": [0, -1, 8192, 10**30],
    "max_completion_tokens": [0, 8192],
    "min_tokens": [-1, 3, 10**30],
    "repetition_penalty": [0, -1, 1e300],
    "presence_penalty": [-2.1, 2.1],
    "frequency_penalty": [-2.1, 2.1],
    "logit_bias": [{"49152": 1}, {"-1": 1}, {"abc": 1}, {"²": 1}, {"9" * 5000: 1}, {"5": 101}, [1]],
    "stop": ["", 5, ["x"] * 257, "x" * 1025],
    "stop_token_ids": [[49152], [-1], [10**30], 2],
    "ignore_eos": ["yes"],
    "stream_options": [True],
    "model": [7],
    "timeout": [0, -1, "soon", 1e300],
    "logprobs": [21, -1, "yes", True],  # the last because the fake device has no logits
    "top_logprobs": [21, 2],
    "tools": [
        [{"type": "custom"}],
        [{"function": {"name": "a b"}}],
        [{"function": {"name": "f"}}] * 2,
    ],
    "tool_choice": ["required", "always", {"type": "function", "function": {"name": "f"}}],
    "response_format": [{"type": "json_schema"}, "json"],
    "regex": ["(", 5],
    "guided_choice": [[], "a"],
    "guided_json": ["{", {"type": "strin"}],
    "grammar": ["root ::= undefined", "start: start"],
}


def refusal(server, path, body, status=400):
    actual, raw = server.request("POST", path, body)
    assert actual == status, raw
    error = strict_json(raw)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    assert len(error["message"]) < 500
    return error


@pytest.mark.parametrize("field", BAD_VALUES)
def test_a_bad_value_is_a_400_that_names_its_field_before_any_stream(fake, field):
    for path, good in GOOD.items():
        for value in BAD_VALUES[field]:
            error = refusal(fake, path, good | {"stream": True, field: value})
            assert error["param"] == field
            assert f"`{field}`" in error["message"]


def test_known_options_that_are_not_implemented_are_refused(fake):
    for field in NOT_IMPLEMENTED.keys() - ChatBody.__struct_fields__:
        assert refusal(fake, CHAT, GOOD[CHAT] | {field: 99})["param"] == field


@pytest.mark.parametrize(
    "prompt", [None, "", [], [[]], [""], [49152], [-1], [2**70], [[5], [-1]], ["a", 5], 5], ids=str
)
def test_a_bad_prompt(fake, prompt):
    assert refusal(fake, COMPLETIONS, {"prompt": prompt, "stream": True})["param"] == "prompt"


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        (None, "messages"),
        ([], "messages"),
        (["Hi"], "messages[0]"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([{"role": "user<|im_end|>", "content": "Hi"}], "messages[0].role"),
        ([*HI, {"role": "user"}], "messages[1].content"),
        ([{"role": "user", "content": 5}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "text"}]}], "messages[0].content[0]"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "messages[0].content[0]"),
    ],
)
def test_bad_messages(fake, messages, field):
    assert refusal(fake, CHAT, {"messages": messages})["param"] == field


def test_tool_arguments_nested_without_end_are_a_400(fake):
    call = {"function": {"name": "f", "arguments": "[" * 100_000}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    assert "nested too deeply" in refusal(fake, CHAT, body)["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "Hi", "temperature": 1e999}', "`temperature`"),
        (b"[]", "Expected `object`"),
        (b"{}", "`prompt`"),
        (b'{"prompt": "Hi", "x": ' + b"[" * 100_000, "nested too deeply: the limit is 128"),
    ],
    ids=lambda value: str(value)[:45],
)
def test_a_bad_body(fake, body, cause):
    assert cause in refusal(fake, COMPLETIONS, body)["message"]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (COMPLETIONS, {"prompt": ["a"] * 129, "n": 2}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "n": 2, "stop": ["x" * 1024] * 256}, "stop"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 16384}]},
            "messages",
        ),
    ],
)
def test_limits_on_products_and_totals(fake, path, body, field):
    assert refusal(fake, path, body)["param"] == field


def test_too_many_logprobs(real):
    body = {"prompt": "a", "n": 8, "max_tokens": 8000, "logprobs": 20}
    assert refusal(real, COMPLETIONS, body)["param"] == "logprobs"


def test_a_gzip_body_must_be_whole(fake):
    whole = gzip.compress(json.dumps(GOOD[COMPLETIONS]).encode())
    for body, status in ((whole, 200), (whole[:-4], 400), (whole + whole, 400)):
        assert fake.exchange("POST", COMPLETIONS, body, Content_Encoding="gzip")[0] == status


def test_a_body_over_the_limit(fake):
    many = {"chat_template_kwargs": dict.fromkeys(map(str, range(300_000)), 0)}
    assert "120000 keys" in refusal(fake, CHAT, GOOD[CHAT] | many, 413)["message"]
    assert "1100000 values" in refusal(fake, COMPLETIONS, {"prompt": [1] * 2**21}, 413)["message"]
    assert "250000 lists" in refusal(fake, COMPLETIONS, {"prompt": [[]] * 300_000}, 413)["message"]
    assert "8 MiB" in refusal(fake, COMPLETIONS, {"prompt": "x" * 9_000_000}, 413)["message"]


@pytest.mark.parametrize(
    "prompt", ["hello " * 9000, "hello " * 900_000, [5] * 8192, ["ok", " a" * 8192]], ids=len
)
def test_an_overflow_is_a_400_that_clients_recognise(fake, prompt):
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is") as e:
        fake.client.completions.create(model=fake.name, prompt=prompt, stream=True)
    assert (e.value.code, e.value.param) == ("context_length_exceeded", "prompt")


def test_a_prompt_that_just_fits_gets_its_one_token(fake):
    assert fake.post(COMPLETIONS, prompt=[5] * 8191)["usage"]["total_tokens"] == 8192


def test_wrong_models_routes_and_methods(fake):
    assert refusal(fake, CHAT, GOOD[CHAT] | {"model": "gpt-4"}, 404)["code"] == "model_not_found"
    assert "/v1/nothing" in refusal(fake, "/v1/nothing", {}, 404)["message"]
    assert "Method Not Allowed" in refusal(fake, "/v1/models", {}, 405)["message"]


edges = st.sampled_from([0, 1, -1, 2, 100, 49151, 2**31, 2**64, 1e-45, 1e-5, 0.01, 0.999999, 1e308])
values = st.recursive(
    edges | st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("05x"), inner),
    max_leaves=3,
)
fields = st.sampled_from([f for f in (*ChatBody.__struct_fields__, "prompt") if "max_" not in f])


@pytest.mark.slow
@given(
    path=st.sampled_from(list(GOOD)), changes=st.dictionaries(fields, edges | values, max_size=2)
)
def test_no_body_breaks_the_real_server(real, path, changes):
    status, raw = real.request("POST", path, json.dumps(GOOD[path] | changes).encode())
    assert status in (200, 400, 404), raw
    assert (b'"error"' in raw) == (status != 200)
    assert "Traceback" not in real.log
