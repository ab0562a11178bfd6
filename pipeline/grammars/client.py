"""A stage's connection to its grammar workers. Nothing in it waits for longer than it is told."""

import logging
import os
import signal
import socket
import subprocess
import weakref

import msgspec

from pipeline.checkpoint.model import Model
from pipeline.grammars.protocol import Channel, Close, Job, Lost, OverLimit, Reply, wait
from pipeline.stage import spawn

log = logging.getLogger(__name__)


class GrammarClient:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
        self._broker: _Broker | None = None
        self._unanswered: set[str] = set()

    def start(self) -> Channel:
        """Starts the broker, unless it is running. It loads the vocabulary meanwhile."""
        self._broker = self._broker or _Broker(self._model)
        return self._broker.channel

    def send(self, job: Job) -> None:
        """Queues it until `receive`. A request may have one job unanswered."""
        self.start().send(job)
        self._unanswered.add(job.id)

    def close(self, id: str) -> None:
        self._unanswered.discard(id)
        if self._broker:
            self._broker.channel.send(Close(id))
            self._broker.channel.flush()

    def receive(self, seconds: float = 0.0) -> list[Reply]:
        """Sends what is queued, and waits up to this long for replies."""
        if not (broker := self._broker):
            return []
        broker.channel.flush()
        if seconds > 0:
            wait([broker.channel], seconds)
        arrived = map(self._decoder.decode, broker.channel.receive())
        replies = [reply for reply in arrived if reply.id in self._unanswered]
        self._unanswered -= {reply.id for reply in replies}
        broker.has_worked |= any(not isinstance(reply, Lost) for reply in replies)
        if broker.channel.closed:
            log.warning("the grammar broker has ended, and the next constraint starts another")
            broker.stop()
            cause = "could not be processed, since the grammar broker ended"
            replies += [
                Lost(id) if broker.has_worked else OverLimit(id, cause) for id in self._unanswered
            ]
            self._broker, self._unanswered = None, set()
        return replies


class _Broker:
    def __init__(self, model: Model) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = spawn("pipeline.grammars", os.environ, pass_fds=[theirs.fileno()])
            assert process.stdin
            with process.stdin:
                process.stdin.write(b"%d\n" % theirs.fileno())
        ours.setblocking(False)
        self.channel = Channel(ours)
        self.channel.send(model)
        self.channel.flush()
        self.has_worked = False
        self.stop = weakref.finalize(self, _stop, process, ours)


def _stop(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    connection.close()
