"""A request with much work does it in slices, and other streams go first."""

from itertools import count
from types import SimpleNamespace

import msgspec
import pytest

from pipeline.detok_proc import detokenizer
from pipeline.detok_proc.detokenizer import SLICE_ECHO, Detokenizer
from pipeline.messages.outputs import NewSequence, Output, StepOutput, TokenLogprobs
from pipeline.messages.requests import Echo, TextOptions
from pipeline.storage.in_flight import InFlightRecord
from pipeline.text.chat_format import ChatFormat
from pipeline.text.vocabulary import Vocabulary

LONG = 256
VOCABULARY = Vocabulary([*(bytes([n]) for n in range(256)), b"-" * 80], False, {})
IDS = [f"f/{n}" for n in range(64)]


@pytest.fixture
def stage(monkeypatch):
    """A detokenizer whose clock advances a millisecond at each reading."""
    clock = count(0, 0.001).__next__
    monkeypatch.setattr(detokenizer, "time", SimpleNamespace(thread_time=clock, perf_counter=clock))
    return Detokenizer("d", "e", VOCABULARY, ChatFormat(), InFlightRecord())


def step(options, outputs, replayed=()):
    """Returns a step that opens a heavy request's choices, and then one other request."""
    heavy, plain = (msgspec.Raw(msgspec.msgpack.encode(each)) for each in (options, TextOptions()))
    opened = [
        *(NewSequence(id, heavy, list(replayed)) for id in IDS),
        NewSequence("f/other", plain),
    ]
    return StepOutput("e", opened, [*outputs, Output("f/other", ord("x"))])


def slices(stage, *steps):
    sent = [stage.handle(each) for each in steps]
    while stage.busy:
        sent.append(stage.work())
    return [[delta for _, message in each for delta in message.deltas] for each in sent]


def texts(sent):
    by_id = {}
    for delta in (delta for deltas in sent for delta in deltas):
        by_id[delta.id] = by_id.get(delta.id, "") + "".join(part.text for part in delta.parts)
    return by_id


def test_echoes_are_made_once_and_sent_a_few_at_a_time(stage):
    options = TextOptions(echo=Echo([LONG] * 7000, None, False))
    sent = slices(stage, step(options, [Output(id, ord("a"), "length") for id in IDS]))
    assert texts(sent[:1]) == {"f/other": "x"}
    assert texts(sent[1:]) == dict.fromkeys(IDS, "-" * 560_000 + "a")
    assert max(sum(map(len, texts([each]).values())) for each in sent) < 2 * SLICE_ECHO
    assert len({id(delta.parts[0].text) for each in sent[1:] for delta in each}) == 1


def test_every_choice_gets_the_prompt_logprobs_and_then_its_output_logprobs(stage):
    options = TextOptions(echo=Echo([ord("p")] * 600, None, True))
    prompt = [TokenLogprobs(ord("p"), -1.0, [])] * 599
    outputs = [
        Output(id, 97, "length", logprobs=[*prompt, TokenLogprobs(97, -n, [])])
        for n, id in enumerate(IDS)
    ]
    abort = StepOutput("e", [], [Output(IDS[0], None, "abort")])
    sent = slices(stage, step(options, outputs), abort)
    logprobs = {delta.id: delta.logprobs for each in sent for delta in each}
    for n, id in list(enumerate(IDS))[1:]:
        assert [each.offset for each in logprobs[id]] == list(range(601))
        assert [each.logprob for each in logprobs[id]] == [None, *[-1.0] * 599, -n]


def test_a_long_replay_lets_others_go_first_and_keeps_its_order(stage):
    first = step(TextOptions(stop=["abc"]), [Output(id, ord("b")) for id in IDS], b"z" * 600 + b"a")
    later = [Output(id, token) for id in [*IDS[1:], "f/other"] for token in b"dabce"]
    sent = slices(stage, first, StepOutput("e", [], [Output(IDS[0], None, "abort"), *later]))
    assert texts(sent[:2]) == {"f/other": "xdabce"}
    assert texts(sent[2:]) == dict.fromkeys(IDS[1:], "abd")
    assert stage.stats() == {"streams": 1}


def test_a_request_whose_tokens_are_slow_gets_one_slice_of_a_step(stage):
    sent = slices(stage, step(TextOptions(stop=["!"]), [Output(id, ord("a")) for id in IDS]))
    assert "f/other" in texts(sent[:1])
    assert len(sent[0]) < 25
    assert texts(sent) == dict.fromkeys(IDS, "a") | {"f/other": "x"}
