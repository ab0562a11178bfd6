"""The kinds of KV cache that a layer can have. Each says which positions it must keep."""

from msgspec import Struct

from pipeline.checkpoint.architecture import Layer


class FullAttention(Struct, frozen=True, tag=True):
    """A token attends to every earlier one."""

    def first_position(self, position: int) -> int:
        """Returns the first position that the token at `position` attends to."""
        return 0

    def tokens_held(self, length: int, in_flight: int) -> int:
        """Returns the most tokens that a request of this length keeps at once."""
        return length


class SlidingWindow(Struct, frozen=True, tag=True):
    """A token attends to the last `window` positions, including itself."""

    window: int

    def first_position(self, position: int) -> int:
        return max(0, position + 1 - self.window)

    def tokens_held(self, length: int, in_flight: int) -> int:
        return min(length, self.window + in_flight)


CacheSpec = FullAttention | SlidingWindow


def cache_spec(layer: Layer) -> CacheSpec:
    return SlidingWindow(layer.window) if layer.window else FullAttention()
