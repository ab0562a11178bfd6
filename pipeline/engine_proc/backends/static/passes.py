"""Divides a step into the forward passes that a device can run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.engine_proc.scheduling.request import Chunk
from pipeline.planning.buckets import Bucket


class Pass(NamedTuple):
    chunks: list[Chunk]
    bucket: Bucket | None = None


class PassSplitter:
    """With no buckets a step is one pass, or with `rectangular` one for each length of chunk."""

    def __init__(self, buckets: tuple[Bucket, ...], rectangular: bool = False) -> None:
        self._rectangular = rectangular
        self._batches = [bucket for bucket in buckets if bucket.rows == 1]
        self._prefills = [bucket for bucket in buckets if bucket.rows > 1]
        self._prefill_sizes = sorted({bucket.rows for bucket in self._prefills})
        self._rows = self._padding = 0

    def stats(self) -> dict[str, int]:
        return {"token_rows": self._rows, "padding_rows": self._padding} if self._batches else {}

    def split(self, chunks: list[Chunk]) -> list[Pass]:
        """A request's tokens stay in order."""
        if not self._batches:
            return _by_length(chunks) if self._rectangular else [Pass(chunks)]
        passes: list[Pass] = []
        singles = []
        for chunk in chunks:
            # A prefill bucket gives one row of logits. A batch bucket gives them all, and its rows
            # may be one request's, since each layer stores every row's KV before it attends.
            if (
                len(chunk.tokens) == 1
                or chunk.prompt_logprobs
                or chunk.drafts
                or not self._prefills
            ):
                singles += [chunk.cut(at, at + 1) for at in range(chunk.start, chunk.end)]
            else:
                passes += self._split_prefill(chunk)
        passes += self._batch_singles(sorted(singles, key=lambda chunk: chunk.end))
        rows = sum(bucket.sequences * bucket.rows for _, bucket in passes if bucket)
        self._rows += rows
        self._padding += rows - sum(len(chunk.tokens) for chunk in chunks)
        return passes

    def _split_prefill(self, chunk: Chunk) -> Iterator[Pass]:
        """Takes the largest bucket that would be three quarters full, or else the smallest."""
        start, sizes = chunk.start, self._prefill_sizes
        while start < chunk.end:
            left = chunk.end - start
            fitting = [size for size in sizes if 4 * left >= 3 * size] or sizes[:1]
            size = next((size for size in fitting if size >= left), fitting[-1])
            piece = chunk.cut(start, start + size)
            yield Pass(
                [piece], min(b for b in self._prefills if b.rows == size and b.context >= piece.end)
            )
            start = piece.end

    def _batch_singles(self, singles: list[Chunk]) -> Iterator[Pass]:
        while singles:
            for count in range(min(len(singles), self._batches[-1].sequences), 0, -1):
                end = singles[count - 1].end
                if fitting := [
                    b for b in self._batches if b.sequences >= count and b.context >= end
                ]:
                    break
            yield Pass(singles[:count], min(fitting))
            singles = singles[count:]


def _by_length(chunks: list[Chunk]) -> list[Pass]:
    """Contexts are padded to the longest in a pass, so very different ones are kept apart too."""
    groups = defaultdict(list)
    for chunk in chunks:
        groups[len(chunk.tokens), chunk.end.bit_length()].append(chunk)
    return [Pass(group) for group in groups.values()]
