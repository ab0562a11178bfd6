"""`doctor`: checks this host's Neuron SDK and cores, and estimates a model's memory on each."""

import logging
import platform
import shlex

from msgspec.structs import replace

from pipeline.checkpoint.download import locate_model
from pipeline.checkpoint.families import read_architecture
from pipeline.commands.flags import PROGRAM
from pipeline.config import Settings, flag_for
from pipeline.errors import StartupError
from pipeline.machine import GIB
from pipeline.planning import sizer
from pipeline.planning.memory import MemoryPlan, plan_alone
from pipeline.planning.parallel import parallel_sizes, resolve_for_model
from pipeline.platforms import neuron
from pipeline.platforms.neuron import CORE_BYTES, INSTANCES, RESERVED_BYTES, SDK_VERSIONS
from pipeline.platforms.registry import BUCKET_SETTINGS, resolve_for_neuron

SYSTEM_BYTES = 2 * GIB  # of host memory, for the system and the server itself
# The settings that a plan depends on, beside those that the suggested command always has.
MODEL_SETTINGS = ("dtype", "quantization", "speculative", "rope_scaling")
SIZE_SETTINGS = ("max_num_batched_tokens", "kv_cache_gb", *BUCKET_SETTINGS)


def doctor(models: list[Settings]) -> int:
    """Returns the exit status: 0 if every model fits or, with no model, if this host is ready."""
    ready = report_host()
    if not models[0].model_dir:
        if not ready:
            print(f"\nThis host cannot serve on Neuron. It needs the SDK. {neuron.INSTALL}")
        return int(not ready)
    fits = [_report_fit(resolve_for_neuron(settings)) for settings in models]
    return int(not all(fits))


def report_host() -> bool:
    """Prints the SDK's versions and the cores. Returns whether this host can serve on Neuron."""
    installed, cores = neuron.installed_versions(), len(neuron.visible_cores())
    wrong = [name for name in installed if not neuron.is_expected(name, installed[name])]
    rows = {"python": platform.python_version(), "system": platform.platform()}
    for name, version in installed.items():
        rows[name] = version or "not installed"
        rows[name] += f"  (expected {SDK_VERSIONS[name]})" if name in wrong else ""
    rows["instance"] = neuron.this_instance_type() or "not one with Neuron chips"
    rows["cores"] = str(cores or neuron.NO_CORES)
    print("\n".join(f"{name:<21}{value}" for name, value in rows.items()))
    return bool(cores) and not wrong


def _report_fit(settings: Settings) -> bool:
    if not (settings.instance_type or neuron.visible_cores()):
        raise StartupError(f"name the machine with --instance-type: {', '.join(INSTANCES)}")
    folder = locate_model(settings.model_dir, "config")
    arch = read_architecture(folder, settings.rope_scaling)
    chosen = resolve_for_model(settings, arch, here=False).ranks
    sizer.log.setLevel(logging.ERROR)  # the table shows a shortened context

    print(
        f"\n{settings.model_dir}: {arch.parameters() / 1e9:.1f} billion parameters, on "
        f"{settings.instance_type or 'this host'}.\nEstimates for each core of {CORE_BYTES // GIB} "
        f"GiB, with {RESERVED_BYTES // GIB} GiB kept for code and scratch:\n\n"
        "cores  weights GiB  KV cache GiB  context  full contexts cached"
    )
    plans = {}
    for size in parallel_sizes(settings, arch, here=False):
        try:
            plan = plans[size] = plan_alone(replace(settings, tensor_parallel_size=size), arch)
        except StartupError as error:
            print(f"{size:>5}  no: {error}")
        else:
            held = plan.limits.pages // sum(group.span for group in plan.limits.groups)
            print(
                f"{size:>5}{plan.weight_bytes / GIB:>13.1f}{plan.cache_bytes / GIB:>14.1f}"
                f"{plan.limits.max_model_len:>9}{held:>22}"
            )
    if chosen not in plans and not settings.tensor_parallel_size:
        chosen = max(plans, default=chosen)
    if chosen not in plans:
        print(f"\nIt does not fit on {chosen} cores.")
        return False
    _suggest_command(replace(settings, tensor_parallel_size=chosen), plans[chosen])
    return True


def _suggest_command(settings: Settings, plan: MemoryPlan) -> None:
    if instance := INSTANCES.get(settings.instance_type or ""):
        available = (instance.host_gib * GIB - SYSTEM_BYTES) // settings.data_parallel_size
        neuron.check_host_memory(plan.weight_bytes * settings.ranks, plan.cache_bytes, available)
    flags = {
        "model_dir": settings.model_dir,
        "device": settings.device,
        "tensor_parallel_size": settings.ranks,
        "data_parallel_size": settings.data_parallel_size > 1 and settings.data_parallel_size,
        "max_model_len": plan.limits.max_model_len,
        "max_num_seqs": plan.limits.max_num_seqs,
    } | {name: getattr(settings, name) for name in MODEL_SETTINGS + SIZE_SETTINGS}
    words = [PROGRAM]
    for name, value in flags.items():
        if value and value not in ("auto", "none"):
            values = value if isinstance(value, tuple) else [value]
            words += [flag_for(name), *map(str, values)]
    print(f"\nIn {plan.dtype}, with {len(plan.limits.buckets)} buckets to compile:\n")
    print(f"  {shlex.join(words)}")
    if not neuron.is_known_to_work(settings.instance_type, settings.ranks):
        untested = f"No one has reported {settings.ranks} cores to work on inf2"
        print(f"\n{untested}: try --self-test first.")
