"""Masks beside a client's stop ids, and after a thinking budget has closed the reasoning."""

import pytest
from msgspec import structs

from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.protocol import Check, Mask, Open
from pipeline.grammars.worker import Worker
from pipeline.messages.tokenize import Chat, Constraint, Tool
from tests.support.text.tokenizer import load_model

CONTROL, END = 1, 2  # <|im_start|> and <|im_end|>
STRICT = Chat([], [Tool("f", "", '{"properties": {"a": {"type": "string"}}}', strict=True)])
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "'
YES = Constraint("choice", '["yes"]', "field")


class MaskHarness:
    def __init__(self, model):
        self.chat_format, compiler = model.chat_format, GrammarCompiler(model)
        self.worker, self.tokenizer = Worker(compiler), compiler.tokenizer()

    def encode(self, text):
        parts = self.chat_format.split(text)
        pieces = [[p] if isinstance(p, int) else self.tokenizer.tokenize_str(p) for p in parts]
        return [id for piece in pieces for id in piece]

    def after(self, output, constraint, chat, reasoning="open", stops=()):
        grammar = self.worker.answer(Check("", "", constraint, chat, reasoning)).grammar
        return self.worker.answer(Open("", "", grammar, frozenset([END, *stops]), output))


@pytest.fixture(scope="module", params=["tokens", "text"])
def masks(request, chat_formats):
    """With markers that are tokens, and with markers that are only text."""
    model = load_model(chat_formats["hermes"])
    if request.param == "text":
        model = load_model(chat_formats["generic"])
        chat_format = structs.replace(model.chat_format, thinking=("<think>", "</think>"))
        model = structs.replace(model, chat_format=chat_format)
    return MaskHarness(model)


@pytest.mark.parametrize(
    ("text", "constraint", "chat", "allowed"),
    [
        ("Hm", None, STRICT, {CONTROL}),
        ("Hm</think>\n\nWell", None, STRICT, {CONTROL, END}),
        (f"Hm</think>\n\n{CALL}b", None, STRICT, set()),
        ("Hm</think>\n\n", YES, None, set()),
        ("Hm</think>\n\nyes", YES, None, {CONTROL, END}),
    ],
    ids=["reasoning", "text", "arguments", "answer", "after the answer"],
)
def test_a_stop_id_is_allowed_in_free_text_and_at_the_end(masks, text, constraint, chat, allowed):
    mask = masks.after(masks.encode(text), constraint, chat, stops=[CONTROL])
    assert {id for id in (CONTROL, END) if mask.bits[0] >> id & 1} == allowed


@pytest.mark.parametrize("reasoning", ["open", "possible"])
def test_the_reasoning_can_be_closed_after_any_token(masks, reasoning):
    opening = masks.encode("<think>" * (reasoning == "possible"))
    thought = masks.encode("\nHm 🌶 </th")
    for count in range(len(thought) + 1):
        output = opening + thought[:count] + masks.encode("</think>")
        for constraint, chat, rest in ((YES, None, "\n\nyes"), (None, STRICT, f"\n\n{CALL}")):
            mask = masks.after(output + masks.encode(rest), constraint, chat, reasoning)
            assert isinstance(mask, Mask), mask


def test_a_call_cannot_begin_inside_the_reasoning(masks):
    assert not isinstance(masks.after(masks.encode(f"Hm {CALL}"), None, STRICT), Mask)
