"""A pass as the tensors that a model takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pipeline.engine_proc.models.ops import Batch
from pipeline.engine_proc.request import Chunk
from pipeline.engine_proc.sampler import temperature_of
from pipeline.sizing.buckets import Bucket
from pipeline.sizing.limits import Limits


def make_batch(chunks: list[Chunk], limits: Limits, bucket: Bucket | None = None) -> Batch:
    """In a bucket each sequence has one output row. Padding uses a spare block after the pool's."""
    size, groups = limits.block_size, limits.groups
    sequences = bucket.sequences if bucket else len(chunks)
    width = -(-(bucket.context if bucket else max(chunk.end for chunk in chunks)) // size)
    tables = np.empty((len(groups), sequences, width), np.int32)
    tables[:] = [[[group.blocks]] for group in groups]
    table_starts = np.zeros((len(groups), sequences), np.int32)
    token_ids: list[int] = []
    positions: list[int] = []
    output_rows: list[int] = []
    temperatures: list[float] = []
    slots: list[list[int]] = [[] for _ in groups]
    row_starts = [0]

    def pad(rows: int, position: int) -> None:
        token_ids.extend([0] * rows)
        positions.extend([position] * rows)
        for group, its_slots in zip(groups, slots, strict=True):
            its_slots.extend([group.blocks * size] * rows)

    for sequence, chunk in enumerate(chunks):
        span = range(chunk.start, chunk.end)
        wanted = [chunk.end - 1] if bucket else chunk.outputs
        output_rows += [len(token_ids) + position - chunk.start for position in wanted]
        temperatures += [temperature_of(chunk.request.sampling) or 1.0] * len(wanted)
        token_ids += chunk.tokens
        positions += span
        for group, table in enumerate(chunk.request.block_tables):
            first = groups[group].first_block(chunk.start, size)
            visible = table[first : (chunk.end - 1) // size + 1]
            tables[group, sequence, : len(visible)] = visible
            table_starts[group, sequence] = first * size
            slots[group] += [table[position // size] * size + position % size for position in span]
        if bucket:
            pad(bucket.rows - len(span), chunk.end - 1)
        row_starts.append(len(token_ids))
    for _ in range(sequences - len(chunks)):
        assert bucket
        output_rows.append(len(token_ids))
        temperatures.append(1.0)
        pad(bucket.rows, 0)
        row_starts.append(len(token_ids))
    fields = (token_ids, positions, output_rows, temperatures, slots, tables, table_starts)
    return batch_from_lists([*fields, row_starts])


def batch_from_lists(fields: Sequence[Any]) -> Batch:
    types = (np.float32 if name == "temperatures" else np.int32 for name in Batch._fields)
    return Batch(*map(torch.from_numpy, map(np.asarray, fields, types)))


def check_batch(batch: Batch, limits: Limits, vocab_size: int) -> None:
    """On the host, since a bad index or shape makes Neuron's runtime fail, and XLA carry on."""
    _, sequences, width = batch.block_tables.shape
    shape = Bucket(sequences, len(batch.token_ids) // sequences, width * limits.block_size)
    if shape not in limits.buckets:
        raise ValueError(f"the shape {shape} was not planned")
    blocks = np.array([[group.blocks + 1] for group in limits.groups])
    for name, ends in (
        ("token_ids", vocab_size),
        ("positions", limits.max_model_len),
        ("output_rows", len(batch.token_ids)),
        ("slots", blocks * limits.block_size),
        ("block_tables", blocks[:, None]),
    ):
        indices = getattr(batch, name).numpy()
        if ((indices < 0) | (indices >= ends)).any():
            raise IndexError(f"{name} is out of range in a pass of shape {shape}")
