"""With no GPU, Triton interprets the kernels on the CPU, and the stream is the calling thread."""

import os
import time

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as each kernel is defined


class Reached:
    def __init__(self):
        self.set_at = time.monotonic()

    def wait(self):
        pass

    def seconds_to(self, later):
        return later.set_at - self.set_at


@pytest.fixture(autouse=True)
def _stream(monkeypatch):
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        from pipeline.engine_proc.backends.cuda import stream

        monkeypatch.setattr(stream, "upload", torch.tensor)
        monkeypatch.setattr(stream, "capture", lambda works: [*works])
        monkeypatch.setattr(stream, "Mark", Reached)


def pytest_collection_modifyitems(items):
    """The interpreter computes with numpy, even in lanes that are masked."""
    for item in items:
        if "cuda" in item.path.parts:
            item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"))
            item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:numpy"))
