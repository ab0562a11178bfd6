"""SmolLM2's real weights against transformers, and against themselves under any schedule."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline.engine_proc.backends.cpu.build import supported_variants
from tests.support.engine.harness import cpu_driver
from tests.support.oracle import oracle_logprobs

STORY = "The lighthouse keeper climbed 112 steps each night, and counted the ships that passed. "
TEXTS = {
    "one token": "Once",
    "short": "The capital of France is",
    "code": "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "long": STORY * 12,
    "same prefix": STORY * 4 + "One morning,",
}
STEPS = 24
SAMPLING = {"code": {"temperature": 0.8, "top_p": 0.95, "seed": 5}}


@pytest.fixture(scope="module")
def prompts(hf_tokenizer):
    return {name: hf_tokenizer.encode(text) for name, text in TEXTS.items()}


@pytest.fixture(scope="module")
def alone(smollm, prompts):
    """A driver that has run each prompt by itself, in one chunk, with no cache hit."""
    driver = cpu_driver(smollm)
    for name, prompt in prompts.items():
        driver.run(name, prompt, STEPS, tenant=name, **SAMPLING.get(name, {}))
    return driver


def together(driver, prompts):
    for name, prompt in prompts.items():
        driver.submit(name, prompt, STEPS, **SAMPLING.get(name, {}))
        for _ in range(4):  # so that prompts arrive while others decode
            driver.step()
    driver.finish()
    return driver


def prompt_logprobs(driver, prompts):
    """Returns the logprob of each token of the prompts, in one list."""
    for name, prompt in prompts.items():
        driver.run(f"echo {name}", prompt, 1, tenant="echo", logprobs=0, prompt_logprobs=True)
    return [each.logprob for name in prompts for each in driver.logprobs(f"echo {name}")[:-1]]


def assert_matches_transformers(driver, name, prompt, hf_model):
    tokens = driver.tokens(name)
    expected = oracle_logprobs(hf_model, prompt, tokens)
    torch.testing.assert_close(driver.logits(name).log_softmax(-1), expected, atol=1e-3, rtol=0)
    if name not in SAMPLING:
        assert tokens == expected.argmax(-1).tolist()


@pytest.mark.parametrize("name", TEXTS)
def test_logprobs_and_greedy_tokens_equal_transformers(alone, prompts, hf_model, name):
    assert len(alone.tokens(name)) == STEPS
    assert_matches_transformers(alone, name, prompts[name], hf_model)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="mixed batch"),
        pytest.param({"max_num_batched_tokens": 23}, id="chunked"),
        pytest.param({"blocks": 22}, id="preempted"),
        pytest.param({"threads": 3}, id="other threads"),
        pytest.param({"dtype": "float32"}, id="float32"),
        pytest.param({"draft_rows": 12}, id="drafts"),
        pytest.param({"max_steps_in_flight": 2}, id="overlapped"),
    ],
)
def test_logits_are_bit_identical_under_any_schedule(smollm, prompts, alone, options):
    driver = together(cpu_driver(smollm, **options), prompts)
    for name in prompts:
        assert torch.equal(driver.logits(name), alone.logits(name)), name
        assert driver.tokens(name) == alone.tokens(name)
    assert driver.cached("same prefix") >= 64
    assert bool(driver.engine.stats()["preemptions"]) == ("blocks" in options)
    assert bool(driver.engine.stats()["accepted_draft_tokens"]) == ("draft_rows" in options)


@pytest.mark.slow
def test_int8_keeps_the_perplexity_and_is_batch_invariant(smollm, prompts, alone):
    quantized = cpu_driver(smollm, format="int8")
    exact, ours = prompt_logprobs(alone, prompts), prompt_logprobs(quantized, prompts)
    assert 0 < abs(sum(ours) - sum(exact)) / len(exact) < 0.02
    batched = together(cpu_driver(smollm, format="int8", threads=3, blocks=22), prompts)
    for name, prompt in prompts.items():
        quantized.run(name, prompt, STEPS, **SAMPLING.get(name, {}))
        assert torch.equal(batched.logits(name), quantized.logits(name)), name


@pytest.mark.slow
def test_bfloat16_is_more_exact_than_in_transformers_and_batch_invariant(smollm, prompts, hf_model):
    types = {"format": "paired bfloat16", "cache_dtype": "bfloat16"}
    driver, batched = cpu_driver(smollm, **types), cpu_driver(smollm, threads=3, blocks=22, **types)
    together(batched, prompts)
    for name, prompt in prompts.items():
        driver.run(name, prompt, STEPS, tenant=name, **SAMPLING.get(name, {}))
        assert torch.equal(batched.logits(name), driver.logits(name)), name
    exact, reference = (
        oracle_logprobs(model, prompts["same prefix"], driver.tokens("same prefix"))
        for model in (hf_model, AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.bfloat16))
    )
    ours = driver.logits("same prefix").log_softmax(-1)
    assert 1e-3 < (ours - exact).abs().mean() < (reference - exact).abs().mean()


@pytest.mark.parametrize("length", [15, 16, 17, 32])
def test_a_cache_hit_at_a_block_edge_changes_nothing(prompts, alone, length):
    first, again = f"first {length}", f"again {length}"
    for id in (first, again):
        alone.run(id, prompts["long"][:length], 4, tenant=first)
    assert alone.cached(again) == (length - 1) // 16 * 16
    assert torch.equal(alone.logits(first), alone.logits(again))


@pytest.mark.slow
def test_a_long_context_equals_transformers(alone, hf_tokenizer, hf_model):
    prompt = hf_tokenizer.encode("".join(f"Night {n}: {STORY}" for n in range(60)))
    assert len(prompt) > 1400
    alone.run("very long", prompt, 4)
    assert_matches_transformers(alone, "very long", prompt, hf_model)


@pytest.mark.parametrize(
    "variant", [*supported_variants()[1:], None], ids=lambda each: each.name if each else "torch"
)
@pytest.mark.slow
def test_the_other_kernels_and_the_fallback_equal_transformers(smollm, prompts, hf_model, variant):
    driver = together(cpu_driver(smollm, variant, blocks=22, max_num_batched_tokens=70), prompts)
    for name, prompt in prompts.items():
        assert_matches_transformers(driver, name, prompt, hf_model)
