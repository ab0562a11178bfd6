"""`--device auto` and the self-test at a GPU's first start, on the mock GPU."""

import os
from pathlib import Path

import pytest

from tests.support.cache import fresh_cache
from tests.support.engine.cuda import ON_GPU
from tests.support.families import write_family
from tests.support.server import ROOT, eventually

pytestmark = pytest.mark.skipif(ON_GPU, reason="test_server.py runs the self-test on the GPU")

FLAGS = ("--device", "auto", "--max-num-seqs", 2, "--max-num-batched-tokens", 8)
MOCK_GPU = {
    "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).with_name("mock_site"), ROOT])),
    "CUDA_VISIBLE_DEVICES": "0",
}


@pytest.fixture
def model(tmp_path, four_gpus):
    return write_family(tmp_path / "model", "llama", num_hidden_layers=1)


def test_a_gpu_that_disagrees_with_the_cpu_stops_the_start(launch, model, tmp_path):
    faulty = MOCK_GPU | fresh_cache(tmp_path) | {"MOCK_DRIFT": "0.01"}
    server = launch(model, *FLAGS, env=faulty)
    assert server.process.wait(230) == 1
    assert "cuda failed its self-test: the device disagrees" in server.log.splitlines()[-1]


def test_auto_selects_a_gpu_that_passes(launch, model, tmp_path):
    server = launch(model, *FLAGS, env=MOCK_GPU | fresh_cache(tmp_path))
    eventually(lambda: "self-test passed" in server.log or server.process.poll() is not None, 200)
    assert server.ready().text(prompt=[5, 6], max_tokens=2)
    assert "on 1 x mock" in server.log
    [record] = (path for path in tmp_path.glob("*/self-tests/*") if not path.suffix)
    assert "device=cuda, gpu=mock, dtype=float32" in record.read_text()


def test_auto_skips_a_gpu_that_is_too_old(launch, model):
    server = launch(model, *FLAGS, env=MOCK_GPU | {"MOCK_GPU_GENERATION": "7"}).ready()
    assert "needs an Ampere GPU or later, not mock" in server.log
    assert "x mock" not in server.log
