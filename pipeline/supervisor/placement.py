"""Settles the device and the number of ranks, and refuses flags that could not take effect."""

import logging

from msgspec.structs import replace

from pipeline import neuron_host
from pipeline.checkpoint.architecture import Architecture
from pipeline.config import Settings, flag_for
from pipeline.errors import StartupError
from pipeline.neuron_host import INSTANCES, SDK_VERSIONS

log = logging.getLogger(__name__)


def choose_device(settings: Settings) -> Settings:
    """Needs no model, so it comes before any download."""
    if settings.device == "auto":
        settings = replace(settings, device="neuron" if neuron_host.chips() else "cpu")
    for names, apply, needed in (
        ("fake_step_ms fake_script", settings.device == "fake", "--device fake"),
        ("instance_type artifact_dir", settings.device == "neuron", "--device neuron"),
        ("prefill_buckets batch_buckets context_buckets", settings.bucketed, "--static-shapes"),
        ("spot_address", settings.spot_drain, "--spot-drain"),
        ("tls_key", settings.tls_cert, "--tls-cert"),
    ):
        for name in names.split():
            if getattr(settings, name) and not apply:
                raise StartupError(f"{flag_for(name)} needs {needed}")
    if settings.device != "neuron":
        return settings
    instance_type = settings.instance_type or neuron_host.this_instance_type()
    if instance_type and instance_type not in INSTANCES:
        raise StartupError(f"{instance_type} is not supported; these are: {', '.join(INSTANCES)}")
    return replace(settings, instance_type=instance_type)


def for_neuron(settings: Settings) -> Settings:
    """For the commands that plan for Neuron, on a host that may have no chip."""
    if settings.device not in ("auto", "neuron"):
        raise StartupError(f"this command is for --device neuron, not {settings.device}")
    return choose_device(replace(settings, device="neuron"))


def require_sdk() -> None:
    installed = neuron_host.installed_versions()
    if missing := [name for name, version in installed.items() if version is None]:
        raise StartupError(f"the Neuron SDK lacks {', '.join(missing)}. {neuron_host.INSTALL}")
    for name, version in installed.items():
        if not neuron_host.is_expected(name, version):
            log.warning(
                "%s is %s, and this server is written for %s", name, version, SDK_VERSIONS[name]
            )


def workable_sizes(settings: Settings, shape: Architecture, *, here: bool = True) -> list[int]:
    """Tensor-parallel sizes that the model and the device take, `here` or on --instance-type."""
    sizes = [1] if settings.device in ("xla", "fake") else list(range(1, shape.heads + 1))
    if settings.device == "neuron":
        named = INSTANCES[settings.instance_type].cores if settings.instance_type else 0
        visible = neuron_host.visible_cores()
        # With neither to go by, allow what the largest instance would.
        cores = ((visible or named) if here else (named or visible)) or 32
        sizes = neuron_host.group_sizes(settings.instance_type, cores)
    return [size for size in sizes if shape.splits_into(size)]


def place(settings: Settings, shape: Architecture, *, here: bool = True) -> Settings:
    if (settings.max_model_len or 0) > shape.max_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the model's "
            f"{shape.max_positions} positions; --rope-scaling can extend them"
        )
    sizes = workable_sizes(settings, shape, here=here)
    knows_cores = settings.device == "neuron" and (
        settings.instance_type or neuron_host.visible_cores()
    )
    reported = [size for size in sizes if neuron_host.is_reported(settings.instance_type, size)]
    size = settings.tensor_parallel_size or (reported[-1] if knows_cores else 1)
    if size not in sizes:
        refuser = settings.instance_type or f"--device {settings.device}"
        if not shape.splits_into(size):
            refuser = "the model's heads and experts"
        raise StartupError(
            f"--tensor-parallel-size {size} does not suit {refuser}; "
            f"sizes that work: {', '.join(map(str, sizes))}"
        )
    return replace(settings, tensor_parallel_size=size)
