import timeit

import pytest

from pipeline.engine_proc.backends.cpu import build, speed


@pytest.mark.parametrize(
    ("rate", "parameters", "tokens"),
    [(1e11, 135e6, 128), (2e11, 135e6, 256), (1e11, 8e9, 96), (1e13, 135e6, 2048)],
)
def test_a_step_grows_with_the_speed_and_shrinks_with_the_model(rate, parameters, tokens):
    assert speed.tokens_per_step(rate, parameters) == tokens


def test_tries_that_lost_their_core_do_not_lower_the_rate(monkeypatch):
    def repeat(work, **_):
        work()
        return [0.5, 0.001, 0.25]

    monkeypatch.setattr(timeit, "repeat", repeat)
    assert speed.multiplies_per_second(build.PORTABLE) == pytest.approx(96 * 512 * 512 * 1000)
