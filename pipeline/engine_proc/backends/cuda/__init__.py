"""NVIDIA GPUs: Triton kernels, replayed as CUDA graphs."""

from importlib.util import find_spec

import torch

from pipeline.errors import StartupError


def require_cuda() -> None:
    """To be called before this package's modules are imported, since most need Triton."""
    if not torch.cuda.is_available():
        raise StartupError(f"--device cuda: torch {torch.__version__} cannot use a GPU")
    if not find_spec("triton"):
        raise StartupError("--device cuda needs Triton: pip install '.[cuda]'")
    for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        if gpu.major < 8:
            raise StartupError(f"--device cuda needs an Ampere GPU or later, not {gpu.name}")
