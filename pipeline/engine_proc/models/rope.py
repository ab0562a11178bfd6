"""RoPE's table of angles, with each kind of scaling."""

import math

import torch
from torch import Tensor

from pipeline.checkpoint.rope import Rope


def rope_angles(rope: Rope, head_size: int, length: int) -> Tensor:
    """Returns each position's cosines and then its sines, rounded in fp32 as in training."""
    pairs = torch.arange(head_size // 2, dtype=torch.float32)
    frequencies = 1 / rope.rope_theta ** (2 * pairs / head_size)
    if rope.rope_type != "default":
        kept = _extrapolation_factor(rope, pairs, frequencies)
        frequencies = frequencies * kept + frequencies / rope.factor * (1 - kept)
    frequencies[int(rope.partial_rotary_factor * head_size // 2) :] = 0
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * _attention_factor(rope)


def _extrapolation_factor(rope: Rope, pairs: Tensor, frequencies: Tensor) -> Tensor:
    """Returns 1 for a pair that turns often in the original context, 0 for one to interpolate."""
    original = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns, low = original * frequencies / math.tau, rope.low_freq_factor
        return ((turns - low) / max(rope.high_freq_factor - low, 1e-6)).clamp(0, 1)
    if rope.rope_type == "yarn":
        first, last = (
            len(pairs) * math.log(original / (math.tau * turns), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(pairs) - 1)
        return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.zeros_like(pairs)


def _attention_factor(rope: Rope) -> float:
    """Returns the scale on queries and keys, by which YaRN sharpens attention."""
    if rope.rope_type != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(rope.factor, 1))
    scale, divisor = rope.mscale, rope.mscale_all_dim
    default = (1 + growth * scale) / (1 + growth * divisor) if scale and divisor else 1 + growth
    return rope.attention_factor or default
