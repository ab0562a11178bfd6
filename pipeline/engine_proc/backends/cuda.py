"""The static graphs on NVIDIA GPUs: decoding as CUDA graphs, and a process for each rank."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.checkpoint.architecture import Activation
from pipeline.checkpoint.model import Model
from pipeline.config import Settings
from pipeline.engine_proc.backends.base import Team
from pipeline.engine_proc.backends.collectives import Collectives, Nccl
from pipeline.engine_proc.backends.graph import StepGraph, graph_inputs, join_ranks
from pipeline.engine_proc.backends.host import HostBackend, on_every_rank
from pipeline.engine_proc.backends.torch_ops import TorchOps, masked
from pipeline.engine_proc.logits import Logits
from pipeline.engine_proc.models.ops import Batch, CacheLayout, Matrix
from pipeline.engine_proc.models.weights import Weights
from pipeline.errors import StartupError
from pipeline.sizing.limits import Limits, compute_dtype, plan_limits

log = logging.getLogger(__name__)


class FusedOps(TorchOps):
    """Matrices and caches go to the device as they are made, so the host never holds them all."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, ranks: Collectives, int8: bool = False
    ) -> None:
        super().__init__(dtype, ranks, int8)
        self.device = device

    def matrix(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        gate: Activation | None = None,
        exact: bool = False,
    ) -> Matrix:
        return super().matrix(weight.to(self.device), bias, gate, exact)

    def cache(self, layout: CacheLayout, blocks: int) -> Tensor:
        with self.device:
            return super().cache(layout, blocks)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float
    ) -> Tensor:
        # The kernel adds its mask, which would not hide a NaN in a slot that is unused.
        keys = masked(visible.any(dim=1)[:, None, :, None], keys)
        mask = visible.repeat(1, queries.shape[2] // visible.shape[1], 1)[:, None]
        return functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class CudaDevice:
    """Launching its kernels takes a decoding pass longer than running them, so it is replayed."""

    def __init__(
        self, settings: Settings, model: Model, limits: Limits, meeting_file: str, rank: int
    ) -> None:
        if not torch.cuda.is_available():
            raise StartupError(f"--device cuda: torch {torch.__version__} cannot use a GPU")
        self._device, shape = torch.device("cuda", rank), model.architecture
        torch.cuda.set_device(self._device)
        ranks = Nccl(meeting_file, rank, settings.ranks) if settings.ranks > 1 else Collectives()
        dtype = getattr(torch, compute_dtype(settings, shape))
        ops = FusedOps(self._device, dtype, ranks, settings.int8)
        weights = Weights(model.folder, settings.dtype, rank, settings.ranks)
        self._graph = StepGraph(ops, weights, shape, limits).to(self._device)
        self._captured: dict[torch.Size, _Captured] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch) -> Logits:
        torch.cuda.set_device(self._device)  # each thread has its own
        inputs, shape = graph_inputs(batch), batch.block_tables.shape
        if len(batch.token_ids) > shape[1]:
            summary, logits, *_ = self._graph(*(each.to(self._device) for each in inputs))
        else:
            if shape not in self._captured:  # in the warm-up, which runs every bucket
                self._captured[shape] = self._capture([each.to(self._device) for each in inputs])
            captured = self._captured[shape]
            for fixed, given in zip(captured.inputs, inputs, strict=True):
                fixed.copy_(given, non_blocking=True)
            captured.graph.replay()
            summary, logits = (
                captured.outputs[0],
                captured.outputs[1].clone(),
            )  # for the next replay
        shards, size = self._graph.ops.ranks.gather(logits), self._graph.network.shape.vocab_size
        return Logits(lambda: join_ranks(shards.cpu().unbind(), size), summary.cpu().numpy())

    def _capture(self, inputs: list[Tensor]) -> _Captured:
        side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries set themselves up here, which cannot be captured
            self._graph(*inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # NCCL has a thread that makes calls of its own meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = self._graph(*inputs)
        return _Captured(graph, inputs, outputs)


def create_cuda_backend(settings: Settings, model: Model, team: Team) -> HostBackend:
    shape = model.architecture
    dtype = compute_dtype(settings, shape)
    value_bytes = getattr(torch, dtype).itemsize
    limits = plan_limits(settings, shape, kv_value_bytes=value_bytes, overlaps=True)
    team.load(limits)
    device = on_every_rank(team, CudaDevice(settings, model, limits, team.meeting_file, 0))
    backend = HostBackend(limits, shape.vocab_size, device)
    backend.warm_up()
    log.info("%s on %d x %s; %s", dtype, settings.ranks, torch.cuda.get_device_name(), limits)
    return backend
