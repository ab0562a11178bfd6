"""The layers that model families share. Each loads its own rank's slice of the weights.

Attention, the MLP and the experts return a partial sum, which the caller reduces over the ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.checkpoint.architecture import Activation, Architecture
from pipeline.engine_proc.models.ops import (
    Batch,
    CacheLayout,
    ExpertBank,
    Matrix,
    Ops,
    offset,
    parameter,
)
from pipeline.engine_proc.models.weights import Weights
from pipeline.planning.kv_layout import KvLayout


class Parts(NamedTuple):
    """What layers are built from."""

    ops: Ops
    weights: Weights
    shape: Architecture

    def whole(self, name: str, rows: int, columns: int) -> Matrix:
        """A small matrix that every rank holds. In a router, a small error changes the expert."""
        return self.ops.matrix(self.weights.matrix(f"{name}.weight", [rows, columns]), exact=True)

    def fan_out(
        self, projections: list[tuple[str, int, range]], bias: bool, gate: Activation | None = None
    ) -> Matrix:
        """Joins slices of projections from the hidden state, each a name, a width and a part."""
        hidden, weights = self.shape.hidden_size, self.weights
        rows = [
            weights.matrix(f"{name}.weight", [n, hidden], part) for name, n, part in projections
        ]
        biases = [weights.vector(f"{name}.bias", n, part) for name, n, part in projections if bias]
        return self.ops.matrix(torch.cat(rows), torch.cat(biases) if bias else None, gate)

    def fan_in(self, name: str, width: int, part: range, bias: bool) -> Matrix:
        """The projection of such a slice back to the hidden state."""
        hidden = self.shape.hidden_size
        weight = self.weights.matrix(f"{name}.weight", [hidden, width], columns=part)
        return self.ops.matrix(
            weight, self.weights.addend(f"{name}.bias", hidden) if bias else None
        )


class Embedding(nn.Module):
    """Each rank holds a range of the vocabulary."""

    def __init__(self, parts: Parts, name: str, width: int, columns: range | None = None) -> None:
        super().__init__()
        self.ops, size = parts.ops, parts.shape.vocab_size
        mine = parts.weights.part(size)
        self.table = self.ops.matrix(parts.weights.matrix(name, [size, width], mine, columns))
        self.first_id = offset(mine)

    def forward(self, batch: Batch) -> Tensor:
        return self.ops.all_reduce(self.ops.embed(self.table, self.first_id, batch))[0]


class Norm(nn.Module):
    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        self.ops, self.epsilon = parts.ops, parts.shape.norm_epsilon
        self.weight = parameter(parts.weights.vector(f"{name}.weight", parts.shape.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return self.of_sum(x, None)[0]

    def of_sum(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.ops.norm(x, residual, self.weight, self.epsilon)


class Attention(nn.Module):
    def __init__(self, parts: Parts, name: str, index: int) -> None:
        super().__init__()
        self.ops, weights, shape = parts
        layer = shape.layers[index]
        size = layer.head_size
        queries, keys = weights.part(shape.heads, size), weights.kv_part(layer.kv_heads, size)
        group, self.cache_index = KvLayout(shape).places[index]
        self.layout = CacheLayout(len(keys) // size, size, group, layer.window)
        self.scale: float = shape.attention_scale or size**-0.5
        self.epsilon = shape.norm_epsilon
        self.stores = layer.kv_source is None

        projections = [(f"{name}.q_proj", shape.heads * size, queries)]
        if self.stores:
            for kind in ("k", "k" if layer.values_from_keys else "v"):
                projections.append((f"{name}.{kind}_proj", layer.kv_heads * size, keys))
        else:  # some checkpoints keep these, unused
            weights.skip(f"{name}.k_", f"{name}.v_")
        self.qkv = parts.fan_out(projections, shape.qkv_bias)
        self.out = parts.fan_in(f"{name}.o_proj", shape.heads * size, queries, shape.out_bias)

        norms = []
        if shape.qk_norm:
            norms += [weights.vector(f"{name}.q_norm.weight", size)] * (len(queries) // size)
        if shape.qk_norm and self.stores:
            norms += [weights.vector(f"{name}.k_norm.weight", size)] * self.layout.heads
            norms += [torch.ones(size)] * (self.layout.heads if shape.v_norm else 0)
        self.head_norms = parameter(torch.stack(norms)) if norms else None

    def forward(
        self, x: Tensor, angles: Tensor, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        ops = self.ops
        x = ops.linear(x, self.qkv)
        if self.head_norms is not None:
            x = ops.norm_heads(x, self.head_norms, self.epsilon)
        if self.stores:
            queries, cache = ops.rope_and_store(x, angles, cache, self.layout, batch)
        else:
            queries = ops.rope(x, angles, batch)
        mixed = ops.attention(queries, cache, self.layout, self.scale, batch)
        return ops.linear(mixed, self.out), cache


class GatedMLP(nn.Module):
    def __init__(self, parts: Parts, name: str, size: int) -> None:
        super().__init__()
        self.ops, weights, shape = parts
        mine = weights.part(size)
        projections = [(f"{name}.{kind}_proj", size, mine) for kind in ("gate", "up")]
        self.gate_up = parts.fan_out(projections, shape.mlp_bias, shape.activation)
        self.down = parts.fan_in(f"{name}.down_proj", size, mine, shape.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.linear(self.ops.linear(x, self.gate_up), self.down)


class MixtureOfExperts(nn.Module):
    """Every rank routes alike, and holds whole experts: a slice of one would be too narrow."""

    def __init__(self, parts: Parts, name: str, router: str, scales: str | None = None) -> None:
        super().__init__()
        self.ops, weights, shape = parts
        assert shape.experts
        count, size, hidden = shape.experts.count, shape.experts.size, shape.hidden_size
        mine = weights.part(count)
        if f"{name}.0.up_proj.weight" in weights:  # one tensor for each expert

            def stacked(kind: str, *sizes: int) -> Tensor:
                return torch.stack(
                    [weights.matrix(f"{name}.{n}.{kind}.weight", [*sizes]) for n in mine]
                )

            halves = [stacked(kind, size, hidden) for kind in ("gate_proj", "up_proj")]
            gate_up, down = torch.cat(halves, dim=1), stacked("down_proj", hidden, size)
            weights.skip(*(f"{name}.{n}." for n in range(count) if n not in mine))
        else:
            gate_up = weights.matrix(f"{name}.gate_up_proj", [count, 2 * size, hidden], mine)
            down = weights.matrix(f"{name}.down_proj", [count, hidden, size], mine)
        self.router = parts.whole(router, count, hidden)
        self.bank = ExpertBank(
            shape.experts,
            mine,
            self.ops.matrix(gate_up, gate=shape.activation),
            self.ops.matrix(down),
            weights.vector(scales, count, mine) if scales else torch.ones(len(mine)),
        )

    def forward(self, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        scores = self.ops.linear(x if routed_by is None else routed_by, self.router)
        return self.ops.experts(x, scores, self.bank)
