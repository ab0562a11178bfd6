"""Logprobs and echo on real weights, in the formats that clients read."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.checkpoints import write_tiny_llama
from tests.support.marks import slow
from tests.support.oracle import oracle_logprobs
from tests.support.server import CHAT, COMPLETIONS, HI

TEXT = "The capital of <|im_start|>Česko is"


@pytest.mark.parametrize("max_tokens", [0, slow(1), 3])
@pytest.mark.parametrize("as_ids", [False, slow(True)])
def test_echo_gives_every_prompt_logprob_even_when_cached(
    real, hf_tokenizer, hf_model, max_tokens, as_ids
):
    text = TEXT * 3
    ids = hf_tokenizer.encode(text)
    continuation = real.text(prompt=ids, max_tokens=max_tokens) if max_tokens else ""
    body = {
        "prompt": ids if as_ids else text,
        "echo": True,
        "logprobs": 1,
        "max_tokens": max_tokens,
    }
    reply = real.post(COMPLETIONS, **body)
    [choice] = reply["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == (text + continuation, "length")
    assert reply["usage"]["completion_tokens"] == max_tokens
    assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None

    expected = oracle_logprobs(hf_model, ids[:1], ids[1:])
    chosen = expected[range(len(ids) - 1), ids[1:]]
    assert logprobs["token_logprobs"][1 : len(ids)] == pytest.approx(chosen.tolist(), abs=1e-3)
    # lm-eval tells a greedy token by exact equality.
    pairs = list(zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True))[1:]
    greedy = (chosen == expected.amax(-1)).tolist() + [True] * max_tokens
    assert [logprob == max(top.values()) for logprob, top in pairs] == greedy
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:\\x") or choice["text"].startswith(token, offset)

    streamed = [chunk["choices"][0]["logprobs"] for chunk in real.chunks(COMPLETIONS, **body)]
    assert {key: [x for part in streamed for x in part[key]] for key in logprobs} == logprobs


def test_echo_without_logprobs(real):
    text, reason = real.both_ways(prompt=TEXT)
    assert real.both_ways(prompt=TEXT, echo=True) == (TEXT + text, reason)
    assert real.post(COMPLETIONS, prompt=TEXT, echo=True)["choices"][0]["logprobs"] is None


@pytest.mark.slow
def test_echo_leaves_out_the_bos_and_the_space_that_sentencepiece_adds(
    launch, sentencepiece, tmp_path
):
    server = launch(write_tiny_llama(tmp_path, sentencepiece)).ready()
    reply = server.post(COMPLETIONS, prompt="Hi Paris", echo=True, logprobs=0, max_tokens=0)
    [choice] = reply["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == (
        "Hi Paris",
        ["<s>", " H", "i", " Pa", "ris"],
    )
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 5]


def test_logprobs_come_before_any_filter_or_bias(real):
    def first(**options):
        reply = real.post(COMPLETIONS, prompt=TEXT, logprobs=5, max_tokens=1, **options)
        return list(reply["choices"][0]["logprobs"]["top_logprobs"][0].items())[:5]

    filtered = [{"temperature": 0.01, "top_p": 0.3}, {"top_k": 1}, {"logit_bias": {"230": 100}}]
    assert [first(**options) for options in filtered] == [first()] * 3


@pytest.mark.parametrize(
    "options", [{}, {"top_logprobs": 20}, {"logit_bias": {"230": 100}}], ids=str
)
def test_chat_logprobs_have_openais_format_whole_and_streamed(real, options):
    body = {"messages": HI, "logprobs": True, "max_tokens": 5} | options
    reply, chunks = real.post(CHAT, **body), real.chunks(CHAT, **body)
    for kind, each in ((ChatCompletion, reply), *((ChatCompletionChunk, c) for c in chunks)):
        kind.model_validate_json(json.dumps(each), strict=True, extra="forbid")
    [choice] = reply["choices"]
    entries = choice["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [options.get("top_logprobs", 0)] * 5
    text = bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace")
    assert text == choice["message"]["content"]
    parts = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    assert [entry for part in parts if part for entry in part["content"]] == entries
