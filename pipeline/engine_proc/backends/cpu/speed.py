"""How fast this CPU multiplies, which decides how many tokens a step may take.

The width of its vectors does not tell: some CPUs run a 512-bit instruction as two halves.
"""

import timeit

import torch

from pipeline.checkpoint.architecture import Architecture
from pipeline.config import Settings
from pipeline.engine_proc.backends.cpu.build import Variant
from pipeline.engine_proc.backends.cpu.native_ops import NativeOps
from pipeline.machine import GIB
from pipeline.messages.passes import PassInputs
from pipeline.planning.limits import CPU_SEQUENCES, MOST_BATCHED_TOKENS, CacheSizer

# Of multiplying, in one step. A longer step would be a visible pause in the running streams.
STEP_SECONDS = 0.18
FEWEST_TOKENS = 96  # with fewer, a step waits for the weights to be read
PLAIN_TORCH_RATE = 40e9
ROWS, SIZE = 96, 512  # half a millisecond of work, within the cache


def multiplies_per_second(variant: Variant | None) -> float:
    """Of one core. The best of many short tries, since other processes are starting too."""
    if variant is None:
        return PLAIN_TORCH_RATE
    ops = NativeOps(variant, 1, ROWS)
    ops.linear(ops.program.buffer(SIZE), ops.matrix(torch.ones(SIZE, SIZE, dtype=torch.bfloat16)))
    rows = PassInputs([0] * ROWS, [], [], [], [], [0, ROWS])  # a product reads no more
    return ROWS * SIZE**2 / min(timeit.repeat(lambda: ops.program.run(rows), number=1, repeat=20))


def tokens_per_step(rate: float, parameters: int) -> int:
    affordable = round(rate * STEP_SECONDS / parameters / 32) * 32
    return min(max(affordable, FEWEST_TOKENS), MOST_BATCHED_TOKENS)


def within_the_cache(tokens: int, settings: Settings, arch: Architecture, value_bytes: int) -> int:
    """With sliding windows, a longer step takes more of the cache.

    The context must not depend on a timing, or a restarted engine could not take the same requests.
    """
    sizers = (
        CacheSizer(settings, arch, value_bytes, CPU_SEQUENCES, each)
        for each in (FEWEST_TOKENS, tokens)
    )
    least, needed = (sizer.request_bytes(sizer.length) for sizer in sizers)
    return tokens if needed <= max(least, (settings.kv_cache_gb or 0) * GIB) else FEWEST_TOKENS
