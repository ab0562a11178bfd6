"""Settles a model's KV budget, and checks before it loads that this and its weights will fit."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pipeline import machine
from pipeline.checkpoint.architecture import Architecture
from pipeline.config import Config, Settings
from pipeline.errors import NoRoomError
from pipeline.machine import GIB
from pipeline.planning import limits
from pipeline.planning.limits import CacheSizer, compute_dtype, dtype_bytes, weight_bytes
from pipeline.planning.neuron import make_plan
from pipeline.platforms.cuda import Gpu

log = logging.getLogger(__name__)

ON_HOST = ("cpu", "xla")
GPU_SHARE = 0.85  # the rest is for CUDA itself, the graphs and a pass's scratch
FAKE_CACHE_TOKENS = 2**21
# A default cache that would hold fewer is no use, so the model does not fit.
FEWEST_TOKENS = 2048


class InUse(NamedTuple):
    """By the copies that are there already, in bytes."""

    total: int = 0
    on_host: int = 0
    untouched: int = 0  # of that: the system still counts it as available


NOTHING, EVERYTHING = InUse(), InUse(2**62, 2**62)


def combined(uses: Iterable[InUse]) -> InUse:
    return InUse(*map(sum, zip(*uses, strict=True)))


def least_use(
    config: Config, settings: Settings, arch: Architecture, gpus: Sequence[Gpu] = ()
) -> InUse:
    needed = fit(config, settings, arch, NOTHING, EVERYTHING, gpus)[1]
    return InUse(needed, needed if settings.device in ON_HOST else 0)


def fit(
    config: Config,
    settings: Settings,
    arch: Architecture,
    used: InUse,
    reserved: InUse = NOTHING,
    gpus: Sequence[Gpu] = (),
) -> tuple[Settings, int]:
    """Settings with the KV cache's size, and the bytes that all the replicas will take.

    A default cache leaves what is `reserved` for the models that load with this one.
    """
    limit = (config.server.memory_limit_gb or math.inf) * GIB
    available = math.inf
    if settings.device in ON_HOST:
        available = max(0, machine.available_memory() - used.untouched)
    free, holders = min(limit - used.total, available), settings.data_parallel_size * settings.ranks

    if settings.device == "neuron":  # its cores are its own, so the others change nothing
        plan = make_plan(settings, arch)
        weights, cache = plan.weight_bytes * holders, plan.cache_bytes
        settings = replace(settings, max_model_len=plan.limits.max_model_len)
    else:
        weights = arch.parameters(settings.ranks) * _weight_bytes(settings, arch) * holders
        cache = int((settings.kv_cache_gb or 0) * GIB)
        most = _gpu_room(gpus, weights // holders, cache) if settings.device == "cuda" else math.inf
        if not cache:
            replicas = sum(each.settings.data_parallel_size for each in config.models)
            share = (min(limit, available + used.on_host) - weights) / 2 / replicas / settings.ranks
            room = min(limit - used.total - reserved.total, available - reserved.on_host) - weights
            least, usual = _default_cache(settings, arch, min(share, most))
            cache = int(max(least, min(usual, room / holders)))
            if cache < usual and used.total > 0 and weights + cache * holders <= free:
                sizes = cache / GIB, usual / GIB
                log.warning("memory is short, so the KV cache is %.2f GiB, not %.2f", *sizes)
        settings = replace(settings, kv_cache_gb=cache / GIB)

    if (needed := weights + cache * holders) > free:
        bound = f"the {available / GIB:.2f} GiB of memory that is available"
        if limit - used.total < available:
            bound = f"--memory-limit-gb {limit / GIB:g}, of which {used.total / GIB:.2f} are in use"
        raise NoRoomError(
            f"{weights / GIB:.2f} GiB of weights and {cache * holders / GIB:.2f} GiB of KV cache "
            f"(--kv-cache-gb), {needed / GIB:.2f} in all, do not fit in {bound}",
            "insufficient_memory",
        )
    return settings, needed


def _gpu_room(gpus: Sequence[Gpu], weights: int, cache: int) -> int:
    """For one rank's cache, on the smallest GPU."""
    usable = int(GPU_SHARE * min(gpu.memory for gpu in gpus))
    if weights + cache >= usable:
        raise NoRoomError(
            f"{weights / GIB:.2f} GiB of weights and {cache / GIB:.2f} GiB of --kv-cache-gb for "
            f"each rank do not fit in the {usable / GIB:.2f} GiB that a GPU has for them",
            "insufficient_memory",
        )
    return usable - weights


def _default_cache(settings: Settings, arch: Architecture, share: float) -> tuple[int, int]:
    """The least, below which its context would shrink, and what it takes if there is room.

    Both are the same in any order of loading.
    """
    value_bytes = (
        dtype_bytes(compute_dtype(settings, arch)) if settings.device in ("cuda", "xla") else 4
    )
    sequences = limits.default_sequences(settings)
    sizer = CacheSizer(settings, arch, value_bytes, sequences, limits.MOST_BATCHED_TOKENS, 2)
    if settings.device == "xla":  # it is allocated whole, and twice while it moves to the device
        share = min(share / 4, GIB)
    elif settings.device == "fake":
        values = sum(map(arch.kv_values_per_token, arch.windows))
        share = min(share, FAKE_CACHE_TOKENS * values * value_bytes)
    fewest = sizer.request_bytes(settings.max_model_len or min(sizer.length, FEWEST_TOKENS))
    least = max(fewest, min(share, sizer.request_bytes(sizer.length)))
    return int(least), int(max(least, min(share, sizer.useful_bytes)))


def _weight_bytes(settings: Settings, arch: Architecture) -> int:
    widened = settings.device == "cpu" and settings.bucketed  # plain torch computes in fp32
    return weight_bytes("float32" if widened else compute_dtype(settings, arch), settings.int8)
