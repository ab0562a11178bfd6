"""Structured output and tools."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.server import CHAT, COMPLETIONS, HI, eventually, strict_json
from tests.support.text.chat_formats import CLOCK, TOOLS

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 999},
        "height": {"type": "number", "minimum": 0, "maximum": 300, "multipleOf": 0.01},
    },
    "required": ["name", "age", "height"],
}


def user(content):
    return [{"role": "user", "content": content}]


def formatted(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def both_ways(server, **body):
    """Returns the reasoning, text, calls and finish reason, which a stream must give too."""
    whole = server.post(CHAT, **body)
    [choice], message = whole["choices"], whole["choices"][0]["message"]
    reasoning = message.pop("reasoning", "")
    assert message.pop("reasoning_content", "") == reasoning
    ChatCompletion.model_validate_json(json.dumps(whole), strict=True, extra="forbid")
    calls = [call["function"] for call in message.get("tool_calls", [])]

    thought, text, streamed, ids = "", "", [], set()
    for chunk in (chunks := server.chunks(CHAT, **body)):
        delta = chunk["choices"][0]["delta"]
        thought += (piece := delta.pop("reasoning", ""))
        assert delta.pop("reasoning_content", "") == piece
        ChatCompletionChunk.model_validate_json(json.dumps(chunk), strict=True, extra="forbid")
        text += delta.get("content", "")
        for call in delta.get("tool_calls", []):
            if call["index"] == len(streamed):
                assert call["type"] == "function"
                ids.add(call["id"])
                streamed.append(call["function"])
            else:
                assert (call.keys(), call["function"].keys()) == (
                    {"index", "function"},
                    {"arguments"},
                )
                streamed[call["index"]]["arguments"] += call["function"]["arguments"]
    assert (thought, text, streamed, len(ids)) == (
        reasoning,
        message["content"] or "",
        calls,
        len(calls),
    )
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    return (
        reasoning,
        message["content"],
        [tuple(call.values()) for call in calls],
        choice["finish_reason"],
    )


@pytest.mark.slow
def test_the_small_model_reaches_the_end_of_valid_output(real):
    cases = [(prompt, PERSON) for prompt in ("Hi", "Invent a person.", "Who is Ada Lovelace?")]
    cases += [
        ("Is the sky blue?", {"properties": {"yes": {"type": "boolean"}}, "required": ["yes"]})
    ]
    cases += [("Pick some.", {"type": "array", "items": {"enum": [1, "b"]}, "maxItems": 3})]

    def ask(case):
        return real.post(CHAT, messages=user(case[0]), max_tokens=120, **formatted(case[1]))

    with ThreadPoolExecutor() as pool:
        for (_, schema), reply in zip(cases, pool.map(ask, cases), strict=True):
            assert reply["choices"][0]["finish_reason"] == "stop"
            jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), schema)
    assert isinstance(
        json.loads(real.text(messages=HI, response_format={"type": "json_object"})), dict
    )


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]"}, r"[0-9]{3}/[a-c]"),
        ({"guided_choice": ["yes", "yes!", 'n"ö\n']}, 'yes!?|n"ö\n'),
        ({"grammar": 'root ::= "a" [0-9]{2} | "b"'}, r"a\d\d|b"),
        ({"structured_outputs": {"grammar": 'start: "<" ("x" | "y") ">"'}}, "<[xy]>"),
        ({"guided_json": '{"const": " a"}'}, '" a"'),
        ({"structured_outputs": {"choice": [" a"]}}, " a"),
        ({"guided_json": {"const": "<|im_end|>"}, "max_tokens": 20}, r'"<\|im_end\|>"'),
        ({"guided_choice": ["a<filename>"]}, "a<filename>"),
    ],
)
def test_every_kind_of_constraint_on_every_kind_of_prompt(real, fields, pattern):
    for prompt in (
        {"messages": HI},
        {"prompt": "Hi"},
        {"prompt": [5, 6], "temperature": 1, "seed": 1},
    ):
        text, reason = real.both_ways(**prompt, **fields)
        assert (bool(re.fullmatch(pattern, text)), reason) == (True, "stop")


def test_a_number_may_have_any_length_and_one_that_never_ends_is_cut_short(real, hf_tokenizer):
    [seven] = hf_tokenizer.encode("7")
    body = {"prompt": "Hi", "json_schema": {"type": "number"}, "logit_bias": {str(seven): 100}}
    assert real.both_ways(**body, max_tokens=30) == ("7" * 30, "length")


def test_characters_are_whole_and_the_model_cannot_end_a_constraint_early(real):
    body = {"messages": HI, **formatted({"const": "ď你好🌶"})}
    assert real.both_ways(**body, logit_bias={"2": 100}) == ('"ď你好🌶"', "stop")
    assert real.both_ways(**body, max_tokens=4) == ('"ď\ufffd', "length")


def test_the_clients_stops_apply_beside_a_grammar(real, hf_tokenizer):
    body = {"prompt": "Hi", "regex": "111X222"}
    assert real.both_ways(**body, stop="X") == ("111", "stop")
    assert real.both_ways(**body, stop_token_ids=hf_tokenizer.encode("X")) == ("111", "stop")
    control = hf_tokenizer.convert_tokens_to_ids("<|im_start|>")
    strict = [{"type": "function", "function": CLOCK | {"strict": True}}]
    fields = {"stop_token_ids": [control], "logit_bias": {str(control): 100}}
    reply = real.post(CHAT, messages=HI, tools=strict, max_tokens=5, **fields)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "stop",
        1,
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"ignore_eos": True, "regex": "a"}, "ignore_eos"),
        ({"min_tokens": 1, "tools": TOOLS, "tool_choice": "required"}, "min_tokens"),
        ({"regex": "a", "guided_choice": ["a"]}, "regex"),
        (
            {
                "regex": "a",
                "messages": [*HI, {"role": "assistant", "content": "b"}],
                "continue_final_message": True,
            },
            "regex",
        ),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": {}}}}]},
            "tools",
        ),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_what_cannot_go_together_is_refused(fake, fields, param):
    status, raw = fake.request("POST", CHAT, {"messages": HI, "stream": True} | fields)
    assert (status, strict_json(raw)["error"]["param"]) == (400, param)


@pytest.mark.slow
def test_a_slow_grammar_skips_steps_and_delays_no_other_request(fake):
    slow = 'start: x "\\u0001"\nx: x x | x x x | /[a-zA-Z ,.]/'
    fake.assert_becomes_idle()
    with fake.open_socket(COMPLETIONS, prompt="a", grammar=slow, n=8, max_tokens=4000):
        eventually(lambda: fake.load("engine", "running") == 8)
        before = fake.load("engine", "computed_tokens")
        assert fake.text(prompt="a", max_tokens=400)
    fake.assert_becomes_idle()
    assert fake.load("engine", "computed_tokens") - before < 400 * 3  # in step, it would be 400 * 9


def test_a_model_that_knows_no_tools_calls_them_when_it_must(real):
    body = {"messages": user("What is the weather in Paris?"), "tools": TOOLS, "max_tokens": 100}
    paris = ("get_weather", '{"city": "Paris"}')
    assert both_ways(real, **body, tool_choice="required") == ("", None, [paris], "tool_calls")
    assert both_ways(real, **body, tool_choice={"function": CLOCK})[2] == [("now", "{}")]


@pytest.mark.slow
def test_a_forced_call_that_is_cut_off_leaks_no_markup(fake):
    body = {"messages": HI, "tools": TOOLS, "tool_choice": {"function": CLOCK}}
    tokens = fake.post(CHAT, **body)["usage"]["completion_tokens"]
    for limit in range(1, tokens + 1):
        _, text, calls, reason = both_ways(fake, **body, max_tokens=limit)
        assert not text
        assert calls in ([], [("now", "")], [("now", "{")], [("now", "{}")])
        assert reason == ("length" if limit < tokens else "tool_calls")


PARIS = ("get_weather", '{"city": "Paris"}')


@pytest.mark.parametrize(
    ("prompt", "fields", "expected"),
    [
        ("Hi", {}, ("A greeting.", "Hello there!", [], "stop")),
        ("Hi", {"stop": ["gree", "there"]}, ("A greeting.", "Hello ", [], "stop")),
        ("Hi", {"reasoning_effort": "none"}, ("", "Hello there!", [], "stop")),
        (
            "Hi",
            {"chat_template_kwargs": {"enable_thinking": False}},
            ("", "Hello there!", [], "stop"),
        ),
        ("Weather in Paris?", {"tools": TOOLS}, ("I need the tool.", None, [PARIS], "tool_calls")),
        (
            "Weather in Paris?",
            {"tools": TOOLS, "tool_choice": "required"},
            ("I need the tool.", None, [PARIS], "tool_calls"),
        ),
        (
            "Weather and the time",
            {"tools": TOOLS},
            ("", "Both, then.", [PARIS, ("now", "{}")], "tool_calls"),
        ),
        (
            "Weather and the time",
            {"tools": TOOLS, "parallel_tool_calls": False},
            ("", "Both, then.", [PARIS], "tool_calls"),
        ),
        (
            "A city in JSON",
            {"response_format": {"type": "json_object"}},
            ("Easy.", '{"city": "Paris"}', [], "stop"),
        ),
    ],
)
def test_reasoning_and_calls(agent, prompt, fields, expected):
    assert both_ways(agent, messages=user(prompt), **fields) == expected


def test_with_no_choice_of_tool_the_model_sees_none(agent):
    plain, none, auto = (
        agent.post("/tokenize", messages=HI, **fields)["tokens"]
        for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS})
    )
    assert plain == none != auto
    assert agent.text(prompt="Hi", max_tokens=30).startswith("<think>")  # a completion is raw
    assert agent.post(COMPLETIONS, prompt="Hi")["system_fingerprint"].startswith("fp_")
