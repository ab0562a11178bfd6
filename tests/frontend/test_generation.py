import msgspec
import pytest

from pipeline.checkpoint.generation import SamplingDefaults
from pipeline.config import Settings
from pipeline.frontend.api.openai.requests import ChatBody, CompletionBody
from pipeline.frontend.requests.submits import sampling_params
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
        return msgspec.structs.asdict(
            sampling_params(generation, [5] * prompt_length, with_defaults, 100)
        )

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
