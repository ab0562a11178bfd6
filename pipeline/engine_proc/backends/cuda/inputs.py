"""A pass's inputs, at the fixed addresses that a graph reads, padded to its number of rows."""

import numpy as np
import torch

from pipeline.engine_proc.backends.cuda import stream
from pipeline.engine_proc.models.ops import Batch
from pipeline.sizing.limits import Limits

# Rows of one table, so that one copy brings them all. Each cache group adds two.
TOKEN_IDS, POSITIONS, OUTPUT_ROWS, ROW_STARTS, GROUPS = range(5)


class Inputs:
    """Padding is one more sequence, whose rows all write and read one slot of a spare block."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self._sequences, groups = limits.max_num_seqs + 1, limits.groups
        self._slots, self._table_starts = (slice(GROUPS + n, None, 2) for n in (0, 1))
        spare = np.array([group.blocks for group in groups], np.int32)[:, None]
        width = -(-(limits.max_num_batched_tokens + 2) // 16) * 16  # every row is aligned alike
        self._blank = np.zeros((GROUPS + 2 * len(groups), width), np.int32)
        self._blank[self._slots] = spare * limits.block_size
        self._table = torch.tensor(self._blank, device=device)
        blocks = -(-limits.max_model_len // limits.block_size)
        self._block_tables = self._table.new_zeros(len(groups), self._sequences, blocks)
        self._block_tables[:, -1] = torch.from_numpy(spare)

    def batch(self, rows: int) -> Batch:
        table = self._table
        return Batch(
            token_ids=table[TOKEN_IDS, :rows],
            positions=table[POSITIONS, :rows],
            output_rows=table[OUTPUT_ROWS],
            temperatures=table.new_empty(0),
            slots=table[self._slots, :rows],
            block_tables=self._block_tables,
            table_starts=table[self._table_starts],
            row_starts=table[ROW_STARTS],
        )

    def fill(self, batch: Batch | None, rows: int) -> None:
        """With no batch, all the rows are padding."""
        table = self._blank.copy()
        if batch and batch.row_starts is not None:
            table[ROW_STARTS] = len(batch.token_ids)
            for at, field in (
                (TOKEN_IDS, batch.token_ids),
                (POSITIONS, batch.positions),
                (OUTPUT_ROWS, batch.output_rows),
                (ROW_STARTS, batch.row_starts),
                (self._slots, batch.slots),
                (self._table_starts, batch.table_starts),
            ):
                table[at, : field.shape[-1]] = field.numpy()
            _, sequences, blocks = batch.block_tables.shape
            self._block_tables[:, :sequences, :blocks] = stream.upload(batch.block_tables.numpy())
        table[ROW_STARTS, self._sequences] = rows
        self._table.copy_(stream.upload(table))
