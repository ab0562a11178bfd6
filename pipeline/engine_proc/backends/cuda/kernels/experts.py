"""A mixture of experts in which each expert reads its weights once, and only if it was chosen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.engine_proc.backends.cuda.kernels.matmul import Routes, matmul
from pipeline.engine_proc.models.ops import ExpertBank


def experts(x: Tensor, scores: Tensor, bank: ExpertBank) -> Tensor:
    (tokens, width), num_local, active = x.shape, len(bank.scales), bank.config.active
    weights = x.new_empty(tokens, active, dtype=torch.float32)
    lists = x.new_empty(num_local, tokens, dtype=torch.int32)
    routes = Routes(lists, lists.new_zeros(num_local), active)
    _route[(tokens,)](
        scores, bank.first, bank.scales, weights, lists, routes.counts,
        scores.shape[1], num_local, active, bank.config.normalize,
        triton.next_power_of_2(scores.shape[1]), num_warps=1,
    )  # fmt: skip
    outputs = matmul(matmul(x, bank.gate_up, routes), bank.down, routes)
    out = torch.empty_like(x)
    _combine[tokens, triton.cdiv(width, 512)](outputs, weights, out, active, width, 512)
    return out


@triton.jit
def _route(
    scores: tl.tensor,
    first: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    experts: tl.constexpr,
    num_local: tl.constexpr,
    active: tl.constexpr,
    normalize: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Adds a token to its experts' lists. Another rank's expert gets a weight of zero."""
    token, expert = tl.program_id(0), tl.arange(0, block)
    score = tl.load(scores + token * experts + expert, expert < experts, -float("inf"))
    weight = tl.exp(score.to(tl.float32) - tl.max(score))
    # Even with a NaN, a token must take distinct experts that exist.
    left, place = tl.where(weight >= 0, weight, 0.0), tl.full([block], -1, tl.int32)
    for choice in range(active):
        best = expert == tl.argmax(left, 0)
        left, place = tl.where(best, -1.0, left), tl.where(best, choice, place)
    chosen, local_id = place >= 0, expert - tl.load(first)
    is_local, row = chosen & (local_id >= 0) & (local_id < num_local), token * active + place
    total = tl.sum(tl.where(chosen, weight, 0.0) if normalize else weight)
    tl.store(weights + row, weight / total * tl.load(scales + local_id, is_local, 0.0), chosen)
    list_index = tl.atomic_add(counts + local_id, 1, is_local, sem="relaxed")
    tl.store(lists + local_id * tl.num_programs(0) + list_index, row, is_local)


@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    active: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(active):
        row = token * active + choice
        weight = tl.load(weights + row)
        written = tl.where(weight == 0, 0, width)  # none, for another rank's expert
        total += weight * tl.load(outputs + row * width + column, column < written, 0.0)
    tl.store(out + token * width + column, total, column < width)
