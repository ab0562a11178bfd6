"""`doctor --self-test`: serves a tiny model on the chosen device and on the CPU, and compares."""

import json
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline import neuron_host
from pipeline.commands.doctor import report_host
from pipeline.commands.tiny_model import write_tiny_model
from pipeline.config import Config, Settings
from pipeline.errors import StageDiedError, StartupError
from pipeline.supervisor.placement import choose_device
from pipeline.supervisor.server import Server

# Longer than the window and than the prefill bucket, with a shared start for the prefix cache.
PROMPTS = [[n * 337 for n in range(length)] for length in (90, 50, 3)]
OUTPUT_TOKENS = 12


def self_test(settings: Settings) -> int:
    settings = choose_device(settings)
    several = settings.device == "neuron" and len(neuron_host.visible_cores()) > 1
    ranks = settings.tensor_parallel_size or (2 if several else 1)
    report_host()
    print(f"{'tested':<21}--device {settings.device} --tensor-parallel-size {ranks}", end=" ")
    print(f"--dtype {settings.dtype}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder), ranks)
        common = Settings(
            model_dir=folder,
            port=0,
            dtype=settings.dtype,
            quantization=settings.quantization,
            log_level=settings.log_level,
            log_format=settings.log_format,
        )
        tested = replace(
            common,
            device=settings.device,
            tensor_parallel_size=ranks,
            artifact_dir=folder if settings.device == "neuron" else None,
        )
        if settings.device != "cuda":
            tested = replace(
                tested, static_shapes=True, prefill_buckets=(32,), batch_buckets=(1, 4)
            )
        try:
            differences = _compare(tested, replace(common, device="cpu"))
        except (StartupError, StageDiedError, OSError) as error:
            print(f"{'result':<21}FAILED: {error}")
            return 1

    largest, median = max(differences), statistics.median(differences)
    print(f"{'logprob difference':<21}largest {largest:.1e}, median {median:.1e}")
    # In 16 bits a near-tie can pick another expert, so single tokens may differ by much.
    passed = (
        largest < 1e-3
        if settings.dtype in ("auto", "float32") and not settings.int8
        else median < 0.1
    )
    print(f"{'result':<21}{'PASSED' if passed else 'FAILED: the device disagrees with the CPU'}")
    return int(not passed)


def _compare(tested: Settings, reference: Settings) -> list[float]:
    began = time.monotonic()
    replies: list[tuple[list[int], Any]] = []
    with Server(Config.of_one_model(tested)) as server:
        print(f"{'ready after':<21}{time.monotonic() - began:.0f} s", flush=True)
        # Cold, then from the cache in a batch, then with every prompt token scored.
        for prompts, echo in ((PROMPTS[:1], False), (PROMPTS, False), (PROMPTS, True)):
            scored = _logprobs(server, prompts, max_tokens=OUTPUT_TOKENS, echo=echo)
            replies += zip(prompts, scored, strict=True)
    differences = []
    with Server(Config.of_one_model(reference)) as server:
        for prompt, reply in replies:
            tokens = prompt + [int(token) for token in reply["tokens"][-OUTPUT_TOKENS:]]
            [expected] = _logprobs(server, [tokens], max_tokens=0, echo=True)
            pairs = zip(
                reply["token_logprobs"][::-1], expected["token_logprobs"][::-1], strict=False
            )
            differences += [abs(theirs - ours) for theirs, ours in pairs if theirs is not None]
    return differences


def _logprobs(server: Server, prompts: list[list[int]], **options: object) -> list[Any]:
    body = {"prompt": prompts, "logprobs": 0, "temperature": 1, "seed": 0} | options
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/v1/completions", json.dumps(body).encode(), 600) as reply:
        return [choice["logprobs"] for choice in json.load(reply)["choices"]]
