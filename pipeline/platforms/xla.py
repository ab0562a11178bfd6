"""torch-xla, which runs Neuron's static graphs on a host without a chip."""

from pipeline.machine import GIB
from pipeline.platforms.base import Platform


class Xla(Platform):
    name, backend = "xla", "pipeline.engine_proc.backends.xla"
    static_shapes = uses_host_memory = True

    def default_cache_bytes(self, share: float, token_bytes: int) -> float:
        return min(share / 4, GIB)  # it is allocated whole, and twice while it moves to the device
