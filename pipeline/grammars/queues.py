"""Decides which worker runs next."""

from collections import deque
from dataclasses import dataclass, field

from pipeline.grammars.process import WorkerProcess
from pipeline.grammars.protocol import Job

# At most this many of one tenant's tasks in a queue have a process. The rest wait.
MAX_STARTED = 256
# Tasks that have run for this long go in order of arrival, so that few hold much memory at once.
LONG_SECONDS = 0.25
CREDIT_SECONDS, MAX_CREDIT_SECONDS = 0.002, 0.1


@dataclass(eq=False)
class Task:
    """One worker's jobs: a Check, or the masks of a tenant's requests that share a grammar."""

    tenant: str
    grammar: str | None
    requests: set[str] = field(default_factory=set)
    process: WorkerProcess | None = None
    unsent: list[Job] = field(default_factory=list)
    sent: deque[Job] = field(default_factory=deque)  # the worker is on the first
    arrived: float = 0.0  # when it was last idle
    seconds: float = 0.0  # run time since then
    unmeasured_seconds: float = 0.0  # run time since its memory was last measured
    slow: bool = True  # whether its last jobs were slow, or it has yet to compile
    credit: float = 0.0  # seconds, earned by quick jobs, so that a stream goes before new tasks

    @property
    def idle(self) -> bool:
        return not (self.unsent or self.sent)

    def finish_jobs(self) -> None:
        self.seconds = 0.0
        earned = min(self.credit + CREDIT_SECONDS, MAX_CREDIT_SECONDS)
        self.credit = self.credit / 2 if self.slow else earned


class RunQueue:
    """Runs one task at a time, for a time slice, round-robin among the tenants."""

    def __init__(self, slice_seconds: float) -> None:
        self.slice_seconds = slice_seconds
        self.running: Task | None = None
        self.slice_start = 0.0  # of the running task
        self._waiting: dict[str, list[Task]] = {}  # the first tenant has the next turn

    def add(self, task: Task) -> None:
        self._waiting.setdefault(task.tenant, []).append(task)

    def discard(self, task: Task) -> None:
        if self.running is task:
            self.running = None
        if task in (tasks := self._waiting.get(task.tenant, [])):
            tasks.remove(task)
            if not tasks:
                del self._waiting[task.tenant]

    def pop(self) -> Task | None:
        """Returns the next tenant's task that has run least, so that short tasks go first."""
        if not self._waiting:
            return None
        tenant = next(iter(self._waiting))
        tasks = self._waiting[tenant] = self._waiting.pop(tenant)
        started = [task for task in tasks if task.process]
        task = min(
            tasks if len(started) < MAX_STARTED else started,
            key=lambda task: (min(task.seconds - task.credit, LONG_SECONDS), task.arrived),
        )
        self.discard(task)
        return task
