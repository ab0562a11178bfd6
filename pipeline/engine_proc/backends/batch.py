"""A pass as the tensors that a model takes."""

from array import array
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
    size = limits.block_size
    width = -(-(bucket.context if bucket else max(chunk.end for chunk in chunks)) // size)
    token_ids: list[int] = []
    positions: list[int] = []
    output_rows: list[int] = []
    temperatures: list[float] = []
    row_starts = [0]
    for chunk in chunks:
        token_ids += chunk.tokens
        positions += range(chunk.start, chunk.end)
        if bucket or (chunk.samples and len(chunk.tokens) == 1):
            output_rows.append(len(token_ids) - 1)
        else:
            output_rows += [len(token_ids) + position - chunk.end for position in chunk.outputs]
        if bucket:  # only a graph's summary needs the temperatures
            temperatures.append(temperature_of(chunk.request.sampling) or 1.0)
            padding = bucket.rows - len(chunk.tokens)
            token_ids += [0] * padding
            positions += [chunk.end - 1] * padding
        row_starts.append(len(token_ids))
    while bucket and len(output_rows) < bucket.sequences:
        output_rows.append(len(token_ids))
        token_ids += [0] * bucket.rows
        positions += [0] * bucket.rows
        row_starts.append(len(token_ids))
    temperatures += [1.0] * (len(output_rows) - len(temperatures))

    sequences = len(row_starts) - 1
    slots, tables, table_starts = array("i"), array("i"), array("i")
    for index, group in enumerate(limits.groups):
        its_slots = [group.blocks * size] * len(token_ids)
        its_tables, its_starts = array("i", [group.blocks]) * (sequences * width), [0] * sequences
        for sequence, chunk in enumerate(chunks):
            table, row = chunk.request.block_tables[index], row_starts[sequence]
            first = group.first_block(chunk.start, size) if group.window else 0
            visible = table[first : (chunk.end - 1) // size + 1]
            its_tables[sequence * width : sequence * width + len(visible)] = visible
            its_starts[sequence] = first * size
            for position in range(chunk.start, chunk.end):
                its_slots[row] = table[position // size] * size + position % size
                row += 1
        slots.fromlist(its_slots)
        tables += its_tables
        table_starts.fromlist(its_starts)
    groups = len(limits.groups)
    return Batch(
        *(_tensor(array("i", each), len(each)) for each in (token_ids, positions, output_rows)),
        _tensor(array("f", temperatures), len(temperatures)),
        _tensor(slots, groups, len(token_ids)),
        _tensor(tables, groups, sequences, width),
        _tensor(table_starts, groups, sequences),
        _tensor(array("i", row_starts), len(row_starts)),
    )


def _tensor(values: "array[Any]", *shape: int) -> torch.Tensor:
    """By way of an array, since numpy and torch are slow to convert a list."""
    return torch.from_numpy(np.ndarray(shape, values.typecode, values))


def batch_to_lists(batch: Batch) -> list[list[Any]]:
    return [field.tolist() for field in batch if field is not None]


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
