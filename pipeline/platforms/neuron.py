"""What this host has of Neuron, found without loading the SDK or asking any service."""

import os
import re
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from pipeline.errors import StartupError
from pipeline.machine import GIB

# SDK 2.31, the last for Inferentia2 and Trainium1. pyproject.toml's neuron extra pins the same.
SDK_VERSIONS = {
    "torch": "2.9",
    "torch-xla": "2.9",
    "torch-neuronx": "2.9.0.2.15.32035",
    "neuronx-cc": "2.26.6360.0",
    "libneuronxla": "2.2.17544.0",
    "neuronx-distributed": "0.19.28492",
    "islpy": "2026.1",
}
INSTALL = (
    "Install it from AWS's index: "
    "pip install '.[neuron]' --extra-index-url https://pip.repos.neuron.amazonaws.com"
)
NO_CORES = "no NeuronCore is visible; check the driver (aws-neuronx-dkms) and /dev/neuron*"

CORES_PER_CHIP = 2
CORE_BYTES = 16 * GIB


class Instance(NamedTuple):
    cores: int
    host_gib: int


INSTANCES = {
    "inf2.xlarge": Instance(2, 16),
    "inf2.8xlarge": Instance(2, 128),
    "inf2.24xlarge": Instance(12, 384),
    "inf2.48xlarge": Instance(24, 768),
    "trn1.2xlarge": Instance(2, 32),
    "trn1.32xlarge": Instance(32, 512),
    "trn1n.32xlarge": Instance(32, 512),
}


def installed_versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    return {name: version(name) for name in SDK_VERSIONS}


def is_expected(name: str, version: str | None) -> bool:
    return bool(re.match(rf"{re.escape(SDK_VERSIONS[name])}($|[.+])", version or ""))


def chips(root: Path = Path("/")) -> int:
    return len(list(root.glob("dev/neuron[0-9]*")))


def visible_cores(root: Path = Path("/")) -> list[int]:
    """The runtime's own variables narrow what the chips offer."""
    listed = os.environ.get("NEURON_RT_VISIBLE_CORES", "").replace(" ", "")
    counted = os.environ.get("NEURON_RT_NUM_CORES", "")
    if not re.fullmatch(r"(\d+(-\d+)?(,|$))*", listed) or not re.fullmatch(r"\d*", counted):
        raise StartupError(
            "NEURON_RT_VISIBLE_CORES must be like 0-7, and NEURON_RT_NUM_CORES like 8"
        )
    if listed:
        ranges = [part.split("-") for part in listed.split(",") if part]
        return sorted({n for ends in ranges for n in range(int(ends[0]), int(ends[-1]) + 1)})
    return list(range(int(counted or 0) or CORES_PER_CHIP * chips(root)))


def this_instance_type(root: Path = Path("/")) -> str | None:
    """EC2 puts it in the firmware's tables. None unless it is one with Neuron chips."""
    try:
        name = (root / "sys/class/dmi/id/product_name").read_text().strip()
    except OSError:
        return None
    return name if re.match(r"(inf|trn)\d", name) else None


def group_sizes(instance_type: str | None, cores: int) -> list[int]:
    """The numbers of cores that the runtime can join."""
    if (instance_type or "").startswith("trn1"):
        return [size for size in (1, 2, 8, 16, 32) if size <= cores]
    return [1, *range(2, cores + 1, 2)]


def is_reported(instance_type: str | None, size: int) -> bool:
    """On inf2 the runtime should take any even size, but only these are known to have run."""
    return (instance_type or "").startswith("trn1") or size in (1, 2, 8, 24)
