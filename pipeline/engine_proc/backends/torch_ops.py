"""The operations in plain torch: the static graphs' building blocks, and the kernels' reference.

No shape depends on a value, and the sequences of a batch must all have the same number of rows.
Only constructs that Neuron compiles appear: masks are `where` with a finite number, never a Python
scalar (which lowers to fp64), and no index can be out of range.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.checkpoint.architecture import Activation
from pipeline.checkpoint.quantization import UNQUANTIZED, WeightFormat
from pipeline.engine_proc.backends.collectives import Collectives
from pipeline.engine_proc.models.batch import Batch
from pipeline.engine_proc.models.linear import LinearWeight, quantize
from pipeline.engine_proc.models.ops import CacheLayout, ExpertBank, Ops
from pipeline.planning.limits import BLOCK_SIZE


def masked(keep: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    return torch.where(keep, x, torch.full_like(x, otherwise))


def arange_like(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


class TorchOps(Ops):
    """Ops whose weights, activations and cache share a dtype. Norms, RoPE and softmax use fp32."""

    def __init__(
        self,
        dtype: torch.dtype = torch.float32,
        ranks: Collectives | None = None,
        format: WeightFormat = UNQUANTIZED,
    ) -> None:
        """Quantized weights stay quantized in memory, and are cast where they are used."""
        self.dtype = dtype
        self.ranks = ranks or Collectives()
        self._format = format

    def linear_weight(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        gate: Activation | None = None,
        exact: bool = False,
    ) -> LinearWeight:
        bias, rows = None if bias is None else bias.to(self.dtype), weight.shape[-2]
        if self._format.bits and not exact:
            weight, scales = quantize(weight.contiguous(), self._format)
            return LinearWeight(weight, bias, rows, gate, self._format, scales)
        weight = weight.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        return LinearWeight(weight, bias, rows, gate)

    def cache(self, layouts: Sequence[CacheLayout], pages: int) -> Tensor:
        """Returns a cache with whole rows per token in any layer, since a reshape could copy."""
        widths = [layout.width for layout in layouts]
        row = math.gcd(*widths)
        return torch.empty(pages * BLOCK_SIZE * math.lcm(*widths) // row, row, dtype=self.dtype)

    def store(self, cache: Tensor, rows: Tensor, entries: Tensor) -> Tensor:
        return cache.index_put_((rows,), entries)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, indices = torch.topk(x, k, dim=1)
        return values, indices.to(torch.int32)

    def embed(self, table: LinearWeight, first_id: Tensor, batch: Batch) -> Tensor:
        rows, local = _local_indices(batch.token_ids - first_id, table.width)
        found = table.data.index_select(0, rows)
        if table.scales is not None:
            found = (found.float() * table.scales.index_select(0, rows)[:, None]).to(self.dtype)
        return masked(local[:, None], found)

    def linear(self, x: Tensor, matrix: LinearWeight) -> Tensor:
        if matrix.scales is None:
            return self._gated(functional.linear(x, matrix.data, matrix.bias), matrix)
        out = self._matmul(x, matrix)
        return self._gated(out if matrix.bias is None else out + matrix.bias, matrix)

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        fp32 = total.float()
        normed = fp32 * torch.rsqrt((fp32 * fp32).mean(-1, keepdim=True) + epsilon) * weight
        return normed.to(self.dtype), total

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        end = weights.numel()
        heads = x[:, :end].reshape(-1, *weights.shape)
        normed = self.norm(heads, None, weights, epsilon)[0].flatten(1)
        return normed if end == x.shape[1] else torch.cat([normed, x[:, end:]], dim=1)

    def rope(self, queries: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        cos, sin = angles.index_select(0, batch.positions)[:, None].chunk(2, dim=-1)
        first, second = queries.float().reshape(len(queries), -1, angles.shape[1]).chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return rotated.flatten(1).to(self.dtype)

    def rope_and_store(
        self, qkv: Tensor, angles: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        width = layout.heads * layout.head_size
        rotated = self.rope(qkv[:, :-width], angles, batch)
        entries = torch.cat([rotated[:, -width:], qkv[:, -width:]], dim=1).view(-1, cache.shape[1])
        rows, rows_each = batch.slots[layout.group], layout.width // cache.shape[1]
        if rows_each > 1:
            rows = (rows[:, None] * rows_each + arange_like(rows_each, rows)).flatten()
        return rotated[:, :-width], self.store(cache, rows, entries)

    def attention(
        self, queries: Tensor, cache: Tensor, layout: CacheLayout, scale: float, batch: Batch
    ) -> Tensor:
        tables, starts = batch.block_tables[layout.group], batch.table_starts[layout.group]
        sequences, rows = len(tables), len(queries) // len(tables)
        if layout.window:  # the table begins at the window, so the rest is never seen
            tables = tables[:, : (layout.window + rows - 3) // BLOCK_SIZE + 2]
        length = tables.shape[1] * BLOCK_SIZE
        key_positions = starts[:, None, None] + arange_like(length, tables)
        distance = batch.positions.view(sequences, rows, 1) - key_positions
        visible = (distance >= 0) & (distance < layout.window) if layout.window else distance >= 0

        blocks = cache.view(-1, BLOCK_SIZE * layout.width // cache.shape[1], cache.shape[1])
        context = blocks.index_select(0, tables.flatten())
        keys, values = context.view(sequences, length, 2, layout.heads, -1).unbind(2)
        # A slot that no query sees may hold anything, and zero times NaN is still NaN.
        values = masked(visible.any(dim=1)[:, :, None, None], values)

        # [sequences, KV heads, rows, size], where all the queries of a KV head are its rows.
        grouped = queries.reshape(sequences, rows, layout.heads, -1, layout.head_size)
        grouped = grouped.permute(0, 2, 3, 1, 4).flatten(2, 3)
        # In 16 bits, large scores would lose the differences that softmax needs, or overflow.
        scores = grouped.float() @ keys.transpose(1, 2).float().mT * scale
        scores = scores.view(sequences, layout.heads, -1, rows, length)
        scores = masked(visible[:, None, None], scores, torch.finfo(torch.float32).min)
        out = scores.softmax(-1).to(self.dtype).flatten(2, 3) @ values.transpose(1, 2)
        out = out.reshape(sequences, layout.heads, -1, rows, layout.head_size)
        return out.permute(0, 3, 1, 2, 4).reshape(queries.shape)

    def experts(self, x: Tensor, router_logits: Tensor, bank: ExpertBank) -> Tensor:
        count, active = len(bank.scales), bank.config.active
        weights, chosen = self.top_k(router_logits.float().softmax(-1), active)
        if bank.config.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        chosen, local = _local_indices(chosen - bank.first, count)
        weights = masked(local, weights)
        if len(x) * active < count:  # fewer weights to read if they are gathered
            chosen = chosen.flatten()
            inputs = x[:, None].expand(-1, active, -1).reshape(len(chosen), 1, -1)
            inner = self._gated(self._matmul(inputs, bank.gate_up, chosen), bank.gate_up)
            outputs = self._matmul(inner, bank.down, chosen)
            weights = weights * bank.scales.index_select(0, chosen).view(weights.shape)
            return (outputs.view(len(x), active, -1) * weights[:, :, None]).sum(1).to(self.dtype)
        # Every expert runs on every token, so none is ever dropped for want of capacity.
        selected = chosen[:, :, None] == arange_like(count, chosen)
        weights = masked(selected, weights[:, :, None].expand(selected.shape)).sum(1) * bank.scales
        inner = functional.linear(x, bank.gate_up.data.flatten(0, 1).to(self.dtype))
        inner = _scaled(inner.view(len(x), count, -1), bank.gate_up.scales)
        outputs = self._matmul(self._gated(inner, bank.gate_up).transpose(0, 1), bank.down)
        return (outputs * weights.T[:, :, None]).sum(0).to(self.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: Tensor) -> Tensor:
        return x * factor.to(x.dtype)

    def gate(self, x: Tensor, y: Tensor, activation: Activation) -> Tensor:
        if activation == "silu":
            return functional.silu(x) * y
        return functional.gelu(x, approximate="tanh") * y

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x.float() * (1 / cap)) * cap

    def output_rows(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, batch.output_rows)

    def call(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # Parameters are fp32, and the GPU's kernels take a row's width for its stride.
        return function(*inputs).to(self.dtype).contiguous()

    def all_reduce(self, *parts: Tensor) -> Sequence[Tensor]:
        if self.ranks.size == 1:
            return parts
        return self.ranks.all_reduce(torch.stack(parts).float()).to(self.dtype).unbind()

    def _matmul(self, x: Tensor, matrix: LinearWeight, chosen: Tensor | None = None) -> Tensor:
        """Multiplies x by a matrix, by each matrix of a stack, or by the `chosen` ones."""

        def select(stack: Tensor) -> Tensor:
            return stack if chosen is None else stack.index_select(0, chosen)

        out = x @ select(matrix.data).to(self.dtype).mT
        return out if matrix.scales is None else _scaled(out, select(matrix.scales)[..., None, :])

    def _gated(self, x: Tensor, matrix: LinearWeight) -> Tensor:
        if matrix.gate is None:
            return x
        gate, up = x.chunk(2, dim=-1)
        return self.gate(gate, up, matrix.gate)


class FunctionalOps(TorchOps):
    """Ops for tracers, which need the updated cache as an output and alias it themselves."""

    def cache(self, layouts: Sequence[CacheLayout], pages: int) -> Tensor:
        return super().cache(layouts, pages).zero_()

    def store(self, cache: Tensor, rows: Tensor, entries: Tensor) -> Tensor:
        return cache.index_put((rows,), entries)


def _scaled(out: Tensor, scales: Tensor | None) -> Tensor:
    return out if scales is None else (out.float() * scales).to(out.dtype)


def _local_indices(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the indices with 0 for any out of range, and a mask of those in range."""
    inside = (indices >= 0) & (indices < count)
    return masked(inside, indices), inside
