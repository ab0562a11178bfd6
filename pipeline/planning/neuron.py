"""What a model takes on each NeuronCore. It follows from the config and the flags alone."""

from msgspec import Struct

from pipeline.checkpoint.architecture import Architecture
from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.machine import GIB
from pipeline.planning.kv_layout import KVLayout
from pipeline.planning.limits import Limits, compute_dtype, dtype_bytes, plan_limits, weight_bytes
from pipeline.platforms.neuron import CORE_BYTES

# An estimate for the compiled code, the graphs' scratch space and the DMA rings.
RESERVED_BYTES = 4 * GIB


class NeuronPlan(Struct, frozen=True):
    """With the SDK and our own code, everything that shapes the compiled graphs."""

    architecture: Architecture
    dtype: str
    ranks: int
    limits: Limits
    int8: bool = False

    @property
    def weight_bytes(self) -> int:
        return self.architecture.parameters(self.ranks) * weight_bytes(self.dtype, self.int8)

    @property
    def cache_bytes(self) -> int:
        page_values = KVLayout(self.architecture, self.ranks).page_width * self.limits.block_size
        return (self.limits.pages + 1) * page_values * dtype_bytes(self.dtype)

    @property
    def host_bytes(self) -> int:
        """While loading: every core's weights, and one core's cache, which the SDK zeroes here."""
        return self.weight_bytes * self.ranks + self.cache_bytes

    def check_host(self, available: int) -> None:
        if self.host_bytes > available:
            raise StartupError(
                f"loading takes {self.host_bytes / GIB:.1f} GiB of host memory, for the weights "
                f"and one core's KV cache, and {available / GIB:.1f} GiB is available"
            )


def make_plan(settings: Settings, arch: Architecture) -> NeuronPlan:
    dtype, ranks = compute_dtype(settings, arch), settings.ranks
    weights = arch.parameters(ranks) * weight_bytes(dtype, settings.int8)
    room = CORE_BYTES - RESERVED_BYTES - weights
    if room <= (settings.kv_cache_gb or 0) * GIB:
        cache = f" and --kv-cache-gb {settings.kv_cache_gb:g}" if settings.kv_cache_gb else ""
        raise StartupError(
            f"with --tensor-parallel-size {ranks}, {weights / GIB:.1f} GiB of weights{cache} "
            f"do not fit in the {(CORE_BYTES - RESERVED_BYTES) / GIB:.0f} GiB that a core has free"
        )
    limits = plan_limits(
        settings, arch, kv_value_bytes=dtype_bytes(dtype), cache_bytes=room, overlaps=True
    )
    return NeuronPlan(arch, dtype, ranks, limits, settings.int8)
