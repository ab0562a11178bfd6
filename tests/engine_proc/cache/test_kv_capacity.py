"""With sliding windows, as many requests run as fit in the cache's bytes."""

import msgspec
import pytest

from pipeline.checkpoint.families.gemma4 import Gemma4
from pipeline.config import Settings
from pipeline.engine_proc.backends.fake.backend import FakeBackend
from pipeline.engine_proc.scheduling.request import Request, Result
from pipeline.engine_proc.scheduling.scheduler import Scheduler
from pipeline.machine import GIB
from pipeline.messages.requests import SamplingParams
from pipeline.planning.cache_spec import cache_spec
from pipeline.planning.kv_layout import KVLayout
from pipeline.planning.sizer import CacheSizer
from tests.support.engine.harness import Driver, make_limits


def gemma(**config):
    config = {"sliding_window": 1024, "max_position_embeddings": 262_144} | config
    return msgspec.convert(config, Gemma4).architecture()


A4B = gemma(num_key_value_heads=8, num_global_key_value_heads=2, attention_k_eq_v=True)
E2B = gemma(
    num_key_value_heads=1,
    layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
    num_hidden_layers=35,
    num_kv_shared_layers=20,
)
ODD = gemma(num_hidden_layers=11, head_dim=96, global_head_dim=160)


def bytes_of(arch, length):
    """Returns the bytes of KV that attention reads for a sequence, in bf16."""
    held = (
        min(length, x.window or length) * x.kv_values_per_token(1)
        for x in arch.layers
        if x.kv_source is None
    )
    return 2 * sum(held)


@pytest.mark.parametrize("arch", [A4B, E2B, ODD], ids=["26B-A4B", "E2B", "odd sizes"])
@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_a_page_is_as_large_for_every_group_and_no_two_layers_share_a_place(arch, ranks):
    layout = KVLayout(arch, ranks)
    widths = [0] * len(layout.specs)
    for layer, place in zip(arch.layers, layout.places, strict=True):
        assert layout.specs[place.group] == cache_spec(layer)
        if layer.kv_source is None:
            widths[place.group] += layer.kv_values_per_token(ranks)
        else:
            assert place == layout.places[layer.kv_source]
    assert len(set(layout.places)) == sum(layer.kv_source is None for layer in arch.layers)
    assert {a * b for a, b in zip(widths, layout.blocks_per_page, strict=True)} == {
        layout.page_width
    }
    assert layout.places == KVLayout(arch).places


@pytest.mark.parametrize(
    ("arch", "gib", "lengths"),
    [
        (A4B, 30, [1000] * 200),
        (A4B, 15, [8000] * 50),
        (A4B, 15, [300, 20_000, 1500, 40] * 20),
        (E2B, 1, [1000] * 70),
    ],
    ids=["short", "long", "mixed", "wider full layers"],
)
def test_the_running_requests_fill_the_cache_and_the_gauge_says_so(arch, gib, lengths):
    settings = Settings(device="cuda", dtype="bfloat16", max_model_len=32_768)
    limits = CacheSizer(settings, arch).limits(gib * GIB)
    scheduler = Scheduler(limits)
    for n, length in enumerate(lengths):
        scheduler.add(Request(str(n), [n] * length, SamplingParams(max_tokens=1000)))
    while (chunks := scheduler.schedule()) and any(len(chunk.tokens) > 1 for chunk in chunks):
        scheduler.commit(chunks, [Result(1 if chunk.samples else None) for chunk in chunks])

    stats = scheduler.stats()
    full = sum(bytes_of(arch, chunk.end) for chunk in chunks) / (gib * GIB)
    assert stats["waiting"]
    assert full > 0.9
    assert stats["kv_blocks_used"] / stats["kv_blocks"] == pytest.approx(full, abs=0.03)


def test_the_longest_request_runs_even_if_its_cached_prefix_is_in_half_empty_pages():
    limits = make_limits(8, (None,), (2,), block_size=4)
    engine, alone = (Driver(FakeBackend(limits, range(40))) for _ in range(2))
    for length in (5, 9, 13):  # each caches one more block, in a page of its own
        engine.run(str(length), range(length), 1)
    assert engine.cached("13") == 8
    assert engine.run("a", range(20), 12) == alone.run("a", range(20), 12)
