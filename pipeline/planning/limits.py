"""A back end's limits, and how settings, the model and the machine decide them."""

import logging
from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.checkpoint.architecture import Architecture
from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.machine import GIB
from pipeline.planning.buckets import Bucket, plan_buckets
from pipeline.planning.kv_layout import KVLayout

log = logging.getLogger(__name__)

BLOCK_SIZE = 16
# With static shapes, every further length, request or token costs compile time and scratch memory.
STATIC_LENGTH, STATIC_SEQUENCES, STATIC_TOKENS = 8192, 32, 512
# Past about this many rows, one more costs the device as much as a token that is certain.
CPU_DRAFT_ROWS, GPU_DRAFT_ROWS = 12, 64
CPU_SEQUENCES, GPU_SEQUENCES, FAKE_SEQUENCES, MOST_BATCHED_TOKENS = 64, 256, 256, 2048


class CacheGroup(NamedTuple):
    """Layers that are alike, and share a block table. kv_layout.py has the details."""

    window: int | None
    span: int  # the most pages that one request holds at a time
    blocks_per_page: int = 1

    def first_block(self, position: int, block_size: int) -> int:
        """The first one that the token at `position` attends to."""
        return max(0, position + 1 - self.window) // block_size if self.window else 0


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a back end can take."""

    block_size: int
    pages: int  # of the KV cache, for all the groups
    groups: tuple[CacheGroup, ...]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_steps_in_flight: int
    draft_rows: int = 0  # drafts fill a step's decoding up to this many rows
    buckets: tuple[Bucket, ...] = ()  # with static shapes, the only ones that a pass may have

    @property
    def cached_tokens(self) -> int:
        """How many tokens the cache holds for every layer."""
        return int(self.pages / sum(1 / x.blocks_per_page for x in self.groups)) * self.block_size

    @property
    def table_shape(self) -> tuple[int, int, int]:
        """Of a device's block tables: groups, rows and blocks. The last row is for padding."""
        return len(self.groups), self.max_num_seqs + 1, -(-self.max_model_len // self.block_size)

    @property
    def spare_blocks(self) -> list[int]:
        """For each group, the block that padding uses. It is in a page after the pool's."""
        return [self.pages * group.blocks_per_page for group in self.groups]

    def most_scored(self, position: int) -> int:
        """Prompt tokens to score in one step. In batch buckets they take a pass for every few."""
        return 2 * self._widest_batch(position) or self.max_num_batched_tokens

    def most_rows_with_drafts(self, position: int) -> int:
        """No more than one pass takes."""
        last = min(position + self.draft_rows, self.max_model_len) - 1
        return min(self.draft_rows, self._widest_batch(last) or self.draft_rows)

    def _widest_batch(self, position: int) -> int:
        widths = (b.sequences for b in self.buckets if b.rows == 1 and b.context > position)
        return max(widths, default=0)

    def __str__(self) -> str:
        return (
            f"up to {self.max_num_seqs} requests, {self.max_num_batched_tokens} tokens a step, "
            f"{self.max_model_len} tokens a request and {self.cached_tokens} cached"
        )


class CacheSizer:
    """What requests can ask of one rank's KV cache."""

    def __init__(
        self,
        settings: Settings,
        arch: Architecture,
        kv_value_bytes: int,
        sequences: int = STATIC_SEQUENCES,
        batched_tokens: int = STATIC_TOKENS,
        steps_in_flight: int = 1,
    ) -> None:
        """`sequences` and `batched_tokens` are the back end's defaults for the flags."""
        length = arch.max_positions
        if settings.bucketed:
            length = min(length, max([STATIC_LENGTH, *settings.context_buckets]))
            sequences = max(settings.batch_buckets, default=STATIC_SEQUENCES)
            batched_tokens = max([STATIC_TOKENS, *settings.prefill_buckets])
        self.length, sequences = (
            settings.max_model_len or length,
            settings.max_num_seqs or sequences,
        )
        self.batched_tokens = settings.max_num_batched_tokens or max(batched_tokens, sequences)
        # Every running request gets a token in every step.
        self.sequences = min(sequences, self.batched_tokens)
        self._ahead = self.batched_tokens * steps_in_flight + BLOCK_SIZE
        self._layout = KVLayout(arch, settings.ranks)
        self.page_bytes = self._layout.page_width * BLOCK_SIZE * kv_value_bytes

    def groups(self, length: int) -> tuple[CacheGroup, ...]:
        """For requests of up to `length` tokens."""
        groups, layout = [], self._layout
        for window, per_page in zip(layout.windows, layout.blocks_per_page, strict=True):
            # A window can begin in the last block of a page.
            held = window + self._ahead + (per_page - 1) * BLOCK_SIZE if window else length
            span = -(-min(held, length) // (per_page * BLOCK_SIZE))
            groups.append(CacheGroup(window, span, per_page))
        return tuple(groups)

    def request_bytes(self, length: int) -> int:
        return sum(group.span for group in self.groups(length)) * self.page_bytes

    @property
    def useful_bytes(self) -> int:
        """Even a server for one request at a time keeps room for several cached prefixes."""
        return max(self.sequences, 16) * self.request_bytes(self.length)


def plan_limits(
    settings: Settings,
    arch: Architecture,
    *,
    kv_value_bytes: int,
    cache_bytes: int = 0,
    sequences: int = STATIC_SEQUENCES,
    batched_tokens: int = STATIC_TOKENS,
    draft_rows: int = CPU_DRAFT_ROWS,
    overlaps: bool = False,
) -> Limits:
    """`cache_bytes` is for a device whose memory the supervisor does not divide."""
    drafts = settings.speculative != "none"
    steps_in_flight = 2 if overlaps and not drafts else 1  # a draft needs the token before it
    sizer = CacheSizer(settings, arch, kv_value_bytes, sequences, batched_tokens, steps_in_flight)
    length, sequences, batched_tokens = sizer.length, sizer.sequences, sizer.batched_tokens
    request_bytes = sizer.request_bytes
    cache_bytes = int((settings.kv_cache_gb or 0) * GIB) or min(cache_bytes, sizer.useful_bytes)

    if request_bytes(length) > cache_bytes:
        fits = bisect_right(range(1, length), cache_bytes, key=request_bytes)
        shortage = (
            f"the KV cache holds {fits} tokens, and one request of {length} needs "
            f"--kv-cache-gb {request_bytes(length) / GIB + 0.0005:.3f}"
        )
        if settings.max_model_len or not fits:
            raise StartupError(f"{shortage}; raise that, or lower --max-model-len")
        log.warning("%s; requests are limited to %d tokens", shortage, fits)
        length = fits

    buckets: tuple[Bucket, ...] = ()
    if settings.bucketed:
        widest = max(layer.kv_values_per_token(settings.ranks) for layer in arch.layers)
        sizes = (sequences, batched_tokens, length, BLOCK_SIZE, widest * kv_value_bytes)
        buckets = plan_buckets(settings, *sizes)
    rows = max((each.sequences for each in buckets), default=draft_rows)
    return Limits(
        block_size=BLOCK_SIZE,
        pages=cache_bytes // sizer.page_bytes,
        groups=sizer.groups(length),
        max_model_len=length,
        max_num_seqs=sequences,
        max_num_batched_tokens=batched_tokens,
        max_steps_in_flight=steps_in_flight,
        draft_rows=min(rows, batched_tokens) if drafts else 0,
        buckets=buckets,
    )


def default_sequences(settings: Settings) -> int:
    if settings.bucketed:
        return STATIC_SEQUENCES
    return {"cuda": GPU_SEQUENCES, "fake": FAKE_SEQUENCES}.get(settings.device, CPU_SEQUENCES)


def compute_dtype(settings: Settings, arch: Architecture) -> str:
    """On an accelerator, the type of the matrices, the activations and the KV cache."""
    chosen = arch.dtype if settings.dtype == "auto" else settings.dtype
    return chosen if chosen in ("float32", "float16") else "bfloat16"


def dtype_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def weight_bytes(dtype: str, int8: bool) -> int:
    """For each parameter. int8's scales add up to 3%."""
    return 1 if int8 else dtype_bytes(dtype)
