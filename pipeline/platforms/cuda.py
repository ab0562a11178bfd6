"""The NVIDIA GPUs that this process may use, found without loading CUDA."""

import os
import subprocess
from typing import NamedTuple

from pipeline.errors import StartupError

QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]


class Gpu(NamedTuple):
    uuid: str  # unlike an index, it means the same to every library
    memory: int


def visible_gpus() -> list[Gpu]:
    """Raises if there is none."""
    try:
        listed = subprocess.run(
            QUERY, capture_output=True, text=True, check=True, timeout=60
        ).stdout
        rows = [line.split(", ") for line in listed.splitlines()]
        gpus = {index: Gpu(uuid, int(mib) << 20) for index, uuid, mib in rows if mib.isdigit()}
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise StartupError(f"--device cuda: nvidia-smi cannot list the GPUs: {error}") from None
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus))
    visible = [
        gpu
        for name in filter(None, chosen.replace(" ", "").split(","))
        for index, gpu in gpus.items()
        if name == index or gpu.uuid.startswith(name)
    ]
    if not visible:
        raise StartupError(f"--device cuda: of {len(gpus)} GPUs, CUDA_VISIBLE_DEVICES names none")
    return list(dict.fromkeys(visible))
