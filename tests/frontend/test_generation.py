import msgspec
import pytest

from pipeline.checkpoint.generation import SamplingDefaults
from pipeline.config import Settings
from pipeline.errors import RequestError
from pipeline.frontend.api.openai.requests import ChatBody, CompletionBody
from pipeline.frontend.requests.generation import Generation, Options
from pipeline.frontend.requests.submits import make_submits
from pipeline.messages.tokenize import Fork, Questions, Tokenized
from pipeline.planning.model_info import read_model
from tests.support.server import HI

DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}


@pytest.fixture
def sampling(sentencepiece):
    model = read_model(sentencepiece, "m", Settings(model_dir="m"))

    def admitted(defaults=None, prompt_length=10, **body):
        body_type = ChatBody if "messages" in body else CompletionBody
        generation = msgspec.convert({"prompt": "x"} | body, body_type).generation()
        with_defaults = msgspec.structs.replace(model, defaults=SamplingDefaults(**defaults or {}))
        tokenized = Tokenized("", [[5] * prompt_length])
        [submit] = make_submits(generation, tokenized, with_defaults, 100, "", "")
        return msgspec.structs.asdict(submit.task.sampling)

    return admitted


def test_the_models_defaults_fill_absent_or_null_options(sampling):
    assert sampling(DEFAULTS).items() >= DEFAULTS.items()
    assert sampling(DEFAULTS, **dict.fromkeys(DEFAULTS)).items() >= DEFAULTS.items()
    assert sampling()["temperature"] == 1
    assert sampling(DEFAULTS | {"do_sample": False})["temperature"] == 0


def test_an_explicit_zero_is_not_unset(sampling):
    zeros = {"temperature": 0, "top_k": 0, "top_p": 0, "min_p": 0, "repetition_penalty": 1}
    assert sampling(DEFAULTS, **zeros).items() >= zeros.items()
    assert sampling(seed=0)["seed"] == 0


def test_a_sampled_request_gets_a_seed_of_its_own(sampling):
    assert sampling()["seed"] != sampling()["seed"]


@pytest.mark.parametrize(
    ("given", "limit"),
    [
        ({}, 16),
        ({"prompt_length": 95}, 5),
        ({"messages": HI}, 90),
        ({"messages": HI, "defaults": {"max_new_tokens": 40}}, 40),
        ({"max_tokens": 90, "defaults": {"max_new_tokens": 40}}, 90),
        ({"max_tokens": 3, "max_completion_tokens": 4}, 4),
    ],
)
def test_the_token_limit(sampling, given, limit):
    assert sampling(**given)["max_tokens"] == limit


def test_ignore_eos_keeps_the_stop_tokens_that_were_asked_for(sampling):
    assert sampling(stop_token_ids=[9])["stop_token_ids"] == {2, 9}
    assert sampling(stop_token_ids=[9], ignore_eos=True)["stop_token_ids"] == {9}


@pytest.mark.parametrize("forks", [[], [Fork(0, {7: [0]})]], ids=["generate", "score tokens"])
def test_no_task_takes_a_prompt_that_the_engine_cannot(sentencepiece, forks):
    model = read_model(sentencepiece, "m", Settings(model_dir="m"))
    generation = Generation(prompts=Questions("", [], False), options=Options(), prompt_field="x")

    def submits(ids):
        return make_submits(generation, Tokenized("", [ids], forks=forks), model, 100, "", "")

    assert len(submits([5] * 99)) == 1
    for ids, cause in (([5] * 100, "too long: 100"), ([], "no tokens"), ([10**6], "token id")):
        with pytest.raises(RequestError, match=cause):
            submits(ids)
