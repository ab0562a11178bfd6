"""Decides which worker runs next."""

from collections import deque
from dataclasses import dataclass, field

from pipeline.grammars.process import WorkerProcess
from pipeline.grammars.protocol import Job

# Of one tenant's tasks in a queue, this many may hold a process. The rest wait for one.
MAX_STARTED = 16


@dataclass(eq=False)
class Task:
    """What one worker does: a Check, or the masks of all a tenant's requests with one grammar."""

    tenant: str
    grammar: str | None
    requests: set[str] = field(default_factory=set)
    process: WorkerProcess | None = None
    unsent: list[Job] = field(default_factory=list)
    sent: deque[Job] = field(default_factory=deque)  # the worker is on the first
    seconds: float = 0.0  # that it has run since it was last idle
    unmeasured_seconds: float = 0.0  # that it has run since its memory was read
    slow: bool = True  # its last jobs were, or it has yet to compile

    @property
    def idle(self) -> bool:
        return not (self.unsent or self.sent)


class RunQueue:
    """Runs one task at a time, for a time slice. Tenants take turns."""

    def __init__(self, slice_seconds: float) -> None:
        self.slice_seconds = slice_seconds
        self.running: Task | None = None
        self.since = 0.0  # when its slice began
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
        """The next tenant's task that has run least, so that a small one passes slow ones."""
        if not self._waiting:
            return None
        tenant = next(iter(self._waiting))
        tasks = self._waiting[tenant] = self._waiting.pop(tenant)
        started = [task for task in tasks if task.process]
        task = min(tasks if len(started) < MAX_STARTED else started, key=lambda task: task.seconds)
        self.discard(task)
        return task
