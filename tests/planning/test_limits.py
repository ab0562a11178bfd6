import pytest
from msgspec.structs import replace

from pipeline.checkpoint.families import read_architecture
from pipeline.config import Settings
from pipeline.errors import StartupError
from pipeline.planning.buckets import Bucket
from pipeline.planning.limits import plan_limits


@pytest.fixture
def plan(smollm):
    """With 1,024 tokens to the GiB."""
    arch = read_architecture(smollm)
    arch = replace(arch, layers=(replace(arch.layers[0], kv_heads=1, head_size=2**19),))
    return lambda memory=100, **flags: plan_limits(
        Settings(model_dir="m", **flags),
        arch,
        kv_value_bytes=1,
        cache_bytes=memory * 2**30,
        sequences=64,
        batched_tokens=256,
    )


def test_the_default_cache_is_what_can_be_used_within_the_memory(plan):
    assert plan().pages == 100 * 64
    assert plan(max_model_len=32).pages == 64 * 2
    assert plan(kv_cache_gb=9).pages == 9 * 64


def test_a_small_cache_shortens_the_default_context_and_says_so(plan, caplog):
    assert plan().max_model_len == 8192
    assert plan(memory=2).max_model_len == 2048
    assert "limited to 2048 tokens" in caplog.text


@pytest.mark.parametrize(
    "flags", [{"max_model_len": 1025, "kv_cache_gb": 1}, {"kv_cache_gb": 1e-9}]
)
def test_a_cache_too_small_for_what_was_asked_is_refused(plan, flags):
    with pytest.raises(StartupError, match="--kv-cache-gb"):
        plan(**flags)


def test_every_running_request_fits_in_a_step(plan):
    assert plan(max_num_seqs=1000).max_num_batched_tokens == 1000
    assert plan(max_num_batched_tokens=8).max_num_seqs == 8


def test_a_window_needs_pages_for_its_own_size_and_not_the_contexts(smollm):
    arch = read_architecture(smollm)
    arch = replace(arch, layers=(replace(arch.layers[0], window=256), arch.layers[0]))
    limits = plan_limits(Settings(model_dir="m"), arch, kv_value_bytes=4, cache_bytes=2**40)
    assert [group.span for group in limits.groups] == [49, 512]
    assert limits.pages == (49 + 512) * 32


def test_default_buckets_are_few_and_flags_replace_them(smollm):
    def buckets(**flags):
        settings = Settings(model_dir="m", static_shapes=True, **flags)
        arch = read_architecture(smollm)
        return plan_limits(settings, arch, kv_value_bytes=4, cache_bytes=2**32).buckets

    assert len(buckets()) <= 24
    assert {bucket.context for bucket in buckets()} == {256, 1024, 4096, 8192}
    given = {"prefill_buckets": (24,), "batch_buckets": (3,), "context_buckets": (40, 999)}
    shapes = [(1, 24, 48), (1, 24, 112), (3, 1, 48), (3, 1, 112)]
    assert buckets(max_model_len=100, **given) == tuple(Bucket(*arch) for arch in shapes)
