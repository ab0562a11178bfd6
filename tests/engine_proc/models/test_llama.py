"""Loading Llama checkpoints of every kind, and refusing broken ones."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.errors import StartupError
from tests.support.checkpoints import write_tiny_llama
from tests.support.engine.harness import BEST, cpu_driver
from tests.support.oracle import load_oracle, oracle_logprobs

PROMPT = list(range(100, 141))


@pytest.fixture
def tiny(tmp_path, sentencepiece):
    return lambda **options: write_tiny_llama(tmp_path, sentencepiece, **options)


def edit_weights(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_close(logits, oracle, prompt, output):
    expected = oracle_logprobs(oracle, prompt, output)
    torch.testing.assert_close(logits.log_softmax(-1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", [BEST, None], ids=["native", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        {"shard_size": "60KB"},
        {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True},
        {"dtype": torch.bfloat16, "tie_word_embeddings": True, "num_key_value_heads": 6},
        {"num_key_value_heads": 1, "rope_theta": 123.0, "rms_norm_eps": 0.01},
    ],
    ids=str,
)
def test_checkpoints_of_every_kind_equal_transformers(tiny, options, variant):
    folder = tiny(**options)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard_size" in options)
    driver = cpu_driver(folder, variant, max_num_batched_tokens=17)
    output = driver.run("a", PROMPT, 10)
    assert_close(driver.logits("a"), load_oracle(folder), PROMPT, output)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtype_rounds_the_matrices_and_nothing_else(tiny, dtype):
    folder = tiny()
    driver, oracle = cpu_driver(folder, dtype=dtype), load_oracle(folder)
    for matrix in (each for each in oracle.parameters() if each.dim() == 2):
        matrix.data = matrix.to(getattr(torch, dtype)).float()
    output = driver.run("a", PROMPT, 3)
    assert_close(driver.logits("a"), oracle, PROMPT, output)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t.update(extra=torch.ones(1)), "does not call for, such as extra"),
        (lambda t: t.update({"lm_head.weight": torch.ones(3, 3)}), r"lm_head.weight.*\[3, 3\]"),
        (lambda t: t.update({"model.norm.weight": torch.ones(60).char()}), "norm.weight is I8"),
    ],
)
def test_a_wrong_weight_is_named(tiny, edit, cause):
    edit_weights(folder := tiny(), edit)
    with pytest.raises(StartupError, match=cause):
        cpu_driver(folder)


def test_a_missing_shard_is_named(tiny):
    folder = tiny(shard_size="60KB")
    (shard := max(folder.glob("*.safetensors"))).unlink()
    with pytest.raises(StartupError, match=shard.name):
        cpu_driver(folder)


@pytest.mark.parametrize("variant", [BEST, None], ids=["native", "torch"])
def test_nan_fails_one_request_and_leaves_nothing_behind_in_its_blocks(tiny, variant):
    edit_weights(folder := tiny(), lambda t: t["model.embed_tokens.weight"][5].fill_(torch.nan))
    driver, clean = cpu_driver(folder, variant), cpu_driver(folder, variant)
    expected = clean.run("a", [9, 8], 30)
    driver.submit("poisoned", [5] * 15, 30)
    assert driver.run("beside", [9, 8], 30) == driver.run("after", [9, 8], 30) == expected
    assert [output.finish for output in driver.outputs["poisoned"]] == ["not_finite"]
