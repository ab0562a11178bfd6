"""A pass's inputs, as plain numbers and as the tensors that a model takes."""

from array import array

import numpy as np
import torch

from pipeline.engine_proc.models.ops import Batch
from pipeline.engine_proc.request import Chunk
from pipeline.engine_proc.sampler import temperature_of
from pipeline.messages import Inputs
from pipeline.sizing.buckets import Bucket
from pipeline.sizing.limits import Limits


def make_batch(chunks: list[Chunk], limits: Limits, bucket: Bucket | None = None) -> Batch:
    return as_tensors(make_inputs(chunks, limits, bucket))


def make_inputs(chunks: list[Chunk], limits: Limits, bucket: Bucket | None = None) -> Inputs:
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
    slots, tables, table_starts = [], b"", []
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
        slots += its_slots
        tables += its_tables
        table_starts += its_starts
    by_row = (token_ids, positions, output_rows, temperatures, slots)
    return Inputs(*by_row, tables, table_starts, row_starts, width)


def as_tensors(inputs: Inputs) -> Batch:
    sequences = len(inputs.row_starts) - 1
    groups, tables = len(inputs.table_starts) // sequences, np.frombuffer(inputs.block_tables, "i")

    def tensor(values: list[int] | list[float], *shape: int, kind: str = "i") -> torch.Tensor:
        return torch.from_numpy(np.array(values, kind).reshape(*shape, -1))

    return Batch(
        tensor(inputs.token_ids),
        tensor(inputs.positions),
        tensor(inputs.output_rows),
        tensor(inputs.temperatures, kind="f"),
        tensor(inputs.slots, groups),
        torch.from_numpy(tables.reshape(groups, sequences, -1).copy()),
        tensor(inputs.table_starts, groups),
        tensor(inputs.row_starts),
    )


def check_inputs(inputs: Inputs, limits: Limits, vocab_size: int) -> None:
    """On the host, since a bad index or shape makes Neuron's runtime fail, and XLA carry on."""
    sequences, tokens = len(inputs.row_starts) - 1, len(inputs.token_ids)
    shape = Bucket(sequences, tokens // sequences, inputs.table_width * limits.block_size)
    if shape not in limits.buckets:
        raise ValueError(f"the shape {shape} was not planned")
    blocks = np.array([[group.blocks + 1] for group in limits.groups])
    for name, values, ends in (
        ("token_ids", inputs.token_ids, [vocab_size]),
        ("positions", inputs.positions, [limits.max_model_len]),
        ("output_rows", inputs.output_rows, [tokens]),
        ("slots", inputs.slots, blocks * limits.block_size),
        ("block_tables", np.frombuffer(inputs.block_tables, "i"), blocks),
    ):
        indices = np.reshape(values, (len(ends), -1))
        if ((indices < 0) | (indices >= ends)).any():
            raise IndexError(f"{name} is out of range in a pass of shape {shape}")
