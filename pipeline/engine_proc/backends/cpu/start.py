"""Loads a model onto the CPU, in this process and in any other ranks."""

import logging
import os
from typing import NamedTuple

import torch

from pipeline import machine
from pipeline.checkpoint.architecture import Architecture
from pipeline.config import Settings
from pipeline.engine_proc.backends.arithmetic import GRAPH_SOURCES, describe_arithmetic
from pipeline.engine_proc.backends.base import WorkerGroup
from pipeline.engine_proc.backends.collectives import Collectives, Gloo
from pipeline.engine_proc.backends.cpu import speed
from pipeline.engine_proc.backends.cpu.build import BuildError, Variant, supported_variants
from pipeline.engine_proc.backends.cpu.library import LoadError, load_library
from pipeline.engine_proc.backends.cpu.native_ops import NativeOps
from pipeline.engine_proc.backends.host import Device, HostBackend, on_every_rank
from pipeline.engine_proc.backends.inputs import DeviceTables
from pipeline.engine_proc.backends.static.graph import EagerDevice, StepGraph, join_ranks
from pipeline.engine_proc.backends.torch_ops import TorchOps
from pipeline.engine_proc.models import load_network
from pipeline.engine_proc.models.ops import Batch
from pipeline.engine_proc.models.weights import Weights
from pipeline.engine_proc.sampling.logits import Logits
from pipeline.errors import StartupError
from pipeline.machine import GIB
from pipeline.messages.passes import PassInputs
from pipeline.planning.limits import CPU_SEQUENCES, Limits, dtype_bytes, plan_limits
from pipeline.planning.model_info import ModelInfo

log = logging.getLogger(__name__)

KERNEL_SOURCES = ("backends/cpu/kernels/*", "backends/cpu/build.py", "backends/cpu/packing.py")


class CpuPlan(NamedTuple):
    """What the first rank decides for all."""

    limits: Limits
    variant: Variant | None  # None for plain torch
    threads: int
    format: str | None = None  # of the matrices, unless it is their own type
    cache_dtype: str = "float32"


def create_cpu_backend(settings: Settings, model: ModelInfo, workers: WorkerGroup) -> HostBackend:
    arch = model.architecture
    weights = Weights(model.folder, settings.dtype, 0, settings.ranks)
    variant = None if settings.bucketed else _buildable_variant()
    threads = int(os.environ["OMP_NUM_THREADS"])  # the supervisor divides the cores
    element_size = 1 if settings.int8 else weights.element_size() if variant else 4
    format, cache_dtype = None, "float32"
    if settings.dtype == "bfloat16" and variant and variant.multiplies_bf16:
        format, cache_dtype = "paired bfloat16", "bfloat16"
    rate = threads * speed.multiplies_per_second(variant)
    limits = _limits(settings, arch, element_size, dtype_bytes(cache_dtype), rate)
    plan = CpuPlan(limits, variant, threads, "int8" if settings.int8 else format, cache_dtype)

    workers.load(plan)
    ranks = Gloo(workers.rendezvous, 0, settings.ranks) if workers.names else Collectives()
    device = on_every_rank(workers, load_device(arch, weights, plan, ranks))
    backend = HostBackend(limits, arch.vocab_size, device, rectangular=variant is None)
    backend.arithmetic = cpu_arithmetic(settings, plan)
    backend.warm_up()
    kind = f"{variant.name} kernels" if variant else "plain torch"
    log.info("%s on %d threads; %s", kind, threads * settings.ranks, limits)
    return backend


def cpu_arithmetic(settings: Settings, plan: CpuPlan) -> str:
    variant = plan.variant
    return describe_arithmetic(
        settings,
        KERNEL_SOURCES if variant else GRAPH_SOURCES,
        # VNNI's sums are exact, and only `format` uses the bf16 instructions.
        kernels=variant.name.partition("-")[0] if variant else "torch",
        weights=settings.dtype,
        format=plan.format or "plain",
        kv_cache=plan.cache_dtype,
    )


def load_device(arch: Architecture, weights: Weights, plan: CpuPlan, ranks: Collectives) -> Device:
    limits, variant, threads, format, cache_dtype = plan
    torch.set_num_threads(threads)
    if variant is None:
        graph = StepGraph(TorchOps(ranks=ranks, int8=format == "int8"), weights, arch, limits)
        return EagerDevice(graph, limits)

    max_rows = limits.max_num_batched_tokens
    ops = NativeOps(variant, threads, max_rows, ranks, format, getattr(torch, cache_dtype))
    network = load_network(ops, weights, arch, limits.max_model_len)
    caches = [ops.cache(layouts, limits.pages) for layouts in network.cache_layouts]
    ops.first_touch(caches, network.cache_layouts)
    # The recording does not read its batch: each replay brings its own inputs.
    logits, _ = network(Batch(*(torch.empty(0) for _ in Batch._fields)), caches)
    tables = DeviceTables(limits)
    program, best = ops.program, torch.zeros(max_rows, dtype=torch.int64)
    if ranks.size == 1:
        program.append("best_tokens", logits, program.pin(best))
        own, best_tokens = logits.numpy(), best.numpy()

    def replay(inputs: PassInputs) -> Logits:
        program.run(inputs, tables)
        rows = len(inputs.output_rows)
        if ranks.size == 1:
            return Logits(lambda: own, best=best_tokens[:rows].tolist(), sample=program.sample)
        shards = ranks.gather(logits[:rows]).unbind()
        return Logits(lambda: join_ranks(shards, arch.vocab_size), sample=program.sample)

    return replay


def _buildable_variant() -> Variant | None:
    cause: Exception
    for variant in supported_variants():
        try:
            load_library(variant)
        except BuildError as error:
            cause = error
            log.debug("cannot use the %s kernels: %s", variant.name, error)
        except LoadError as error:  # which another variant would not escape
            cause = error
            break
        else:
            return variant
    log.warning("no native kernels, falling back to plain torch, several times slower: %s", cause)
    return None


def _limits(
    settings: Settings, arch: Architecture, element_size: int, kv_value_bytes: int, rate: float
) -> Limits:
    ranks, available = settings.ranks, machine.available_memory()
    # The supervisor went by the config's type. The files, or a missing compiler, can double it.
    if (weight_bytes := arch.parameters(ranks) * ranks * element_size) > available:
        raise StartupError(
            f"{weight_bytes / GIB:.1f} GiB of weights do not fit in the "
            f"{available / GIB:.1f} GiB of memory that is available"
        )
    tokens = speed.tokens_per_step(rate, arch.parameters(ranks))
    return plan_limits(
        settings,
        arch,
        kv_value_bytes=kv_value_bytes,
        sequences=CPU_SEQUENCES,
        batched_tokens=speed.within_the_cache(tokens, settings, arch, kv_value_bytes),
    )
