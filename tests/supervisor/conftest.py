import os

import pytest


@pytest.fixture
def four_gpus(tmp_path, monkeypatch):
    """A stand-in for nvidia-smi, with GPUs of 4 GiB."""
    script = tmp_path / "nvidia-smi"
    script.write_text('#!/bin/sh\nfor n in 0 1 2 3; do echo "$n, GPU-a$n, 4096"; done\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
