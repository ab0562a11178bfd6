"""Dispatches a client's jobs to workers, and limits their CPU share and their memory."""

import time

from pipeline.grammars.channel import HEARTBEAT, HEARTBEAT_SECONDS, Channel, wait
from pipeline.grammars.compiler import GrammarCompiler
from pipeline.grammars.process import OUT_OF_MEMORY, WorkerProcess
from pipeline.grammars.protocol import JOBS, Advance, Close, Failed, Job, Lost, Open, OverLimit
from pipeline.grammars.queues import RunQueue, Task

QUICK_SLICE_SECONDS, SLOW_SLICE_SECONDS = 0.005, 0.01
TOTAL_MEMORY_BYTES = 1 << 30
MAX_WORKERS = 512
# A few small workers are kept when their requests end, since the next often have the same grammar.
MAX_SPARES, SPARE_MEMORY_BYTES = 4, 16 << 20


class Broker:
    """Runs two workers at once: one for quick jobs, and one for compiling and slow masks."""

    def __init__(self, compiler: GrammarCompiler, client: Channel) -> None:
        self._compiler = compiler
        self._client = client
        self._quick, self._slow = RunQueue(QUICK_SLICE_SECONDS), RunQueue(SLOW_SLICE_SECONDS)
        self._by_request: dict[str, Task] = {}
        self._by_grammar: dict[tuple[str, str | None], Task] = {}  # by tenant and grammar
        self._started: dict[Task, WorkerProcess] = {}  # least recently run first
        self._spares: list[WorkerProcess] = []
        self._killed: list[WorkerProcess] = []

    def serve(self, frames: list[bytes]) -> None:
        """Runs until the client disconnects. `frames` are those that it has already sent."""
        next_heartbeat = 0.0
        while not self._client.closed:
            if (now := time.monotonic()) >= next_heartbeat:
                self._client.send(HEARTBEAT)
                next_heartbeat = now + HEARTBEAT_SECONDS
            for frame in frames:
                self._handle(JOBS.decode(frame))
            for queue in (self._quick, self._slow):
                if queue.running:
                    self._collect(queue, queue.running)
            for queue in (self._quick, self._slow):
                while not queue.running and (task := queue.pop()):
                    self._run(queue, task)
            self._killed = [process for process in self._killed if not process.ended]
            self._wait()
            frames = self._client.receive()

    def _wait(self) -> None:
        channels, timeouts = [self._client], [SLOW_SLICE_SECONDS] if self._killed else []
        for queue in (self._quick, self._slow):
            if queue.running:
                channels.append(self._started[queue.running].channel)
                timeouts.append(queue.slice_start + queue.slice_seconds - time.monotonic())
        for channel in channels:
            channel.flush()
        wait(channels, min(timeouts, default=None))

    def _handle(self, message: Job | Close) -> None:
        if isinstance(message, Close):
            return self._close(message)
        if not (task := self._by_request.get(message.id)):
            if isinstance(message, Advance):
                return self._client.send(Lost(message.id))
            task = Task(message.tenant, message.grammar if isinstance(message, Open) else None)
            if task.grammar:
                task = self._by_grammar.setdefault((task.tenant, task.grammar), task)
            task.requests.add(message.id)
            self._by_request[message.id] = task
        if task.idle:
            task.arrived = time.monotonic()
            (self._slow if task.slow else self._quick).add(task)
        task.unsent.append(message)

    def _close(self, message: Close) -> None:
        if not (task := self._by_request.pop(message.id, None)):
            return
        task.requests.remove(message.id)
        task.unsent = [job for job in task.unsent if job.id != message.id]
        if task.process:
            task.process.channel.send(message)
        if not task.requests:
            self._end(task, reusable=not task.sent)
        elif task.idle:
            self._dequeue(task)

    def _run(self, queue: RunQueue, task: Task) -> None:
        """Begins a time slice."""
        try:
            process = task.process = self._started.pop(task, None) or self._process_for(task)
        except OSError as error:  # the system's limit on processes or on files
            for job in task.unsent:
                self._client.send(Failed(job.id, f"no worker could start ({error.strerror})"))
            task.unsent = []
            return self._end(task)
        self._started[task] = process
        if task.sent:
            process.resume()
        for job in task.unsent:
            process.channel.send(job)
        task.sent += task.unsent
        task.unsent = []
        queue.running, queue.slice_start = task, time.monotonic()

    def _collect(self, queue: RunQueue, task: Task) -> None:
        """Passes on the running task's replies, and ends its slice if it is idle or out of time."""
        process = self._started[task]
        for frame in process.channel.receive():
            task.sent.popleft()
            self._client.send(frame)
        if process.channel.closed:
            return self._end(task, process.exit_cause() if task.sent else None)
        seconds = time.monotonic() - queue.slice_start
        if task.sent and seconds < queue.slice_seconds:
            return
        queue.running = None
        task.seconds += seconds
        task.slow = bool(task.sent) or task.seconds > QUICK_SLICE_SECONDS * len(task.requests)
        if task.sent:
            process.pause()
        else:
            task.finish_jobs()
        if not task.idle:
            (self._slow if task.slow else self._quick).add(task)
        task.unmeasured_seconds += seconds
        if task.unmeasured_seconds > SLOW_SLICE_SECONDS:
            task.unmeasured_seconds = 0.0
            process.measure()
            while sum(each.memory for each in self._started.values()) > TOTAL_MEMORY_BYTES:
                largest = max(self._started, key=lambda each: self._started[each].memory)
                self._end(largest, OUT_OF_MEMORY if largest.sent else None)

    def _process_for(self, task: Task) -> WorkerProcess:
        idle = (each for each in self._started if each.idle)
        if len(self._started) >= MAX_WORKERS and (oldest := next(idle, None)):
            self._end(oldest)
        self._spares.sort(key=lambda spare: spare.grammar == task.grammar)
        process = self._spares.pop() if self._spares else WorkerProcess(self._compiler)
        process.grammar = task.grammar
        return process

    def _end(self, task: Task, cause: str | None = None, *, reusable: bool = False) -> None:
        """Ends a task. Its first job fails if there is a `cause`, and its other jobs are Lost."""
        for index, job in enumerate([*task.sent, *task.unsent]):
            if job.id in task.requests:
                self._client.send(OverLimit(job.id, cause) if cause and not index else Lost(job.id))
        for id in task.requests:
            del self._by_request[id]
        self._by_grammar.pop((task.tenant, task.grammar), None)
        self._dequeue(task)
        if process := self._started.pop(task, None):
            if reusable and len(self._spares) < MAX_SPARES:
                process.measure()
                if process.memory < SPARE_MEMORY_BYTES:
                    return self._spares.append(process)
            process.kill()
            self._killed.append(process)

    def _dequeue(self, task: Task) -> None:
        self._quick.discard(task)
        self._slow.discard(task)
