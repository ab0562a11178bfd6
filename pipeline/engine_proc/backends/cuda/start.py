"""Loads a model onto the GPUs, in this process and in any other ranks."""

import logging
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton

from pipeline.config import Settings
from pipeline.engine_proc.backends import build_cache
from pipeline.engine_proc.backends.arithmetic import describe_arithmetic
from pipeline.engine_proc.backends.base import NOT_FINITE, WorkerGroup
from pipeline.engine_proc.backends.collectives import Collectives, Nccl
from pipeline.engine_proc.backends.cuda.backend import CudaBackend
from pipeline.engine_proc.backends.cuda.device import CudaDevice
from pipeline.engine_proc.backends.cuda.ops import CudaOps
from pipeline.engine_proc.backends.self_test import require_self_test
from pipeline.engine_proc.models.weights import Weights
from pipeline.engine_proc.scheduling.request import Chunk, Request
from pipeline.errors import StartupError
from pipeline.messages.requests import SamplingParams
from pipeline.planning import limits as sizing
from pipeline.planning.limits import Limits, compute_dtype, plan_limits
from pipeline.planning.model_info import ModelInfo

log = logging.getLogger(__name__)


def create_cuda_backend(settings: Settings, model: ModelInfo, workers: WorkerGroup) -> CudaBackend:
    dtype = compute_dtype(settings, model.architecture)
    limits = plan_limits(
        settings,
        model.architecture,
        kv_value_bytes=sizing.dtype_bytes(dtype),
        sequences=sizing.GPU_SEQUENCES,
        batched_tokens=sizing.MOST_BATCHED_TOKENS,
        draft_rows=sizing.GPU_DRAFT_ROWS,
        overlaps=True,
    )
    arithmetic = cuda_arithmetic(settings, dtype)
    require_self_test(settings, dtype, arithmetic)
    workers.load(limits)
    device = load_device(settings, model, limits, workers.rendezvous, 0)
    with _naming_memory():
        _warm_up(CudaBackend(limits, device, workers.tell))
    log.info("%s on %d x %s; %s", dtype, settings.ranks, torch.cuda.get_device_name(), limits)
    backend = CudaBackend(limits, device, workers.tell)
    backend.arithmetic = arithmetic
    return backend


def cuda_arithmetic(settings: Settings, dtype: str) -> str:
    return describe_arithmetic(
        settings,
        ("backends/cuda/**/*.py",),
        gpu=torch.cuda.get_device_name(),
        dtype=dtype,
        cuda=torch.version.cuda,
        triton=triton.__version__,
    )


def load_device(
    settings: Settings, model: ModelInfo, limits: Limits, rendezvous: str, rank: int
) -> CudaDevice:
    torch.cuda.set_device(gpu := torch.device("cuda", rank))
    properties = torch.cuda.get_device_properties(gpu)
    if "TRITON_CACHE_DIR" not in os.environ:
        os.environ["TRITON_CACHE_DIR"] = str(build_cache.writable_folder("triton", executable=True))
    ranks = Nccl(rendezvous, rank, settings.ranks) if settings.ranks > 1 else Collectives()
    dtype = getattr(torch, compute_dtype(settings, model.architecture))
    ops = CudaOps(gpu, properties.multi_processor_count, dtype, ranks, settings.int8)
    weights = Weights(model.folder, settings.dtype, rank, settings.ranks)
    with _naming_memory():
        return CudaDevice(ops, weights, model.architecture, limits)


def _warm_up(backend: CudaBackend) -> None:
    """The widest step, with most options, so that no request is the first to load a kernel."""
    sampling = SamplingParams(max_tokens=1, temperature=1, logprobs=1, repetition_penalty=1.1)
    requests = [Request("warm-up", [0], sampling) for _ in range(backend.limits.max_num_seqs)]
    for row, request in enumerate(requests):
        request.table_row = row
        request.block_tables = [array("i", [0]) for _ in backend.limits.groups]
    chunks = [Chunk(request, 0, 1, [0], samples=True) for request in requests]
    backend.forward(chunks)
    backend.sample(chunks)
    if any(result.failure for result in backend.wait()):
        raise StartupError(NOT_FINITE)


@contextmanager
def _naming_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU is out of memory: lower --kv-cache-gb or --max-num-seqs ({error})"
        ) from None
