"""Sampling and logprobs on the GPU, against the host's."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.engine_proc.sampling.grammar import GrammarError
from pipeline.engine_proc.sampling.logits import Logits
from pipeline.engine_proc.sampling.sampler import next_token
from pipeline.engine_proc.scheduling.request import Request, Result
from pipeline.messages.requests import SamplingParams
from tests.support.engine.cuda import ON_GPU, sampled
from tests.support.engine.harness import next_input


def request(tokens=(0,), prompt_length=1, named_ids=(), **sampling):
    sampling = {"logprobs": 0 if named_ids else None} | sampling
    made = Request("a", list(tokens[:prompt_length]), SamplingParams(max_tokens=99, **sampling))
    made.tokens.extend(tokens[prompt_length:])
    made.ids_to_score = named_ids
    return made


def varied_logits(rng, count, size):
    """Half of the rows have many ties, as bfloat16 gives."""
    logits = rng.normal(0, rng.choice([0.1, 2, 6], (count, 1)), (count, size))
    logits[::2] = (logits[::2] * 4).round() / 4
    return logits.astype(np.float32)


@pytest.mark.parametrize("size", [3, 1003, 9001])
def test_filters_match_the_host_sampler(size):
    rng, count = np.random.default_rng(size), 1000 if ON_GPU else 40
    requests = [
        request(
            seed=int(rng.integers(2**63)),
            temperature=float(rng.choice([0, 0.01, 0.7, 1, 1, 2])),
            top_k=int(rng.choice([0, 0, 0, 2, 50, 1002, 2**40])),
            top_p=float(rng.choice([1e-9, 0.3, 0.95, 0.999, 1, 1, 1])),
            min_p=float(rng.choice([0, 0, 0, 0, 1e-50, 1e-6, 0.05, 1])),
        )
        for _ in range(count)
    ]
    logits = varied_logits(rng, count, size)
    expected = [
        next_token(row.copy(), next_input(each)) for row, each in zip(logits, requests, strict=True)
    ]
    assert [result.token for result in sampled(logits, requests)] == expected


def test_penalties_masks_and_logprobs_match_the_host_sampler():
    rng, requests = np.random.default_rng(0), []
    logits = varied_logits(rng, 48, 203)
    for row in logits:
        likely = row.argsort()[-9:].tolist()
        options = {
            "logit_bias": {likely[0]: 2.0, likely[-1]: -1.5},
            "repetition_penalty": 1.7,
            "presence_penalty": 0.6,
            "frequency_penalty": -0.4,
            "min_tokens": 9,
            "temperature": 0.5,
            "logprobs": int(rng.choice([0, 5, 20])),
            "named_ids": likely[: rng.integers(1, 4)],
            "grammar": "any",
        }
        options = {name: value for name, value in options.items() if rng.random() < 0.4}
        tokens, stops = rng.choice(likely, 8).tolist(), frozenset(likely[-2:])
        requests.append(request(tokens, int(rng.choice([3, 8])), stop_token_ids=stops, **options))
        if "grammar" in options:
            mask = rng.bytes(28)
            requests[-1].matcher = SimpleNamespace(allowed=lambda _, mask=mask: mask)
    for row, each, result in zip(logits, requests, sampled(logits, requests), strict=True):
        assert result.token == next_token(row.copy(), next_input(each))
        host, sampling = Logits(lambda row=row: row[None]), each.sampling
        if each.ids_to_score:
            expected = host.logprobs_for_ids(0, result.token, each.ids_to_score)
        elif sampling.logprobs is not None:
            expected = host.logprobs(0, result.token, sampling.logprobs)
        else:
            assert not result.logprobs
            continue
        [entry] = result.logprobs
        pairs = [[(each.token, each.logprob), *each.top] for each in (entry, expected)]
        np.testing.assert_allclose(*pairs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"logprobs": 2}])
def test_a_row_with_no_distribution_fails_alone(options):
    logits = [[1, math.nan, 2], [0, 99, -math.inf], [1, math.inf, 0], [-math.inf] * 3]
    results = sampled(logits, [request(**options) for _ in logits])
    assert results[1].token == 1
    assert [results[row] for row in (0, 2, 3)] == [Result(failure="not_finite")] * 3


def test_a_broken_grammar_or_an_id_past_the_vocabulary_fails_alone():
    def give_up(_):
        raise GrammarError("grammar")

    requests = [
        request(logit_bias={3: 50.0}),
        request(),
        request(named_ids=[9]),
        request(grammar="a"),
    ]
    requests[-1].matcher = SimpleNamespace(allowed=give_up)
    failures = [Result(failure=cause) for cause in ("error", "error", "grammar")]
    assert sampled([[0, 1, 0]] * 4, requests) == [failures[0], Result(1), *failures[1:]]
