"""Sampling as sampling/sampler.py defines it, with no sort: bisection finds each cutoff.

Weights are compared by their bits, which order positive floats as their values do.
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 8192
ONE = tl.constexpr(0x3F800000)  # the best token's weight
STRIDE = tl.constexpr(4 << 23)  # a factor of 16. Most cutoffs are near the top, so start there
NO_LIMIT = tl.constexpr(2**31 - 1)


def sample(logits: Tensor, all_options: Tensor, tokens: Tensor) -> None:
    """Writes each row's token, or -1 if it has no distribution. The logits are overwritten.

    A row's options are six doubles: row, temperature, top_k, top_p, min_p and a uniform number.
    """
    size = logits.shape[1]
    block = min(triton.next_power_of_2(size), BLOCK)
    _sample[(len(all_options),)](logits, all_options, tokens, size, block, num_warps=16)


@triton.jit
def _sample(
    logits: tl.tensor,
    all_options: tl.tensor,
    tokens: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    options = all_options + tl.program_id(0) * 6
    index, temperature = tl.load(options).to(tl.int64), tl.load(options + 1).to(tl.float32)
    row = logits + index * size
    best, token = _best(row, size, block)
    if (temperature > 0) & (token >= 0):
        for start in range(0, size, block):
            id = start + tl.arange(0, block)
            shifted = tl.load(row + id, id < size, -float("inf")) - best
            tl.store(row + id, tl.exp(shifted / temperature), id < size)
        tl.debug_barrier()
        token = _pick(row, options, size, block)
    tl.store(tokens + index, token)


@triton.jit
def _best(row: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    best, ids = tl.full([block], -float("inf"), tl.float32), tl.zeros([block], tl.int32)
    for start in range(0, size, block):
        id = start + tl.arange(0, block)
        logit = tl.load(row + id, id < size, -float("inf"))
        logit = tl.where(logit == logit, logit, float("inf"))
        best, ids = tl.maximum(best, logit), tl.where(logit > best, id, ids)
    largest = tl.max(best)
    first = tl.min(tl.where(best == largest, ids, size))
    return largest, tl.where(tl.abs(largest) < float("inf"), first, -1)


@triton.jit
def _pick(row: tl.tensor, options: tl.tensor, size: tl.constexpr, block: tl.constexpr) -> tl.tensor:
    """Returns the token. Each filter lowers the kept `mass` and raises `low`, the least weight."""
    top_k, top_p = tl.minimum(tl.load(options + 2), size).to(tl.int32), tl.load(options + 3)
    min_p, uniform = tl.load(options + 4).to(tl.float32), tl.load(options + 5)
    mass, count, low, _most = _scan(row, 1, size, block)
    if (top_k > 0) & (top_k < count):
        low, weight, above, passed = _bisect(row, low, top_k, mass, size, block)
        mass = above + (top_k - passed) * weight
    if top_p < 1:
        low, weight, above, passed = _bisect(row, low, NO_LIMIT, top_p * mass, size, block)
        mass = tl.minimum(mass, above + tl.ceil((top_p * mass - above) / weight) * weight)
    if min_p > 0:
        likely, count, least, _most = _scan(row, min_p.to(tl.int32, bitcast=True), size, block)
        mass, low = tl.minimum(mass, likely), tl.maximum(low, least)
    low, weight, above, passed = _bisect(row, low, NO_LIMIT, uniform * mass, size, block)

    # Equal weights go by id.
    to_pass, token = tl.minimum((uniform * mass - above) / weight, size).to(tl.int32), 0
    for start in range(0, size, block):
        id = start + tl.arange(0, block)
        equal = (tl.load(row + id, id < size, 0.0).to(tl.int32, bitcast=True) == low).to(tl.int32)
        found = tl.sum(equal)
        if found > 0:
            reached = (equal > 0) & (tl.cumsum(equal, 0) <= to_pass + 1)
            token, to_pass = tl.maximum(token, tl.max(tl.where(reached, id, 0))), to_pass - found
    return token


@triton.jit
def _bisect(
    row: tl.tensor,
    low: tl.tensor,
    max_count: tl.tensor,
    max_mass: tl.tensor,
    size: tl.constexpr,
    block: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the cutoff weight, as bits and as a number, and the mass and count above it."""
    high, above, passed = tl.full([], ONE, tl.int32), tl.zeros([], tl.float64), 0
    while low < high:
        pivot = high - tl.minimum((high - low) // 2, STRIDE)
        mass, count, least, most = _scan(row, pivot, size, block)
        if (count >= max_count) | (mass > max_mass):
            low = least
        else:
            high, above, passed = most, mass, count
    return low, low.to(tl.float32, bitcast=True).to(tl.float64), above, passed


@triton.jit
def _scan(
    row: tl.tensor, pivot: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the mass, count and least of the weights from `pivot` up, and the largest below."""
    mass, count = tl.zeros([block], tl.float32), tl.zeros([block], tl.int32)
    least, most = tl.full([block], ONE, tl.int32), tl.zeros([block], tl.int32)
    for start in range(0, size, block):
        id = start + tl.arange(0, block)
        weight = tl.load(row + id, id < size, 0.0)
        bits = weight.to(tl.int32, bitcast=True)
        up = bits >= pivot
        mass, count = mass + tl.where(up, weight, 0.0), count + up.to(tl.int32)
        least = tl.where(up, tl.minimum(least, bits), least)
        most = tl.where(up, most, tl.maximum(most, bits))
    return tl.sum(mass.to(tl.float64)), tl.sum(count), tl.min(least), tl.max(most)
