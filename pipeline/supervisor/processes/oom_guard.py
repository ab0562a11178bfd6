"""Prevents an out-of-memory kill that would take the whole server.

With cgroup v2's memory.oom.group, which Kubernetes sets, the kernel kills every process of the
container, and so the supervisor could restart nothing.
"""

import logging
from pathlib import Path

from pipeline import machine
from pipeline.supervisor.processes.manager import ProcessManager

log = logging.getLogger(__name__)

# The guard acts when less than this is left under a limit: the smaller of the two.
MARGIN_SHARE = 1 / 64
MARGIN_BYTES = 128 << 20


class OomGuard:
    """Restarts the largest stage when the container is about to run out of memory."""

    def __init__(self, processes: ProcessManager, root: Path = Path("/")) -> None:
        self._processes = processes
        self._cgroups = machine.oom_group_limits(root)
        if self._cgroups:
            log.info(
                "memory.oom.group is set, so passing the memory limit would kill every process; "
                "near the limit, the largest stage is restarted"
            )

    def check(self) -> None:
        if self._processes.is_exiting():  # its memory is about to come back
            return
        for cgroup in self._cgroups:
            limit, used = machine.unreclaimable_memory(cgroup)
            if limit - used < min(limit * MARGIN_SHARE, MARGIN_BYTES):
                sizes = f"{used / machine.GIB:.2f} of its {limit / machine.GIB:.2f} GiB"
                outcome = f"was ended because the container was using {sizes}"
                self._processes.restart_largest(outcome)
                return
