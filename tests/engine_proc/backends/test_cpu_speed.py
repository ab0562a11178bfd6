import timeit

import pytest
from msgspec.structs import replace

from pipeline.checkpoint.families import read_architecture
from pipeline.config import Settings
from pipeline.engine_proc.backends.cpu import build, speed
from pipeline.planning.sizer import CacheSizer


@pytest.mark.parametrize(
    ("rate", "parameters", "tokens"),
    [(1e11, 135e6, 128), (2e11, 135e6, 256), (1e11, 8e9, 96), (1e13, 135e6, 2048)],
)
def test_a_step_grows_with_the_speed_and_shrinks_with_the_model(rate, parameters, tokens):
    assert speed.tokens_per_step(rate, parameters) == tokens


@pytest.mark.parametrize(
    ("window", "cache_gb", "steps"),
    [
        (None, 0.01, [96, 256, 1344]),
        (512, 1, [96, 256, 1344]),
        (512, 0.04, [96, 256, 384]),
        (512, 0.01, [96, 96, 96]),
    ],
)
def test_the_context_does_not_depend_on_the_measured_speed(smollm, window, cache_gb, steps):
    arch = read_architecture(smollm)
    arch = replace(arch, layers=tuple(replace(each, window=window) for each in arch.layers))
    planned = CacheSizer(Settings(device="cpu"), arch).limits(int(cache_gb * 2**30))
    sizes = (speed.tokens_per_step(rate, arch.parameters()) for rate in (1e9, 2e11, 1e12))
    plans = list(map(planned.with_step_tokens, sizes))
    assert all(sum(group.span for group in plan.groups) <= plan.pages for plan in plans)
    assert len({plan.max_model_len for plan in plans}) == 1
    assert [plan.max_num_batched_tokens for plan in plans] == steps


def test_preempted_timings_do_not_lower_the_rate(monkeypatch):
    def repeat(work, **_):
        work()
        return [0.5, 0.001, 0.25]

    monkeypatch.setattr(timeit, "repeat", repeat)
    assert speed.multiplies_per_second(build.PORTABLE) == pytest.approx(96 * 512 * 512 * 1000)
