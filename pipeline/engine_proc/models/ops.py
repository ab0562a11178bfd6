"""The operations that a model is made of, and that a back end supplies.

A model does all its arithmetic through them, takes every input as an argument and never reads a
tensor's value or a rank. So a back end can run it eagerly, or record it once and replay that.
What differs between ranks is in the parameters. Activations have a row for each token of the step.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pipeline.checkpoint.architecture import Activation, Experts


class Batch(NamedTuple):
    """One pass's inputs. All but the temperatures are int32."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    output_rows: Tensor  # [outputs]: the rows that need logits
    temperatures: Tensor  # [outputs]
    slots: Tensor  # [cache groups, tokens]: where each token's keys and values go
    block_tables: Tensor  # [cache groups, sequences, blocks]
    table_starts: Tensor  # [cache groups, sequences]: the position at which each table begins
    # For kernels that take any mix of sequences. Their tables all begin at position 0.
    row_starts: Tensor | None = None  # [sequences + 1]
    table_rows: Tensor | None = None  # [sequences]: which of the block tables is each one's


class CacheLayout(NamedTuple):
    """One layer's part of the KV cache."""

    heads: int
    head_size: int
    group: int
    window: int | None

    @property
    def width(self) -> int:
        """The numbers in one token's keys and values."""
        return 2 * self.heads * self.head_size


def parameter(value: Tensor) -> nn.Parameter:
    """A tracer freezes any tensor that is not a parameter into the graph."""
    return nn.Parameter(value, requires_grad=False)


def offset(part: range) -> nn.Parameter:
    """Where this rank's part begins. As a Python number, rank 0's would be traced for all."""
    return parameter(torch.tensor([part.start], dtype=torch.int32))


class Matrix(nn.Module):
    """A linear layer's parameters, in whatever layout the back end chose."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        rows: int,
        gate: Activation | None,
        scales: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.weight = parameter(weight)
        self.bias = None if bias is None else parameter(bias)
        self.scales = None if scales is None else parameter(scales)  # of an int8 weight's rows
        self.gate = gate
        self.width = rows // 2 if gate else rows  # of its result


class ExpertBank(nn.Module):
    """The experts that one rank holds."""

    def __init__(
        self, config: Experts, mine: range, gate_up: Matrix, down: Matrix, scales: Tensor
    ) -> None:
        super().__init__()
        self.config = config
        self.first = offset(mine)
        self.gate_up = gate_up
        self.down = down
        self.scales = parameter(scales)  # one for each, on its routing weight


class Ops(Protocol):
    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        gate: Activation | None = None,
        exact: bool = False,
    ) -> Matrix:
        """From an [out, in] weight, or a stack of them. A gated one has the gate's rows first.

        An `exact` one is never quantized.
        """

    def cache(self, layouts: Sequence[CacheLayout], pages: int) -> Tensor:
        """Allocates keys and values for layers that share their pages, one of each cache group.

        A page is the least memory that holds a whole number of blocks for each of the layers.
        """

    def embed(self, table: Matrix, first_id: Tensor, batch: Batch) -> Tensor:
        """The table's rows are the ids from `first_id` on. Any other id gives zeros."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """With a gated matrix, activation(gate(x)) * up(x)."""

    def norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """The RMS norm of x + residual, and that sum."""

    def norm_heads(self, x: Tensor, weights: Tensor, epsilon: float) -> Tensor:
        """Norms the first heads of each row, each with its own row of `weights`."""

    def rope(self, queries: Tensor, angles: Tensor, batch: Batch) -> Tensor: ...

    def rope_and_store(
        self, qkv: Tensor, angles: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Rotates queries and keys, and stores keys and values. Returns the queries and cache."""

    def attention(
        self, queries: Tensor, cache: Tensor, layout: CacheLayout, scale: float, batch: Batch
    ) -> Tensor: ...

    def experts(self, x: Tensor, scores: Tensor, bank: ExpertBank) -> Tensor:
        """Routes by the softmax of `scores`, and sums those chosen experts that are in the bank."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: Tensor) -> Tensor:
        """The factor is one number, and is first rounded to the type of x."""

    def gate(self, x: Tensor, y: Tensor, activation: Activation) -> Tensor:
        """activation(x) * y."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor: ...

    def output_rows(self, x: Tensor, batch: Batch) -> Tensor: ...

    def all_reduce(self, *parts: Tensor) -> Sequence[Tensor]:
        """Each one's sum over the ranks, in a single exchange."""
