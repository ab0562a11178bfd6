"""The fused operations run anywhere. The rest needs a GPU."""

import pytest
import torch

from pipeline.checkpoint.families import read_architecture
from pipeline.engine_proc.backends.collectives import Collectives
from pipeline.engine_proc.backends.cuda import FusedOps
from pipeline.engine_proc.backends.graph import EagerDevice, StepGraph
from pipeline.engine_proc.models.weights import Weights
from tests.support.engine import Driver, RecordingBackend, make_limits, static_limits
from tests.support.oracle import oracle_logprobs
from tests.support.scoring import SMALL_BUCKETS, assert_scores_as_transformers
from tests.support.server import HI, SMOLLM


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")


def test_fused_attention_equals_transformers_whatever_the_unused_slots_hold(gemma):
    shape, prompt = read_architecture(gemma[0]), list(range(5, 75))
    limits = make_limits(20, shape.windows, **static_limits())
    ops = FusedOps(torch.device("cpu"), torch.float32, Collectives())
    graph = StepGraph(ops, Weights(gemma[0]), shape, limits)
    for cache in graph.caches:
        cache.fill_(torch.nan)
    driver = Driver(RecordingBackend(limits, shape.vocab_size, EagerDevice(graph)))
    expected = oracle_logprobs(gemma[1], prompt, driver.run("a", prompt, 8))
    torch.testing.assert_close(driver.logits("a").log_softmax(-1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=needs_gpus(n)) for n in (1, 2)])
def test_a_tiny_gemma_scores_as_transformers(launch, gemma, ranks):
    server = launch(gemma[0], "--device", "cuda", "--tensor-parallel-size", ranks, *SMALL_BUCKETS)
    assert assert_scores_as_transformers(server.ready(), gemma[1])


@needs_gpus(1)
def test_real_weights_give_the_cpus_text(launch, real):
    server = launch(SMOLLM, "--device", "cuda", "--dtype", "float32").ready()
    assert server.text(messages=HI, max_tokens=24) == real.text(messages=HI, max_tokens=24)
