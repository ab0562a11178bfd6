"""Sampling on the host and in the CPU's kernels, against transformers."""

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engine_proc.backends.cpu.build import supported_variants
from pipeline.engine_proc.backends.cpu.program import Program
from pipeline.engine_proc.sampling.rng import uniform
from pipeline.engine_proc.sampling.sampler import adjust, next_token
from pipeline.engine_proc.scheduling.request import Request
from pipeline.messages.requests import SamplingParams
from tests.support.engine.harness import next_input


def request(prompt=(0,), output=(), **sampling):
    made = Request("a", list(prompt), SamplingParams(max_tokens=99, **sampling))
    made.tokens.extend(output)
    return made


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture(scope="module", params=[None, *supported_variants()], ids=lambda v: v and v.name)
def sampler(request):
    """None for numpy's sampler, or the kernel of each CPU variant."""
    return request.param and Program(request.param, 1, 1).sample


@given(
    seed=st.integers(0, 2**64 - 1),
    spread=st.sampled_from([0.1, 2, 6]),
    temperature=st.sampled_from([0.01, 0.7, 1.0, 2.0]),
    top_k=st.sampled_from([0, 0, 2, 50, 1500, 1999]),
    top_p=st.sampled_from([1e-9, 0.3, 0.95, 0.99999, 1, 1]),
    min_p=st.sampled_from([0, 0, 1e-6, 0.05, 1]),
)
def test_a_sample_inverts_the_distribution_of_transformers(sampler, seed, spread, **options):
    logits = np.random.default_rng(seed).normal(0, spread, 2000).astype(np.float32)
    warped = torch.tensor(logits[None]).double()
    for warper in (
        hf.TemperatureLogitsWarper(options["temperature"]),
        hf.TopKLogitsWarper(options["top_k"] or 2000),
        hf.TopPLogitsWarper(options["top_p"]),
        hf.MinPLogitsWarper(options["min_p"]),
    ):
        warped = warper(None, warped)
    probabilities, order = warped[0].softmax(0).sort(descending=True, stable=True)
    for position in range(1, 12):
        rank = torch.searchsorted(probabilities.cumsum(0), uniform(seed, position), right=True)
        sampled = next_token(
            logits.copy(), next_input(request([0] * position, seed=seed, **options)), sampler
        )
        assert sampled == order[rank]


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_samples_follow_the_probabilities_with_ties_and_a_long_tail(sampler, vary):
    weights = floats(1, 0.5, 0.5, *[5e-5] * 20_000)
    counts = np.zeros(4)
    for n in range(1500):
        seed, length = (n, 1) if vary == "seed" else (0, n + 1)
        token = next_token(
            np.log(weights), next_input(request([0] * length, temperature=1, seed=seed)), sampler
        )
        counts[min(token, 3)] += 1
    assert counts / 1500 == pytest.approx([1 / 3, 1 / 6, 1 / 6, 1 / 3], abs=0.04)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "top_p": 1e-9},
        {"temperature": 2, "min_p": 1},
    ],
)
def test_each_filter_at_its_narrowest_keeps_the_best_token(sampler, options):
    sampled = {
        next_token(floats(1, 1.1, 1), next_input(request(seed=seed, **options)), sampler)
        for seed in range(30)
    }
    assert sampled == {1}


def test_the_repetition_penalty_equals_transformers():
    logits = floats(2, -2, 3, -3, 1)
    penalty = hf.RepetitionPenaltyLogitsProcessor(1.3)
    expected = penalty(torch.tensor([[0, 1, 1, 3]]), torch.tensor(logits[None]))
    adjust(logits, next_input(request([0, 1], [1, 3], repetition_penalty=1.3)))
    assert logits == pytest.approx(expected[0].numpy())


@pytest.mark.parametrize(
    ("output", "expected"), [([], [0, 0, 0, 4]), ([1, 1, 2], [0, -2.5, -1.5, 4])]
)
def test_the_other_penalties_count_only_output(output, expected):
    logits = floats(0, 0, 0, 0)
    options = {"presence_penalty": 0.5, "frequency_penalty": 1, "logit_bias": {3: 4}}
    adjust(logits, next_input(request([0, 0], output, **options)))
    assert logits.tolist() == expected


def test_min_tokens_holds_back_stop_tokens_whatever_their_bias():
    options = {"min_tokens": 2, "stop_token_ids": frozenset([1]), "logit_bias": {1: 100}}
    sampled = [
        next_token(floats(0, 0, 1), next_input(request([0], [2] * n, **options))) for n in range(3)
    ]
    assert sampled == [2, 2, 1]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [(1, np.nan, 2), (1, np.inf), (-np.inf, -np.inf)])
@pytest.mark.parametrize("repeats", [1, 300])
def test_logits_with_no_distribution_give_no_token(sampler, logits, temperature, repeats):
    assert (
        next_token(floats(*logits * repeats), next_input(request(temperature=temperature)), sampler)
        is None
    )
