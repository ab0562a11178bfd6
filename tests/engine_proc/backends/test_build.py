import platform
import shutil

import pytest

from pipeline.engine_proc.backends.cpu import build, library


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A stand-in for the kernels that compiles at once."""
    (tmp_path / "library.cpp").write_text("int answer() { return LANES; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", f"{tmp_path}-cache")
    return tmp_path


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")
@pytest.mark.parametrize("variant", [build.AVX512_BF16, build.AVX512, build.AVX2_VNNI], ids=str)
def test_the_wider_variants_compile_on_any_x86_machine(variant):
    assert (
        build.build(variant._replace(flags=f"{variant.flags} -O0 -Werror"))
        .read_bytes()
        .startswith(b"\x7fELF")
    )


def test_a_build_is_reused_until_a_source_changes(sources, monkeypatch):
    first = build.build(build.PORTABLE)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.build(build.PORTABLE) == first
    (sources / "new.h").write_text("// changed")
    with pytest.raises(build.BuildError, match="no-such-compiler"):
        build.build(build.PORTABLE)


def test_a_failed_build_says_why_and_leaves_nothing(sources):
    (sources / "library.cpp").write_text("#error planted")
    with pytest.raises(build.BuildError, match="planted"):
        build.build(build.PORTABLE)
    assert not list(sources.parent.glob(f"{sources.name}-cache/*/kernels/*"))


def test_a_cache_that_cannot_be_written_still_gives_kernels(sources, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources / "library.cpp"))
    built = build.build(build.PORTABLE)
    assert built.stat().st_size
    assert "XDG_CACHE_HOME" in caplog.text
    shutil.rmtree(built.parent)


def test_a_damaged_build_is_replaced(tmp_path, monkeypatch):
    quick = build.PORTABLE._replace(flags="-O0")
    name = build.build(quick).name
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (kernels := tmp_path / "neuron-pipeline/kernels").mkdir(parents=True)
    (kernels / name).touch()
    assert library.load_library(quick).program_run
