"""Marks for single cases of a parametrized test."""

import pytest


def slow(*values):
    """Returns a case that `make test-slow` runs in place of `make test`."""
    return pytest.param(*values, marks=pytest.mark.slow)
