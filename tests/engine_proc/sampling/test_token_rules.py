"""The bans and biases in generation_config.json, against transformers' generate."""

import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.checkpoint.generation import read_generation_config
from pipeline.engine_proc.sampling.sampler import adjust, next_token
from pipeline.engine_proc.scheduling.request import Request
from pipeline.messages.requests import SamplingParams, TokenRules
from tests.support.engine.harness import BEST, cpu_driver, next_input, static_limits
from tests.support.families import write_family
from tests.support.oracle import load_oracle, oracle_greedy

VOCAB, END = 6, 5
token_ids = st.integers(0, VOCAB - 1)
sequences = st.lists(token_ids, min_size=1, max_size=3)


def rules_of(folder, config, vocab_size, end_tokens=()):
    """Returns a config's TokenRules as the engine receives them."""
    (folder / "generation_config.json").write_text(json.dumps(config))
    _, rules = read_generation_config(folder, vocab_size, frozenset(end_tokens))
    return msgspec.msgpack.decode(msgspec.msgpack.encode(rules), type=TokenRules | None)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("llama"), "llama")
    return folder, load_oracle(folder)


@settings(max_examples=100)
@given(
    config=st.fixed_dictionaries(
        {},
        optional={
            "suppress_tokens": st.lists(st.integers(-1, VOCAB), min_size=1, max_size=2),
            "begin_suppress_tokens": st.lists(st.integers(-1, VOCAB), min_size=1, max_size=2),
            "bad_words_ids": st.lists(sequences.filter([END].__ne__), min_size=1).map(
                lambda words: [*words, [END]]
            ),
            "sequence_bias": st.lists(st.tuples(sequences, st.floats(-9, 9)), min_size=1),
            "no_repeat_ngram_size": st.integers(0, 4),
            "repetition_penalty": st.just(1.5),
        },
    ),
    prompt=st.lists(token_ids, min_size=1, max_size=20),
    output=st.lists(token_ids, max_size=3),
)
def test_any_rules_give_the_logits_of_transformers(llama, tmp_path_factory, config, prompt, output):
    rules = rules_of(tmp_path_factory.getbasetemp(), config, VOCAB, [END])
    penalty = config.get("repetition_penalty", 1)
    request = Request(
        "a", prompt, SamplingParams(max_tokens=9, rules=rules, repetition_penalty=penalty)
    )
    request.tokens.extend(output)
    logits = np.linspace(-3, 3, VOCAB, dtype=np.float32)

    reference = hf.GenerationConfig(**json.loads(json.dumps(config)))
    reference._eos_token_tensor = torch.tensor([END])
    processors = llama[1]._get_logits_processor(reference, len(prompt), device="cpu")
    [expected] = processors(torch.tensor([prompt + output]), torch.tensor(logits[None]))
    adjust(logits, next_input(request))
    assert np.where(logits < -5e4, -np.inf, logits) == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("variant", "limits"),
    [
        (BEST, {"draft_rows": 4}),
        (None, {"max_steps_in_flight": 2}),
        (None, static_limits(draft_rows=4)),
    ],
    ids=["native, with drafts", "torch, overlapped", "static, with drafts"],
)
def test_every_back_end_generates_what_transformers_does(llama, tmp_path, variant, limits):
    (folder, oracle), prompt = llama, [5, 6, 7, 8] * 6
    # The bias leaves few tokens, so that they repeat. Each further rule breaks the reply so far.
    config = {"sequence_bias": [[[token], 30.0] for token in range(5, 11)]}
    replies = [oracle_greedy(oracle, prompt, 40, **config)]
    for key, make in {
        "suppress_tokens": lambda reply: [reply[3]],
        "begin_suppress_tokens": lambda reply: [reply[0]],
        "bad_words_ids": lambda reply: [reply[4:6]],
        "no_repeat_ngram_size": lambda _: 7,
    }.items():
        config[key] = make(replies[-1])
        replies.append(oracle_greedy(oracle, prompt, 40, **config))
        assert replies[-1] != replies[-2]
    driver, rules = cpu_driver(folder, variant, **limits), rules_of(tmp_path, config, 1003)
    assert driver.run("a", prompt, 40, rules=rules) == replies[-1]
    assert driver.run("resumed", prompt, 40, rules=rules, output=replies[-1][:9]) == replies[-1][9:]
    if "draft_rows" in limits:
        assert driver.engine.stats()["accepted_draft_tokens"]


@pytest.mark.parametrize(("allowed", "expected"), [(0b0111, 0), (0b0110, 2), (0b0010, 1)])
@pytest.mark.parametrize("temperature", [0, 2])
def test_a_grammar_gets_a_banned_token_only_if_it_allows_no_other(allowed, expected, temperature):
    rules = TokenRules(banned=((1,), (2,)))
    request = Request("a", [0], SamplingParams(max_tokens=9, rules=rules, temperature=temperature))
    request.matcher = SimpleNamespace(allowed=lambda _: bytes([allowed]))
    assert next_token(np.array([-50, 0, 50, 60], np.float32), next_input(request)) == expected
