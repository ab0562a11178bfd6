"""SmolLM2 through launch.py, on real weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engine.harness import BEST
from tests.support.oracle import oracle_greedy
from tests.support.server import CHAT, COMPLETIONS, HI, SMOLLM, Launched, eventually

FRANCE = "The capital of France is"


def test_the_openai_client_streams_the_chat_that_transformers_writes(real, hf_tokenizer, hf_model):
    messages = [{"role": "user", "content": "What is the capital of Spain?"}]
    prompt = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = oracle_greedy(hf_model, prompt, 40)
    with real.client.chat.completions.stream(
        model=SMOLLM, messages=messages, temperature=0, stream_options={"include_usage": True}
    ) as stream:
        reply = stream.get_final_completion()
    [choice] = reply.choices
    assert "Madrid" in choice.message.content
    assert choice.message.content == hf_tokenizer.decode(expected, skip_special_tokens=True)
    assert choice.finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(prompt),
        len(expected),
    )


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.4}], ids=str)
def test_completions_equal_transformers(real, hf_tokenizer, hf_model, options):
    ids = hf_tokenizer.encode(FRANCE)
    expected = hf_tokenizer.decode(oracle_greedy(hf_model, ids, 16, **options))
    assert expected.startswith(" Paris")
    assert real.both_ways(prompt=FRANCE, **options) == (expected, "length")
    reply = real.client.completions.create(
        model=SMOLLM, prompt=ids, temperature=0, extra_body=options
    )
    assert reply.choices[0].text == expected


def test_a_seed_gives_the_same_text_alone_and_in_a_batch(real):
    def sample(seed):
        return real.text(prompt="Once upon a time", temperature=1, top_p=0.95, seed=seed)

    seeds = [0, 1, -2, 2**63, 10**30 + 1, 42]
    with ThreadPoolExecutor(12) as pool:
        batched = list(pool.map(sample, seeds * 2))
    assert batched == list(map(sample, seeds)) * 2
    assert len(set(batched)) == len(seeds)
    assert sample(None) != sample(None)
    assert sample(-1) != sample(-1)


def test_do_sample_false_is_greedy(real):
    greedy = real.text(prompt="Once upon a time", max_tokens=8)
    assert (
        real.text(prompt="Once upon a time", max_tokens=8, temperature=2, do_sample=False) == greedy
    )


@pytest.mark.parametrize("narrowest", [{"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}])
def test_the_narrowest_filter_is_greedy(real, narrowest):
    assert real.text(prompt=FRANCE, temperature=2, **narrowest) == real.text(prompt=FRANCE)


def test_the_widest_filters_are_none(real):
    options = {"prompt": FRANCE, "temperature": 1.5, "seed": 3}
    widest = [{"top_p": 1, "min_p": 0}, {"top_k": -1}, {"top_k": 0}, {"top_k": 10**30}]
    assert {real.text(**options, **each) for each in widest} == {real.text(**options)}


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_reach_the_sampler(real, penalty):
    texts = {real.text(prompt=FRANCE, max_tokens=24, **{penalty: value}) for value in (-2, 0, 2)}
    assert len(texts) == 3


def test_invalid_bytes_are_replacement_characters_and_harm_no_neighbour(real):
    expected = real.text(prompt=FRANCE, max_tokens=50)
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(real.both_ways, prompt=FRANCE, max_tokens=50)
        text, _ = real.both_ways(prompt="x", logit_bias={"230": 100}, max_tokens=50)
    assert (text, neighbour.result()[0]) == ("\ufffd" * 50, expected)


def test_the_last_id_can_be_biased(real, hf_tokenizer):
    text = real.text(prompt="x", logit_bias={"49151": 100}, max_tokens=2)
    assert text == hf_tokenizer.decode([49151] * 2)


def test_a_stop_string_across_tokens_is_never_sent_and_a_near_miss_is(real, hf_tokenizer):
    text = real.text(prompt=FRANCE)
    pieces = [hf_tokenizer.decode([id]) for id in hf_tokenizer.encode(text)]
    stop = pieces[0][3:] + pieces[1] + pieces[2][:2]
    assert real.both_ways(prompt=FRANCE, stop=stop) == (pieces[0][:3], "stop")
    assert real.post(COMPLETIONS, prompt=FRANCE, stop=stop)["usage"]["completion_tokens"] == 3
    assert real.both_ways(prompt=FRANCE, stop=[stop + "#"]) == (text, "length")
    assert real.both_ways(prompt=FRANCE, stop=[stop], max_tokens=2) == (
        "".join(pieces[:2]),
        "length",
    )


def test_every_way_to_end(real, hf_tokenizer):
    def ending(**options):
        _, reason = real.both_ways(messages=HI, **options)
        reply = real.post(CHAT, messages=HI, **options)
        return reply["usage"]["completion_tokens"], reason

    eos = {"logit_bias": {"2": 100}}
    assert real.both_ways(messages=HI, **eos) == ("", "stop")
    assert ending(max_tokens=1) == ending(max_completion_tokens=1) == (1, "length")
    assert ending(max_tokens=1, **eos) == (1, "stop")
    assert ending(min_tokens=4, **eos) == (5, "stop")
    assert ending(max_tokens=6, ignore_eos=True, **eos) == (6, "length")
    [period] = hf_tokenizer.encode(".")
    assert real.both_ways(prompt=FRANCE, stop_token_ids=[period]) == (" Paris", "stop")


def test_a_second_turn_hits_the_cache_and_equals_transformers(real, hf_tokenizer, hf_model):
    messages = [{"role": "user", "content": "Name three colours of the rainbow."}]
    first = real.post(CHAT, messages=messages, max_tokens=20)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "And one more?"}]
    second = real.post(CHAT, messages=messages, max_tokens=12)
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == (first["usage"]["total_tokens"] - 1) // 16 * 16

    prompt = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = hf_tokenizer.decode(oracle_greedy(hf_model, prompt, 12), skip_special_tokens=True)
    assert second["choices"][0]["message"]["content"] == expected


def test_a_long_prefill_leaves_the_server_healthy_and_answering(real):
    with real.open_socket(COMPLETIONS, prompt=list(range(300, 7300))):
        assert real.text(prompt=FRANCE, max_tokens=1) == " Paris"
        assert real.get("/health") == {"status": "ok"}
        assert real.load("engine", "kv_blocks_used") < 7000 // 16
    real.assert_becomes_idle()


def test_on_the_fake_device_preemption_and_drafts_change_no_text(fake, launch, smollm):
    flags = ["--kv-cache-gb", 0.006, "--max-num-batched-tokens", 24, "--speculative", "ngram"]
    tight = launch(smollm, "--device", "fake", *flags).ready()
    body = {"prompt": [f"{n}. {FRANCE}" for n in range(5)], "max_tokens": 60}
    for options in ({}, {"regex": "(ab|cd){90}"}):  # the second repeats itself, so it has drafts
        actual, expected = (each.post(COMPLETIONS, **body, **options) for each in (tight, fake))
        assert actual["choices"] == expected["choices"]
    eventually(lambda: tight.load("engine", "preemptions"))
    eventually(lambda: tight.load("engine", "accepted_draft_tokens"))


@pytest.mark.slow
def test_preemption_changes_no_text(real, launch):
    tight = launch(SMOLLM, "--kv-cache-gb", 0.006, "--max-num-batched-tokens", 24).ready()
    bodies = [{"prompt": f"{n}. {FRANCE}", "max_tokens": 50, "ignore_eos": True} for n in range(5)]
    with ThreadPoolExecutor(5) as pool:
        texts = [list(pool.map(lambda b, s=s: s.text(**b), bodies)) for s in (tight, real)]
    assert texts[0] == texts[1]
    assert tight.load("engine", "preemptions") > 0


@pytest.mark.slow
def test_drafts_change_no_reply(launch, smollm, real):
    server = launch(smollm, "--speculative", "ngram").ready()
    text = "The ferry leaves at seven, and the racks for bicycles are loaded before the cars."
    asked = {"messages": [{"role": "user", "content": f"Repeat this exactly: {text}"}]}
    for options in (
        {"logprobs": True, "top_logprobs": 2},
        {"stop": "racks f"},
        {"temperature": 0.7, "seed": 1, "n": 2, "repetition_penalty": 1.05},
        {"guided_choice": [text, "No"]},
    ):
        actual, expected = (x.post(CHAT, **asked, **options, max_tokens=30) for x in (server, real))
        assert actual["choices"] == expected["choices"]
        assert actual["usage"]["completion_tokens"] == expected["usage"]["completion_tokens"]
    eventually(lambda: server.load("engine", "accepted_draft_tokens") > 10)


@pytest.fixture(scope="module")
def int8(smollm):
    with Launched(smollm, "--quantization", "int8") as server:
        yield server.ready()


def test_int8_answers_as_the_model_does_under_another_fingerprint(int8, real):
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    actual, expected = (
        each.post(CHAT, **body, max_tokens=7, logprobs=True) for each in (int8, real)
    )
    assert actual["choices"][0]["message"] == expected["choices"][0]["message"]
    assert actual["choices"][0]["logprobs"] != expected["choices"][0]["logprobs"]
    assert actual["system_fingerprint"] != expected["system_fingerprint"]


def test_a_sampled_stream_on_real_weights_resumes_after_an_engine_crash(int8):
    body = {"prompt": "Once upon a time,", "max_tokens": 60, "temperature": 0.9, "seed": 7}
    stream = int8.client.completions.create(
        model=int8.name, stream=True, extra_body={"ignore_eos": True}, **body
    )
    first = next(stream)
    int8.kill("engine")
    eventually(lambda: int8.load("frontend", "streams"))  # it has not ended yet
    text = "".join(chunk.choices[0].text for chunk in (first, *stream))
    assert text == int8.text(**body, ignore_eos=True)


@pytest.mark.skipif(not BEST.multiplies_bf16, reason="this CPU lacks the instructions")
def test_bfloat16_answers_as_the_model_does_with_twice_the_cache(launch, smollm, real):
    server = launch(smollm, "--dtype", "bfloat16", "--kv-cache-gb", 0.5).ready()
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    assert server.text(**body, max_tokens=7) == real.text(**body, max_tokens=7)
    token_bytes = 30 * 3 * 64 * 2 * 2  # layers, heads, their size, keys and values, bytes
    assert f"and {2**29 // token_bytes // 16 * 16} cached" in server.log
