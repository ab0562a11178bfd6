"""Settles each model's name, device and ranks, and refuses flags that could not take effect."""

import logging
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from pipeline.checkpoint.architecture import Architecture
from pipeline.checkpoint.download import default_name, locate_model
from pipeline.config import Config, Settings, flag_for
from pipeline.errors import NoRoomError, StartupError
from pipeline.ipc.stage import spawn
from pipeline.planning.limits import compute_dtype
from pipeline.planning.model_info import ModelInfo, read_model
from pipeline.platforms import cuda, neuron
from pipeline.platforms.neuron import INSTANCES, SDK_VERSIONS

log = logging.getLogger(__name__)

BUCKET_SETTINGS = ("prefill_buckets", "batch_buckets", "context_buckets")


@contextmanager
def naming(model: str, config: Config) -> Iterator[None]:
    """An error must say which of several models it is about, and must not end the others."""
    try:
        try:
            yield
        except StartupError:
            raise
        except Exception as error:
            log.exception("unexpected failure")
            raise StartupError(f"its files could not be used: {error!r}") from None
    except StartupError as error:
        if len(config.models) == 1:
            raise
        raise StartupError(f"model {model}: {error}") from error


def resolve_models(config: Config) -> Config:
    """Gives each its name and its device. Needs none of their files."""
    server, models = config.server, []
    auto = _auto_device([each.settings for each in config.models])
    for each in config.models:
        names = each.settings.served_model_name or (default_name(each.settings.model_dir),)
        settings = replace(each.settings, served_model_name=names, api_key=server.api_key)
        if settings.device == "auto":
            settings = replace(settings, device=auto)
        with naming(names[0], config):
            models.append(replace(each, settings=choose_device(settings)))
            if not (each.load_at_start or server.admin_key):
                raise StartupError("load_at_start = false needs --admin-key, to load it later")
    if any(each.settings.device == "neuron" for each in models):
        require_sdk()
    return Config(server, tuple(models))


def find_model(settings: Settings) -> tuple[Settings, ModelInfo]:
    """Downloads it if need be, and settles what depends on it."""
    folder = locate_model(settings.model_dir, "text" if settings.device == "fake" else "weights")
    model = read_model(folder, settings.served_model_name[0], settings)
    msgspec.msgpack.encode(model)  # fails here, and not later, on a number that no message holds
    return place(settings, model.architecture), model


def choose_device(settings: Settings) -> Settings:
    """Needs no model, so it comes before any download."""
    if settings.device == "auto":
        settings = replace(settings, device=_auto_device([settings]))
    if settings.device == "cuda":
        for name in ("static_shapes", *BUCKET_SETTINGS):
            if getattr(settings, name):
                raise StartupError(f"{flag_for(name)} is not for --device cuda: it pads by itself")
        cuda.visible_gpus()
    for names, apply, needed in (
        (("fake_step_ms", "fake_script"), settings.device == "fake", "--device fake"),
        (("instance_type", "artifact_dir"), settings.device == "neuron", "--device neuron"),
        (BUCKET_SETTINGS, settings.bucketed, "--static-shapes"),
    ):
        for name in names:
            if getattr(settings, name) and not apply:
                raise StartupError(f"{flag_for(name)} needs {needed}")
    if settings.device != "neuron":
        return settings
    instance_type = settings.instance_type or neuron.this_instance_type()
    if instance_type and instance_type not in INSTANCES:
        raise StartupError(f"{instance_type} is not supported; these are: {', '.join(INSTANCES)}")
    return replace(settings, instance_type=instance_type)


def _auto_device(models: Sequence[Settings]) -> str:
    """Returns what `auto` means for these models: CUDA only if it can run all of them."""
    if neuron.chips():
        return "neuron"
    undecided = [each for each in models if each.device == "auto"]
    if not undecided or any(each.static_shapes for each in undecided):
        return "cpu"
    try:
        gpus = len(cuda.visible_gpus())
    except StartupError:
        return "cpu"
    on_gpus = [each for each in models if each.device in ("auto", "cuda")]
    needed = sum(each.ranks * each.data_parallel_size for each in on_gpus)
    obstacle = f"{needed} are needed, and {gpus} are visible" if needed > gpus else _cuda_obstacle()
    if obstacle:
        log.warning("--device auto is using the CPU, and not the GPUs: %s", obstacle)
    return "cpu" if obstacle else "cuda"


def _cuda_obstacle() -> str | None:
    """Returns why torch and Triton cannot use the visible GPUs, if they cannot."""
    with spawn("pipeline.engine_proc.backends.cuda", os.environ, stderr=subprocess.PIPE) as probe:
        said = probe.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
    return (said or f"the check ended with status {probe.returncode}") if probe.returncode else None


def for_neuron(settings: Settings) -> Settings:
    """For the commands that plan for Neuron, on a host that may have no chip."""
    if settings.device not in ("auto", "neuron"):
        raise StartupError(f"this command is for --device neuron, not {settings.device}")
    return choose_device(replace(settings, device="neuron"))


def require_sdk() -> None:
    installed = neuron.installed_versions()
    if missing := [name for name, version in installed.items() if version is None]:
        raise StartupError(f"the Neuron SDK lacks {', '.join(missing)}. {neuron.INSTALL}")
    for name, version in installed.items():
        if not neuron.is_expected(name, version):
            log.warning(
                "%s is %s, and this server is written for %s", name, version, SDK_VERSIONS[name]
            )


def workable_sizes(settings: Settings, arch: Architecture, *, here: bool = True) -> list[int]:
    """Tensor-parallel sizes that the model and the device take, `here` or on --instance-type."""
    sizes = [1] if settings.device in ("xla", "fake") else list(range(1, arch.heads + 1))
    if settings.device == "neuron":
        named = INSTANCES[settings.instance_type].cores if settings.instance_type else 0
        visible = len(neuron.visible_cores())
        # With neither to go by, allow what the largest instance would.
        cores = ((visible or named) if here else (named or visible)) or 32
        each = cores // settings.data_parallel_size
        if settings.data_parallel_size > 1 and each < settings.ranks:
            raise NoRoomError(
                f"{settings.data_parallel_size} replicas of {settings.ranks} NeuronCores need "
                f"{settings.data_parallel_size * settings.ranks}, and there are {cores}",
                "insufficient_cores",
            )
        sizes = neuron.group_sizes(settings.instance_type, each)
    return [size for size in sizes if arch.splits_into(size)]


def place(settings: Settings, arch: Architecture, *, here: bool = True) -> Settings:
    if (settings.max_model_len or 0) > arch.max_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the model's "
            f"{arch.max_positions} positions; --rope-scaling can extend them"
        )
    sums_in_fp32 = settings.device in ("cpu", "cuda")
    if settings.int8 and not sums_in_fp32 and compute_dtype(settings, arch) == "float16":
        raise StartupError("--quantization int8 would overflow float16: add --dtype bfloat16")
    sizes = workable_sizes(settings, arch, here=here)
    knows_cores = settings.device == "neuron" and (settings.instance_type or neuron.visible_cores())
    reported = [size for size in sizes if neuron.is_reported(settings.instance_type, size)]
    size = settings.tensor_parallel_size or (reported[-1] if knows_cores else 1)
    if size not in sizes:
        refuser = settings.instance_type or f"--device {settings.device}"
        if not arch.splits_into(size):
            refuser = "the model's heads and experts"
        raise StartupError(
            f"--tensor-parallel-size {size} does not suit {refuser}; "
            f"sizes that work: {', '.join(map(str, sizes))}"
        )
    return replace(settings, tensor_parallel_size=size)
