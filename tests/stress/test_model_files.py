"""A model's own files, through running servers."""

import json
import os
import shutil
import signal

import pytest
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import copy_without_weights, edit_json
from tests.support.engine.neuron import sdk_environment
from tests.support.families import write_family
from tests.support.oracle import load_oracle, oracle_greedy
from tests.support.server import COMPLETIONS, eventually

PROMPT = [5, 6, 7, 8]


def tokens_from(server, **body):
    return [int(word) for word in server.text(prompt=PROMPT, **body).split()]


def test_a_suppressed_token_is_avoided_as_in_transformers(launch, smollm, tmp_path):
    copy_without_weights(smollm, tmp_path)
    (tmp_path / "model.safetensors").symlink_to(smollm / "model.safetensors")
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[2382], min_new_tokens=4)
    server = launch(tmp_path).ready()
    assert server.text(prompt="red, red, red, red, red,", max_tokens=4) == " and so on."
    only_red = {"structured_outputs": {"choice": [" red"]}}
    assert server.both_ways(prompt="red, red,", **only_red) == (" red", "stop")


def test_the_models_lengths_and_stop_strings_apply(launch, tmp_path):
    folder = write_family(tmp_path, "llama")
    plain = oracle_greedy(load_oracle(folder), PROMPT, 1)
    config = {"eos_token_id": plain[0], "min_new_tokens": 3, "max_length": 14}
    edit_json(folder / "generation_config.json", **config)
    expected = oracle_greedy(load_oracle(folder), PROMPT, 10)
    edit_json(folder / "generation_config.json", stop_strings=" 1002")
    server = launch(folder).ready()
    assert len(expected) == 10
    assert tokens_from(server) == expected
    assert tokens_from(server, max_tokens=2) == expected[:2]
    assert tokens_from(server, min_tokens=0) == []
    [choice] = server.post(COMPLETIONS, prompt=PROMPT, logit_bias={"1002": 100})["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


@pytest.mark.parametrize("role", ["tokenizer", "detokenizer"])
def test_a_stage_restarts_only_with_the_vocabulary_that_was_loaded(launch, tmp_path, role):
    folder = write_family(tmp_path, "llama")
    server, path = launch(folder, "--device", "fake").ready(), folder / "tokenizer.json"
    before, original = server.text(prompt="1 2"), path.read_text()
    swapped = json.loads(original)
    swapped["model"]["vocab"] |= {"▁1": 2, "▁2": 1}
    path.write_text(json.dumps(swapped))
    os.kill(server.pids()[role], signal.SIGKILL)
    eventually(lambda: "have changed since they were loaded: tokenizer.json" in server.log)
    path.write_text(original)
    eventually(lambda: server.health() == "ok")
    assert server.text(prompt="1 2") == before


def test_a_neuron_artifact_is_shared_only_by_weights_with_the_same_graph(launch, tmp_path):
    tied = write_family(tmp_path / "tied", "qwen2")
    weights = load_file(tied / "model.safetensors")
    other = weights["model.embed_tokens.weight"].flip(0)
    flags = ["--prefill-buckets", 8, "--batch-buckets", 1, "--tensor-parallel-size", 2]
    for name, artifacts in (("unchanged", 1), ("model.embed_tokens", 1), ("lm_head", 2)):
        folder = shutil.copytree(tied, tmp_path / name)
        if name != "unchanged":
            changed = weights | {f"{name}.weight": other}
            save_file(changed, folder / "model.safetensors", {"format": "pt"})
        environment = sdk_environment(tmp_path, cores=2)
        with launch(folder, "--device", "neuron", *flags, env=environment) as server:
            expected = oracle_greedy(load_oracle(folder), PROMPT, 6)
            assert tokens_from(server.ready(), max_tokens=6) == expected
        assert sum(each.is_dir() for each in (tmp_path / "artifacts").iterdir()) == artifacts
