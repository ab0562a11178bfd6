"""Property tests that run on a few examples in the quick suite, and on all in the slow one."""

import inspect

import pytest
from hypothesis import given, settings


def quick_and_slow(name, count):
    """Parametrizes `name` with a tenth of `count`, and as a slow test with all of it."""
    return pytest.mark.parametrize(name, [count // 10, pytest.param(count, marks=pytest.mark.slow)])


def for_all(*strategies, examples=200, **named):
    """Like hypothesis's `given`, with `quick_and_slow` for the number of examples."""

    def decorate(test):
        @quick_and_slow("max_examples", examples)
        def run(max_examples, **fixtures):
            settings(max_examples=max_examples)(given(*strategies, **named)(test))(**fixtures)

        names = ["max_examples", *inspect.signature(given(*strategies, **named)(test)).parameters]
        kind = inspect.Parameter.KEYWORD_ONLY
        run.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return run

    return decorate
