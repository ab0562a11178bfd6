"""Each part of a chat reaches the prompt, whatever the template's quirks."""

import json
from functools import cache
from random import Random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from pipeline.errors import RequestError
from pipeline.messages.tokenize import Chat, Tool
from pipeline.tokenizer_proc.prompts import PromptBuilder
from tests.support.text.chats import RandomChat
from tests.support.text.quirks import OPEN_TURN, QUIRKS, template
from tests.support.text.tokenizer import load_model

TOOLS = [Tool("weather", "The forecast.", '{"type": "object", "properties": {}}')]


@pytest.fixture(scope="module")
def render(sentencepiece):
    load = cache(lambda source: PromptBuilder(load_model(sentencepiece, source)))
    return lambda source, chat: load(source).render(chat, limit=8192)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *ids, arguments="{}"):
    calls = [{"id": id, "function": {"name": f"f_{id}", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if ids else {})


def result(id, text):
    return {"role": "tool", "content": text, "tool_call_id": id}


def as_transformers_renders(source, chat):
    messages = json.loads(json.dumps(chat.messages).replace('"developer"', '"system"'))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        text = call["function"]["arguments"]
        call["function"]["arguments"] = json.loads(text) if text[-1] in '}]"' else text
    tools = [
        {"name": tool.name, "description": tool.description}
        | {"parameters": json.loads(tool.parameters)}
        for tool in chat.tools
    ]
    tools = [{"type": "function", "function": each} for each in tools] or None
    [prompt], _ = render_jinja_template(
        [messages], tools, chat_template=source, add_generation_prompt=True
    )
    return prompt


@pytest.mark.parametrize("quirk", QUIRKS)
def test_each_part_of_a_chat_is_in_the_prompt_once_and_in_order(render, quirk):
    source = template(**QUIRKS[quirk])
    for seed in range(60):
        generated = RandomChat(Random(seed))
        generated.check(render(source, generated.chat()), OPEN_TURN, "in a last user turn" in quirk)


def test_a_chat_that_needs_no_rewrite_equals_transformers(render):
    compared = 0
    for seed in range(100):
        generated = RandomChat(Random(seed))
        results = [each["tool_call_id"] for each in generated.messages if each["role"] == "tool"]
        if results == [call["id"] for m in generated.messages for call in m.get("tool_calls", ())]:
            expected = as_transformers_renders(template(), generated.chat())
            assert render(template(), generated.chat()) == expected
            compared += 1
    assert compared > 40


@pytest.mark.parametrize(
    "quirk", sorted(QUIRKS.keys() - {"refuses any system message", "takes content only as parts"})
)
def test_a_plain_chat_equals_transformers(render, quirk):
    chat = Chat([{"role": "system", "content": "S"}, user("A"), assistant("B"), user("C")])
    source = template(**QUIRKS[quirk])
    assert render(source, chat) == as_transformers_renders(source, chat)


@pytest.mark.parametrize(
    ("quirk", "messages", "expected"),
    [
        (
            "writes text after calls",
            [assistant("Checking.", "a"), result("a", "Snow")],
            "<t>assistant\nChecking.\n<tool_call>f_a {}</tool_call></t><t>tool\nSnow</t>",
        ),
        (
            "writes one bare call a turn",
            [assistant("Both.", "a", "b"), result("b", "B"), result("a", "A")],
            "<t>assistant\nBoth.</t><t>assistant\nf_a {}</t><t>tool\nA</t>"
            "<t>assistant\nf_b {}</t><t>tool\nB</t>",
        ),
        (
            "no quirk",
            [assistant("", "a", "b"), result("b", "B")],
            "<t>assistant\n<tool_call>f_a {}</tool_call><tool_call>f_b {}</tool_call></t>"
            "<t>tool\n(no result)</t><t>tool\nB</t>",
        ),
        (
            "needs arguments that are an object",
            [assistant("", "a", arguments='{"text": "say "x" now'), result("a", "Bad JSON")],
            '<t>assistant\n<tool_call>f_a INVALID_JSON={"text": "say "x" now</tool_call></t>'
            "<t>tool\nBad JSON</t>",
        ),
        (
            "alternates apart from calls",
            [assistant("", "a"), result("a", "A"), user("B"), {"role": "system", "content": "C"}],
            "<t>assistant\n<tool_call>f_a {}</tool_call></t><t>tool\nA</t>"
            "<t>assistant\n</t><t>user\nB\n\nC</t>",
        ),
        (
            "writes results inside the turn of their calls",
            [result("gone", "A")],
            "<t>user\n<tool_response>\nA\n</tool_response></t>",
        ),
    ],
)
def test_how_a_chat_is_rewritten(render, quirk, messages, expected):
    prompt = render(template(**QUIRKS[quirk]), Chat([user("Hi"), *messages]))
    assert prompt == f"<t>user\nHi</t>{expected}{OPEN_TURN}"


def test_results_without_ids_answer_the_calls_in_order(render):
    turn = assistant("", "a", "b")
    for call in turn["tool_calls"]:
        del call["id"]
    chat = Chat([user("Hi"), turn, *({"role": "tool", "content": each} for each in "AB")])
    source = template(call="<tool_call>{{ f.name }} {{ call.id }}", close="{{ m.tool_call_id }};")
    words = render(source, chat).replace(";", " ").split()
    ids = [word for word in words if word.startswith("call_")]
    assert len(set(ids)) == 2
    assert [f"A{ids[0]}", f"B{ids[1]}"] == [word for word in words if word[0] in "AB"]


def test_tools_come_once_when_the_user_repeats_a_message(render):
    source = template(**QUIRKS["shows tools before each message that equals the last user's"])
    prompt = render(source, Chat([user("Go"), assistant("Done"), user("Go")], TOOLS))
    assert prompt.count("The forecast.") == 1


def test_adjacent_assistant_messages_are_not_run_together(render):
    continues = "{% if not m.role == 'assistant' == (loop.previtem or {}).role %}"
    source = template(open=continues + "<t>{{ m.role }}\n{% endif %}", close="")
    assert "One\n\nTwo" in render(source, Chat([user("Hi"), assistant("One"), assistant("Two")]))


def test_reasoning_reaches_a_template_that_takes_it_only_as_a_part(render):
    parts = """{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{ '[THINK]' ~ part.thinking ~ '[/THINK]' if part.thinking else part.text }}
{%- endfor %}{% endif %}"""
    turn = assistant("Wait.", "a") | {"reasoning_content": "Hm."}
    prompt = render(template(text=parts), Chat([user("Hi"), turn, result("a", "A")]))
    assert "[THINK]Hm.[/THINK]Wait.<tool_call>" in prompt


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_continued_message_comes_last_and_loses_nothing(render, quirk):
    system = {"role": "system", "content": "Be brief."}
    chat = Chat([system, user("Hi"), assistant("It is"), assistant("a")], ending="continue")
    prompt = render(template(**QUIRKS[quirk]), chat)
    assert [prompt.count(text) for text in ("Be brief.", "Hi", "It is")] == [1, 1, 1]
    assert prompt.endswith("\na")


def test_a_template_that_refuses_every_probe_gets_the_chat_as_it_is(render):
    source = template(checks="{{ needed.value }}")
    chat = Chat([{"role": "system", "content": "S"}, user("A")], variables='{"needed": {}}')
    assert render(source, chat) == f"<t>system\nS</t><t>user\nA</t>{OPEN_TURN}"


def test_a_message_with_calls_cannot_be_continued(render):
    with pytest.raises(RequestError, match="cannot be continued"):
        render(template(), Chat([user("Hi"), assistant("So", "a")], ending="continue"))
