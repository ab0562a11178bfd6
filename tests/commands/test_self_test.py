"""When the self-test passes or fails."""

import pytest

from pipeline.commands import self_test
from pipeline.config import Settings

NEAR = [0.02] * 99 + [0.7]  # one token took another expert


@pytest.mark.parametrize(
    ("dtype", "differences", "failed"),
    [
        ("bfloat16", {"prompts": NEAR, "decoding": NEAR}, None),
        ("bfloat16", {"prompts": NEAR, "decoding": [0.5] * 16}, "decoding"),
        ("float32", {"prompts": [1e-5] * 99, "decoding": [1e-5] * 16}, None),
        ("float32", {"prompts": [1e-5] * 99 + [2e-3], "decoding": [1e-5] * 16}, "prompts"),
    ],
)
def test_each_case_is_checked_separately(monkeypatch, dtype, differences, failed):
    monkeypatch.setattr(self_test, "write_tiny_model", lambda *_: None)
    monkeypatch.setattr(self_test, "_compare", lambda *_: differences)
    _, failure = self_test._run(Settings(device="neuron", dtype=dtype))
    assert f"on {failed}:" in failure if failed else failure is None
