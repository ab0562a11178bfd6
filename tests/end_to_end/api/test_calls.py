"""Calls that a model begins too early, leaves unfinished or gets slightly wrong, in each API."""

import pytest

from tests.end_to_end.api import test_anthropic, test_responses
from tests.support.text.chat_formats import TOOLS

CHAT = "/v1/chat/completions"


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("prompt", "arguments", "reason"),
    [
        ("Call too early", '{"city": "Paris"}', "tool_calls"),
        ("Call in Python", '{"at": 1.10, "utc": true}', "tool_calls"),
        ("Call halfway", '{"city": "Pa', "length"),
    ],
)
def test_chat_and_responses_give_the_arguments_and_say_if_they_are_whole(
    agent, prompt, arguments, reason
):
    [choice] = agent.post(CHAT, messages=user(prompt), tools=TOOLS)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["arguments"], choice["finish_reason"]) == (arguments, reason)
    chunks = [each["choices"][0] for each in agent.chunks(CHAT, messages=user(prompt), tools=TOOLS)]
    calls = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", ())]
    assert "".join(call["function"]["arguments"] for call in calls) == arguments
    assert chunks[-1]["finish_reason"] == reason
    response = test_responses.both_ways(agent, input=prompt, tools=test_responses.TOOLS)
    assert response["output"][-1]["arguments"] == arguments
    assert response["status"] == ("incomplete" if reason == "length" else "completed")


@pytest.mark.parametrize(
    ("prompt", "inputs", "reason"),
    [("Call too early", [{"city": "Paris"}], "tool_use"), ("Call halfway", [], "max_tokens")],
)
def test_messages_has_only_whole_calls(agent, prompt, inputs, reason):
    body = {"max_tokens": 2000, "tools": test_anthropic.TOOLS} | test_anthropic.THINKING
    reply = agent.post("/v1/messages", messages=user(prompt), **body)
    sent = [block["input"] for block in reply["content"] if block["type"] == "tool_use"]
    assert (sent, reply["stop_reason"]) == (inputs, reason)


def test_a_call_to_an_undeclared_tool_is_text(agent):
    [choice] = agent.post(CHAT, messages=user("Weather in Paris"), tools=TOOLS[1:])["choices"]
    assert "tool_calls" not in choice["message"]
    assert '"get_weather"' in choice["message"]["content"]
    assert choice["finish_reason"] == "length"


def test_a_chats_logprobs_add_up_to_its_content_and_leave_out_a_call(real):
    def spelled(choices):
        entries = [e for each in choices for e in (each["logprobs"] or {}).get("content", ())]
        return b"".join(bytes(entry["bytes"]) for entry in entries).decode()

    body = {"messages": user("Hi"), "logprobs": True, "max_tokens": 8}
    text = real.text(**body)
    stop = text[-5:]
    for options, expected in (
        ({"stop": stop}, text.partition(stop)[0]),
        ({"tools": TOOLS, "tool_choice": "required"}, ""),
    ):
        [whole] = real.post(CHAT, **body, **options)["choices"]
        chunks = [each["choices"][0] for each in real.chunks(CHAT, **body, **options)]
        assert (
            spelled([whole]) == spelled(chunks) == (whole["message"]["content"] or "") == expected
        )
