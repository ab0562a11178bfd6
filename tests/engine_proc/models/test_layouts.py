"""The ways in which real checkpoints name and tie their weights, against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.checkpoint.families import read_architecture
from pipeline.errors import StartupError
from tests.support.checkpoints import edit_json
from tests.support.engine.harness import BEST, cpu_driver, static_limits
from tests.support.families import FULL, SLIDING, prompt_of, write_family
from tests.support.oracle import load_oracle, oracle_logprobs

HEAD = "lm_head.weight"
# Each turns the weights of a tied checkpoint, and the name of its embedding, into other weights.
LAYOUTS = {
    "both": lambda weights, table: weights | {HEAD: weights[table].clone()},
    "untied head": lambda weights, table: weights | {HEAD: weights[table].flip(0)},
    "only head": lambda weights, table: {HEAD if k == table else k: v for k, v in weights.items()},
    "no prefix": lambda weights, _: {k.removeprefix("model."): v for k, v in weights.items()},
    "two prefixes": lambda weights, table: {
        f"model.{k}": v for k, v in LAYOUTS["untied head"](weights, table).items()
    },
}


def write_layout(folder, family, layout):
    """Writes a checkpoint in this layout, with one shard for each weight."""
    write_family(folder, family, tie_word_embeddings=True)
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    table = next(name for name in weights if name.endswith("embed_tokens.weight"))
    weights = layout(weights, table)
    for name, weight in weights.items():
        save_file({name: weight}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {name: f"{name}.safetensors" for name in weights}
    edit_json(folder / "model.safetensors.index.json", metadata={}, weight_map=index)
    return folder


def assert_equals_transformers(folder):
    oracle, prompt = load_oracle(folder), prompt_of(30)
    for driver in (cpu_driver(folder, BEST), cpu_driver(folder, None, **static_limits())):
        expected = oracle_logprobs(oracle, prompt, driver.run("a", prompt, 2))
        torch.testing.assert_close(driver.logits("a").log_softmax(-1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen3 moe", "gemma4, multimodal"])
def test_every_layout_equals_transformers(tmp_path, caplog, family, layout):
    assert_equals_transformers(write_layout(tmp_path, family, LAYOUTS[layout]))
    untied = layout in ("untied head", "two prefixes")
    assert read_architecture(tmp_path).tied_head != untied
    assert ("lm_head.weight differs and is used" in caplog.text) == untied


def test_a_head_that_differs_only_in_its_last_value_is_untied(tmp_path):
    def layout(weights, table):
        head = weights[table].clone()
        head[-1, -1] += 1
        return weights | {HEAD: head}

    assert not read_architecture(write_layout(tmp_path, "llama", layout)).tied_head


def test_a_weight_under_both_of_its_names_is_refused(tmp_path):
    write_layout(tmp_path, "llama", lambda weights, _: weights | {"norm.weight": torch.ones(40)})
    with pytest.raises(StartupError, match=r"twice: model\.norm\.weight and norm\.weight"):
        cpu_driver(tmp_path)


def test_a_model_that_was_saved_without_its_head_loads(tmp_path):
    load_oracle(write_family(tmp_path / "whole", "qwen2")).model.save_pretrained(tmp_path)
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"model_type": "ministral"}),
        ("mistral", {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}),
        ("mistral", {"model_type": "ministral", "layer_types": [FULL, SLIDING]}),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8}}),
    ],
    ids=str,
)
def test_other_spellings_of_a_config_equal_transformers(tmp_path, family, changes):
    edit_json(write_family(tmp_path, family) / "config.json", **changes)
    assert_equals_transformers(tmp_path)
