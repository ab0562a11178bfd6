"""Which cores each replica gets. A NeuronCore or a GPU has one owner; CPU cores can be shared."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipeline import machine
from pipeline.config import Config, Settings
from pipeline.errors import NoRoomError, StartupError
from pipeline.machine import Core
from pipeline.platforms import cuda, neuron

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """Where a replica's engine runs."""

    device: str = ""
    devices: Sequence[int] = ()  # NeuronCores, GPUs, or the number of a slice of the CPU
    environment: Mapping[str, str] = {}
    cpus: frozenset[int] = frozenset()  # to pin it to, if any


class DeviceAllocator:
    def __init__(self, config: Config, cpu_limit: int | None = None) -> None:
        self._usable = min(filter(None, (machine.usable_cores(), cpu_limit)))
        # Listed once, before the supervisor's loop begins, since nvidia-smi can take a minute.
        on_cuda = any(each.settings.device == "cuda" for each in config.models)
        self.gpus = cuda.visible_gpus() if on_cuda else []
        on_cpu = [each for each in config.models if each.settings.device == "cpu"]
        planned = [each.settings for each in [x for x in on_cpu if x.load_at_start] or on_cpu[:1]]
        self._planned = sum(each.data_parallel_size for each in planned)
        self._slices: list[list[Core]] = [[]]  # one that pins nothing
        if 1 < self._planned <= self._usable and (nodes := machine.numa_nodes()):
            slices = divide(nodes, self._planned)
            if min(map(len, slices)) >= max(each.ranks for each in planned):
                self._slices = slices
        self._alone = sum(each.settings.data_parallel_size for each in config.models) == 1

    def assign(
        self, settings: Settings, taken: list[Placement], leaving: list[Placement]
    ) -> list[Placement]:
        """One for each replica. `leaving` are those of the copy that this one replaces."""
        if settings.device == "neuron":
            return self._on_neuron(settings, [*taken, *leaving])
        if settings.device == "cuda":
            return _on_gpus(self.gpus, settings, [*taken, *leaving])
        if settings.device == "cpu":
            return self._on_cpu(settings, taken)
        return [Placement()] * settings.data_parallel_size

    def _on_neuron(self, settings: Settings, taken: list[Placement]) -> list[Placement]:
        if not (visible := neuron.visible_cores()):
            raise StartupError(f"--device neuron: {neuron.NO_CORES}")
        free = set(visible).difference(*(each.devices for each in taken if each.device == "neuron"))
        replicas, ranks, placements = settings.data_parallel_size, settings.ranks, []
        shortage = (
            f"{replicas} x {ranks} consecutive NeuronCores are needed, and of the {len(visible)} "
            f"visible, {len(free)} are free: {sorted(free)}"
        )
        for _ in range(replicas):
            starts = [first for first in free if free.issuperset(range(first, first + ranks))]
            if not starts:
                raise NoRoomError(shortage, "insufficient_cores")
            # Aligned if it can be, so that it takes whole chips that are neighbours.
            first = min(starts, key=lambda first: (first % ranks > 0, first % 2, first))
            free.difference_update(cores := range(first, first + ranks))
            variable = {
                "NEURON_RT_VISIBLE_CORES": f"{first}-{cores[-1]}" if ranks > 1 else f"{first}"
            }
            if self._alone and not os.environ.get("NEURON_RT_VISIBLE_CORES"):
                # The runtime then finds free ones, and so another server can share the host.
                variable = {"NEURON_RT_NUM_CORES": str(ranks)}
            placements.append(Placement("neuron", cores, variable))
        return placements

    def _on_cpu(self, settings: Settings, taken: list[Placement]) -> list[Placement]:
        users = Counter(each.devices[0] for each in taken if each.device == "cpu")
        replicas = max(self._planned, users.total() + settings.data_parallel_size)
        chosen, placements = os.environ.get("OMP_NUM_THREADS", ""), []
        for _ in range(settings.data_parallel_size):
            number = min(range(len(self._slices)), key=users.__getitem__)
            users[number] += 1
            own = self._slices[number]
            cores = min(len(own) or self._usable, self._usable // replicas)
            # A larger share can spare a core for the text stages.
            threads = max(1, (cores - 1 if cores > 4 else cores) // settings.ranks)
            threads = (int(chosen) if chosen.isdecimal() else 0) or threads
            cpus = frozenset(cpu for core in own for cpu in core)
            placements.append(Placement("cpu", [number], {"OMP_NUM_THREADS": str(threads)}, cpus))
        if replicas > len(self._slices):
            log.warning(
                "%s has no CPU cores to itself: %d replicas share %d, and slow each other down",
                settings.served_model_name[0],
                replicas,
                self._usable,
            )
        return placements


def _on_gpus(gpus: list[cuda.Gpu], settings: Settings, taken: list[Placement]) -> list[Placement]:
    replicas, ranks = settings.data_parallel_size, settings.ranks
    used = {number for each in taken if each.device == "cuda" for number in each.devices}
    free = [number for number in range(len(gpus)) if number not in used]
    if len(free) < replicas * ranks:
        raise NoRoomError(
            f"{replicas} x {ranks} GPUs are needed, and of the {len(gpus)} visible, "
            f"{len(free)} are free",
            "insufficient_cores",
        )
    return [
        Placement("cuda", own, {"CUDA_VISIBLE_DEVICES": ",".join(gpus[n].uuid for n in own)})
        for own in (free[first : first + ranks] for first in range(0, replicas * ranks, ranks))
    ]


def divide(nodes: list[list[Core]], count: int) -> list[list[Core]]:
    """Slices that are whole NUMA nodes or lie within one, since another node's memory is slower."""
    if count <= len(nodes):
        return [[core for node in nodes[n::count] for core in node] for n in range(count)]
    parts = [1] * len(nodes)
    for _ in range(count - len(nodes)):
        parts[max(range(len(nodes)), key=lambda n: len(nodes[n]) / (parts[n] + 1))] += 1
    return [
        node[len(node) * n // among : len(node) * (n + 1) // among]
        for node, among in zip(nodes, parts, strict=True)
        for n in range(among)
    ]
