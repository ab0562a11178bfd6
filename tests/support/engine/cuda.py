"""The CUDA back end in this process: on the GPU if there is one, and otherwise interpreted."""

import pytest
import torch

from pipeline.checkpoint.families import read_architecture
from pipeline.engine_proc.backends.collectives import Collectives
from pipeline.engine_proc.backends.cuda.backend import CudaBackend
from pipeline.engine_proc.backends.cuda.device import CudaDevice
from pipeline.engine_proc.backends.cuda.ops import CudaOps
from pipeline.engine_proc.models.weights import Weights
from tests.support.engine.harness import Driver, limits_for

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")


# The interpreter has no bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpus(1))]


def cuda_ops(dtype=torch.float32, int8=False, cores=None, ranks=None):
    """Fewer cores make fewer splits, which the interpreter runs one by one."""
    cores = cores or (128 if ON_GPU else 2)
    return CudaOps(DEVICE, cores, dtype, ranks or Collectives(), int8)


def cuda_driver(folder, ops=None, **limits):
    arch = read_architecture(folder)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 48, "max_steps_in_flight": 2} | limits
    limits = limits_for(arch, **limits)
    return Driver(CudaBackend(limits, CudaDevice(ops or cuda_ops(), Weights(folder), arch, limits)))
