"""The whole server on a GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import write_tiny_llama
from tests.support.cuda import needs_gpus
from tests.support.scoring import assert_scores_as_transformers
from tests.support.server import COMPLETIONS, HI, ROOT, SMOLLM

pytestmark = needs_gpus(1)
CUDA = ("--device", "cuda", "--kv-cache-gb", 0.5)  # tests share the GPU


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_gpus(2))])
def test_a_tiny_gemma_scores_as_transformers(launch, gemma, ranks):
    server = launch(gemma[0], *CUDA, "--tensor-parallel-size", ranks)
    assert assert_scores_as_transformers(server.ready(), gemma[1])


def test_real_weights_give_the_cpus_text(launch, real):
    server = launch(SMOLLM, *CUDA, "--dtype", "float32").ready()
    assert server.text(messages=HI, max_tokens=24) == real.text(messages=HI, max_tokens=24)


def test_a_schema_holds_and_a_stream_survives_the_engine(launch, sentencepiece, tmp_path):
    folder = write_tiny_llama(tmp_path, sentencepiece, max_position_embeddings=8192)
    server = launch(folder, *CUDA, "--max-num-batched-tokens", 256).ready()
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 3}
    format = {"type": "json_schema", "json_schema": {"name": "three", "schema": schema}}
    reply = json.loads(server.text(messages=HI, response_format=format, temperature=1))
    assert len(reply) == 3
    assert set(reply) <= {"a", "b"}

    body = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "temperature": 1}
    with ThreadPoolExecutor(1) as pool:
        open_request = pool.submit(server.post, COMPLETIONS, **body)
        while not server.load("engine", "running"):
            assert not open_request.done()
        server.kill("engine")
        assert not open_request.done()
        assert open_request.result()["usage"]["completion_tokens"] == 8000


@pytest.mark.parametrize("flags", [[], ["--dtype", "bfloat16", "--quantization", "int8"]])
def test_the_self_test_passes(flags):
    command = [sys.executable, ROOT / "launch.py", "doctor", "--self-test", "--device", "cuda"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert "PASSED" in result.stdout, result.stdout + result.stderr
