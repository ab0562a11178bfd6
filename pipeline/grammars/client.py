"""A tokenizer's or an engine's connection to its grammar broker."""

import logging
import os
import signal
import socket
import subprocess
import time
import weakref

from pipeline.grammars.channel import HEARTBEAT, HEARTBEAT_SECONDS, Channel, wait
from pipeline.grammars.protocol import REPLIES, Close, Failed, Job, Lost, Reply
from pipeline.planning.model_info import ModelInfo
from pipeline.subprocesses import spawn

log = logging.getLogger(__name__)

# How long a broker that has jobs may send nothing, before it is killed.
SILENCE_SECONDS, STARTUP_SILENCE_SECONDS = 5.0, 30.0


class GrammarClient:
    """Sends jobs to a broker, and replaces it if it dies or hangs. Only `receive` waits."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        self._broker: _Broker | None = None
        self._unanswered: set[str] = set()

    def start(self) -> Channel:
        """Starts the broker unless it is running. It reads the vocabulary in the background."""
        self._broker = self._broker or _Broker(self._model)
        return self._broker.channel

    def send(self, job: Job) -> None:
        """Queues a job until `receive`. A request may have only one unanswered job."""
        if not self._unanswered:
            self.receive()  # a broker that ended while idle must not fail this job
        self.start().send(job)
        self._unanswered.add(job.id)

    def close(self, id: str) -> None:
        self._unanswered.discard(id)
        if self._broker:
            self._broker.channel.send(Close(id))
            self._broker.channel.flush()

    def receive(self, seconds: float = 0.0) -> list[Reply]:
        """Sends the queued jobs, and returns the replies that arrive within `seconds`."""
        if not (broker := self._broker):
            return []
        broker.channel.flush()
        if seconds > 0:
            wait([broker.channel], seconds)
        frames = broker.channel.receive()
        arrived = (REPLIES.decode(frame) for frame in frames if frame != HEARTBEAT)
        replies = [reply for reply in arrived if reply.id in self._unanswered]
        self._unanswered -= {reply.id for reply in replies}
        broker.has_replied |= any(not isinstance(reply, Lost) for reply in replies)
        if fault := broker.check_health(received=bool(frames), awaited=bool(self._unanswered)):
            log.warning("the grammar broker %s, and will be replaced", fault)
            broker.stop()
            # The jobs are not retried on brokers that keep failing.
            cause = f"the grammar broker {fault} before its first answer"
            for id in self._unanswered:
                replies.append(Lost(id) if broker.has_replied else Failed(id, cause))
            self._broker, self._unanswered = None, set()
        for reply in replies:
            if isinstance(reply, Failed):
                log.warning("could not constrain request %s: %s", reply.id, reply.cause)
        return replies


class _Broker:
    def __init__(self, model: ModelInfo) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            process = spawn("pipeline.grammars", os.environ, pass_fds=[child_socket.fileno()])
            assert process.stdin
            with process.stdin:
                process.stdin.write(b"%d\n" % child_socket.fileno())
        parent_socket.setblocking(False)
        self.channel = Channel(parent_socket)
        self.channel.send(model)
        self.channel.flush()
        self.has_replied = False
        self.stop = weakref.finalize(self, _stop, process, parent_socket)
        self._ready = False
        self._silence, self._counted_at = 0.0, time.monotonic()

    def check_health(self, *, received: bool, awaited: bool) -> str | None:
        """Returns why the broker must be replaced, or None."""
        if self.channel.closed:
            return "ended"
        now = time.monotonic()
        # A long gap between checks is the client's delay, and a job may have been only partly sent.
        gap, self._counted_at = min(now - self._counted_at, HEARTBEAT_SECONDS), now
        self._silence = self._silence + gap if awaited and not received else 0.0
        self._ready |= received
        limit = SILENCE_SECONDS if self._ready else STARTUP_SILENCE_SECONDS
        return f"was silent for {limit:g} s" if self._silence > limit else None


def _stop(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    connection.close()
