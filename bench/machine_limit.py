"""Measure an x86 CPU's or a GPU's bandwidth and arithmetic, and the most a workload could get."""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from common.local_server import DEFAULT_MODEL
from common.workloads import NAMED, Workload
from pipeline.checkpoint.architecture import Architecture
from pipeline.checkpoint.download import locate_model
from pipeline.checkpoint.families import read_architecture
from pipeline.engine_proc.backends.cpu import build
from pipeline.engine_proc.backends.cpu.memory import Arena
from pipeline.machine import usable_cores

FLOATS = 1 << 26  # for each core, far more than a cache holds


class Rates(NamedTuple):
    bytes_read: float
    multiply_adds: float
    int8_multiply_adds: float
    kv_value_bytes: int


def best_rate(work: Callable[[int], float]) -> float:
    """Returns the best rate of `work` on all cores at once. `work` returns how much it did."""
    cores, rates = usable_cores(), []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(15):
            began = time.perf_counter()
            rates.append(sum(pool.map(work, range(cores))) / (time.perf_counter() - began))
    return max(rates)


def measure_cpu(bfloat16: bool) -> Rates:
    variant, source = build.supported_variants()[0], Path(__file__).with_suffix(".cpp")
    if bfloat16 and not variant.multiplies_bf16:
        raise SystemExit("this CPU has no bf16 instructions")
    flags = f"-O2 -shared -fPIC {variant.flags} -DLANES={variant.lanes} -I{build.SOURCES}".split()
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["c++", *flags, source, "-o", f"{scratch}/loops.so"], check=True)
        loops = ctypes.CDLL(f"{scratch}/loops.so")
    multiply = loops.multiply_bfloat16 if bfloat16 else loops.multiply_floats
    multiply.restype = loops.multiply_shorts.restype = ctypes.c_int64
    memory: torch.Tensor = Arena().zeros(usable_cores(), FLOATS).fill_(1)

    def read(core: int) -> float:
        loops.read_all(ctypes.c_void_p(memory[core].data_ptr()), ctypes.c_int64(FLOATS))
        return 4 * FLOATS

    iterations = ctypes.c_int64(20_000_000)
    return Rates(
        best_rate(read),
        best_rate(lambda _: multiply(iterations)),
        best_rate(lambda _: loops.multiply_shorts(iterations)),
        kv_value_bytes=2 if bfloat16 else 4,
    )


def measure_gpu() -> Rates:
    """Times a sum over 2 GiB, and a large matmul in bfloat16, which int8 weights also use."""

    def min_time(work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(10):
                work()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - began) / 10)
        return min(times)

    memory = torch.randn(1 << 29, device="cuda")
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    multiply_adds = len(square) ** 3 / min_time(lambda: square @ square)
    return Rates(
        memory.nbytes / min_time(memory.sum), multiply_adds, multiply_adds, kv_value_bytes=2
    )


def min_seconds(workload: Workload, arch: Architecture, weight_bytes: int, rates: Rates) -> float:
    """Returns the roofline time with full batches: each step is memory- or compute-bound."""
    bandwidth, floats, integers, kv_value_bytes = rates
    linear = integers if weight_bytes == 1 else floats
    head = arch.vocab_size * arch.hidden_size
    body = arch.parameters() - head * (1 if arch.tied_head else 2)
    attention = sum(2 * arch.heads * layer.head_size for layer in arch.layers)

    def arithmetic(start: int, end: int) -> float:
        return (end - start) * (body / linear + attention * (start + end) / 2 / floats)

    token_bytes = kv_value_bytes * sum(
        x.kv_values_per_token(1) for x in arch.layers if not x.window and x.kv_source is None
    )
    shared, width = workload.shared_tokens, workload.concurrency
    prompt = shared + workload.prompt_tokens
    seconds = arithmetic(0, shared) + workload.requests * arithmetic(shared, prompt)
    for length in range(prompt, prompt + workload.output_tokens - 1):
        cache = token_bytes * (shared + width * (length - shared))
        reading = ((body + head) * weight_bytes + cache) / bandwidth
        step = max(reading, width * (arithmetic(length, length + 1) + head / linear))
        seconds += workload.requests / width * step
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-dir", default=DEFAULT_MODEL)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="a CPU with --dtype bfloat16")
    arguments = parser.parse_args()
    arch = read_architecture(locate_model(arguments.model_dir, "config"))
    rates = measure_gpu() if arguments.device == "cuda" else measure_cpu(arguments.bfloat16)
    print(
        f"{rates.bytes_read / 1e9:.1f} GB/s, {rates.multiply_adds / 5e8:.0f} GFLOP/s, "
        f"{rates.int8_multiply_adds / 5e8:.0f} GOP/s with int8 weights"
    )
    print("workload  weights  out tok/s  in tok/s")
    for name in ("single", "batch", "prefill", "prefix"):
        for weights, size in (("16-bit", 2), ("int8", 1)):
            each = NAMED[name]
            rate = each.requests / min_seconds(each, arch, size, rates)
            taken = rate * (each.shared_tokens + each.prompt_tokens)
            print(f"{name:<10}{weights:<8}{rate * each.output_tokens:>10.1f}{taken:>10.0f}")


if __name__ == "__main__":
    main()
