"""The static graphs on real torch-xla. `make test-xla` runs this in an environment of its own."""

import os
import re

import pytest
import torch
import torch_xla

from pipeline.checkpoint.families import read_architecture
from pipeline.checkpoint.quantization import INT8, UNQUANTIZED
from pipeline.engine_proc.backends.inputs import make_batch
from pipeline.engine_proc.backends.static.graph import StepGraph, graph_inputs
from pipeline.engine_proc.backends.torch_ops import FunctionalOps
from pipeline.engine_proc.models.weights import Weights
from tests.support.engine.harness import limits_for, static_limits
from tests.support.engine.logprobs import SMALL_BUCKETS, assert_logprobs_match_transformers
from tests.support.engine.neuron import command
from tests.support.families import write_family

os.environ["PJRT_DEVICE"] = "CPU"

AVOID = {
    "fp64": r"\bf64\[",
    "complex or fp8": r"\b(c64|c128|f8\w+)\[",
    "a dynamic shape": r"\[[^\]]*<=",
    "cumsum": r"reduce-window\(",
    "randomness": r" rng[\w-]*\(",
    "a loop or a call to the host": r" (while|conditional|custom-call)\(",
    "an integer matmul or write": r"= [su]\d+\[\S* (dot|scatter|all-reduce|power)\(",
}


def lower(function, *inputs):
    """Returns the HLO, and what in it Neuron would refuse."""
    outputs = list(function(*(each.to(torch_xla.device()) for each in inputs)))
    hlo = torch_xla._XLAC._get_xla_tensors_hlo(outputs)
    faults = [name for name, pattern in AVOID.items() if re.search(pattern, hlo)]
    # XLA makes each Python number a parameter, which Neuron's tracer then freezes.
    context = torch_xla._XLAC.lowering.LoweringContext()
    context.build(outputs)
    parameters = context.parameter_id_tensor_mapping().values()
    if not all(each.isfinite().all() for each in parameters):
        faults.append("an infinite mask")
    if any(each.dim() and each.dtype == torch.int64 for each in (*parameters, *outputs)):
        faults.append("a 64-bit input or output")
    return hlo, faults


def test_logprobs_match_transformers_with_no_recompilation_or_fallback(launch, gemma):
    server = launch(gemma[0], "--device", "xla", *SMALL_BUCKETS).ready()
    server.assert_becomes_idle()
    warmed = server.load("engine", "xla_compilations")
    assert warmed >= 8  # the buckets
    assert_logprobs_match_transformers(server, gemma[1])
    server.assert_becomes_idle()
    assert server.load("engine", "xla_compilations") == warmed
    assert server.load("engine", "xla_fallbacks") == 0


@pytest.mark.parametrize(
    ("dtype", "int8"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]
)
@pytest.mark.parametrize(
    "name", ["gemma4 moe", "gemma4, untied", "llama", "mistral", "qwen3", "qwen3 moe"]
)
def test_the_lowered_graphs_hold_nothing_that_neuron_refuses(tmp_path, name, dtype, int8):
    arch = read_architecture(write_family(tmp_path, name))
    limits = limits_for(arch, 20, **static_limits(contexts=(64,)))
    ops = FunctionalOps(dtype, format=INT8 if int8 else UNQUANTIZED)
    graph = StepGraph(ops, Weights(tmp_path), arch, limits).to(torch_xla.device())
    for bucket in limits.buckets:
        hlo, faults = lower(graph, *graph_inputs(make_batch([], limits, bucket)))
        assert faults == []
        # The only sorts are top-K's, which Neuron's own operation replaces.
        assert hlo.count(" sort(") == 1 + sum(layer.has_experts for layer in arch.layers)


@pytest.mark.parametrize(
    ("faulty", "fault"),
    [
        (lambda x: x.masked_fill(x > 0, -3.5), "fp64"),
        (lambda x: torch.where(x > 0, x, torch.full_like(x, -torch.inf)), "an infinite mask"),
        (lambda x: x.argmax(0), "a 64-bit input or output"),
        (lambda x: x.cumsum(0), "cumsum"),
        (lambda x: x.int() @ x.int(), "an integer matmul or write"),
    ],
)
def test_the_hlo_check_finds_injected_faults(faulty, fault):
    assert fault in lower(lambda x: [faulty(x)], torch.ones(3, 3))[1]


@pytest.mark.parametrize("flag", ["--dtype=float32", "--dtype=bfloat16", "--quantization=int8"])
def test_the_self_test(flag):
    done = command("doctor", "--self-test", "--device", "xla", flag)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "PASSED"), done.stdout + done.stderr
