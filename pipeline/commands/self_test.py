"""The self-test: serves a tiny model on the chosen device and on the CPU, and compares logprobs.

`doctor --self-test` prints its report. An engine runs this module before a device's first use.
"""

import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx2
import msgspec
from msgspec.structs import replace

from pipeline import logs
from pipeline.commands.doctor import report_host
from pipeline.commands.tiny_model import CONTEXT, write_tiny_model
from pipeline.config import Config, Settings
from pipeline.engine_proc.backends.self_test import CAUSE_FILE
from pipeline.errors import StageDiedError, StartupError
from pipeline.platforms.registry import CPU, platform_of, resolve_device
from pipeline.subprocesses import die_with_parent
from pipeline.supervisor.server import Server

# Longer than the window and than the prefill bucket, with a shared start for the prefix cache.
# The first is long enough for the GPU's tiling for prompts.
PROMPTS = [[n * 337 % 32768 for n in range(length)] for length in (270, 40, 3)]
OUTPUT_TOKENS = 16
BUCKETS = {"prefill_buckets": (32,), "batch_buckets": (1, 4), "context_buckets": (CONTEXT,)}
# In order, each with its prompts and whether it asks for their logprobs too.
CASES = {
    "one request": (PROMPTS[:1], False),
    "a cached batch": (PROMPTS, False),
    "scored prompts": (PROMPTS[1:], True),
}

Differences = dict[str, list[float]]  # by case, how far each logprob is from the CPU's


def self_test(settings: Settings) -> int:
    """Prints the report, and returns the exit status."""
    settings = resolve_device(settings)
    ranks = settings.tensor_parallel_size or platform_of(settings).self_test_ranks()
    report_host()
    print(f"{'tested':<21}--device {settings.device} --tensor-parallel-size {ranks}", end=" ")
    print(f"--dtype {settings.dtype}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        scratch = {"model_dir": folder, "artifact_dir": folder}
        differences, failure = _run(replace(settings, tensor_parallel_size=ranks, **scratch))
    print(f"{'took':<21}{time.monotonic() - began:.0f} s")
    for case, each in differences.items():
        print(f"{case:<21}{_summary(each)}")
    print(f"{'result':<21}{f'FAILED: {failure}' if failure else 'PASSED'}")
    return int(bool(failure))


def main() -> int:
    """Runs the test for an engine, which sends the settings and reads the cause of a failure."""
    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    die_with_parent(leftovers=settings.model_dir)
    if settings.log_level == "info":  # its servers' lines would pass for the real one's
        settings = replace(settings, log_level="warning")
    logs.configure("self-test", settings.log_level, settings.log_format)
    logs.set_title("self-test")
    if failure := _run(settings)[1]:
        Path(settings.model_dir, CAUSE_FILE).write_text(failure)
    return int(bool(failure))


def _run(settings: Settings) -> tuple[Differences, str | None]:
    """Returns the differences, and any failure. `model_dir` must be an empty folder."""
    try:
        write_tiny_model(Path(settings.model_dir), settings.ranks)
        differences = _compare(*_tested_and_reference(settings))
    except (StartupError, StageDiedError, OSError, httpx2.HTTPError) as error:
        return {}, str(error)
    in_fp32 = settings.dtype in ("auto", "float32") and not settings.weight_format.bits
    for case, each in differences.items():
        # In 16 bits a near-tie can pick another expert, so single tokens may differ by much.
        if not (max(each) < 1e-3 if in_fp32 else statistics.median(each) < 0.1):
            return differences, f"the device disagrees with the CPU on {case}: {_summary(each)}"
    return differences, None


def _summary(differences: list[float]) -> str:
    largest, median = max(differences), statistics.median(differences)
    return f"logprobs differ by up to {largest:.1e}, with a median of {median:.1e}"


def _tested_and_reference(settings: Settings) -> tuple[Settings, Settings]:
    common = Settings(
        model_dir=settings.model_dir,
        port=0,
        api_key=(secrets.token_hex(),),
        dtype=settings.dtype,
        quantization=settings.quantization,
        max_num_seqs=4,
        log_level=settings.log_level,
        log_format=settings.log_format,
    )
    tested = replace(
        common, device=settings.device, tensor_parallel_size=settings.ranks, skip_self_test=True
    )
    platform = platform_of(settings)
    if platform.static_shapes is False:
        tested = replace(tested, max_num_batched_tokens=CONTEXT)
    else:
        tested = replace(tested, static_shapes=True, **BUCKETS)
    tested = replace(tested, **{x: getattr(settings, x) for x in platform.self_test_settings})
    return tested, replace(common, device=CPU.name)


def _compare(tested: Settings, reference: Settings) -> Differences:
    with Server(Config.of_one_model(tested)) as server:
        replies = {
            case: _logprobs(server, prompts, max_tokens=OUTPUT_TOKENS, echo=echo)
            for case, (prompts, echo) in CASES.items()
        }
    differences: Differences = {case: [] for case in CASES}
    with Server(Config.of_one_model(reference)) as server:
        for case, (prompts, _) in CASES.items():
            for prompt, reply in zip(prompts, replies[case], strict=True):
                tokens = prompt + [int(token) for token in reply["tokens"][-OUTPUT_TOKENS:]]
                [expected] = _logprobs(server, [tokens], max_tokens=0, echo=True)
                # From the end, since a reply may lack the prompt. A first token has no logprob.
                reference_logprobs = expected["token_logprobs"][:0:-1]
                pairs = zip(reply["token_logprobs"][::-1], reference_logprobs, strict=False)
                differences[case] += [abs(first - second) for first, second in pairs]
    return differences


def _logprobs(server: Server, prompts: list[list[int]], **options: object) -> list[Any]:
    body = {"prompt": prompts, "logprobs": 0, "temperature": 1, "seed": 0} | options
    headers = {"Authorization": f"Bearer {server.config.server.api_key[0]}"}
    url = f"{server.url}/v1/completions"
    reply = httpx2.post(url, json=body, headers=headers, timeout=600, trust_env=False)
    return [choice["logprobs"] for choice in reply.raise_for_status().json()["choices"]]


if __name__ == "__main__":
    sys.exit(main())
