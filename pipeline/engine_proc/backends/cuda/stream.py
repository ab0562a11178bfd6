"""Work on the GPU's stream that the host does not wait for: copies, graphs and timers."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Work = Callable[[], Tensor]


def upload(values: NDArray[Any]) -> Tensor:
    """From memory that is not pinned, a copy may wait for the step that is running."""
    return torch.from_numpy(values).pin_memory().cuda(non_blocking=True)


def download(values: Tensor) -> Tensor:
    """It may be read once a later `Mark` has been reached."""
    return values.to("cpu", non_blocking=True, copy=True)


class Mark:
    """A point in the stream."""

    def __init__(self) -> None:
        self.set_at = time.monotonic()
        self._event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        self._event.record()

    def wait(self) -> None:
        self._event.synchronize()

    def seconds_to(self, later: "Mark") -> float:
        return float(self._event.elapsed_time(later._event)) / 1000


def capture(works: Iterable[Work]) -> list[Work]:
    """The graphs share their memory, so a replay's result lasts only until the next of any."""
    side, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()  # type: ignore[no-untyped-call]
    replays: list[Work] = []
    for work in works:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            work()  # kernels compile and libraries set themselves up, which cannot be captured
            side.synchronize()
            # NCCL has a thread that makes calls of its own meanwhile.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            replays.append(partial(_replay, graph, work()))
            graph.capture_end()
    torch.cuda.empty_cache()  # no other stream could use what that one has freed
    return replays


def _replay(graph: torch.cuda.CUDAGraph, result: Tensor) -> Tensor:
    graph.replay()
    return result
