"""A new per-token input and a plain torch operation reach every back end with no other change."""

import pytest
import torch

from pipeline.engine_proc.models import NETWORKS
from pipeline.engine_proc.models.batch import TOKEN_FIELDS, TokenField
from pipeline.engine_proc.models.decoder import Hidden
from pipeline.engine_proc.models.llama import Llama
from tests.support.engine.harness import BEST, cpu_driver, static_limits
from tests.support.families import prompt_of, write_family
from tests.support.oracle import load_oracle, oracle_logprobs

PROMPTS = {"long": prompt_of(45), "short": prompt_of(5, 9)}


def wobble(x, phases):
    return x + torch.sin(x * 3 + phases[..., None])


class Wobbly(Llama):
    def embed(self, batch):
        return Hidden(self.ops.call(wobble, self.embedding(batch), batch.per_token["phases"]))

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.head.register_forward_hook(lambda _, __, x: self.ops.call(torch.fliplr, x))


@pytest.mark.parametrize(
    ("variant", "limits"),
    [(BEST, {"max_num_batched_tokens": 16}), (None, {}), (None, static_limits())],
    ids=["native, in chunks", "torch", "static"],
)
def test_a_model_with_both_equals_transformers(tmp_path, monkeypatch, variant, limits):
    phases = TokenField(lambda chunk: [n % 7 for n in range(chunk.start, chunk.end)], lambda *_: 7)
    monkeypatch.setitem(TOKEN_FIELDS, "phases", phases)
    monkeypatch.setitem(NETWORKS, "llama", Wobbly)
    folder = write_family(tmp_path, "llama")
    driver, oracle = cpu_driver(folder, variant, **limits), load_oracle(folder)
    oracle.get_input_embeddings().register_forward_hook(
        lambda _, __, x: wobble(x, torch.arange(x.shape[-2]) % 7)
    )
    for name, prompt in PROMPTS.items():
        driver.submit(name, prompt, 6)
    driver.finish()
    for name, prompt in PROMPTS.items():
        expected = oracle_logprobs(oracle, prompt, driver.tokens(name)).flip(1)
        torch.testing.assert_close(driver.logits(name).log_softmax(-1), expected, atol=1e-3, rtol=0)
