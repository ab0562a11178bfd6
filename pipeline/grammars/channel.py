"""The socket between a client and its broker, or between a broker and a worker."""

import select
import socket
from contextlib import suppress

import msgspec

HEADER_BYTES = 4  # for the length of a frame
HEARTBEAT = b""  # a frame that the broker sends once it is ready, and while it has jobs
HEARTBEAT_SECONDS = 0.5


class Channel:
    """Length-prefixed frames on a socket. ZeroMQ has threads, so a fork could not use it."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.closed = False  # by the other end
        self.unsent, self._unread = bytearray(), bytearray()

    def send(self, message: msgspec.Struct | bytes) -> None:
        """Queues a message, or a frame that was received, until `flush`."""
        frame = message if isinstance(message, bytes) else msgspec.msgpack.encode(message)
        self.unsent += len(frame).to_bytes(HEADER_BYTES)
        self.unsent += frame

    def flush(self) -> None:
        """Writes all that is queued, or for a non-blocking socket, as much as fits."""
        with suppress(BlockingIOError, ConnectionError):
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]

    def receive(self) -> list[bytes]:
        """Returns the whole frames that have arrived, without blocking."""
        unread, frames = self._unread, []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while data := self.socket.recv(1 << 16, socket.MSG_DONTWAIT):
                    unread += data
            self.closed = True
        while len(unread) >= (end := HEADER_BYTES + int.from_bytes(unread[:HEADER_BYTES])):
            frames.append(bytes(unread[HEADER_BYTES:end]))
            del unread[:end]
        return frames


def wait(channels: list[Channel], seconds: float | None) -> None:
    """Blocks until a channel can be read or flushed, or for at most `seconds`."""
    poller = select.poll()
    for channel in channels:
        poller.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.unsent else 0))
    poller.poll(None if seconds is None else max(seconds, 0) * 1000)
