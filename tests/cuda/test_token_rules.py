import numpy as np

from pipeline.engine_proc.sampling.sampler import next_token
from pipeline.engine_proc.scheduling.request import Request
from pipeline.messages.requests import SamplingParams, TokenRules
from tests.support.engine.cuda import sampled
from tests.support.engine.harness import next_input

RULES = TokenRules(
    sequence_bias=(((0,), 1.0), ((1, 0), -2.0), ((2,), 0.5)),
    banned=((3,), (2, 4)),
    banned_first=(3, 5),
    no_repeat_ngram_size=2,
)


def test_token_rules_match_the_host_sampler():
    rng, requests = np.random.default_rng(0), []
    logits = rng.normal(size=(32, 8)).astype(np.float32)
    for row in range(len(logits)):
        options = {"temperature": row % 2, "repetition_penalty": 1.5, "logit_bias": {0: 0.5, 3: 9}}
        sampling = SamplingParams(
            max_tokens=9, seed=row, rules=RULES if row % 8 else None, **options
        )
        requests.append(Request("a", rng.integers(8, size=9).tolist(), sampling))
        requests[-1].tokens.extend(rng.integers(8, size=row % 3).tolist())
    expected = [
        next_token(row.copy(), next_input(each)) for row, each in zip(logits, requests, strict=True)
    ]
    assert [token == 3 for token in expected] == [not each.sampling.rules for each in requests]

    assert [result.token for result in sampled(logits, requests)] == expected
