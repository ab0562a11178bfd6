"""From the settings to what a replica asks Ray for, and from what it gets back to the settings."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from pipeline.commands.config_file import FORMAT_VERSION, read_document, read_file
from pipeline.commands.flags import from_environment
from pipeline.commands.variables import config_path
from pipeline.config import Config, Settings
from pipeline.errors import StartupError
from pipeline.planning.limits import default_sequences
from pipeline.platforms.neuron import CORES_PER_CHIP

RESOURCES = {"neuron": "neuron_cores", "cuda": "GPU"}
# Ray's proxy has the port, and Ray drains a node.
RAYS_OWN = ("host", "port", "tls_cert", "tls_key", "spot_drain", "spot_address", "client_timeout")


def read_arguments(arguments: Mapping[str, Any], environment: Mapping[str, str]) -> Config:
    if "config" in arguments and len(arguments) > 1:
        raise StartupError("give the application either `config` or settings, and not both")
    path = arguments.get("config") or (not arguments and config_path(environment))
    layers = (
        read_file(str(path)) if path else read_document({"version": FORMAT_VERSION, **arguments})
    )
    given = from_environment(environment)
    if taken := [name for name in RAYS_OWN if name in layers.top or name in given]:
        raise StartupError(f"{taken[0]} cannot be set under Ray, whose own settings decide it")
    config = layers.under(given)
    if not config.models[0].settings.model_dir:
        raise StartupError("the application needs the argument model_dir, models or config")
    if len(config.models) == 1:  # it can take whatever the replica is given
        return config
    models = tuple(replace(each, settings=_definite(each.settings)) for each in config.models)
    return Config(config.server, models)


def deployment_options(config: Config) -> dict[str, Any]:
    """Defaults. A Serve config's `deployments` section overrides them."""

    def needed(device: str, default_ranks: int) -> int:
        """For the models that are loaded at start, and for any one of the others by itself."""
        cores = {
            index: (each.tensor_parallel_size or default_ranks) * each.data_parallel_size
            for index, each in enumerate(models)
            if each.device.replace("auto", "cpu") == device
        }
        at_start = sum(count for n, count in cores.items() if config.models[n].load_at_start)
        return max([at_start, *cores.values()])

    models = [each.settings for each in config.models]
    actor: dict[str, Any] = {"num_cpus": max(1, needed("cpu", 1))}
    if gpus := needed("cuda", 1):
        actor["num_gpus"] = gpus
    if neuron_cores := needed("neuron", CORES_PER_CHIP):
        actor["resources"] = {"neuron_cores": neuron_cores}
    return {
        "name": "Pipeline",
        "ray_actor_options": actor,
        # Ray's default of 5 would leave batches empty. Beyond this, requests wait at its proxy.
        "max_ongoing_requests": 2 * sum(map(_seats, models)),
        "graceful_shutdown_timeout_s": config.server.grace_seconds,
        "health_check_period_s": 2,
    }


def as_granted(config: Config, granted: Mapping[str, float]) -> Config:
    """Ray lists a replica's chips in the runtime's variable. With none, it must leave them all."""
    offered, models = [device for device, name in RESOURCES.items() if granted.get(name)], []
    for each in config.models:
        device = each.settings.device
        if device in RESOURCES and device not in offered:
            raise StartupError(f"device is {device}, and the replica has no {RESOURCES[device]}")
        if device == "auto":
            each = replace(each, settings=replace(each.settings, device=[*offered, "cpu"][0]))
        models.append(each)
    # The relay checks `Host`, since only it knows at which address the client came.
    return Config(replace(config.server, port=0, allowed_hosts=("*",)), tuple(models))


def _definite(settings: Settings) -> Settings:
    """Models that share a replica must each take just what was asked for them."""
    device = "cpu" if settings.device == "auto" else settings.device
    ranks = settings.tensor_parallel_size or (CORES_PER_CHIP if device == "neuron" else 1)
    return replace(settings, device=device, tensor_parallel_size=ranks)


def _seats(settings: Settings) -> int:
    return (settings.max_num_seqs or default_sequences(settings)) * settings.data_parallel_size
