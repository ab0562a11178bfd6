"""When the self-test runs. The real one runs in tests/stress and tests/cuda."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from pipeline.config import Settings
from pipeline.engine_proc.backends import build_cache, self_test
from pipeline.engine_proc.backends.self_test import require_self_test
from pipeline.errors import StartupError
from pipeline.platforms.cuda import Cuda

CUDA = Settings(device="cuda")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Returns the dtype that each run tested. A run in float16 fails."""
    tested = []

    def run(settings):
        time.sleep(0.01)
        tested.append(settings.dtype)
        return "injected" if settings.dtype == "float16" else None

    monkeypatch.setattr(self_test, "_run", run)
    monkeypatch.setattr(build_cache, "_fallback", None)
    monkeypatch.setattr(Cuda, "driver_version_file", tmp_path / "driver")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tested


def test_the_self_test_runs_once_for_each_build_and_driver(runs, tmp_path):
    counts = []
    for build, driver in (("a", "1"), ("a", "1"), ("b", "1"), ("a", "2"), ("a", "1")):
        (tmp_path / "driver").write_text(driver)
        require_self_test(CUDA, "bfloat16", build)
        counts.append(len(runs))
    assert counts == [1, 1, 2, 3, 3]


def test_a_failure_stops_every_start_unless_the_test_is_skipped(runs):
    for _ in range(2):
        with pytest.raises(StartupError, match="--device cuda failed its self-test: injected"):
            require_self_test(CUDA, "float16", "a")
    require_self_test(replace(CUDA, skip_self_test=True), "float16", "a")
    assert runs == ["float16"] * 2


def test_replicas_share_one_run_even_if_the_cache_cannot_be_written(runs, tmp_path):
    (tmp_path / "cache").touch()
    build_cache.fall_back_to(tmp_path)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: require_self_test(CUDA, "float32", "a"), range(3)))
    assert runs == ["float32"]
