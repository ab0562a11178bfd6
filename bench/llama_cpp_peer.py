"""Compare this server, over HTTP, with llama.cpp in this process, in alternating runs.

It needs the llama-cpp extra, which compiles llama.cpp for this CPU:

    pip install -e '.[llama-cpp]'

The comparison favours llama.cpp, which does no HTTP or text work and always has a full batch.
"""

import argparse
import ctypes
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from common import comparison, local_server
from common.http_target import HttpTarget
from common.workloads import RequestResult, Workload
from pipeline.checkpoint.download import locate_model
from pipeline.machine import usable_cores

try:
    import llama_cpp as llama

    from common.gguf_export import export
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}: pip install -e '.[llama-cpp]'") from None

# Kept here because llama.cpp holds only a pointer to it.
_SILENT = llama.llama_log_callback(lambda level, text, data: None)


class LlamaCpp:
    """A benchmark target that calls llama.cpp's C API."""

    def __init__(self, path: Path) -> None:
        self.name = f"llama.cpp {path.stem}"
        llama.llama_log_set(_SILENT, None)
        llama.llama_backend_init()
        self._model = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))

    def run(self, workload: Workload, seed: int, done: Callable[[], object]) -> list[RequestResult]:
        """Runs the requests in static batches of `workload.concurrency`."""
        prompts = workload.prompts(seed)
        batch_size, shared = workload.concurrency, workload.shared_tokens
        traces: list[RequestResult] = []
        with ExitStack() as cleanup:
            self._open(workload, seed, cleanup)
            memory = llama.llama_get_memory(self._context)
            for first in range(0, len(prompts), batch_size):
                batch = prompts[first : first + batch_size]
                trace = RequestResult(time.perf_counter(), prompt_tokens=len(batch[0]))
                if shared and not first:  # computed once, as a prefix cache would
                    self._decode([batch[0][:shared]], 0)
                    for sequence in range(1, batch_size):
                        llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
                for sequence in range(batch_size):
                    llama.llama_memory_seq_rm(memory, sequence, shared, -1)
                position, pending = shared, [prompt[shared:] for prompt in batch]
                for _ in range(workload.output_tokens):
                    tokens = self._decode(pending, position)
                    position, pending = position + len(pending[0]), [[token] for token in tokens]
                    trace.arrivals.append(time.perf_counter())
                trace.ended, trace.output_tokens = trace.arrivals[-1], len(trace.arrivals)
                for _ in batch:
                    traces.append(trace)
                    done()
        return traces

    def _open(self, workload: Workload, seed: int, cleanup: ExitStack) -> None:
        if workload.constrained:
            raise SystemExit(f"llama.cpp cannot run {workload.name}, which has a schema")
        length = workload.shared_tokens + workload.prompt_tokens + workload.output_tokens
        options = llama.llama_context_default_params()
        options.n_seq_max = workload.concurrency
        options.n_batch = options.n_ctx = workload.concurrency * -(-length // 256) * 256
        options.n_threads = options.n_threads_batch = usable_cores()
        self._context = llama.llama_init_from_model(self._model, options)
        if not self._context:
            raise SystemExit(f"llama.cpp cannot make a context for {workload}")
        cleanup.callback(llama.llama_free, self._context)
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        cleanup.callback(llama.llama_batch_free, self._batch)

        self._sampler: Any = None
        if workload.temperature:
            self._sampler = llama.llama_sampler_chain_init(
                llama.llama_sampler_chain_default_params()
            )
            cleanup.callback(llama.llama_sampler_free, self._sampler)
            for step in (
                llama.llama_sampler_init_temp(workload.temperature),
                llama.llama_sampler_init_top_p(workload.top_p, 1),
                llama.llama_sampler_init_dist(seed % 2**32),
            ):
                llama.llama_sampler_chain_add(self._sampler, step)
        # Warm up: a context's first step allocates its buffers.
        self._decode([[0]], 0)
        llama.llama_memory_clear(llama.llama_get_memory(self._context), True)

    def _decode(self, sequences: list[list[int]], start: int) -> list[int]:
        """Feeds each sequence the same number of tokens, and returns the next token of each."""
        batch, length = self._batch, len(sequences[0])
        batch.n_tokens = len(sequences) * length
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, length)
            batch.token[row] = sequences[sequence][offset]
            batch.pos[row] = start + offset
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = sequence
            batch.logits[row] = offset + 1 == length
        if status := llama.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        return [self._sample(row) for row in range(length - 1, batch.n_tokens, length)]

    def _sample(self, row: int) -> int:
        if self._sampler:
            return int(llama.llama_sampler_sample(self._sampler, self._context, row))
        logits = llama.llama_get_logits_ith(self._context, row)
        return int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax())


def quantized(source: Path, target: Path) -> Path:
    """Writes a Q8_0 copy of a GGUF file, and returns its path."""
    llama.llama_log_set(_SILENT, None)
    options = llama.llama_model_quantize_default_params()
    options.ftype = llama.LLAMA_FTYPE_MOSTLY_Q8_0
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise SystemExit(f"llama.cpp cannot quantize {source}")
    return target


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gguf", type=Path, help="default: the model, converted to f16")
    parser.add_argument("--q8", action="store_true", help="llama.cpp's Q8_0 against our int8")
    local_server.add_arguments(parser)
    comparison.add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.rate:
        parser.error("llama.cpp runs static batches here, so --rate is not supported")
    model_dir = arguments.model_dir or local_server.DEFAULT_MODEL

    with tempfile.TemporaryDirectory() as scratch:
        path = arguments.gguf or Path(scratch, "f16.gguf")
        if not arguments.gguf:
            export(locate_model(model_dir), path)
        if arguments.q8:
            path = quantized(path, Path(scratch, "Q8_0.gguf"))
            arguments.flags += ["--quantization", "int8"]
        baseline = LlamaCpp(path)
        # A build without this CPU's vector instructions is not a fair baseline, so show them.
        print(llama.llama_print_system_info().decode(), file=sys.stderr)
        with local_server.local_server(model_dir, arguments.flags) as server:
            return comparison.compare([HttpTarget(server.url), baseline], arguments)


if __name__ == "__main__":
    raise SystemExit(main())
