"""Buckets: the few static shapes that a device compiles, to which every pass is padded."""

from typing import NamedTuple

from pipeline.config import Settings

# A pass copies each row's context out of the paged cache, one layer at a time. Batch buckets that
# would copy more than this are left out, and such a step takes several passes.
CONTEXT_COPY_BYTES = 128 << 20


class Bucket(NamedTuple):
    """A pass's shape. A prefill bucket has one sequence, and a batch bucket one row for each."""

    sequences: int
    rows: int  # of each sequence
    context: int

    def __str__(self) -> str:
        return f"{self.sequences}x{self.rows}@{self.context}"


def plan_buckets(
    settings: Settings, sequences: int, tokens: int, length: int, block_size: int, token_bytes: int
) -> tuple[Bucket, ...]:
    """Returns the buckets to compile. `token_bytes` is a token's KV size in the widest layer."""
    prefills = sorted(settings.prefill_buckets or {min(size, tokens, length) for size in (64, 256)})
    batches = sorted(settings.batch_buckets or _powers_of_four(1, sequences))
    # The longest request must always have a bucket.
    lengths = [n for n in settings.context_buckets or _powers_of_four(256, length) if n < length]
    buckets = set()
    for context in (-(-n // block_size) * block_size for n in (*lengths, length)):
        buckets |= {Bucket(1, rows, context) for rows in prefills}
        affordable = [n for n in batches if n * context * token_bytes <= CONTEXT_COPY_BYTES]
        chosen = batches if settings.batch_buckets else affordable or batches[:1]
        buckets |= {Bucket(count, 1, context) for count in chosen}
    return tuple(sorted(buckets))


def _powers_of_four(first: int, last: int) -> list[int]:
    return [*(first * 4**power for power in range(16) if first * 4**power < last), last]
