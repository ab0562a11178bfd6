"""Stands in for a GPU: Triton interprets the kernels on the CPU, and each call ends its work."""

import os
import time
from types import SimpleNamespace

import torch


class Reached:
    def __init__(self):
        self.set_at = time.monotonic()

    def wait(self):
        pass

    def seconds_to(self, later):
        return later.set_at - self.set_at


def interpret():
    os.environ["TRITON_INTERPRET"] = "1"  # read as each kernel is defined
    from pipeline.engine_proc.backends.cuda import stream

    stream.upload, stream.capture, stream.Mark = torch.tensor, list, Reached


def install_mock_gpu():
    """For an engine or a rank, which then talk through gloo."""
    interpret()
    major = int(os.environ.get("MOCK_GPU_GENERATION", 8))
    gpu = SimpleNamespace(name="mock", major=major, multi_processor_count=1)
    torch.cuda.is_available, torch.cuda.set_device = lambda: True, lambda _: None
    torch.cuda.get_device_properties, torch.cuda.get_device_name = lambda _: gpu, lambda: "mock"
    torch.cuda.device_count = lambda: 1
    from pipeline.engine_proc.backends import collectives, self_test
    from pipeline.engine_proc.backends.cuda import ops, start

    start.CudaOps = lambda _, *rest: ops.CudaOps(torch.device("cpu"), *rest)
    collectives.Nccl.library = "gloo"
    self_test.SELF_TEST_MODULE = "short_self_test"
    if drift := float(os.environ.get("MOCK_DRIFT", 0)):  # plays a kernel that is wrong
        attention = ops.CudaOps.attention
        ops.CudaOps.attention = lambda *operands: attention(*operands) + drift
