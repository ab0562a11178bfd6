import timeit

import pytest
from msgspec.structs import replace

from pipeline.checkpoint.families import read_architecture
from pipeline.config import Settings
from pipeline.engine_proc.backends.cpu import build, speed, start


@pytest.mark.parametrize(
    ("rate", "parameters", "tokens"),
    [(1e11, 135e6, 128), (2e11, 135e6, 256), (1e11, 8e9, 96), (1e13, 135e6, 2048)],
)
def test_a_step_grows_with_the_speed_and_shrinks_with_the_model(rate, parameters, tokens):
    assert speed.tokens_per_step(rate, parameters) == tokens


@pytest.mark.parametrize(
    ("window", "cache_gb", "steps"), [(None, 0.01, 3), (512, 1, 3), (512, 0.04, 2), (512, 0.01, 1)]
)
def test_the_context_does_not_depend_on_the_measured_speed(smollm, window, cache_gb, steps):
    arch = read_architecture(smollm)
    arch = replace(arch, layers=tuple(replace(each, window=window) for each in arch.layers))
    settings = Settings(model_dir="m", kv_cache_gb=cache_gb)
    plans = [start._limits(settings, arch, 2, 4, rate) for rate in (1e9, 2e11, 1e12)]
    assert len({plan.max_model_len for plan in plans}) == 1
    assert len({plan.max_num_batched_tokens for plan in plans}) == steps


def test_tries_that_lost_their_core_do_not_lower_the_rate(monkeypatch):
    def repeat(work, **_):
        work()
        return [0.5, 0.001, 0.25]

    monkeypatch.setattr(timeit, "repeat", repeat)
    assert speed.multiplies_per_second(build.PORTABLE) == pytest.approx(96 * 512 * 512 * 1000)
