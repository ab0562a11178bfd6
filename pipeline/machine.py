"""The cores, memory and disk that this process may use, container limits included."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

GIB = 2**30


Core = frozenset[int]  # its hardware threads, which share its arithmetic and memory bandwidth


def numa_nodes(root: Path = Path("/")) -> list[list[Core]]:
    """The physical cores that this process may run on. Empty if the system does not tell."""
    nodes: dict[str, dict[str, Core]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        cores = nodes.setdefault(next((each.name for each in folder.glob("node[0-9]*")), ""), {})
        core = _read(folder / "topology/thread_siblings_list") or str(cpu)
        cores[core] = cores.get(core, frozenset()) | {cpu}
    return [list(cores.values()) for cores in nodes.values()]


def usable_cores(root: Path = Path("/")) -> int:
    cores = sum(map(len, numa_nodes(root))) or psutil.cpu_count(logical=False) or 1
    for folder in _cgroups(root, "cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def cpu_flags() -> set[str]:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    return set(next((line for line in lines if line.startswith("flags")), "").split())


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be taken. Cached files count as free, since the kernel drops them."""
    available = psutil.virtual_memory().available
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            usage = _counters(folder / "memory.stat")
            used = usage.get("anon") or usage.get("total_rss") or 0
            available = min(available, max(0, int(limit) - used))
    return available


def oom_kills(root: Path = Path("/")) -> int | None:
    """How many processes the kernel has killed for their memory, if it tells."""
    return _counters(root / "proc/vmstat").get("oom_kill")


def oom_group_limits(root: Path = Path("/")) -> list[Path]:
    """The cgroups at whose memory limit the kernel would kill all of this server's processes.

    One that can swap is left out, since it goes on working at its limit.
    """
    found, grouped, swaps = [], False, psutil.swap_memory().total > 0
    for folder in _cgroups(root, "memory"):
        grouped |= _read(folder / "memory.oom.group") == "1"
        swaps &= _read(folder / "memory.swap.max") != "0"
        if grouped and not swaps and _read(folder / "memory.max").isdigit():
            found.append(folder)
    return found


def unreclaimable_memory(cgroup: Path) -> tuple[float, int]:
    """A version 2 cgroup's limit, and the bytes of it that the kernel cannot take back."""
    limit, usage = _read(cgroup / "memory.max"), _counters(cgroup / "memory.stat")
    kinds = "anon", "shmem", "sock", "kernel_stack", "pagetables", "slab_unreclaimable"
    return int(limit) if limit.isdigit() else math.inf, sum(usage.get(kind, 0) for kind in kinds)


def runnable_seconds() -> float:
    """This thread's time on a core, and waiting for one if the system tells that."""
    waited = _read(Path("/proc/thread-self/schedstat")).split()[1:2]
    return time.thread_time() + sum(map(int, waited)) / 1e9


def shared_memory(size: int) -> int:
    """A descriptor to map. In memory if that can be, since writing a page back stalls its user."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("shared")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


def cache_folder() -> Path:
    """For what takes long to build, and can be built again."""
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "neuron-pipeline"
    )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2: any of them can set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
