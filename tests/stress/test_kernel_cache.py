"""A server compiles its kernels once, wherever its cache folder is."""

import subprocess
import sys

import pytest

from tests.support.server import ROOT, eventually

QUICK_COMPILER = "sh -c 'exec c++ \"$@\" -O0' sh"


def test_ranks_and_restarts_share_one_build_if_the_cache_cannot_be_written(launch, gemma, tmp_path):
    (tmp_path / "a-file").touch()
    environment = {"XDG_CACHE_HOME": str(tmp_path / "a-file"), "CXX": QUICK_COMPILER}
    server = launch(gemma[0], "--tensor-parallel-size", 2, env=environment).ready()
    server.kill("engine")
    eventually(lambda: server.log.count(" kernels on ") == 2, 120)
    assert server.log.count("compiling the") == 1


def test_a_noexec_cache_gives_native_kernels(launch, gemma, tmp_path):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private_mounts, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    (cache := tmp_path / "cache").mkdir()
    mount = ["sh", "-c", 'mount -t tmpfs -o noexec none "$XDG_CACHE_HOME" && exec "$@"', "sh"]
    program = [*private_mounts, *mount, sys.executable, ROOT / "launch.py"]
    environment = {"XDG_CACHE_HOME": str(cache), "CXX": QUICK_COMPILER}
    server = launch(gemma[0], env=environment, program=program).ready()
    assert server.text(prompt=[5, 6], max_tokens=2)
    assert (server.log.count("compiling the"), server.log.count(" kernels on ")) == (1, 1)
