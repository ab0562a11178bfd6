"""A recorded list of kernels, with the memory that they work on."""

import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor

from pipeline.engine_proc.backends.collectives import Collectives
from pipeline.engine_proc.backends.cpu import library
from pipeline.engine_proc.backends.cpu.build import Variant
from pipeline.engine_proc.backends.cpu.memory import Arena
from pipeline.engine_proc.backends.inputs import DeviceTables
from pipeline.engine_proc.sampling.logits import KernelInput
from pipeline.messages.passes import PassInputs


class Program:
    def __init__(self, variant: Variant, threads: int, max_rows: int, ranks: Collectives) -> None:
        self.arena = Arena()
        self.ranks = ranks
        self._library = library.load_library(variant)
        self._handle = self._library.program_new(threads)
        weakref.finalize(self, self._library.program_delete, self._handle)
        self._max_rows = max_rows
        self._pinned: list[Tensor] = []  # all the memory that the kernels point to
        self._live: dict[int, library.Rows] = {}  # by the id of the tensor that the model holds
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._exchanges: list[tuple[int, list[Tensor]]] = []  # after how many kernels, and what
        self._last_store = 0  # after how many kernels

    def append(self, kernel: str, *operands: Any) -> None:
        """A tensor among the operands must be a buffer. Others go through `pin`."""
        converted = (self.rows(each) if isinstance(each, Tensor) else each for each in operands)
        getattr(self._library, f"append_{kernel}")(self._handle, *converted)

    def append_exchange(self, buffers: tuple[Tensor, ...]) -> None:
        """Each buffer becomes its sum over the ranks."""
        views = [torch.from_numpy(buffer.numpy()[:]) for buffer in buffers]
        self._exchanges.append((self._size(), views))

    def mark_store(self) -> None:
        """The latest kernel writes to the cache, so it must run for every row."""
        self._last_store = self._size()

    def run(self, inputs: PassInputs, tables: DeviceTables | None = None) -> None:
        """Attention needs `tables`. It makes no tensors, a fifth of the host's work in a step."""
        tokens, outputs = len(inputs.token_ids), len(inputs.output_rows)
        if tokens > self._max_rows:
            raise ValueError(f"a step of {tokens} tokens was not planned")
        arrays = [array("i", getattr(inputs, name)) for name in library.STEP_ARRAYS]
        sizes = (tokens, len(inputs.row_starts) - 1, outputs)
        step = library.StepArgs(*sizes, *[each.buffer_info()[0] for each in arrays])
        if tables:
            tables.update(inputs)
            step.block_tables = tables.blocks.ctypes.data
            _, step.table_height, step.table_width = tables.blocks.shape
        begin = self._last_store if outputs < tokens else 0
        if begin:
            self._run_between(step, 0, begin)
            # Once the cache is filled, the rows after the last output have no further effect.
            step.tokens = max(inputs.output_rows, default=-1) + 1
        if step.tokens:
            self._run_between(step, begin, self._size())

    def _run_between(self, step: library.StepArgs, begin: int, end: int) -> None:
        for stop, buffers in self._exchanges:
            if begin < stop <= end:
                self._library.program_run(self._handle, step, begin, stop)
                parts = [buffer[: step.tokens] for buffer in buffers]
                for part, total in zip(
                    parts, self.ranks.all_reduce(torch.stack(parts)), strict=True
                ):
                    part[:] = total
                begin = stop
        self._library.program_run(self._handle, step, begin, end)

    def _size(self) -> int:
        return int(self._library.program_size(self._handle))

    def sample(self, sample_inputs: Sequence[KernelInput]) -> list[int]:
        samples, tokens = (
            (library.SampleInput * len(sample_inputs))(),
            (c_int64 * len(sample_inputs))(),
        )
        for index, (logits, sampling, uniform) in enumerate(sample_inputs):
            filters = sampling.top_k, sampling.temperature, sampling.top_p, sampling.min_p
            samples[index] = library.SampleInput(logits.ctypes.data, len(logits), *filters, uniform)
        self._library.program_sample(self._handle, samples, len(sample_inputs), tokens)
        return list(tokens)

    def buffer(self, width: int, per_output: bool = False, rows_each: int = 1) -> Tensor:
        """Its memory is used again as soon as the model drops it, so a step stays in the cache."""
        # Room for whole panels, and an odd number of cache lines so that rows share no cache set.
        stride = -(-width // 32) * 32 + 16
        shape = (self._max_rows * rows_each, stride)
        spare, live = self._spare[shape], self._live
        memory = spare.pop() if spare else self.arena.zeros(*shape)
        tensor = torch.from_numpy(memory.numpy()[:, :width])
        key = id(tensor)
        live[key] = library.Rows(self.pin(memory), width, stride, per_output)

        def recycle() -> None:
            del live[key]
            spare.append(memory)

        weakref.finalize(tensor, recycle)
        return tensor

    def rows(self, tensor: Tensor) -> library.Rows:
        if id(tensor) not in self._live or tensor._version:
            raise TypeError("the model computed a tensor outside its Ops, which cannot be replayed")
        return self._live[id(tensor)]

    def pin(self, tensor: Tensor) -> int:
        self._pinned.append(tensor)
        return tensor.data_ptr()
