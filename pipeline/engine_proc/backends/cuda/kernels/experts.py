"""A mixture of experts in which each expert reads its weights once, and only if it was chosen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.engine_proc.backends.cuda.kernels.product import Routes, product
from pipeline.engine_proc.models.ops import ExpertBank


def experts(x: Tensor, scores: Tensor, bank: ExpertBank) -> Tensor:
    (tokens, width), held, active = x.shape, len(bank.scales), bank.config.active
    shares = x.new_empty(tokens, active, dtype=torch.float32)
    lists = x.new_empty(held, tokens, dtype=torch.int32)
    routes = Routes(lists, lists.new_zeros(held), active)
    _route[(tokens,)](
        scores, bank.first, bank.scales, shares, lists, routes.counts,
        scores.shape[1], held, active, bank.config.normalize,
        triton.next_power_of_2(scores.shape[1]), num_warps=1,
    )  # fmt: skip
    outputs = product(product(x, bank.gate_up, routes), bank.down, routes)
    out = torch.empty_like(x)
    _mix[tokens, triton.cdiv(width, 512)](outputs, shares, out, active, width, 512)
    return out


@triton.jit
def _route(
    scores: tl.tensor,
    first: tl.tensor,
    scales: tl.tensor,
    shares: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    experts: tl.constexpr,
    held: tl.constexpr,
    active: tl.constexpr,
    normalize: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Adds a token to its experts' lists. Another rank's expert gets a share of zero."""
    token, expert = tl.program_id(0), tl.arange(0, block)
    score = tl.load(scores + token * experts + expert, expert < experts, -float("inf"))
    weight = tl.exp(score.to(tl.float32) - tl.max(score))
    # Even with a NaN, a token must take distinct experts that exist.
    left, place = tl.where(weight >= 0, weight, 0.0), tl.full([block], -1, tl.int32)
    for turn in range(active):
        best = expert == tl.argmax(left, 0)
        left, place = tl.where(best, -1.0, left), tl.where(best, turn, place)
    chosen, own = place >= 0, expert - tl.load(first)
    here, row = chosen & (own >= 0) & (own < held), token * active + place
    total = tl.sum(tl.where(chosen, weight, 0.0) if normalize else weight)
    tl.store(shares + row, weight / total * tl.load(scales + own, here, 0.0), chosen)
    turn_in_list = tl.atomic_add(counts + own, 1, here, sem="relaxed")
    tl.store(lists + own * tl.num_programs(0) + turn_in_list, row, here)


@triton.jit
def _mix(
    outputs: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    active: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for turn in tl.static_range(active):
        row = token * active + turn
        share = tl.load(shares + row)
        written = tl.where(share == 0, 0, width)  # none, for another rank's expert
        total += share * tl.load(outputs + row * width + column, column < written, 0.0)
    tl.store(out + token * width + column, total, column < width)
